"""A bias in the form that the kernels read, and the room for its gradient. Parts of a body."""

import torch
from torch import Tensor

from attn_dispatch.contract.call import Call

from ..._runtime import launch
from ..._shared.repairs import round_up
from ..fill import fill, zeros
from .kernel import bias_broadcasts
from .readable import unexpanded


def padded(bias: Tensor, keys: int) -> Tensor:
    """Viewable, at most float32, and with its keys filled up to a multiple of 8."""
    bias = unexpanded(bias)
    dtype = torch.float32 if bias.dtype == torch.float64 else bias.dtype
    width = round_up(keys, 8)
    if dtype == bias.dtype and bias.shape[3] == keys == width and launch.is_viewable(bias):
        return bias
    return fill(bias.new_empty((*bias.shape[:3], width), dtype=dtype), bias, keys)


def zero_gradient(call: Call, like: Tensor) -> Tensor:
    """Atomic adds fill a broadcast bias's gradient. Determinism takes every score's, to sum."""
    assert call.bias_shape is not None and call.bias_dtype is not None
    rows = (call.batch, call.heads, call.q_len) if call.deterministic else call.bias_shape[:3]
    is_summed = bias_broadcasts(call) or call.bias_shape[3] != call.kv_len
    dtype = torch.float32 if is_summed else call.bias_dtype
    return zeros(like, (*rows, round_up(call.kv_len, 8)), dtype)


def rounded_gradient(call: Call, gradient: Tensor) -> Tensor:
    """In the bias's dtype, unless a sum over some dimension has yet to be taken."""
    shape = (*gradient.shape[:3], call.kv_len)
    if gradient.dtype == call.bias_dtype or shape != call.bias_shape:
        return gradient
    return fill(gradient.new_empty(shape, dtype=call.bias_dtype), gradient, call.kv_len)


def summed_gradient(call: Call, gradient: Tensor) -> Tensor:
    """What `rounded_gradient` left to do. This one is not part of a body."""
    assert call.bias_shape is not None
    if gradient.shape == call.bias_shape:
        return gradient
    return gradient[..., : call.kv_len].sum_to_size(call.bias_shape).to(call.bias_dtype)
