"""The launches of csrc/: one scan, and the two small kernels around it."""

import enum
import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.call import Call, dtype_name
from attn_dispatch.machine import Machine
from attn_dispatch.options import LinearState

from . import driver
from .compiler import Kernel
from .tiling import Tiling, ceil_div, split_for, tiling_for

Pass = enum.Enum("Pass", "FORWARD DQ DK DV")
Map = enum.Enum("Map", "NONE ELU RELU")
Dtype = enum.Enum("Dtype", "FLOAT16 BFLOAT16 FLOAT32")

# The `Arguments` of each kernel.
ARGUMENTS = struct.Struct("32q5q6if4x")
OFFSET_ARGUMENTS = struct.Struct("12q3i4x")
PREFIX_ARGUMENTS = struct.Struct("q3i4x")

SMALL_BLOCK = 256  # the threads, and the rows or entries, of a block of the small kernels
PREFIX = Kernel("prefix", (("threads", SMALL_BLOCK),), SMALL_BLOCK)

Rows = tuple[int, int, int, int]  # an address, and the bytes between batches, heads and tokens
NO_ROWS: Rows = (0, 0, 0, 0)


def rows(x: Tensor) -> Rows:
    size, strides = x.element_size(), x.stride()
    return x.data_ptr(), strides[0] * size, strides[1] * size, strides[2] * size


def vector_width(width: int, itemsize: int, places: tuple[int, ...]) -> int:
    """The most elements that one load can take, given every address and stride involved."""
    bits = 16 | width * itemsize
    for place in places:
        bits |= place
    return (bits & -bits) // itemsize


class Operands(NamedTuple):
    """The first fields of `Arguments` in csrc/layout.cuh."""

    a: Rows
    b: Rows
    c: Rows
    out: Rows
    gate: Rows
    weight: Rows
    offset: Rows
    keep: Rows


class Scan:
    """One pass of one call, planned for a machine."""

    def __init__(self, which: Pass, call: Call, machine: Machine) -> None:
        self.which, self.call = which, call
        reverse = which in (Pass.DK, Pass.DV)
        dims = call.head_dim, call.value_dim
        self.inner, self.outer = dims[::-1] if which in (Pass.DQ, Pass.DK) else dims
        self.heads = call.kv_heads if reverse else call.heads
        positions = call.q_len * (call.group if reverse else 1)
        self.itemsize = call.dtype.itemsize
        self.tiling = tiling_for(self.inner, self.outer, self.itemsize, positions, machine)
        self.blocks_per_head = call.batch * ceil_div(self.outer, self.tiling.columns)
        self.split = split_for(positions, self.blocks_per_head * self.heads, machine)
        self._loaded: dict[tuple[object, ...], driver.Launch] = {}

    def kernel(self, sums_only: bool, inner_vector: int, outer_vector: int) -> Kernel:
        call, linear, tiling = self.call, self.call.linear, self.tiling
        assert linear is not None
        shared_bytes = tiling.shared_bytes(self.itemsize)
        # Sums belong to the keys' heads: only a reversed pass needs the queries' to find them.
        by_group = not sums_only or self.heads == call.kv_heads
        constants: dict[str, int | enum.Enum] = {
            "pass": self.which,
            "sums_only": sums_only,
            "dtype": Dtype[dtype_name(call.dtype).upper()],
            "map": Map[str(linear.feature_map).upper()],
            "normalize": linear.normalize and self.which is Pass.FORWARD and not sums_only,
            "masked": call.mask_shape is not None,
            "group": call.group if by_group else 1,
            "inner": self.inner,
            "outer": self.outer,
            "inner_vector": inner_vector,
            "outer_vector": outer_vector,
            **dict(zip(Tiling._fields, tiling, strict=True)),
            "TENSOR_CORES": tiling.tensor_cores,
            "shared_bytes": shared_bytes,
        }
        return Kernel("scan", tuple(constants.items()), tiling.threads, shared_bytes)

    def run(
        self,
        device: torch.device,
        x: Operands,
        initial: LinearState | None,
        final: LinearState | None = None,
        sums: Tensor | None = None,
    ) -> Tensor | None:
        """Launch. Returns the running totals of a split sequence, which may come back as `sums`."""
        split = self.split
        places = sum(x, ()) + _addresses(initial) + _addresses(final)
        vectors = (
            vector_width(self.inner, self.itemsize, places[:8]),
            vector_width(self.outer, self.itemsize, places[8:20]),
        )
        if sums is None and split.segments > 1:
            sums = self._running_totals(device, vectors, places)
        cut = self.heads, split.segments, split.segment_length
        self._launch(device, (False, *vectors), places, sums, cut)
        return sums

    def _running_totals(
        self, device: torch.device, vectors: tuple[int, int], places: tuple[int, ...]
    ) -> Tensor:
        call, parts = self.call, self.split.parts
        heads, size = call.batch * call.kv_heads, call.head_dim * (call.value_dim + 1)
        sums = torch.empty((heads, parts, size), dtype=torch.float32, device=device)
        cut = call.kv_heads, parts, self.split.part_length
        self._launch(device, (True, *vectors), places, sums, cut)
        if parts > 1:
            argument = PREFIX_ARGUMENTS.pack(sums.data_ptr(), heads, parts, size)
            driver.load(PREFIX, device)(ceil_div(heads * size, SMALL_BLOCK), argument)
        return sums

    def _launch(
        self,
        device: torch.device,
        variant: tuple[bool, int, int],
        places: tuple[int, ...],
        sums: Tensor | None,
        cut: tuple[int, int, int],
    ) -> None:
        if (launch := self._loaded.get((device, variant))) is None:
            launch = self._loaded[device, variant] = driver.load(self.kernel(*variant), device)
        call, split = self.call, self.split
        assert call.linear is not None
        heads, segments, segment_length = cut
        argument = ARGUMENTS.pack(
            *places,
            0 if sums is None else sums.data_ptr(),
            heads,
            call.q_len,
            segments,
            segment_length,
            split.parts,
            split.parts_per_segment,
            call.linear.eps,
        )
        launch(self.blocks_per_head * heads * segments, argument)


def _addresses(state: LinearState | None) -> tuple[int, int]:
    return (0, 0) if state is None else (state.kv.data_ptr(), state.k_sum.data_ptr())


@functools.cache
def offsets_kernel(dtype: torch.dtype, width: int, vector: int) -> Kernel:
    constants = (
        ("dtype", Dtype[dtype_name(dtype).upper()]),
        ("width", width),
        ("vector", vector),
        ("threads", SMALL_BLOCK),
        ("block_rows", SMALL_BLOCK),
    )
    return Kernel("offsets", constants, SMALL_BLOCK)


def offsets(grad_output: Tensor, output: Tensor) -> Tensor:
    """-(grad_output * output).sum(-1) in float32, in one pass."""
    batch, heads, length, width = output.shape
    result = output.new_empty((batch, heads, length), dtype=torch.float32)
    places = rows(grad_output) + rows(output)
    kernel = offsets_kernel(output.dtype, width, vector_width(width, output.element_size(), places))
    blocks = ceil_div(length, SMALL_BLOCK)
    argument = OFFSET_ARGUMENTS.pack(*places, *rows(result), heads, length, blocks)
    driver.load(kernel, output.device)(batch * heads * blocks, argument)
    return result
