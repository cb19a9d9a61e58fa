"""A bias in the form that the kernels read, and the room for its gradient. Parts of a body."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.contract.call import Call

from ..._runtime import launch
from ..._runtime.launch import Strided
from ..._shared.repairs import round_up
from .kernel import bias_broadcasts
from .readable import unexpanded


class _Variant(NamedTuple):
    rows: int = 16
    columns: int = 128
    warps: int = 4
    stages: int = 1


def padded(bias: Tensor, keys: int) -> Tensor:
    """Viewable, at most float32, and with its keys filled up to a multiple of 8."""
    bias = unexpanded(bias)
    dtype = torch.float32 if bias.dtype == torch.float64 else bias.dtype
    width = round_up(keys, 8)
    if dtype == bias.dtype and bias.shape[3] == keys == width and launch.is_viewable(bias):
        return bias
    return _fill(bias.new_empty((*bias.shape[:3], width), dtype=dtype), bias, keys)


def zero_gradient(call: Call, like: Tensor) -> Tensor:
    """Atomic adds fill a broadcast bias's gradient. Determinism takes every score's, to sum."""
    assert call.bias_shape is not None
    rows = (call.batch, call.heads, call.q_len) if call.deterministic else call.bias_shape[:3]
    is_summed = bias_broadcasts(call) or call.bias_shape[3] != call.kv_len
    dtype = torch.float32 if is_summed else call.bias_dtype
    return _fill(like.new_empty((*rows, round_up(call.kv_len, 8)), dtype=dtype), None, 0)


def rounded_gradient(call: Call, gradient: Tensor) -> Tensor:
    """In the bias's dtype, unless a sum over some dimension has yet to be taken."""
    shape = (*gradient.shape[:3], call.kv_len)
    if gradient.dtype == call.bias_dtype or shape != call.bias_shape:
        return gradient
    return _fill(gradient.new_empty(shape, dtype=call.bias_dtype), gradient, call.kv_len)


def summed_gradient(call: Call, gradient: Tensor) -> Tensor:
    """What `rounded_gradient` left to do. This one is not part of a body."""
    assert call.bias_shape is not None
    if gradient.shape == call.bias_shape:
        return gradient
    return gradient[..., : call.kv_len].sum_to_size(call.bias_shape).to(call.bias_dtype)


def _fill(target: Tensor, source: Tensor | None, keys: int) -> Tensor:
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
