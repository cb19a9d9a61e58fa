"""From tensors to one launch of the decode kernel. A decode step is host-bound: keep this lean."""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from attn_dispatch.backend import Inputs, Outputs, Runner
from attn_dispatch.call import Call
from attn_dispatch.machine import machine_of
from attn_dispatch.options import KVLengths, Paged

from ..triton_common import launch
from ..triton_common.launch import Strided, View
from .arguments import Cache, Options, Variant
from .kernel import decode
from .plan import plan_for

_new = tuple.__new__  # a third of the cost of calling a NamedTuple
_NO_CACHE = Cache()
_NO_OPTIONS = Options()


def runner_for(call: Call, device: torch.device) -> Runner:
    variant, sizes, programs, slots = plan_for(call, machine_of(device))
    run = _launcher(variant, (call.dtype, call.bias_dtype, call.has_starts, call.features))
    grid = (programs, 1, 1)
    is_viewable = call.aligned and all(row < launch.MAX_ROW_STRIDE for _, _, row, _ in call.strides)
    view = _view if is_viewable else _view_or_copy
    rows = (call.batch, call.heads, call.q_len)
    shape, strides = (*rows, call.value_dim), _output_strides(call)
    output_strides = strides[:3]
    scratch_strides = (0, slots * variant.slot_size, 0)
    scratch_size = call.kv_heads * slots * variant.slot_size
    no_scratch = None if slots else _no_scratch(device)
    has_options = bool(call.mask_shape or call.bias_shape or call.has_alibi or call.has_sinks)
    returns_lse, has_cache, float32 = call.return_lse, bool(call.seqlens), torch.float32

    def attend(x: Inputs) -> Outputs:
        query = x[0]
        output = query.new_empty_strided(shape, strides)
        lse = query.new_empty(rows, dtype=float32) if returns_lse else None
        run(
            grid,
            device,
            view(query),
            view(x[1]),
            view(x[2]),
            _new(View, (output, *output_strides)),
            lse,
            no_scratch
            or _new(View, (query.new_empty(scratch_size, dtype=float32), *scratch_strides)),
            _cache(x) if has_cache else _NO_CACHE,
            _options(x) if has_options else _NO_OPTIONS,
            sizes,
        )
        return _new(Outputs, (output, lse, None, ()))

    return attend


@functools.cache
def _launcher(variant: Variant, argument_types: Hashable) -> Callable[..., None]:
    return launch.launcher(decode, variant)


@functools.cache
def _no_scratch(device: torch.device) -> View:
    return View(torch.empty(0, dtype=torch.float32, device=device), 0, 0, 0)


def _output_strides(call: Call) -> tuple[int, int, int, int]:
    """The output is laid out as the query is, so "bshd" callers get a contiguous one."""
    heads, q_len, width = call.heads, call.q_len, call.value_dim
    if q_len > 1 and call.strides and call.strides[0][1] < call.strides[0][2]:
        return heads * q_len * width, width, heads * width, 1
    return heads * q_len * width, q_len * width, width, 1


def _view(tensor: Tensor) -> View:
    batch, head, row, _ = tensor.stride()
    return _new(View, (tensor, batch, head, row))


def _view_or_copy(tensor: Tensor) -> View:
    if not launch.is_viewable(tensor):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return _view(tensor)


def _cache(x: Inputs) -> Cache:
    seqlens = x.seqlens
    if isinstance(seqlens, Paged):
        pages = x.key.shape[0]
        return _new(Cache, (seqlens.lengths, None, seqlens.cu_q, seqlens.block_table, pages))
    assert isinstance(seqlens, KVLengths)
    return _new(Cache, (seqlens.lengths, seqlens.starts, None, None, None))


def _options(x: Inputs) -> Options:
    mask = None if x.mask is None else launch.strided(x.mask)
    bias = None if x.bias is None else launch.strided(x.bias)
    slopes = None
    if x.alibi_slopes is not None:
        batch_stride, head_stride = launch.broadcast_strides(x.alibi_slopes)
        slopes = Strided(x.alibi_slopes, batch_stride, head_stride, 0, 0)
    return _new(Options, (mask, bias, slopes, x.sinks))
