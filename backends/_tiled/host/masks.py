"""Read a dense mask once, on the device: pack it into bits, and note what each cell holds.

Nothing is kept between calls, so a mask that is changed in place is never stale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime import launch
from ..._runtime.launch import Strided, View
from ..._shared.repairs import round_up
from ..arguments import WIDEST_STEP, WORD, Bits, Variant
from ..device.memory import tile_pointers
from .readable import unexpanded

CELL = 64  # queries and keys along the side of a cell
SHOWS = tl.constexpr(1)  # a cell's flags: some pair in it is visible
HIDES = tl.constexpr(2)  # and some pair is not

_CELL, _WORD = tl.constexpr(CELL), tl.constexpr(WORD)
_EVERY_ROW = 2**30


class Cells(NamedTuple):
    """Flags for each cell, int8 (batch, heads, rows, columns). Strides are 0 to broadcast."""

    flags: tl.tensor
    batch_stride: int
    head_stride: int
    query_stride: int
    key_stride: int


class Extent(NamedTuple):
    heads: int
    queries: int  # a dimension that broadcasts is read as one cell of equal elements
    keys: int
    query_cells: int
    key_cells: int


class _ScanVariant(NamedTuple):
    aligned: bool
    warps: int = 2
    stages: int = 1


def scan_mask(mask: Tensor, variants: Sequence[Variant]) -> tuple[Cells, list[Bits]]:
    """The cells of a bool mask, and its bits as each of these kernels reads them."""
    mask = unexpanded(mask).view(torch.int8)
    extent, cells = cells_of(mask, mask.shape)
    bits = {x.owns_keys: _bits_for(mask, extent, x.owns_keys) for x in variants}
    aligned = mask.shape[3] % 16 == 0 and launch.is_viewable(mask)
    source = launch.strided(mask)
    launch.launch(
        *(_scan_mask, (cells.flags.numel(), 1, 1), _ScanVariant(aligned)),
        *(View(*source[:4]) if aligned else source, extent, cells.flags),
        *(bits.get(False), bits.get(True)),
    )
    return cells, [bits[variant.owns_keys] for variant in variants]


def scan_bias(bias: Tensor) -> Cells:
    """The cells of a bias that is viewable and padded. `finfo.min` hides, as -inf does."""
    extent, cells = cells_of(bias, bias.shape)
    lowest = max(torch.finfo(bias.dtype).min, torch.finfo(torch.float32).min)
    launch.launch(
        *(_scan_bias, (cells.flags.numel(), 1, 1), _ScanVariant(True)),
        *(View(*launch.strided(bias)[:4]), extent, cells.flags, lowest),
    )
    return cells


def cells_of(like: Tensor, shape: Sequence[int]) -> tuple[Extent, Cells]:
    batch, heads, *lengths = shape
    queries, keys = (length if length > 1 else CELL for length in lengths)
    counts = (-(-queries // CELL), -(-keys // CELL))
    flags = like.new_empty((batch, heads, *counts), dtype=torch.int8)
    return Extent(heads, queries, keys, *counts), Cells(flags, *launch.broadcast_strides(flags))


def shape_of_words(members: Sequence[int], rows: int, columns: int) -> tuple[int, ...]:
    """For `Bits`, with whole cells of rows and whole tiles of columns."""
    return *members, round_up(columns, WIDEST_STEP) // WORD, round_up(rows, CELL)


def as_bits(words: Tensor, rows_each: int = 1) -> Bits:
    return Bits(words, *launch.broadcast_strides(words)[:3], rows_each)  # type: ignore[call-arg]


def _bits_for(mask: Tensor, extent: Extent, owns_keys: bool) -> Bits:
    own, walked = (3, 2) if owns_keys else (2, 3)
    shape = shape_of_words(mask.shape[:2], extent[own - 1], extent[walked - 1])
    words = mask.new_empty(shape, dtype=torch.int32)
    bits = as_bits(words, 1 if mask.shape[own] > 1 else _EVERY_ROW)
    return bits if mask.shape[walked] > 1 else bits._replace(word_stride=0)


@triton.jit
def find_cell(extent: Extent) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The program's batch member, head, first query and first key."""
    row = tl.program_id(0) // extent.key_cells
    member = row // extent.query_cells
    query, key = row % extent.query_cells * _CELL, tl.program_id(0) % extent.key_cells * _CELL
    return member // extent.heads, member % extent.heads, query, key


@triton.jit
def _scan_mask(
    mask: Strided,  # or a View, if aligned
    extent: Extent,
    flags: tl.tensor,
    by_query: Bits,
    by_key: Bits,
    C: tl.constexpr,
) -> None:
    batch, head, query, key = find_cell(extent)
    rows, keys = tl.arange(0, _CELL)[:, None], key + tl.arange(0, _CELL)[None, :]
    if C.aligned:
        pointers = tile_pointers(mask, batch, head, query, rows, keys)
        exists = keys < extent.keys // 16 * 16
    else:
        pointers = mask.pointer + batch * mask.batch_stride + head * mask.head_stride
        pointers += (query + rows) * mask.row_stride + keys * mask.column_stride
        exists = keys < extent.keys
    visible = tl.load(pointers, mask=exists & (query + rows < extent.queries), other=0) != 0
    note_cell(visible, (batch, head, query, key), flags, by_query, by_key)


@triton.jit
def note_cell(
    visible: tl.tensor, place: tl.tuple, flags: tl.tensor, by_query: Bits, by_key: Bits
) -> None:
    """Write the flags and the bits of the cell that `find_cell` found."""
    batch, head, query, key = place
    words = pack(visible)
    shows = tl.max((words != 0).to(tl.int32))
    hides = tl.max((words != -1).to(tl.int32))
    tl.store(flags + tl.program_id(0), (shows * SHOWS + hides * HIDES).to(tl.int8))
    if by_query is not None:
        tl.store(word_pointers(by_query, batch, head, query, key, _CELL, _CELL // _WORD), words)
    if by_key is not None:
        words = pack(tl.trans(visible))
        tl.store(word_pointers(by_key, batch, head, key, query, _CELL, _CELL // _WORD), words)


@triton.jit
def pack(visible: tl.tensor) -> tl.tensor:
    """A tile of bools as (rows, columns / 32) words."""
    rows: tl.constexpr = visible.shape[0]
    columns: tl.constexpr = visible.shape[1]
    ones = tl.full([1, columns], 1, tl.int32) << (tl.arange(0, columns)[None, :] % _WORD)
    return tl.sum(tl.where(visible, ones, 0).reshape(rows, columns // _WORD, _WORD), 2)


@triton.jit
def word_pointers(
    bits: Bits,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:
    corner = batch.to(tl.int64) * bits.batch_stride + head.to(tl.int64) * bits.head_stride + row
    indices = (tl.arange(0, WORDS)[None, :] + column // _WORD).to(tl.int64)
    return bits.words + corner + indices * bits.word_stride + tl.arange(0, ROWS)[:, None]


@triton.jit
def _scan_bias(
    bias: View, extent: Extent, flags: tl.tensor, lowest: tl.tensor, C: tl.constexpr
) -> None:
    batch, head, query, key = find_cell(extent)
    # In a bias that hides nothing, the first row of each cell is all that gets read.
    shows = _shows(bias, extent, batch, head, query, key, lowest, 1)
    if shows == 0:
        shows = _shows(bias, extent, batch, head, query, key, lowest, _CELL)
    tl.store(flags + tl.program_id(0), (shows * SHOWS).to(tl.int8))


@triton.jit
def _shows(
    bias: View,
    extent: Extent,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    lowest: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    rows, keys = tl.arange(0, ROWS)[:, None], key + tl.arange(0, _CELL)[None, :]
    exists = (query + rows < extent.queries) & (keys < extent.keys // 8 * 8)
    cell = tl.load(tile_pointers(bias, batch, head, query, rows, keys), mask=exists, other=0.0)
    return tl.max(tl.where(cell.to(tl.float32) <= lowest, 0, exists.to(tl.int32)))  # NaN shows
