"""Copies of a walked tensor, in a form that is quicker to read again and again."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime import launch
from ..._runtime.launch import View
from ..device.memory import PLANES, load_rows, store_rows
from ..device.products import planes_of
from .tiles import width_of


class _Variant(NamedTuple):
    dim: int
    width: int
    planes: bool
    rows: int = 32
    warps: int = 4
    stages: int = 1


def cut_into_planes(tensor: Tensor) -> Tensor:
    """Bfloat16 (batch, 3 * heads, length, dim), with the planes of each head side by side."""
    batch, heads, length, dim = tensor.shape
    planes = tensor.new_empty((batch, PLANES.value * heads, length, dim), dtype=torch.bfloat16)
    return _copy(tensor, planes, planes=True)


def widened(tensor: Tensor) -> Tensor:
    """With its rows filled up with zeros, to a power of two."""
    wide = tensor.new_empty((*tensor.shape[:3], width_of(tensor.shape[3])))
    return _copy(tensor, wide, planes=False)


def _copy(source: Tensor, target: Tensor, planes: bool) -> Tensor:
    batch, heads, length, dim = source.shape
    variant = _Variant(dim, width_of(dim), planes)
    grid = (batch * heads * -(-length // variant.rows), 1, 1)
    launch.launch(
        _copy_rows, grid, variant, launch.view(source), launch.view(target), heads, length
    )
    return target


@triton.jit
def _copy_rows(
    source: View, target: View, heads: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> None:
    tiles = tl.cdiv(length, C.rows)
    member, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * C.rows
    batch, head = member // heads, member % heads
    rows = load_rows(source, batch, head, start, 0, length, 0, C.rows, C.dim, C.width)
    if C.planes:
        parts = planes_of(rows)
        for index in tl.static_range(PLANES):
            store_rows(target, batch, PLANES * head + index, start, length, 0, parts[index], C.dim)
    else:
        store_rows(target, batch, head, start, length, 0, rows, C.width)
