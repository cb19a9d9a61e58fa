"""Device code: between a tile and a vector with an entry for each of its lines. See `lines`."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.releases import gl


class Lines(NamedTuple):
    """What follows (b, h, p, j) in the arguments of a function that spreads."""

    rows: tl.tensor  # the index that each stands for: p or j
    columns: tl.tensor
    differences: tl.tensor  # p - j on each diagonal, from the top right corner on
    diagonals: tl.tensor  # a tile: which of them each element is on


@triton.constexpr_function
def _layout_of(kind: Any) -> Any:
    return getattr(kind, "layout", None)


@triton.constexpr_function
def _diagonals_of(rows: int, columns: int) -> int:
    return 1 << (rows + columns - 2).bit_length()


@triton.jit
def _counted(COUNT: tl.constexpr, tile: tl.tensor) -> tl.tensor:
    """0, 1, ... with one for each thread."""
    if _layout_of(tile.type) is None:
        counted = tl.arange(0, COUNT)
    else:
        counted = gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [4], [0]))
    return counted


@triton.jit
def numbered(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, its columns, and for each diagonal its row less its column."""
    height: tl.constexpr = tile.shape[0]
    width: tl.constexpr = tile.shape[1]
    if _layout_of(tile.type) is None:
        down = tl.arange(0, height)
    else:
        down = gl.arange(0, height, gl.SliceLayout(1, tile.type.layout))
    return down, _counted(width, tile), _counted(_diagonals_of(height, width), tile) - (width - 1)


@triton.jit
def rows(vector: tl.tensor, lines: Lines) -> tl.tensor:
    if _layout_of(vector.type) is None:
        vector = _gathered(vector, tl.arange(0, vector.shape[0]))
    return vector[:, None]


@triton.jit
def columns(vector: tl.tensor, lines: Lines) -> tl.tensor:
    layout: tl.constexpr = _layout_of(lines.diagonals.type)
    if layout is None:  # Triton would work a plain conversion's source out again in each thread
        found = _gathered(vector, tl.arange(0, vector.shape[0]))
    else:
        found = gl.convert_layout(vector, gl.SliceLayout(0, layout))
    return found[None, :]


@triton.jit
def diagonals(vector: tl.tensor, lines: Lines) -> tl.tensor:
    return _picked(vector, lines.diagonals)


@triton.jit
def add_diagonals(total: tl.tensor, offsets: tl.tensor, tile: tl.tensor, seen: tl.tensor) -> None:
    """Add each diagonal's sum to `total`, at its offset."""
    pointers = total + offsets
    height: tl.constexpr = tile.shape[0]
    width: tl.constexpr = tile.shape[1]
    by_column = tl.where(seen, tile, 0.0).to(tl.float32).permute(1, 0).reshape(height * width)
    if _layout_of(tile.type) is None:
        column, diagonal = tl.arange(0, width), tl.arange(0, pointers.shape[0])
    else:
        layout: tl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0])
        column = gl.arange(0, width, gl.SliceLayout(1, layout))
        diagonal = gl.arange(0, pointers.shape[0], gl.SliceLayout(0, layout))
    row = diagonal[None, :] + (column[:, None] - (width - 1))
    first = column[:, None] * (height + 1) - (width - 1)
    places = first + diagonal[None, :]
    # The other columns are then read at offsets that the compiler knows.
    may_leave = (first < 0) | (first + pointers.shape[0] > height * width)
    places = tl.where(may_leave, tl.minimum(tl.maximum(places, 0), height * width - 1), places)
    sums = tl.sum(tl.where(row.to(tl.uint32) < height, _picked(by_column, places), 0.0), 0)
    if _layout_of(tile.type) is not None:
        sums = gl.convert_layout(sums, pointers.type.layout, assert_trivial=True)
    tl.atomic_add(pointers, sums, mask=sums != 0, sem="relaxed")


@triton.jit
def _picked(vector: tl.tensor, places: tl.tensor) -> tl.tensor:
    """`vector[places]`, for a tile of places."""
    found = _gathered(vector, places.reshape(places.numel)).reshape(places.shape)
    if _layout_of(places.type) is not None:
        found = gl.convert_layout(found, places.type.layout, assert_trivial=True)
    return found


@triton.jit
def _gathered(vector: tl.tensor, places: tl.tensor) -> tl.tensor:
    stored = vector.to(tl.int32) if vector.dtype == tl.int1 else vector
    if _layout_of(places.type) is None:
        found = tl.gather(stored, places, 0)
    else:
        found = gl.gather(stored, places, 0)
    return found.to(vector.dtype)
