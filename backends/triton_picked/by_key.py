"""The backward kernel in which a program has a tile of a block's keys, and walks over a run.

Its tiles are transposed: a column is one head of one token. dK and dV are then added once for a
run of tokens, where `gradients_by_query` adds them once for each.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .._runtime.launch import View
from .._tiled.device.memory import row_pointers
from .._tiled.device.scores import Positions
from . import gather, parts
from .arguments import Problem, Totals
from .backward import recompute, shifts_of
from .gather import Owner
from .lists import record_of
from .pickers import Pickers, run_of
from .plan import LONGEST_RUN

_LONGEST_RUN = tl.constexpr(LONGEST_RUN)


@triton.jit
def gradients_by_key(
    problem: Problem,
    out_grad: View,
    prepared: View,
    pickers: Pickers,
    tiles: tl.tensor,
    totals: Totals,
    C: tl.constexpr,
) -> None:
    """`tiles` cover a block. Programs count through (runs, key heads that share picks, tiles)."""
    sizes = problem.sizes
    sharers = sizes.kv_heads // sizes.pick_heads
    tile, item = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    if item // sharers >= tl.load(pickers.run_count):
        return
    run = run_of(pickers, item // sharers)
    record, member = record_of(problem.lists, run.row), run.row // sizes.q_len
    batch, kv_head = member // sizes.pick_heads, member % sizes.pick_heads + item % sharers
    owner = Owner(batch, kv_head, record.sequence, record.origin)
    tokens = pickers.tokens + run.first

    within = tile * C.keys + tl.arange(0, C.keys)
    keys = run.block * C.block + within
    first, end = _reach(tokens, run.length, member * sizes.q_len, problem)
    exists = (within < C.block) & (keys >= first) & (keys < end)
    entry, row = gather.locate(keys, exists, owner, problem, C)
    k, v = gather.keys_and_values(entry, row, exists, owner, problem, C)
    key_scale, value_scale = gather.scales(owner, record, problem)

    dk = parts.zeros(C.keys, C.head_dim, C.head_dim, C)
    dv = parts.zeros(C.keys, C.value_dim, C.value_held, C)
    count = run.length * C.group
    for start in tl.range(0, count, C.rows, disable_licm=C.halves):
        columns = start + tl.arange(0, C.rows)
        live = columns < count
        # Spare columns repeat the last token, to stay valid.
        token = tl.load(tokens + tl.minimum(columns, count - 1).to(tl.uint32) // C.group)
        head = kv_head * C.group + (columns.to(tl.uint32) % C.group).to(tl.int32)
        rows = row_pointers(problem.query, batch, head, token)
        q = parts.load(rows, live, C.head_dim, C.head_dim, C)
        rows = row_pointers(out_grad, batch, head, token)
        do = parts.load(rows, live, C.value_dim, C.value_held, C)
        shifts = shifts_of(prepared, batch, head, token)
        shift, delta = tl.load(shifts)[None, :], tl.load(shifts + prepared.row_stride)[None, :]
        own = record_of(problem.lists, member * sizes.q_len + token)

        products = parts.inner_products(k, q, start, C) * key_scale  # (keys, rows)
        dp = parts.inner_products(v, do, start, C) * value_scale
        seen = (keys[:, None] >= own.first_key[None, :]) & (keys[:, None] < own.end_key[None, :])
        seen &= live[None, :]
        offset = (own.position - token)[None, :]
        at = Positions(batch, head[None, :], token[None, :], keys[:, None], offset)
        p, ds = recompute(products, dp, shift, delta, at, seen, problem, C)
        # A key or a row's statistics may be NaN, which must not pass to what the row does not see.
        dv = parts.add_products(dv, tl.where(seen, p, 0.0), do, C)
        dk = parts.add_products(dk, tl.where(seen, ds, 0.0), q, C)

    if totals.key is not None:
        rows = row_pointers(totals.key, entry, kv_head, row)
        for index in tl.static_range(len(dk)):
            parts.add_to(
                rows, exists, dk[index] * problem.scoring.scale, index * C.part, C.head_dim
            )
    if totals.value is not None:
        rows = row_pointers(totals.value, entry, kv_head, row)
        for index in tl.static_range(len(dv)):
            parts.add_to(rows, exists, dv[index], index * C.part, C.value_dim)


@triton.jit
def _reach(
    tokens: tl.tensor, length: tl.tensor, first_row: tl.tensor, problem: Problem
) -> tuple[tl.tensor, tl.tensor]:
    """The keys that a run's tokens see lie within these. Any other may be in a freed page."""
    index = tl.minimum(tl.arange(0, _LONGEST_RUN), length - 1)
    records = record_of(problem.lists, first_row + tl.load(tokens + index))
    return tl.min(records.first_key), tl.max(records.end_key)
