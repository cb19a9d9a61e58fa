"""The lists turned round: for each block, the tokens that have picked it. Part of a body.

It is a counting sort. A block's tokens are cut into *runs* of like length, since a few blocks, such
as the first, are picked by every token. The order within a block depends on timing.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.contract.call import Call

from .._runtime import launch
from .arguments import Lists, Sizes
from .lists import record_of
from .plan import block_of, buckets_of, run_length

_RUN_FIELDS = tl.constexpr(4)


class _Variant(NamedTuple):
    block: int
    packed: bool
    files: bool  # or else it counts
    rows: int = 16
    blocks: int = 16  # of each row, in one step
    warps: int = 4
    stages: int = 1


class _AllotVariant(NamedTuple):
    buckets: int = 1024
    warps: int = 4
    stages: int = 1


class Pickers(NamedTuple):
    """A bucket is one block of one sequence and one head of the picks."""

    tokens: tl.tensor  # bucket after bucket
    runs: tl.tensor  # (runs, fields of a `Run`)
    run_count: tl.tensor


class Run(NamedTuple):
    first: tl.tensor  # in `Pickers.tokens`
    length: tl.tensor
    row: tl.tensor  # of the lists: that of one of its tokens
    block: tl.tensor


class _Buckets(NamedTuple):
    """For each pick head and bucket. The first two start as zeros."""

    sizes: tl.tensor
    filled: tl.tensor
    starts: tl.tensor
    each_head: int
    each_sequence: int  # unless the keys are packed


def counters_for(call: Call, sizes: Sizes, like: Tensor) -> Tensor:
    """Zeros for `pickers_of`, made outside the body."""
    return like.new_zeros(2 * sizes.pick_heads * buckets_of(call) + 2, dtype=torch.int32)


def pickers_of(call: Call, sizes: Sizes, lists: Lists, counters: Tensor) -> tuple[Pickers, int]:
    """Also returns the most runs that there can be."""
    count, rows = sizes.pick_heads * buckets_of(call), call.batch * sizes.pick_heads * call.q_len
    entries, length = rows * lists.width, run_length(call)
    most_runs = entries // length + min(count, entries)
    tokens, runs, starts = map(counters.new_empty, (entries, most_runs * len(Run._fields), count))
    pickers = Pickers(tokens, runs, counters[-1:])
    blocks = -(-call.kv_len // block_of(call))
    buckets = _Buckets(counters, counters[count:], starts, buckets_of(call), blocks)

    def visit(files: bool) -> None:
        variant = _Variant(block_of(call), call.seqlens == "packed", files)
        grid = (-(-rows // variant.rows), 1, 1)
        launch.launch(visit_picks, grid, variant, lists, rows, sizes, buckets, pickers, length)

    visit(files=False)
    allotting = _AllotVariant()
    grid = (-(-count // allotting.buckets), 1, 1)
    launch.launch(allot_buckets, grid, allotting, buckets, count, counters[-2:])
    visit(files=True)
    return pickers, most_runs


@triton.jit
def run_of(pickers: Pickers, index: tl.tensor) -> Run:
    at = pickers.runs + index.to(tl.int64) * _RUN_FIELDS
    return Run(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3))


@triton.jit
def visit_picks(
    lists: Lists,
    rows: tl.tensor,
    sizes: Sizes,
    buckets: _Buckets,
    pickers: Pickers,
    run_length: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Count each listed block in its bucket; or file its token there, and begin any run."""
    places = tl.program_id(0) * C.rows + tl.arange(0, C.rows)[:, None]
    row = tl.minimum(places, rows - 1)
    record = record_of(lists, row)
    listed = tl.where(places < rows, record.listed, 0)
    if C.packed:  # a sequence's last block may be short, so each has one to spare
        first_bucket = record.origin // C.block + record.sequence
    else:
        first_bucket = record.sequence * buckets.each_sequence
    first_bucket += row // sizes.q_len % sizes.pick_heads * buckets.each_head
    for start in range(0, tl.max(listed), C.blocks):
        index = start + tl.arange(0, C.blocks)[None, :]
        exists = index < listed  # (rows, blocks)
        block = tl.load(lists.blocks + row.to(tl.int64) * lists.width + index, exists, 0)
        bucket = first_bucket + block
        if C.files:
            rank = tl.atomic_add(buckets.filled + bucket, 1, exists, sem="relaxed")
            place = tl.load(buckets.starts + bucket, exists, 0) + rank
            tl.store(pickers.tokens + place, row % sizes.q_len, exists)
            begins = exists & (rank % run_length == 0)
            length = tl.minimum(tl.load(buckets.sizes + bucket, begins, 0) - rank, run_length)
            number = tl.atomic_add(pickers.run_count + bucket * 0, 1, begins, sem="relaxed")
            run = Run(place, length, row, block)
            for field in tl.static_range(_RUN_FIELDS):
                tl.store(
                    pickers.runs + number.to(tl.int64) * _RUN_FIELDS + field, run[field], begins
                )
        else:
            tl.atomic_add(buckets.sizes + bucket, 1, exists, sem="relaxed")


@triton.jit
def allot_buckets(buckets: _Buckets, count: tl.tensor, taken: tl.tensor, C: tl.constexpr) -> None:
    """Give each bucket its place among the tokens."""
    bucket = tl.program_id(0) * C.buckets + tl.arange(0, C.buckets)
    size = tl.load(buckets.sizes + bucket, bucket < count, 0)
    first = tl.atomic_add(taken, tl.sum(size), sem="relaxed")
    tl.store(buckets.starts + bucket, first + tl.cumsum(size) - size, bucket < count)
