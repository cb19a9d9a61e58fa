"""Host code: allocate the results of a forward or backward pass and launch its kernels."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backend import Gradients, Inputs, Outputs
from attn_dispatch.call import Call
from attn_dispatch.machine import Machine
from attn_dispatch.options import KVLengths, Packed

from ..repairs import round_up
from . import launch
from .arguments import Dropout, Packing, Problem, Route, Slopes, Splits, Variant
from .backward import Statistics
from .forward import MergeVariant, Results, merge
from .kernel import Kernel, bias_broadcasts
from .launch import View, view
from .tiles import Tiles, width_of


class Plan(abc.ABC):
    """The three kernels of one call, with what can be worked out before the tensors arrive."""

    def __init__(self, call: Call, machine: Machine, tiles: Tiles) -> None:
        self.call, self._machine, self._tiles = call, machine, tiles
        self._forward = Kernel("forward", call, machine, tiles.forward)
        everything = call.q_len + call.kv_len
        left, right = (everything if side is None else min(side, everything) for side in call.band)
        self.problem = Problem(
            *(call.batch, call.heads, call.group, call.q_len, call.kv_len),
            *(left, right, int(call.align == "bottom_right"), float(call.scale)),
            softcap=float(call.softcap) if call.softcap else None,
            padding_level=call.bias_dtype and _padding_level(call.bias_dtype),
        )

    @abc.abstractmethod
    def routes(self, inputs: Inputs, kernels: Sequence[Kernel]) -> list[Route]:
        """The tiles that each of these kernels visits. The bias is viewable and padded."""

    @functools.cached_property
    def _backward(self) -> tuple[Kernel, Kernel]:
        return (
            Kernel("query_grad", self.call, self._machine, self._tiles.query_grad),
            Kernel("key_grad", self.call, self._machine, self._tiles.key_grad),
        )

    def forward(self, inputs: Inputs) -> Outputs:
        call, kernel = self.call, self._forward
        variant = kernel.variant
        x = _readable_inputs(call, inputs, variant.tma)
        device = x.query.device
        ((walk, splits),) = self.routes(x, (kernel,))
        # Drawn on the device, so that a captured graph gets a new seed at each replay.
        seed = torch.randint(2**62, (1,), device=device) if call.dropout_p else None
        out = _empty_like(x.query, call.value_dim)
        lse = None
        if call.training or call.return_lse:
            lse = out.new_empty((call.batch, call.heads, call.q_len), dtype=torch.float32)
        results = _results(out, splits, variant, lse, x.sinks, weighted=True)
        kernel.run(
            *(device, self._problem(x, seed), walk, splits is None),
            kernel.owned(x.query, variant.head_width),
            kernel.walked(x.key, variant.head_width),
            kernel.walked(x.value, variant.value_width),
            results,
        )
        _merge(results, splits, variant)
        return Outputs(out, lse, None, () if seed is None else (seed,))

    def backward(self, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        call, (for_queries, for_keys) = self.call, self._backward
        tma = for_queries.variant.tma or for_keys.variant.tma
        head_width, value_width = for_keys.variant.head_width, for_keys.variant.value_width
        x = _readable_inputs(call, inputs, tma)
        out, out_grad = _readable(outputs.output, tma), _readable(grads.output, tma)
        device = out.device
        problem = self._problem(x, outputs.saved[0] if call.dropout_p else None)
        by_query, by_key = self.routes(x, self._backward)
        assert outputs.lse is not None
        lse = outputs.lse.contiguous()
        lse_grad = None if grads.lse is None else grads.lse.contiguous()
        prepared = lse.new_empty((call.batch, call.heads, 2, round_up(call.q_len, 4)))
        statistics = Statistics(lse, lse_grad, view(prepared))

        dq = _empty_like(x.query, call.head_dim)
        dq_results = _results(dq, by_query.splits, for_queries.variant)
        bias_grad = _zero_bias_grad(call, device) if call.bias_grad else None
        for_queries.run(
            *(device, problem, by_query.walk, (by_query.splits is None, lse_grad is None)),
            for_queries.owned(x.query, head_width),
            for_queries.walked(x.key, head_width),
            for_queries.walked(x.value, value_width),
            for_queries.owned(out, value_width),
            for_queries.owned(out_grad, value_width),
            *(statistics, dq_results, _broadcast_view(bias_grad)),
        )

        dk, dv = _empty_like(x.key, call.head_dim), _empty_like(x.value, call.value_dim)
        dk_results = _results(dk, by_key.splits, for_keys.variant)
        dv_results = _results(dv, by_key.splits, for_keys.variant)
        for_keys.run(
            *(device, problem, by_key.walk, by_key.splits is None),
            for_keys.walked(x.query, head_width),
            for_keys.owned(x.key, head_width),
            for_keys.owned(x.value, value_width),
            for_keys.walked(out_grad, value_width),
            *(statistics.prepared, dk_results, dv_results),
        )
        _merge(dq_results, by_query.splits, for_queries.variant)
        _merge(dk_results, by_key.splits, for_keys.variant)
        _merge(dv_results, by_key.splits, for_keys.variant)

        if bias_grad is not None and inputs.bias is not None:
            bias = inputs.bias
            bias_grad = bias_grad[..., : call.kv_len].sum_to_size(bias.shape).to(bias.dtype)
        sinks_grad = None
        if call.sinks_grad and x.sinks is not None:
            sinks_grad = _sinks_grad(x.sinks, lse, delta=prepared[:, :, 1, : call.q_len])
        return Gradients(dq, dk, dv, bias_grad, sinks_grad)

    def _problem(self, x: Inputs, seed: Tensor | None) -> Problem:
        given: dict[str, Any] = {}
        if x.bias is not None:
            given["bias"] = _broadcast_view(x.bias)
        if (slopes := x.alibi_slopes) is not None:
            given["slopes"] = Slopes(slopes, slopes.shape[1] if slopes.shape[0] > 1 else 0)
        if seed is not None:
            share = self.call.dropout_p
            boost = 1 / (1 - share) if share < 1 else 0.0
            given["dropout"] = Dropout(seed, min(round(share * 2**31), 2**31 - 1), boost)
        if isinstance(x.seqlens, Packed):
            given["packing"] = Packing(x.seqlens.cu_q, x.seqlens.cu_k, self.call.sequences)
        elif isinstance(x.seqlens, KVLengths):
            given |= {"lengths": x.seqlens.lengths, "starts": x.seqlens.starts}
        return self.problem._replace(**given) if given else self.problem


def _padding_level(dtype: torch.dtype) -> float:
    """The lowest bias, and a margin for the score that is added to it."""
    return max(torch.finfo(dtype).min, torch.finfo(torch.bfloat16).min) + 256.0


def _readable(tensor: Tensor, tma: bool) -> Tensor:
    if launch.is_viewable(tensor) and not (tma and 0 in tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _readable_inputs(call: Call, x: Inputs, tma: bool) -> Inputs:
    bias = x.bias
    if bias is not None:
        bias = unexpanded(bias)
        if bias.dtype == torch.float64:
            bias = bias.float()
        if call.kv_len % 8 or bias.shape[3] != call.kv_len or not launch.is_viewable(bias):
            padded = bias.new_zeros(*bias.shape[:3], round_up(call.kv_len, 8))
            padded[..., : call.kv_len] = bias
            bias = padded
    query, key, value = _readable(x.query, tma), _readable(x.key, tma), _readable(x.value, tma)
    return Inputs(query, key, value, x.mask, bias, *x[5:])


def unexpanded(tensor: Tensor) -> Tensor:
    """The tensor with 1 in each dimension along which it was expanded."""
    if 0 not in (strides := tensor.stride()):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def _broadcast_view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else View(tensor, *launch.broadcast_strides(tensor)[:3])


def _empty_like(tensor: Tensor, dim: int) -> Tensor:
    """A dense tensor whose heads and rows lie in the same order as this one's."""
    batch, heads, length, _ = tensor.shape
    rows_outside = 0 < tensor.stride(1) < tensor.stride(2) and heads * dim < launch.MAX_ROW_STRIDE
    inner = (dim, heads * dim) if rows_outside else (length * dim, dim)
    return tensor.new_empty_strided((batch, heads, length, dim), (heads * length * dim, *inner, 1))


def _results(
    whole: Tensor,
    splits: Splits | None,
    variant: Variant,
    lse: Tensor | None = None,
    sinks: Tensor | None = None,
    weighted: bool = False,
) -> Results:
    if splits is None:
        return Results(view(whole), lse=lse, sinks=sinks)
    rows = (*whole.shape[:2], splits.slots * variant.own)
    partial = whole.new_empty((*rows, whole.shape[3]), dtype=torch.float32)
    partial_lse = partial.new_empty(rows) if weighted else None
    return Results(view(whole), view(partial), lse, partial_lse, rows[2], sinks)


def _merge(results: Results, splits: Splits | None, variant: Variant) -> None:
    if splits is None:
        return
    whole = results.whole.pointer
    batch, heads, length, dim = whole.shape
    merging = MergeVariant(variant.own, dim, width_of(dim))
    grid = (batch * heads * splits.count, variant.own // merging.rows, 1)
    launch.launch(merge, grid, whole.device, merging, results, splits, heads, length)


def _zero_bias_grad(call: Call, device: torch.device) -> Tensor:
    """Atomic adds fill a broadcast bias's gradient. Determinism takes every score's, to sum."""
    assert call.bias_shape is not None
    rows = (call.batch, call.heads, call.q_len) if call.deterministic else call.bias_shape[:3]
    is_summed = bias_broadcasts(call) or call.bias_shape[3] != call.kv_len
    dtype = torch.float32 if is_summed else call.bias_dtype
    return torch.zeros(*rows, round_up(call.kv_len, 8), dtype=dtype, device=device)


def _sinks_grad(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    # A sink is one more score, whose value is zero. A sink of -inf in an empty row gives NaN.
    shares = (sinks[:, None] - lse).exp_().nan_to_num_(0.0)
    grad: Tensor = shares.mul_(delta).sum((0, 2)).neg_()
    return grad
