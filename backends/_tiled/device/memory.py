"""Device code: tiles of rows in and out of (batch, heads, length, dim) tensors."""

from __future__ import annotations

from typing import Any, TypeAlias

import triton
import triton.language as tl

from ..._runtime.launch import View
from ..._runtime.releases import gl
from .geometry import TileJob

# A View, or a descriptor if the variant says so. Triton evaluates annotations, and takes no union.
Source: TypeAlias = tl.core.base_value
PLANES = tl.constexpr(3)  # see `products`


@triton.constexpr_function
def _layout_along(kind: Any, axis: int) -> Any:
    layout = getattr(kind, "layout", None)
    return layout if layout is None or len(kind.shape) == 1 else gl.SliceLayout(1 - axis, layout)


@triton.jit
def indices(tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """0, 1, ... along one axis of a tile. In a Gluon kernel they take the tile's layout."""
    layout: tl.constexpr = _layout_along(tile.type, AXIS)
    if layout is None:
        counted = tl.arange(0, tile.shape[AXIS])
    else:
        counted = gl.arange(0, tile.shape[AXIS], layout)
    return counted


@triton.jit
def row_pointers(view: View, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """For rows that may lie anywhere."""
    offset = batch.to(tl.int64) * view.batch_stride + head.to(tl.int64) * view.head_stride
    return view.pointer + (offset + tl.cast(row, tl.int64) * view.row_stride)


@triton.jit
def tile_pointers(
    tensor: View,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """Only the tile's corner needs 64 bits. `rows` count from `start`."""
    corner = tl.cast(batch, tl.int64) * tensor.batch_stride
    corner += tl.cast(head, tl.int64) * tensor.head_stride
    corner += tl.cast(start, tl.int64) * tensor.row_stride
    return tensor.pointer + corner + (rows * tensor.row_stride + columns)


@triton.jit
def load_own(
    tensor: View, job: TileJob, DIM: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """The program's own rows, (own, WIDTH). What does not exist reads as zero."""
    return load_rows(
        tensor, job.batch, job.head, job.start, job.row_low, job.row_high, 0, C.own, DIM, WIDTH
    )


@triton.jit
def load_step(
    tensor: Source,
    job: TileJob,
    head: tl.tensor,
    start: tl.tensor,
    first_dim: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """One step's rows of a walked tensor, (step, WIDTH). What does not exist reads as zero."""
    parts: tl.tuple = ()
    batch, low, high = job.batch, job.column_low, job.column_high
    for index in tl.static_range(PLANES if C.planes else 1):
        own = PLANES * head + index if C.planes else head
        if C.tma:
            part = tensor.load([batch, own, start, first_dim]).reshape(C.step, WIDTH)
        else:
            part = load_rows(tensor, batch, own, start, low, high, first_dim, C.step, DIM, WIDTH)
        parts += (part,)
    return parts if C.planes else parts[0]


@triton.jit
def store_rows(
    tensor: View,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    high: tl.tensor,
    first_dim: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    rows = indices(tile, 0)[:, None]
    dims = first_dim + indices(tile, 1)[None, :]
    wanted = rows < high - start
    if tl.constexpr(DIM) % tile.shape[1] != 0:
        wanted &= dims < DIM
    # With `start` inside the product, no offsets wait in registers for the next job.
    pointers = tile_pointers(tensor, batch, head, start + rows, 0, dims)
    tl.store(pointers, tile.to(tensor.pointer.dtype.element_ty), mask=wanted)


@triton.jit
def store_own(
    tensor: View,
    partial: View,
    job: TileJob,
    first_dim: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Write the program's rows; or, if it had only a part of them, its slot of `partial`."""
    if partial is not None and job.slot >= 0:
        if C.shares_walks:  # a slot is a member of its batch
            store_rows(partial, job.slot, job.head, job.start, job.store_high, first_dim, tile, DIM)
        else:
            start = job.slot * C.own + job.start % C.own
            store_rows(partial, job.batch, job.head, start, start + C.own, first_dim, tile, DIM)
    else:
        store_rows(tensor, job.batch, job.head, job.start, job.store_high, first_dim, tile, DIM)


@triton.jit
def row_statistics(
    pointer: tl.tensor, batch: tl.tensor, head: tl.tensor, heads: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Where one head starts in a contiguous (batch, heads, length) tensor."""
    return pointer + (batch * heads + head).to(tl.int64) * length


@triton.jit
def load_rows(
    tensor: View,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    first_dim: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    rows = tl.arange(0, ROWS)[:, None]
    dims = first_dim + tl.arange(0, WIDTH)[None, :]
    exists = (rows >= low - start) & (rows < high - start)
    if DIM % WIDTH != 0:
        exists &= dims < DIM
    return tl.load(tile_pointers(tensor, batch, head, start, rows, dims), mask=exists, other=0.0)
