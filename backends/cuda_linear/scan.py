"""The launches of one plan: its scan, and the sums before it."""

import enum
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.call import Call, dtype_name
from attn_dispatch.options import LinearState

from . import driver
from .compiler import Constants, Kernel
from .plan import Grid, Plan
from .tiling import Job, Pass, Tiling, ceil_div

Map = enum.Enum("Map", "NONE ELU RELU")
Dtype = enum.Enum("Dtype", "FLOAT16 BFLOAT16 FLOAT32")

# The `Arguments` of each kernel.
ARGUMENTS = struct.Struct("44q5q6if4x")
PREFIX_ARGUMENTS = struct.Struct("q3i4x")

PREFIX_THREADS = 256
PREFIX = Kernel("prefix", (("threads", PREFIX_THREADS),), PREFIX_THREADS)

Rows = tuple[int, int, int, int]  # an address, and the bytes between batches, heads and tokens
NO_ROWS: Rows = (0, 0, 0, 0)


def rows(x: Tensor) -> Rows:
    size, strides = x.element_size(), x.stride()
    return x.data_ptr(), strides[0] * size, strides[1] * size, strides[2] * size


class Vectors(NamedTuple):
    """The most elements that one load can take from a row of features, and from one of values."""

    features: int
    values: int


class Operands(NamedTuple):
    """The tensors of `Arguments` in csrc/arguments.cuh, as their `Rows` end to end."""

    places: tuple[int, ...]
    vectors: Vectors
    device: torch.device


def operands(
    call: Call,
    device: torch.device,
    features: tuple[int, ...],
    values: tuple[int, ...],
    by_token: tuple[int, ...],
) -> Operands:
    size = call.dtype.itemsize
    vectors = Vectors(
        _alignment(call.head_dim * size, features) // size,
        _alignment(call.value_dim * size, values) // size,
    )
    return Operands(features + values + by_token, vectors, device)


def _alignment(row_bytes: int, places: tuple[int, ...]) -> int:
    bits = 16 | row_bytes
    for place in places:
        bits |= place
    return bits & -bits


def kernel(call: Call, grid: Grid, vectors: Vectors) -> Kernel:
    assert call.linear is not None
    first = grid.jobs[0][0]
    threads = max(tiling.threads for _, tiling in grid.jobs)
    constants: Constants = (
        ("TENSOR_CORES", first.tensor_cores),
        ("PAIRED", len(grid.jobs) > 1),
        ("dtype", Dtype[dtype_name(call.dtype).upper()]),
        ("map", Map[str(call.linear.feature_map).upper()]),
        ("normalize", call.linear.normalize),
        ("masked", call.mask_shape is not None),
        # The forward pass's sums belong to the keys' heads, and never look at a query.
        ("group", 1 if first.sums_only and first.which is Pass.FORWARD else call.group),
        ("launch_threads", threads),
        ("residents", grid.residents),
        ("segment_blocks", grid.blocks),
        *zip(("first", "second"), (_of_pass(*x, vectors) for x in grid.jobs), strict=False),
    )
    shared_bytes = max(tiling.shared_bytes(job) for job, tiling in grid.jobs)
    return Kernel("scan", constants, threads, shared_bytes)


def _of_pass(job: Job, tiling: Tiling, vectors: Vectors) -> Constants:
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


class Scan:
    """A plan, with its kernels loaded as they are needed."""

    def __init__(self, call: Call, plan: Plan) -> None:
        assert call.linear is not None
        self.call, self.plan = call, plan
        split, eps = plan.split, call.linear.eps
        common = split.parts, split.parts_per_segment, eps
        # Indexed by `sums_only`.
        self._sizes = (
            (plan.heads, call.q_len, split.segments, split.segment_length, *common),
            (call.kv_heads, call.q_len, split.parts, split.part_length, *common),
        )
        self._blocks = (
            call.batch * plan.heads * split.segments * plan.scan.blocks,
            call.batch * call.kv_heads * split.parts * plan.sums.blocks,
        )
        self._loaded: dict[tuple[bool, Vectors, torch.device], driver.Launch] = {}

    def run(
        self,
        x: Operands,
        initial: LinearState | None,
        final: LinearState | None = None,
        sums: Tensor | None = None,
    ) -> Tensor | None:
        """Launch. Returns the running totals of a split sequence, which may come back as `sums`."""
        states = _addresses(initial) + _addresses(final)
        if sums is None and self.plan.split.segments > 1:
            sums = self._running_totals(x, states)
        self._launch(False, x, states, 0 if sums is None else sums.data_ptr())
        return sums

    def _running_totals(self, x: Operands, states: tuple[int, ...]) -> Tensor:
        call, parts = self.call, self.plan.split.parts
        heads, size = call.batch * call.kv_heads, call.head_dim * (call.value_dim + 1)
        sums = torch.empty((heads, parts, size), dtype=torch.float32, device=x.device)
        self._launch(True, x, states, sums.data_ptr())
        if parts > 1:
            argument = PREFIX_ARGUMENTS.pack(sums.data_ptr(), heads, parts, size)
            driver.load(PREFIX, x.device)(ceil_div(heads * size, PREFIX_THREADS), argument)
        return sums

    def _launch(self, sums_only: bool, x: Operands, states: tuple[int, ...], sums: int) -> None:
        key = sums_only, x.vectors, x.device
        if (launch := self._loaded.get(key)) is None:
            grid = self.plan.sums if sums_only else self.plan.scan
            launch = self._loaded[key] = driver.load(kernel(self.call, grid, x.vectors), x.device)
        argument = ARGUMENTS.pack(*x.places, *states, sums, *self._sizes[sums_only])
        launch(self._blocks[sums_only], argument)


def _addresses(state: LinearState | None) -> tuple[int, int]:
    return (0, 0) if state is None else (state.kv.data_ptr(), state.k_sum.data_ptr())
