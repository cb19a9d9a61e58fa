"""From the cells of a mask and a bias to the tiles that each program visits, with no host sync."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime import launch
from .._tiled.arguments import Lists, Problem, Variant
from .._tiled.host.masks import CELL, HIDES, SHOWS, Cells

MAX_ENTRIES = 2**28  # a gigabyte. Past it, every tile in the band is visited.

_CELL = tl.constexpr(CELL)


class _ListVariant(NamedTuple):
    own: int
    step: int
    owns_keys: bool
    chunk: int = 128  # column tiles judged at a time
    warps: int = 1
    stages: int = 1


def list_tiles(problem: Problem, variant: Variant, mask: Cells | None, bias: Cells | None) -> Lists:
    """List the tiles in the band that both show. Those that the mask cuts are flagged."""
    scanned = [cells.flags for cells in (mask, bias) if cells is not None]
    batch, heads = (max(flags.shape[axis] for flags in scanned) for axis in (0, 1))
    offset = (problem.kv_len - problem.q_len) * problem.bottom_right
    rows, columns = problem.q_len, problem.kv_len
    low, high = offset - problem.left, offset + problem.right
    if variant.owns_keys:
        rows, columns, low, high = columns, rows, -high, -low
    row_tiles, column_tiles = -(-rows // variant.own), -(-columns // variant.step)
    programs = batch * heads * row_tiles
    items = scanned[0].new_empty(4 * programs, dtype=torch.int32)
    entries = items.new_empty(programs * column_tiles)
    listing = _ListVariant(variant.own, variant.step, variant.owns_keys)
    launch.launch(
        *(_list_tiles, (programs, 1, 1), listing),
        *(mask, bias, items, entries, heads, rows, columns, low, high),
    )
    return Lists(items, heads * row_tiles * (batch > 1), row_tiles * (heads > 1), entries)


@triton.jit
def _list_tiles(
    mask: Cells,
    bias: Cells,
    items: tl.tensor,
    entries: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    band_low: tl.tensor,
    band_high: tl.tensor,
    C: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(rows, C.own)
    member, rank = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
    batch, head = member // heads, member % heads
    tile = rank if C.owns_keys else row_tiles - 1 - rank  # as without lists: long rows first
    start = tile * C.own
    low = tl.maximum(start + band_low, 0) // C.step
    high = tl.cdiv(tl.minimum(start + C.own + band_high, columns), C.step)

    first = tl.program_id(0) * tl.cdiv(columns, C.step)
    count = 0
    for chunk in range(low, high, C.chunk):
        tiles = chunk + tl.arange(0, C.chunk)
        starts = tl.where(tiles < high, tiles * C.step, columns)
        live, entry = tiles < high, 2 * tiles
        if mask is not None:
            flags = _tile_flags(mask, batch, head, start, rows, starts, columns, C)
            live &= (flags & SHOWS) != 0
            entry += ((flags & HIDES) != 0).to(tl.int32)
        if bias is not None:
            live &= _tile_flags(bias, batch, head, start, rows, starts, columns, C) != 0
        places = first + count + tl.cumsum(live.to(tl.int32), 0) - 1
        tl.store(entries + places, entry, mask=live)
        count += tl.sum(live.to(tl.int32))

    item = items + 4 * tl.program_id(0)
    tl.store(item, tile)
    tl.store(item + 1, first)
    tl.store(item + 2, count)
    tl.store(item + 3, -1)


@triton.jit
def _tile_flags(
    cells: Cells,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """For a run of tiles, the union of the flags of the cells that each one touches."""
    row_stride = cells.key_stride if C.owns_keys else cells.query_stride
    column_stride = cells.query_stride if C.owns_keys else cells.key_stride
    corner = cells.flags + batch * cells.batch_stride + head * cells.head_stride
    flags = tl.zeros([C.chunk], tl.int32)
    for down in tl.static_range(0, C.own, _CELL):
        for across in tl.static_range(0, C.step, _CELL):
            row, column = start + down, starts + across
            pointers = corner + row // _CELL * row_stride + column // _CELL * column_stride
            exists = column < tl.where(row < rows, columns, 0)
            flags |= tl.load(pointers, mask=exists, other=0).to(tl.int32)
    return flags
