"""Host code: one of a call's three kernels, and the forms in which it takes tensors."""

from typing import Any, Literal

import torch
import triton
from torch import Tensor

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

from ..._runtime import launch, replay
from ..._runtime.driver import Grid
from ..._runtime.launch import Descriptor, View
from ..arguments import GROUP_ROWS, Problem, Variant, Walk
from ..device import backward, forward
from .copies import cut_into_planes, widened
from .tiles import Tile, columns_of, width_of

# Bytes of walked tensors that the heads which take turns may span. Small tiles live off L2.
L2_SHARE, SMALL_TILES_L2_SHARE = 16 << 20, 4 << 20
REREADING_ROWS = 512  # from here a copy of a walked tensor is repaid
GROUP_REGISTERS = 512  # a multiprocessor's registers, over the threads of one warp group
PROGRAM_RESERVE = 1024  # bytes of shared memory that the driver keeps for each program
WAVES = 2  # of programs among the heads that take turns, so that short rows fill in after long ones
FUNCTION_WAVES = 4

Role = Literal["forward", "query_grad", "key_grad"]
_FUNCTIONS = {
    "forward": forward.attend,
    "query_grad": backward.query_gradient,
    "key_grad": backward.key_value_gradients,
}


class Kernel:
    def __init__(self, role: Role, call: Call, machine: Machine, tile: Tile, **mods: Any) -> None:
        self.variant = variant = _variant(role, call, machine, tile)._replace(**mods)
        self._call, self._machine = call, machine
        self._function = _FUNCTIONS[role]
        self._members = call.batch * (call.kv_heads if variant.owns_keys else call.heads)
        # TMA is half as fast on rows that it must fill up. Taller tiles load few enough of them.
        rereads = min(call.max_q or call.q_len, call.kv_len) >= REREADING_ROWS
        self._widens = rereads and tile.hopper and tile.own == GROUP_ROWS
        # Every tile in the band. A route may narrow it.
        self.walk = Walk(
            row_tiles(call, tile.own, variant.owns_keys), _together(call, machine, variant)
        )

    def owned(self, tensor: Tensor, width: int) -> View | Descriptor:
        if self.variant.hopper:
            return Descriptor(tensor, tensor.shape, tensor.stride(), [1, 1, GROUP_ROWS, width])
        return launch.view(tensor)

    def read_once(self, tensor: Tensor, width: int) -> View | Descriptor:
        return launch.view(tensor) if self.variant.lean else self.owned(tensor, width)

    def walked(self, tensor: Tensor, width: int) -> View | Descriptor:
        variant = self.variant
        if variant.planes:
            tensor = cut_into_planes(tensor)
        elif self._widens and tensor.shape[3] < width <= 64:
            tensor = widened(tensor)
        if not variant.tma:
            return launch.view(tensor)
        return self._bounded(tensor, variant.step, width)

    def _bounded(self, tensor: Tensor, rows: int, width: int) -> Descriptor:
        return launch.tiles_of(tensor, rows, width, is_ragged=bool(self._call.seqlens))

    def run(self, problem: Problem, walk: Walk, written: Tensor | None, *args: Any) -> None:
        """`args` are the kernel's own parameters, and `written` what TMA may write."""
        variant, jobs = self.variant, self._members * walk.programs
        if not variant.hopper:
            parts = -(-self._call.value_dim // variant.value_width)
            launch.launch(self._function, (jobs, parts, 1), variant, *args, problem, walk)
            return

        def grid(shared_bytes: int) -> Grid:
            machine, groups = self._machine, variant.own // GROUP_ROWS + 1
            residents = min(
                GROUP_REGISTERS // (variant.registers * groups),
                (machine.shared_memory + PROGRAM_RESERVE) // (shared_bytes + PROGRAM_RESERVE),
            )
            return min(jobs, residents * machine.multiprocessors), 1, 1

        added = problem.bias if variant.bias_tiles else None
        bias = None if added is None else self._bias_tiles(added.pointer)
        args += (self._target(written),)
        module = "..hopper.forward" if self._function is forward.attend else "..hopper.backward"
        function = launch.gluon_kernel(self._function.__name__, module, __package__)
        each = [variant]
        if variant.lean and variant.owns_keys:
            values = variant._replace(only="values", second_stages=variant.stages)
            each = [variant._replace(only="keys"), values]
        for variant in each:
            launch.launch(function, grid, variant, *args, problem, walk, bias, replay.ZERO)

    def sweep(self, function: Any, problem: Problem, *args: Any) -> None:
        """Run a portable kernel that visits each row once, and walks nowhere."""
        walk = self.walk._replace(together=1)
        grid = (self._members * walk.programs, 1, 1)
        launch.launch(function, grid, self.variant, *args, problem, walk)

    def _target(self, written: Tensor | None) -> Descriptor | None:
        variant = self.variant
        if written is None or not (variant.tma_store or variant.adds_queries):
            return None
        sharing = variant.own // GROUP_ROWS if variant.adds_queries else 1
        return self._bounded(written, GROUP_ROWS, width_of(written.shape[3]) // sharing)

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
        value_dim=call.value_dim // (tile.value_parts if tile.hopper else 1),
        head_width=width_of(call.head_dim),
        value_width=max(width_of(call.value_dim) // tile.value_parts, 16),
        precision=precision,
        planes=tile.planes,
        fast_tanh=sm >= 75 and not is_float and not triton.knobs.runtime.interpret,
        natural=is_float or call.has_alibi or bias_rows > 0 or bool(call.score_mod),
        bias_by_key=bias_rows == 1,
        shared_bias_grad=adds_up and role == "query_grad",
        shares_walks=role == "key_grad" and not call.block,  # a layout has its `Splits`
        hopper=tile.hopper,
        bias_tiles=tile.hopper and bias_rows > 1,
        own_stages=tile.own_stages,
        tma_store=tile.tma_store,
        lagging=tile.lagging,
        second_stages=tile.second_stages or tile.stages,
        lean=tile.lean,
        head_columns=columns_of(call.head_dim),
        value_columns=columns_of(call.value_dim // tile.value_parts),
        adds_queries=tile.adds_queries,
    )


def row_tiles(call: Call, own: int, owns_keys: bool) -> int:
    """How many programs cover the rows of one head."""
    rows = call.kv_len if owns_keys else call.q_len
    if call.seqlens == "packed":
        return rows // own + call.sequences + 2
    return -(-rows // own)


def _together(call: Call, machine: Machine, variant: Variant) -> int:
    """How many heads take turns: so few that what they walk over stays in the L2 cache."""
    length = call.q_len * call.group if variant.owns_keys else call.kv_len
    footprint = length * (call.head_dim + call.value_dim) * call.dtype.itemsize
    kv_heads, group = call.batch * call.kv_heads, 1 if variant.owns_keys else call.group
    share = SMALL_TILES_L2_SHARE if variant.own <= 16 else L2_SHARE
    sections = -(-kv_heads // max(share // footprint, 1))
    # A function may leave all the work to some of the rows.
    if waves := FUNCTION_WAVES if call.mask_mod else WAVES * (call.is_causal and not call.window):
        rows = kv_heads * group * row_tiles(call, variant.own, variant.owns_keys) * variant.own
        sections = min(sections, max(rows // (waves * 128 * machine.multiprocessors), 1))
    return -(-kv_heads // sections) * group
