"""Fill a new tensor with zeros, or with the first keys of another's rows. Parts of a body."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._runtime import launch
from .._runtime.launch import Strided


class _Variant(NamedTuple):
    rows: int = 16
    columns: int = 128
    warps: int = 4
    stages: int = 1


def zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    target = like.new_empty(shape, dtype=dtype)
    if target.numel():
        fill(target.view(1, 1, -1, shape[-1] if shape else 1), None, 0)
    return target


def fill(target: Tensor, source: Tensor | None, keys: int) -> Tensor:
    """Copy so many keys of each row into a contiguous tensor, and write zeros after them."""
    batch, heads, queries, width = target.shape
    variant = _Variant()
    tiles = batch * heads * -(-queries // variant.rows) * -(-width // variant.columns)
    launch.launch(
        *(_fill_tile, (tiles, 1, 1), variant, target),
        *(None if source is None else launch.strided(source), heads, queries, keys, width),
    )
    return target


@triton.jit
def _fill_tile(
    target: tl.tensor,
    source: Strided,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
) -> None:
    across, down = tl.cdiv(width, C.columns), tl.cdiv(queries, C.rows)
    band = tl.program_id(0) // across
    member = band // down
    rows = band % down * C.rows + tl.arange(0, C.rows)[:, None]
    columns = tl.program_id(0) % across * C.columns + tl.arange(0, C.columns)[None, :]
    tile = tl.zeros([C.rows, C.columns], target.dtype.element_ty)
    if source is not None:
        corner = member // heads * source.batch_stride + member % heads * source.head_stride
        pointers = source.pointer + corner + rows * source.row_stride
        exists = (rows < queries) & (columns < keys)
        tile = tl.load(pointers + columns * source.column_stride, exists, 0.0).to(tile.dtype)
    starts = target + (member.to(tl.int64) * queries + rows) * width
    tl.store(starts + columns, tile, (rows < queries) & (columns < width))
