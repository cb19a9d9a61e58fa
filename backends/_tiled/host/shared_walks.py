"""Where few tiles of keys meet many queries, several programs share each tile's dK and dV.

That is so with one key head, or with the few keys of cross-attention. Each program writes its own
float32 sums, which are added in a fixed order.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attn_dispatch.contract import roofline
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

from ..._runtime import launch
from ..._runtime.launch import View, view
from ..device.forward import Results
from ..device.memory import load_rows, store_rows
from .tiles import width_of

_PARTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
# In steps of a walk: to begin and end a job, the same if it writes sums, and to add those up.
_JOB, _SHARED_JOB, _ADDING = 3, 12, 6
_MOST_WAVES = 16  # which holds the sums to 280 MB on an H100, at head dim 128
_WORTHWHILE = 0.9  # of the time without sharing


def parts_for(call: Call, machine: Machine, own: int, step: int) -> int:
    """The number with which the last program should end soonest."""
    left, right = call.band
    queries = call.max_q or call.q_len
    if left is not None and right is not None:
        queries = min(queries, left + right + own)
    longest = call.group * -(-queries // step)
    tiles = call.batch * call.kv_heads * -(-call.kv_len // own)
    pairs = roofline.live_pairs(call) * max(own / call.kv_len, 1)
    mean = min(pairs / (own * step * tiles), longest)
    if call.mask_shape or call.mask_mod:
        mean /= 2  # a guess
    room = machine.multiprocessors * max(128 // own, 1)

    def duration(parts: int) -> float:
        fixed = _JOB if parts == 1 else _SHARED_JOB
        slowest, even = longest / parts + fixed, tiles * (mean + parts * fixed) / room
        if call.seqlens or call.mask_shape or call.mask_mod:  # a long walk may start late
            return max(slowest, even + slowest / 2)
        if call.is_causal and not call.window and call.kv_len < 2 * call.q_len:
            return max(slowest, even)  # short walks fill up the last wave
        return -(-tiles * parts // room) * slowest

    best = min((n for n in _PARTS if n * tiles <= _MOST_WAVES * room), key=duration, default=1)
    return best if duration(best) + _ADDING < _WORTHWHILE * duration(1) else 1


class _Variant(NamedTuple):
    dim: int
    width: int
    rows: int = 16
    warps: int = 4
    stages: int = 1


def with_room(results: Results, parts: int) -> Results:
    """Its `partial` holds the batch once for each part, and is empty if there is only one."""
    batch, *rest = (whole := results.whole.pointer).shape
    room = whole.new_empty((batch * parts * (parts > 1), *rest), dtype=torch.float32)
    return results._replace(partial=view(room))


def add_up(results: Results) -> None:
    """With nothing to add it has no programs, but is compiled, so that no later length waits."""
    assert results.partial is not None
    batch, heads, length, dim = results.whole.pointer.shape
    members, variant = len(results.partial.pointer), _Variant(dim, width_of(dim))
    grid = (members and batch * heads * -(-length // variant.rows), 1, 1)
    sizes = (members, batch, heads, length)
    launch.launch(_add_parts, grid, variant, results.partial, results.whole, *sizes)


@triton.jit
def _add_parts(
    parts: View,
    total: View,
    members: tl.tensor,
    batches: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    C: tl.constexpr,
) -> None:
    tiles = tl.cdiv(length, C.rows)
    member, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * C.rows
    batch, head = member // heads, member % heads
    rows = tl.zeros([C.rows, C.width], tl.float32)
    for part in tl.range(batch, members, batches, loop_unroll_factor=2):
        rows += load_rows(parts, part, head, start, 0, length, 0, C.rows, C.dim, C.width)
    store_rows(total, batch, head, start, length, 0, rows, C.dim)
