"""Picked keys as a mask of one bit for each pair."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call

from ..._runtime import launch
from ..._runtime.launch import Strided
from ..._shared.finite import finite_keys
from ..arguments import WORD, Bits, Problem, Variant, Walk
from ..device.geometry import find_job
from ..fill import zeros
from ..host.kernel import row_tiles
from ..host.masks import (
    CELL,
    Extent,
    as_bits,
    cells_of,
    find_cell,
    note_cell,
    shape_of_words,
    word_pointers,
)
from .lists import Squares

_CELL, _WORD = tl.constexpr(CELL), tl.constexpr(WORD)


class _Variant(NamedTuple):
    own: int = 32
    picks: int = 32  # of each query, at a time
    owns_keys: bool = False
    warps: int = 4
    stages: int = 1
    mask_mod: None = None
    score_mod: None = None


def with_finite_values(x: Inputs, is_backward: bool) -> Inputs:
    """A row that is not finite becomes zeros. Not part of a body.

    In the forward pass its key is NaN instead: the mask replaces that score for other queries, and
    those that picked it get NaN in both passes.
    """
    is_finite = finite_keys(x)
    key = x.key.where(is_finite, 0.0 if is_backward else math.nan)
    return x.with_qkv(x.query, key, x.value.where(is_finite, 0.0))


def scan_picks(
    call: Call, problem: Problem, picks: Tensor, variants: Sequence[Variant]
) -> tuple[Squares, list[Bits]]:
    """The cells of the picks' mask, and its bits as each kernel reads them. Part of a body."""
    variant, heads = _Variant(), picks.shape[1]
    members = call.batch if call.seqlens else len(picks), heads
    extent, cells = cells_of(picks, (*members, call.q_len, call.kv_len))
    by_query = as_bits(zeros(picks, shape_of_words(members, call.q_len, call.kv_len), torch.int32))
    by_key = None
    if any(x.owns_keys for x in variants):
        shape = shape_of_words(members, call.kv_len, call.q_len)
        by_key = as_bits(picks.new_empty(shape, dtype=torch.int32))
    programs, block = row_tiles(call, variant.own, False), min(call.pick_block, call.kv_len)
    launch.launch(
        *(_mark_picks, (math.prod(members) * programs, 1, 1), variant),
        problem._replace(batch=members[0], heads=heads, group=1),
        *(Walk(programs, 1), launch.strided(picks), call.picks, block, by_query),
    )
    launch.launch(
        _scan_bits, (cells.flags.numel(), 1, 1), variant, by_query, extent, cells.flags, by_key
    )
    bits = [by_key if by_key and x.owns_keys else by_query for x in variants]
    return Squares(cells, heads_each=call.heads // heads), bits


@triton.jit
def _mark_picks(
    problem: Problem,
    walk: Walk,
    picks: Strided,
    count: tl.tensor,
    block: tl.tensor,
    bits: Bits,
    C: tl.constexpr,
) -> None:
    job = find_job(problem, walk, C)
    origin = job.column_low if problem.packing is not None else 0
    rows = job.start + tl.arange(0, C.own)[:, None]
    sources = picks.pointer + job.batch * picks.batch_stride + job.head * picks.head_stride
    sources += rows * picks.row_stride
    targets = word_pointers(bits, job.batch, job.head, job.start, 0, C.own, 1)
    for done in range(0, count, C.picks):
        slots = done + tl.arange(0, C.picks)[None, :]
        exists = (rows < job.row_high) & (slots < count)
        pick = tl.load(sources + slots * picks.column_stride, mask=exists, other=-1)
        is_real = (pick >= 0) & (pick < tl.cdiv(job.column_high - origin, block))
        low = origin + tl.where(is_real, pick, 0).to(tl.int32) * block
        high = tl.minimum(low + block, job.column_high)
        for further in range(tl.cdiv(block - 1, _WORD) + 1):
            word = low // _WORD + further
            first, end = tl.maximum(low - word * _WORD, 0), tl.minimum(high - word * _WORD, _WORD)
            ones = _ones_from(first) & ~tl.where(end < _WORD, _ones_from(end), 0)
            pointers = targets + word.to(tl.int64) * bits.word_stride
            tl.atomic_or(pointers, ones, mask=is_real & (first < end), sem="relaxed")


@triton.jit
def _ones_from(bit: tl.tensor) -> tl.tensor:
    return tl.full(bit.shape, -1, tl.int32) << (bit & (_WORD - 1))


@triton.jit
def _scan_bits(
    by_query: Bits, extent: Extent, flags: tl.tensor, by_key: Bits, C: tl.constexpr
) -> None:
    batch, head, query, key = find_cell(extent)
    words = tl.load(word_pointers(by_query, batch, head, query, key, _CELL, _CELL // _WORD))
    shifted = words[:, :, None] >> tl.arange(0, _WORD)[None, None, :]
    note_cell(
        (shifted & 1).reshape(_CELL, _CELL) != 0, (batch, head, query, key), flags, None, by_key
    )
