"""A device-side assertion on the values in `seqlens`, in one launch. Part of a body."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from attn_dispatch.contract import flat
from attn_dispatch.contract.call import Call

from ..._runtime import launch

_UNBOUNDED = 2**30


class _Variant(NamedTuple):
    sequences: int  # of one program
    pages: int = 1024  # looked at in one step
    warps: int = 4
    stages: int = 1
    asserts: bool = True


class _Table(NamedTuple):
    entries: tl.tensor
    page_size: int
    pages: int
    left: int
    right: int
    bottom_right: int


def assert_lengths(call: Call, seqlens: flat.Tensors, pages: int) -> None:
    """`seqlens` is from `flat.seqlens_tensors`. The rules are those of `check_lengths`."""
    first, second, third = seqlens
    cu_q = cu_k = lengths = starts = table = None
    if call.seqlens == "packed":
        cu_q, cu_k = first, second
    elif call.seqlens == "kv_lengths":
        lengths, starts = first, second
    else:
        left, right = (_UNBOUNDED if side is None else min(side, _UNBOUNDED) for side in call.band)
        table = _Table(first, call.page_size, pages, left, right, int(call.align == "bottom_right"))
        lengths, cu_q = second, third
    variant = _Variant(128 if table is None else 1)
    launch.launch(
        *(_assert_lengths, (-(-call.sequences // variant.sequences), 1, 1), variant),
        *(cu_q, cu_k, lengths, starts, table),
        *(call.sequences, call.q_len, call.kv_len, call.max_q, call.max_k),
    )


@triton.jit
def _assert_lengths(
    cu_q: tl.tensor,
    cu_k: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    table: _Table,
    sequences: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    max_q: tl.tensor,
    max_k: tl.tensor,
    C: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    if table is None:
        sequence = tl.minimum(sequence * C.sequences + tl.arange(0, C.sequences), sequences - 1)
    queries = q_len
    if cu_q is not None:
        queries, fits = _span(cu_q + sequence, q_len, max_q)
        tl.device_assert(fits, "seqlens.cu_q must rise within the query, by at most max_q a step")
    if cu_k is not None:
        fits = _span(cu_k + sequence, kv_len, max_k)[1]
        tl.device_assert(fits, "seqlens.cu_k must rise within the key, by at most max_k a step")
    if starts is not None:
        fits = _within(tl.load(starts + sequence), kv_len)
        tl.device_assert(fits, "seqlens.starts must be from 0 to the size of the cache")
    if lengths is not None:
        length = tl.load(lengths + sequence)
        fits = _within(length, kv_len)
        tl.device_assert(fits, "seqlens.lengths must be from 0 to the size of the cache")
    if table is not None:
        position = (length - queries) * table.bottom_right  # of the first query
        first = tl.maximum(position - table.left, 0)
        end = tl.minimum(tl.minimum(length, kv_len), position + queries + table.right)
        end_page = tl.where((first < end) & (queries > 0), tl.cdiv(end, table.page_size), 0)
        row = table.entries + sequence.to(tl.int64) * (kv_len // table.page_size)
        for start in range(first // table.page_size, end_page, C.pages):
            index = start + tl.arange(0, C.pages)
            exist = _within(tl.load(row + index, index < end_page, 0), table.pages - 1)
            tl.device_assert(exist, "seqlens.block_table must name pages of the pool")


@triton.jit
def _span(offset: tl.tensor, total: tl.tensor, longest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's length, and whether its offsets are right."""
    begin, end = tl.load(offset), tl.load(offset + 1)
    return end - begin, _within(begin, total) & _within(end, total) & _within(end - begin, longest)


@triton.jit
def _within(value: tl.tensor, most: tl.tensor) -> tl.tensor:
    return (value >= 0) & (value <= most)
