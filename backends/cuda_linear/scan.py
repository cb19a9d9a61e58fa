"""The launches of one plan: its scan, and the sums before it."""

import enum
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract.call import Call, dtype_name
from attn_dispatch.options.linear import LinearState

from .._runtime import nvrtc, replay
from .._runtime.nvrtc import Constants, Kernel
from .._runtime.replay import Pointer
from .plan import Grid, ScanPlan
from .tiling import BlockJob, Pass, Tiling, ceil_div

Map = enum.Enum("Map", "NONE ELU RELU")
Dtype = enum.Enum("Dtype", "FLOAT16 BFLOAT16 FLOAT32")

# The `Arguments` of each kernel, after their pointers.
SIZES = struct.Struct("6if4x")
PREFIX_SIZES = struct.Struct("3i4x")

SOURCES = Path(__file__).parent / "csrc"
PREFIX_THREADS = 256
PREFIX = Kernel(
    SOURCES / "prefix.cu", "linear_prefix", (("threads", PREFIX_THREADS),), PREFIX_THREADS
)

_NULL = bytes(8)

Fields = list[bytes | Pointer]


class Vectors(NamedTuple):
    """The most elements that one load can take from a row of features, and from one of values."""

    features: int
    values: int


class Operands(NamedTuple):
    """The `Rows` of `Arguments` in csrc/arguments.cuh, end to end."""

    fields: Fields
    vectors: Vectors


def operands(
    features: Sequence[Tensor | None],
    values: Sequence[Tensor | None],
    others: Sequence[Tensor | None],
) -> Operands:
    fields: Fields = []
    for x in (*features, *values, *others):
        layout = (0, 0, 0, 0) if x is None else (*_byte_strides(x), x.shape[-1])
        fields += _pointer(x), struct.pack("2qIi", *layout)
    return Operands(fields, Vectors(_vector(features), _vector(values)))


def _pointer(x: Tensor | None) -> bytes | Pointer:
    return _NULL if x is None else Pointer(x)


def _byte_strides(x: Tensor) -> list[int]:
    """Between batch entries, heads and tokens. A mask may broadcast along any of them."""
    return [x.stride(axis) * x.itemsize * (x.shape[axis] > 1) for axis in range(3)]


def _vector(tensors: Sequence[Tensor | None]) -> int:
    bits, present = 16, [x for x in tensors if x is not None]
    for x in present:
        for place in (x.data_ptr(), x.shape[3] * x.itemsize, *_byte_strides(x)):
            bits |= place
    return (bits & -bits) // present[0].itemsize


def is_repairable(call: Call) -> bool:
    """Whether the gradients may need more of the output and the state than 16 bits. See scan.cu."""
    assert call.linear is not None
    return call.training and call.linear.normalize and call.dtype.itemsize == 2


def kernel(call: Call, grid: Grid, vectors: Vectors, repairs: bool = False) -> Kernel:
    assert call.linear is not None
    first = grid.jobs[0][0]
    threads = max(tiling.threads for _, tiling in grid.jobs)
    constants: Constants = (
        ("TENSOR_CORES", first.tensor_cores),
        ("PAIRED", len(grid.jobs) > 1),
        ("dtype", Dtype[dtype_name(call.dtype).upper()]),
        ("map", Map[str(call.linear.feature_map).upper()]),
        ("normalize", call.linear.normalize),
        ("repairable", is_repairable(call)),
        ("repairs", repairs),
        ("masked", call.mask_shape is not None),
        # The forward pass's sums belong to the keys' heads, and never look at a query.
        ("group", 1 if first.sums_only and first.which is Pass.FORWARD else call.group),
        ("launch_threads", threads),
        ("segment_blocks", grid.blocks),
        *zip(("first", "second"), (_of_pass(*x, vectors) for x in grid.jobs), strict=False),
    )
    shared_bytes = max(tiling.shared_bytes(job) for job, tiling in grid.jobs)
    return Kernel(SOURCES / "scan.cu", "linear_scan", constants, threads, shared_bytes)


def _of_pass(job: BlockJob, tiling: Tiling, vectors: Vectors) -> Constants:
    inner_vector, outer_vector = vectors[::-1] if job.which in (Pass.DQ, Pass.DK) else vectors
    return (
        ("pass", job.which),
        ("sums_only", job.sums_only),
        ("inner", job.inner),
        ("outer", job.outer),
        ("inner_vector", inner_vector),
        ("outer_vector", outer_vector),
        *zip(Tiling._fields, tiling, strict=True),
        ("shared_bytes", tiling.shared_bytes(job)),
    )


class Scan(NamedTuple):
    """A plan's launches, for a body of `replay`."""

    call: Call
    plan: ScanPlan
    repairs: bool = False

    def run(
        self,
        x: Operands,
        initial: LinearState | None,
        final: LinearState | None = None,
        sums: Tensor | None = None,
    ) -> Tensor | None:
        """Launch. Returns the running totals of a split sequence, which may come back as `sums`."""
        states = [_pointer(part) for state in (initial, final) for part in state or (None, None)]
        if sums is None and self.plan.split.segments > 1:
            sums = self._running_totals(x, states)
        self._launch(False, x, states, sums)
        return sums

    def _running_totals(self, x: Operands, states: Fields) -> Tensor:
        call, parts = self.call, self.plan.split.parts
        heads, size = call.batch * call.kv_heads, call.head_dim * (call.value_dim + 1)
        sums = torch.empty((heads, parts, size), dtype=torch.float32, device="meta")
        self._launch(True, x, states, sums)
        if parts > 1:
            fields: Fields = [Pointer(sums), PREFIX_SIZES.pack(heads, parts, size)]
            _add(PREFIX, heads * ceil_div(size, PREFIX_THREADS), fields)
        return sums

    def _launch(self, sums_only: bool, x: Operands, states: Fields, sums: Tensor | None) -> None:
        call, (grid, sums_grid, split, heads) = self.call, self.plan
        assert call.linear is not None
        count, length = split.segments, split.segment_length
        if sums_only:
            grid, heads, count, length = sums_grid, call.kv_heads, split.parts, split.part_length
        sizes = heads, call.q_len, count, length, split.parts, split.parts_per_segment
        fields = [*x.fields, *states, _pointer(sums), SIZES.pack(*sizes, call.linear.eps)]
        blocks = call.batch * heads * count * grid.blocks
        _add(kernel(call, grid, x.vectors, self.repairs), blocks, fields)


def _add(kernel: Kernel, blocks: int, argument: Fields) -> None:
    replay.add(nvrtc.load(kernel, replay.device()), (blocks, 1, 1), [argument])
