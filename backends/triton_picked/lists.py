"""From each query's picks to its list and its record, in one launch. Part of a body.

A program marks one query's picks in a bitmap of its own, and reads them back in order. So repeats
fall together, and no result depends on the order of the picks.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.contract import flat
from attn_dispatch.contract.call import Call

from .._runtime import launch
from .._runtime.launch import Strided
from .._tiled.device.geometry import clamp
from .arguments import Lists, Record, Sizes
from .plan import MAX_LENGTH, block_of

_FIELDS = tl.constexpr(len(Record._fields))
_FEW_BITS = tl.constexpr(6)  # in a word
_HAS_ASSEMBLY = tl.constexpr(not triton.knobs.runtime.interpret)
_MOST_WORDS = 2**24  # of all the bitmaps, unless one alone has more
_RESIDENT_WARPS = 32  # on one multiprocessor


class _Variant(NamedTuple):
    block: int
    picks: int  # in one step
    words: int
    warps: int
    stages: int = 1


class _Bounds(NamedTuple):
    left: int  # always finite
    right: int
    bottom_right: int  # 0 or 1
    halvings: int  # that find a packed query's sequence
    cu_q: tl.tensor | None
    cu_k: tl.tensor | None
    lengths: tl.tensor | None
    starts: tl.tensor | None


def lists_of(
    call: Call, sizes: Sizes, picks: Tensor, seqlens: flat.Tensors, multiprocessors: int
) -> Lists:
    """`seqlens` is from `flat.seqlens_tensors`."""
    block = block_of(call)
    variant = _Variant(block, 1024, 128, 4) if block < 16 else _Variant(block, 32, 32, 1)
    rows, blocks = call.batch * sizes.pick_heads * call.q_len, -(-call.kv_len // block)
    width, words = min(call.picks, blocks), -(-blocks // 32)
    wave = multiprocessors * _RESIDENT_WARPS // variant.warps
    programs = min(rows, wave, max(_MOST_WORDS // words, 1))
    listed, records, bitmaps = (
        picks.new_empty(size, dtype=torch.int32)
        for size in (rows * width, rows * len(Record._fields), programs * words)
    )
    lists = Lists(listed, width, records)
    launch.launch(
        *(list_picks, (programs, 1, 1), variant, launch.strided(picks), call.picks),
        *(_bounds(call, seqlens), sizes, rows, bitmaps, words, lists),
    )
    return lists


def _bounds(call: Call, seqlens: flat.Tensors) -> _Bounds:
    first, second, third = seqlens
    tensors = {
        "packed": (first, second, None, None),
        "paged": (third, None, second, None),
    }.get(call.seqlens or "", (None, None, first, second))
    band = (2 * MAX_LENGTH if side is None else min(side, 2 * MAX_LENGTH) for side in call.band)
    halvings = max(call.sequences - 1, 0).bit_length()
    return _Bounds._make((*band, int(call.align == "bottom_right"), halvings, *tensors))


@triton.jit
def record_of(lists: Lists, row: tl.tensor) -> Record:
    """The loads of fields that nobody reads are compiled out."""
    at = lists.records + row.to(tl.int64) * _FIELDS
    return Record(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
        tl.load(at + 7),
    )


@triton.jit
def list_picks(
    picks: Strided,
    count: tl.tensor,
    bounds: _Bounds,
    sizes: Sizes,
    rows: tl.tensor,
    bitmaps: tl.tensor,
    most_words: tl.tensor,
    lists: Lists,
    C: tl.constexpr,
) -> None:
    bitmap = bitmaps + tl.program_id(0) * most_words
    for turn in range(tl.cdiv(rows - tl.program_id(0), tl.num_programs(0))):
        row = tl.program_id(0) + turn * tl.num_programs(0)
        token, member = row % sizes.q_len, row // sizes.q_len
        batch, head = member // sizes.pick_heads, member % sizes.pick_heads
        sequence, origin, position, first, end = _place(batch, token, bounds, sizes)
        first_block = first // C.block
        end_block = tl.where(first < end, tl.cdiv(end, C.block), first_block)
        words = tl.cdiv(end_block - first_block, 32)

        own = picks.pointer + batch.to(tl.int64) * picks.batch_stride
        own += head.to(tl.int64) * picks.head_stride + token.to(tl.int64) * picks.row_stride
        for start in range(0, words, C.words):
            index = start + tl.arange(0, C.words)
            tl.store(bitmap + index, 0, index < words)
        tl.debug_barrier()
        low, high = _mark(own, picks.column_stride, count, bitmap, first_block, end_block, C)
        tl.debug_barrier()
        blocks = lists.blocks + row.to(tl.int64) * lists.width
        listed = _read_back(bitmap, words, first_block, blocks, C)
        tl.debug_barrier()

        first_slot = tl.where(listed > 0, tl.maximum(first - low * C.block, 0), 0)
        end_slot = (listed - 1) * C.block + tl.minimum(end - high * C.block, C.block)
        end_slot = tl.where(listed > 0, end_slot, 0)
        record = Record(listed, first_slot, end_slot, sequence, origin, position, first, end)
        for field in tl.static_range(_FIELDS):
            tl.store(lists.records + row.to(tl.int64) * _FIELDS + field, record[field])


@triton.jit
def _place(batch: tl.tensor, token: tl.tensor, bounds: _Bounds, sizes: Sizes) -> tl.tuple:
    """The last five fields of a `Record`. Lengths are asserted by the launch before this one."""
    zero = token * 0
    sequence, q_begin, q_end = batch, zero, zero + sizes.q_len
    if bounds.cu_q is not None:
        sequence, past = zero, zero + sizes.sequences
        for _ in range(bounds.halvings):
            middle = (sequence + past) // 2
            has_begun = tl.load(bounds.cu_q + middle) <= token
            sequence, past = (
                tl.where(has_begun, middle, sequence),
                tl.where(has_begun, past, middle),
            )
        q_begin = clamp(tl.load(bounds.cu_q + sequence), 0, sizes.q_len)
        q_end = clamp(tl.load(bounds.cu_q + sequence + 1), 0, sizes.q_len)
    origin, first, end = zero, zero, zero + sizes.kv_len
    if bounds.cu_k is not None:
        origin = clamp(tl.load(bounds.cu_k + sequence), 0, sizes.kv_len)
        end = clamp(tl.load(bounds.cu_k + sequence + 1), origin, sizes.kv_len) - origin
    if bounds.lengths is not None:
        end = clamp(tl.load(bounds.lengths + sequence), 0, sizes.kv_len)
    if bounds.starts is not None:
        first = clamp(tl.load(bounds.starts + sequence), 0, end)
    position = tl.where(bounds.bottom_right != 0, token - q_end + end, token - q_begin)
    end = tl.where((q_begin <= token) & (token < q_end), end, 0)
    first = tl.maximum(first, position - bounds.left)
    return sequence, origin, position, first, tl.minimum(end, position + bounds.right + 1)


@triton.jit
def _mark(
    picks: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    bitmap: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Set the bit of each pick that is in reach. Returns the lowest and the highest of them."""
    lowest = tl.zeros([C.picks], tl.int32) + end_block
    highest = tl.zeros([C.picks], tl.int32)
    for start in range(0, count, C.picks):
        index = start + tl.arange(0, C.picks)
        given = tl.load(picks + index.to(tl.int64) * stride, index < count, -1)
        is_seen = (given >= first_block) & (given < end_block)  # before an int64 is narrowed
        pick = tl.where(is_seen, given.to(tl.int32), first_block)
        bit = pick - first_block
        tl.atomic_or(bitmap + (bit >> 5), 1 << (bit & 31), is_seen, sem="relaxed")
        lowest = tl.where(is_seen, tl.minimum(lowest, pick), lowest)
        highest = tl.where(is_seen, tl.maximum(highest, pick), highest)
    return tl.min(lowest), tl.max(highest)


@triton.jit
def _read_back(
    bitmap: tl.tensor, words: tl.tensor, first_block: tl.tensor, blocks: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Write the number of each set bit, in order. Returns how many there are."""
    listed = words * 0
    for start in range(0, words, C.words):
        index = start + tl.arange(0, C.words)
        # Past the first-level cache, which atomics do not go through.
        word = tl.load(bitmap + index, index < words, 0, cache_modifier=".cg")
        ones = _ones(word)
        places = listed + tl.cumsum(ones) - ones
        most = tl.max(ones)
        if most > _FEW_BITS:  # neighbouring threads then write neighbouring places
            bit = tl.arange(0, 32)[None, :]
            below = _ones(word[:, None] & ((1 << bit) - 1))
            number, is_set = first_block + 32 * index[:, None] + bit, (word[:, None] >> bit) & 1
            tl.store(blocks + places[:, None] + below, number, is_set != 0)
        else:
            for turn in range(most):
                lowest = _ones(~word & (word - 1))
                tl.store(blocks + places + turn, first_block + 32 * index + lowest, turn < ones)
                word &= word - 1
        listed += tl.sum(ones)
    return listed


@triton.jit
def _ones(word: tl.tensor) -> tl.tensor:
    """The set bits of an int32. Triton's interpreter has no `popc`."""
    if _HAS_ASSEMBLY:
        count = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [word], tl.int32, True, 1)
    else:
        bits = word.to(tl.uint32, bitcast=True)
        bits -= (bits >> 1) & 0x55555555
        bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
        count = ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
    return count
