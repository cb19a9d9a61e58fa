"""Host code: allocate the results of a forward or backward pass and launch its kernels."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from attn_dispatch.backend import Gradients, Inputs, Outputs
from attn_dispatch.call import Call
from attn_dispatch.machine import Machine
from attn_dispatch.options import KVLengths, Packed

from ..repairs import round_up
from . import backward, forward, launch
from .arguments import GROUP_ROWS, Dropout, Packing, Problem, Route, Slopes, Splits, Variant, Walk
from .backward import Statistics
from .forward import MergeVariant, Results, merge
from .hopper import kernels as hopper
from .launch import Descriptor, View, view
from .tiles import Tile, Tiles, width_of

L2_SHARE = 16 << 20  # bytes of walked tensors that the heads which take turns may span


class Plan(abc.ABC):
    """The three kernels of one call, with what can be worked out before the tensors arrive."""

    def __init__(self, call: Call, machine: Machine, tiles: Tiles) -> None:
        self.call, self.machine = call, machine
        self.forward_variant = _variant(call, machine, tiles.forward)
        self.query_variant = _variant(call, machine, tiles.query_grad)._replace(
            shared_bias_grad=call.bias_grad and _bias_broadcasts(call) and not call.deterministic
        )
        self.key_variant = _variant(call, machine, tiles.key_grad)._replace(owns_keys=True)
        everything = call.q_len + call.kv_len
        left, right = (everything if side is None else min(side, everything) for side in call.band)
        self.problem = Problem(
            *(call.batch, call.heads, call.group, call.q_len, call.kv_len),
            *(left, right, int(call.align == "bottom_right"), float(call.scale)),
            softcap=float(call.softcap) if call.softcap else None,
            padding_level=call.bias_dtype and _padding_level(call.bias_dtype),
        )

    @abc.abstractmethod
    def routes(self, inputs: Inputs, variants: Sequence[Variant]) -> list[Route]:
        """The tiles that each of these kernels visits. The bias is viewable and padded."""

    def row_tiles(self, variant: Variant) -> int:
        """How many programs cover the rows of one head."""
        call = self.call
        rows = call.kv_len if variant.owns_keys else call.q_len
        if call.seqlens == "packed":
            return rows // variant.own + call.sequences + 2
        return -(-rows // variant.own)

    def together(self, variant: Variant) -> int:
        """How many heads take turns, so that what they walk over stays in the L2 cache."""
        call = self.call
        length = call.q_len * call.group if variant.owns_keys else call.kv_len
        footprint = length * (call.head_dim + call.value_dim) * call.dtype.itemsize
        kv_heads = call.batch * call.kv_heads
        sections = -(-kv_heads // max(L2_SHARE // footprint, 1))
        return -(-kv_heads // sections) * (1 if variant.owns_keys else call.group)

    def forward(self, inputs: Inputs) -> Outputs:
        call, variant = self.call, self.forward_variant
        x = _readable_inputs(call, inputs, variant.tma)
        device = x.query.device
        ((walk, splits),) = self.routes(x, (variant,))
        # Drawn on the device, so that a captured graph gets a new seed at each replay.
        seed = torch.randint(2**62, (1,), device=device) if call.dropout_p else None
        out = _empty_like(x.query, call.value_dim)
        lse = None
        if call.training or call.return_lse:
            lse = torch.empty(out.shape[:3], dtype=torch.float32, device=device)
        results = _results(out, splits, variant, lse, x.sinks, weighted=True)
        self._launch(
            *(hopper.attend if variant.hopper else forward.attend, variant, walk, device),
            _owned(x.query, variant, variant.head_width),
            self._walked(x.key, variant, variant.head_width),
            self._walked(x.value, variant, variant.value_width),
            *(results, self._problem(x, seed)),
        )
        _merge(results, splits, variant)
        return Outputs(out, lse, None, () if seed is None else (seed,))

    def backward(self, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        call, for_queries, for_keys = self.call, self.query_variant, self.key_variant
        tma = for_queries.tma or for_keys.tma
        x = _readable_inputs(call, inputs, tma)
        out, out_grad = _readable(outputs.output, False), _readable(grads.output, tma)
        device = out.device
        problem = self._problem(x, outputs.saved[0] if call.dropout_p else None)
        by_query, by_key = self.routes(x, (for_queries, for_keys))
        assert outputs.lse is not None
        lse = outputs.lse.contiguous()
        lse_grad = None if grads.lse is None else grads.lse.contiguous()
        prepared = lse.new_empty((call.batch, call.heads, 2, round_up(call.q_len, 4)))
        statistics = Statistics(lse, lse_grad, view(prepared))

        dq = _empty_like(x.query, call.head_dim)
        dq_results = _results(dq, by_query.splits, for_queries)
        bias_grad = _zero_bias_grad(call, device) if call.bias_grad else None
        variant = for_queries
        self._launch(
            (hopper if variant.hopper else backward).query_gradient,
            *(variant, by_query.walk, device, _owned(x.query, variant, variant.head_width)),
            self._walked(x.key, variant, variant.head_width),
            self._walked(x.value, variant, variant.value_width),
            _owned(out, variant, variant.value_width),
            _owned(out_grad, variant, variant.value_width),
            *(statistics, dq_results, _broadcast_view(bias_grad), problem),
        )

        dk, dv = _empty_like(x.key, call.head_dim), _empty_like(x.value, call.value_dim)
        dk_results, dv_results = (_results(grad, by_key.splits, for_keys) for grad in (dk, dv))
        variant = for_keys
        self._launch(
            (hopper if variant.hopper else backward).key_value_gradients,
            *(variant, by_key.walk, device, self._walked(x.query, variant, variant.head_width)),
            _owned(x.key, variant, variant.head_width),
            _owned(x.value, variant, variant.value_width),
            self._walked(out_grad, variant, variant.value_width),
            *(statistics, dk_results, dv_results, problem),
        )
        _merge(dq_results, by_query.splits, for_queries)
        _merge(dk_results, by_key.splits, for_keys)
        _merge(dv_results, by_key.splits, for_keys)

        if bias_grad is not None and inputs.bias is not None:
            bias = inputs.bias
            bias_grad = bias_grad[..., : call.kv_len].sum_to_size(bias.shape).to(bias.dtype)
        sinks_grad = None
        if call.sinks_grad and x.sinks is not None:
            sinks_grad = _sinks_grad(x.sinks, lse, delta=prepared[:, :, 1, : call.q_len])
        return Gradients(dq, dk, dv, bias_grad, sinks_grad)

    def _launch(
        self, kernel: Any, variant: Variant, walk: Walk, device: torch.device, *args: Any
    ) -> None:
        call = self.call
        jobs = call.batch * (call.kv_heads if variant.owns_keys else call.heads) * walk.programs
        if variant.hopper:
            resident = 512 // (variant.registers * (variant.own // GROUP_ROWS + 1))
            grid = (min(jobs, resident * self.machine.multiprocessors), 1, 1)
            tiles = None
            if variant.bias_tiles:
                sides = (
                    (variant.step, GROUP_ROWS) if variant.owns_keys else (GROUP_ROWS, variant.step)
                )
                bias = args[-1].bias.pointer.expand(-1, -1, call.q_len, -1)
                tiles = Descriptor(bias, bias.shape, bias.stride(), [1, 1, *sides])
            launch.launch(kernel, grid, device, variant, *args, walk, tiles, _counter(device))
        else:
            grid = (jobs, -(-call.value_dim // variant.value_width), 1)
            launch.launch(kernel, grid, device, variant, *args, walk)

    def _walked(self, tensor: Tensor, variant: Variant, width: int) -> View | Descriptor:
        if not variant.tma:
            return view(tensor)
        block = [1, 1, variant.step, width]
        if not self.call.seqlens:
            return Descriptor(tensor, tensor.shape, tensor.stride(), block)
        # TMA gives zeros past the last row only, and what lies past a sequence's end may be NaN.
        # An extra dimension slides the tensor along its rows, so that any row can be the last.
        length, row_stride = tensor.shape[2], tensor.stride(2)
        start = _Address(tensor.data_ptr() - length * row_stride * tensor.itemsize, tensor.dtype)
        shape, strides = (length + 1, *tensor.shape), (row_stride, *tensor.stride())
        return Descriptor(start, shape, strides, [1, *block])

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


def _variant(call: Call, machine: Machine, tile: Tile) -> Variant:
    sm, is_float = machine.sm or 0, call.dtype == torch.float32
    # Three TF32 products recover float32's precision, and still beat plain multiply-adds.
    precision = "ieee" if sm < 80 else "tf32x3" if is_float and not call.allow_tf32 else "tf32"
    bias_rows = call.bias_shape[2] if call.bias_shape else 0
    return Variant(
        *(tile.own, tile.step, tile.warps, tile.stages, tile.registers),
        # TMA stops at the tensor's end only, and what lies past a sequence's may be NaN.
        tma=tile.hopper or (tile.tma and call.aligned and not call.seqlens),
        owns_keys=False,
        head_dim=call.head_dim,
        value_dim=call.value_dim,
        head_width=width_of(call.head_dim),
        value_width=max(width_of(call.value_dim) // tile.value_parts, 16),
        precision=precision,
        fast_tanh=sm >= 75 and not is_float and not triton.knobs.runtime.interpret,
        natural=is_float or call.has_alibi or call.bias_shape is not None,
        bias_by_key=bias_rows == 1,
        shared_bias_grad=False,
        hopper=tile.hopper,
        bias_tiles=tile.hopper and bias_rows > 1,
        own_stages=tile.own_stages,
        held=tile.held,
        alternate=tile.alternate,
    )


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


def _owned(tensor: Tensor, variant: Variant, width: int) -> View | Descriptor:
    if variant.hopper:
        return Descriptor(tensor, tensor.shape, tensor.stride(), [1, 1, GROUP_ROWS, width])
    return view(tensor)


class _Address(NamedTuple):
    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


_counters: dict[tuple[int, int], Tensor] = {}


def _counter(device: torch.device) -> Tensor:
    """A zero that no other running kernel uses. Kernels put it back when they end."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return torch.zeros(1, dtype=torch.int32, device=device)
    key = device.index, torch.cuda.current_stream(device).cuda_stream
    if (counter := _counters.get(key)) is None:
        counter = _counters[key] = torch.zeros(1, dtype=torch.int32, device=device)
    return counter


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


def _bias_broadcasts(call: Call) -> bool:
    return call.bias_shape is not None and call.bias_shape[:3] != (
        call.batch,
        call.heads,
        call.q_len,
    )


def _zero_bias_grad(call: Call, device: torch.device) -> Tensor:
    """Atomic adds fill a broadcast bias's gradient. Determinism takes every score's, to sum."""
    assert call.bias_shape is not None
    rows = (call.batch, call.heads, call.q_len) if call.deterministic else call.bias_shape[:3]
    is_summed = _bias_broadcasts(call) or call.bias_shape[3] != call.kv_len
    dtype = torch.float32 if is_summed else call.bias_dtype
    return torch.zeros(*rows, round_up(call.kv_len, 8), dtype=dtype, device=device)


def _sinks_grad(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    # A sink is one more score, whose value is zero. A sink of -inf in an empty row gives NaN.
    shares = (sinks[:, None] - lse).exp_().nan_to_num_(0.0)
    grad: Tensor = shares.mul_(delta).sum((0, 2)).neg_()
    return grad
