"""The tensors of a pass, and copies of those that the kernels cannot read where they lie."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.call import Call

from ..repairs import round_up
from .launch import is_viewable


class Operands(NamedTuple):
    """Each is a tensor, or None where the call has none. Those after `seed` are for backward."""

    query: Any
    key: Any
    value: Any
    mask: Any
    bias: Any
    slopes: Any
    sinks: Any
    first_seqlens: Any  # cu_q and cu_k, or lengths and starts
    second_seqlens: Any
    seed: Any
    out: Any = None
    lse: Any = None
    out_grad: Any = None
    lse_grad: Any = None
    bias_grad: Any = None


def readable(call: Call, x: Operands) -> Operands:
    """Rows are viewable, statistics are contiguous, and the bias's keys are padded to eights."""
    rows = {name: _rows(getattr(x, name)) for name in ("query", "key", "value", "out", "out_grad")}
    lse, lse_grad = (None if each is None else each.contiguous() for each in (x.lse, x.lse_grad))
    bias = None if x.bias is None else _bias(x.bias, call.kv_len)
    return x._replace(**rows, bias=bias, lse=lse, lse_grad=lse_grad)


def _rows(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (is_viewable(tensor) and 0 not in tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _bias(bias: Tensor, keys: int) -> Tensor:
    bias = unexpanded(bias)
    if bias.dtype == torch.float64:
        bias = bias.float()
    if keys % 8 == 0 and bias.shape[3] == keys and is_viewable(bias):
        return bias
    padded = bias.new_empty(*bias.shape[:3], round_up(keys, 8))
    padded[..., :keys], padded[..., keys:] = bias, 0
    return padded


def unexpanded(tensor: Tensor) -> Tensor:
    """The tensor with 1 in each dimension along which it was expanded."""
    if 0 not in (strides := tensor.stride()):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]
