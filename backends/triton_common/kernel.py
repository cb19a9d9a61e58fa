"""Host code: one of a call's three kernels, and the forms in which it takes tensors."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import torch
import triton
from torch import Tensor

from attn_dispatch.call import Call
from attn_dispatch.machine import Machine

from . import backward, forward, launch
from .arguments import GROUP_ROWS, Problem, Variant, Walk
from .hopper import kernels as hopper
from .launch import Descriptor, View
from .products import cut_into_planes
from .tiles import Tile, width_of

L2_SHARE = 16 << 20  # bytes of walked tensors that the heads which take turns may span
GROUP_REGISTERS = 512  # a multiprocessor's registers, over the threads of one warp group

Role = Literal["forward", "query_grad", "key_grad"]
_FUNCTIONS = {  # portable, and for Hopper
    "forward": (forward.attend, hopper.attend),
    "query_grad": (backward.query_gradient, hopper.query_gradient),
    "key_grad": (backward.key_value_gradients, hopper.key_value_gradients),
}
_counters: dict[tuple[int, int], Tensor] = {}


class Kernel:
    def __init__(self, role: Role, call: Call, machine: Machine, tile: Tile) -> None:
        self.variant = variant = _variant(role, call, machine, tile)
        # Every tile in the band. A route may narrow it.
        self.walk = Walk(_row_tiles(call, variant), _together(call, variant))
        self._call, self._function = call, _FUNCTIONS[role][tile.hopper]
        self._members = call.batch * (call.kv_heads if variant.owns_keys else call.heads)
        self._parts = -(-call.value_dim // variant.value_width)
        if tile.hopper:
            groups = tile.own // GROUP_ROWS + 1
            self._resident = GROUP_REGISTERS // (tile.registers * groups) * machine.multiprocessors
        self._launchers: dict[Hashable, Callable[..., None]] = {}

    def owned(self, tensor: Tensor, width: int) -> View | Descriptor:
        if self.variant.hopper:
            return Descriptor(tensor, tensor.shape, tensor.stride(), [1, 1, GROUP_ROWS, width])
        return launch.view(tensor)

    def walked(self, tensor: Tensor, width: int) -> View | Descriptor:
        variant = self.variant
        if variant.planes:
            tensor = cut_into_planes(tensor)
        if not variant.tma:
            return launch.view(tensor)
        block = [1, 1, variant.step, width]
        if not self._call.seqlens:
            return Descriptor(tensor, tensor.shape, tensor.stride(), block)
        # TMA gives zeros past the last row only, and what lies past a sequence's end may be NaN.
        # An extra dimension slides the tensor along its rows, so that any row can be the last.
        length, row_stride = tensor.shape[2], tensor.stride(2)
        start = _Address(tensor.data_ptr() - length * row_stride * tensor.itemsize, tensor.dtype)
        shape, strides = (length + 1, *tensor.shape), (row_stride, *tensor.stride())
        return Descriptor(start, shape, strides, [1, *block])

    def run(
        self, device: torch.device, problem: Problem, walk: Walk, form: Hashable, *args: Any
    ) -> None:
        """`form` tells apart the types that `args` can have in one call."""
        variant = self.variant
        form = form, walk.flagged_bits is None
        if (run := self._launchers.get(form)) is None:
            run = self._launchers[form] = launch.launcher(self._function, variant)
        jobs = self._members * walk.programs
        if variant.hopper:
            bias = self._bias_tiles(problem.bias.pointer) if variant.bias_tiles else None
            grid = (min(jobs, self._resident), 1, 1)
            run(grid, device, *args, problem, walk, bias, _counter(device))
        else:
            run((jobs, self._parts, 1), device, *args, problem, walk)

    def _bias_tiles(self, bias: Tensor) -> Descriptor:
        step = self.variant.step
        sides = (step, GROUP_ROWS) if self.variant.owns_keys else (GROUP_ROWS, step)
        batch, heads, _, keys = bias.shape
        shape, strides = (batch, heads, self._call.q_len, keys), launch.broadcast_strides(bias)
        return Descriptor(bias, shape, strides, [1, 1, *sides])


def bias_broadcasts(call: Call) -> bool:
    every_row = (call.batch, call.heads, call.q_len)
    return call.bias_shape is not None and call.bias_shape[:3] != every_row


def _variant(role: Role, call: Call, machine: Machine, tile: Tile) -> Variant:
    sm, is_float = machine.sm or 0, call.dtype == torch.float32
    # Three TF32 products recover float32's precision, and still beat plain multiply-adds.
    precision = "ieee" if sm < 80 else "tf32x3" if is_float and not call.allow_tf32 else "tf32"
    bias_rows = call.bias_shape[2] if call.bias_shape else 0
    adds_up = call.bias_grad and bias_broadcasts(call) and not call.deterministic
    return Variant(
        *(tile.own, tile.step, tile.warps, tile.stages, tile.registers),
        tma=tile.hopper or (tile.tma and not call.seqlens),
        owns_keys=role == "key_grad",
        head_dim=call.head_dim,
        value_dim=call.value_dim,
        head_width=width_of(call.head_dim),
        value_width=max(width_of(call.value_dim) // tile.value_parts, 16),
        precision=precision,
        planes=tile.planes,
        fast_tanh=sm >= 75 and not is_float and not triton.knobs.runtime.interpret,
        natural=is_float or call.has_alibi or bias_rows > 0,
        bias_by_key=bias_rows == 1,
        shared_bias_grad=adds_up and role == "query_grad",
        hopper=tile.hopper,
        bias_tiles=tile.hopper and bias_rows > 1,
        own_stages=tile.own_stages,
        held=tile.held,
        alternate=tile.alternate,
    )


def _row_tiles(call: Call, variant: Variant) -> int:
    """How many programs cover the rows of one head."""
    rows = call.kv_len if variant.owns_keys else call.q_len
    if call.seqlens == "packed":
        return rows // variant.own + call.sequences + 2
    return -(-rows // variant.own)


def _together(call: Call, variant: Variant) -> int:
    """How many heads take turns, so that what they walk over stays in the L2 cache."""
    length = call.q_len * call.group if variant.owns_keys else call.kv_len
    footprint = length * (call.head_dim + call.value_dim) * call.dtype.itemsize
    kv_heads = call.batch * call.kv_heads
    sections = -(-kv_heads // max(L2_SHARE // footprint, 1))
    return -(-kv_heads // sections) * (1 if variant.owns_keys else call.group)


class _Address(NamedTuple):
    """All that a descriptor needs of a tensor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _counter(device: torch.device) -> Tensor:
    """A zero that no other running kernel uses. Kernels put it back when they end."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return torch.zeros(1, dtype=torch.int32, device=device)
    key = device.index, launch.current_stream(device.index)
    if (counter := _counters.get(key)) is None:
        counter = _counters[key] = torch.zeros(1, dtype=torch.int32, device=device)
    return counter
