"""The shape of one block: its warps and its shared memory. The terms are those of csrc/scan.cu."""

import enum
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

Pass = enum.Enum("Pass", "FORWARD DQ DK DV")

FEW_ROWS = 4  # up to here a scan is a decoding step: all its time goes into moving the state


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class BlockJob(NamedTuple):
    """What a block has to do, whatever the length."""

    which: Pass
    sums_only: bool
    dtype: torch.dtype
    features: int
    values: int
    tensor_cores: bool
    is_step: bool

    @property
    def inner(self) -> int:
        return self.values if self.which in (Pass.DQ, Pass.DK) else self.features

    @property
    def outer(self) -> int:
        return self.features + self.values - self.inner


class Tiling(NamedTuple):
    """How a block does it."""

    inner_warps: int
    outer_warps: int
    warp_inner: int
    warp_outer: int
    chunk: int  # rows
    stages: int  # chunks in shared memory at once
    mover_warps: int = 4

    @property
    def threads(self) -> int:
        return 32 * (self.inner_warps * self.outer_warps + self.mover_warps)

    @property
    def columns(self) -> int:
        return self.outer_warps * self.warp_outer

    def column_blocks(self, job: BlockJob) -> int:
        return ceil_div(job.outer, self.columns)

    def shared_bytes(self, job: BlockJob) -> int:
        """The size of `Shared` in csrc/layout.cuh, which asserts that the two agree."""

        def pitch(width: int) -> int:
            size = width * job.dtype.itemsize
            return size + (16 if job.tensor_cores and size % 128 else 0)

        inner_tiles = 1 if job.sums_only else 3 if job.which is Pass.DQ else 2
        row = inner_tiles * pitch(self.inner_warps * self.warp_inner) + pitch(self.columns) + 8
        scores = 1024 * ceil_div(self.chunk, 16)
        partials = 4 * self.chunk * self.inner_warps * (self.columns + 8 + self.outer_warps)
        return self.stages * self.chunk * row + (0 if job.sums_only else 2 * (scores + partials))


@functools.cache
def tilings(job: BlockJob, shared_memory: int) -> list[Tiling]:
    """The shapes worth a thought, from the one that takes the most columns to the narrowest."""
    shapes = _on_tensor_cores(job) if job.tensor_cores else _recurrent(job)
    found = (_deepest(job, shape, shared_memory) for shape in shapes)
    return [tiling for tiling in found if tiling]


Shape = tuple[int, int, int, int]  # the first fields of a Tiling


def _on_tensor_cores(job: BlockJob) -> Iterator[Shape]:
    slices, tiles = ceil_div(job.inner, 16), ceil_div(job.outer, 16)
    inner_warps = ceil_div(slices, 8)
    inner_warps += inner_warps == 3
    warp_slices = ceil_div(slices, inner_warps)
    # A warp keeps this many 16 x 16 squares of the state in registers. TF32 operands need more.
    squares = 8 if job.dtype == torch.float16 else 16
    outer_warps = 4 // inner_warps
    warp_tiles = min(squares // warp_slices, 4)
    for each in range(warp_tiles, 0, -1):
        needed = ceil_div(tiles, ceil_div(tiles, outer_warps * each))
        if each == 1 or needed > outer_warps * (each - 1):
            yield inner_warps, ceil_div(needed, each), 16 * warp_slices, 16 * each


def _recurrent(job: BlockJob) -> Iterator[Shape]:
    inner_warps = min(ceil_div(job.inner, 16), 8)
    warp_inner = 8 * ceil_div(job.inner, 8 * inner_warps)
    shape = ceil_div(job.inner, warp_inner), 1, warp_inner
    if job.outer > 32 and warp_inner <= 40:
        yield *shape, 64
    yield *shape, 32


def _deepest(job: BlockJob, shape: Shape, shared_memory: int) -> Tiling | None:
    if job.tensor_cores:
        depths = [(64, 4), (32, 6), (32, 5), (32, 4), (32, 3), (16, 4), (16, 3), (16, 2)]
    else:
        depths = [] if job.is_step else [(16, 4), (16, 3), (8, 3), (8, 2)]
        depths.append((FEW_ROWS, 2))
    # Feature maps and gradients keep four movers too busy. Eight leave 168 registers a thread.
    leaves_registers = shape[2] * shape[3] <= (1024 if job.dtype == torch.float16 else 2048)
    movers = 8 if job.tensor_cores and leaves_registers else 4
    candidates = (Tiling(*shape, *depth, movers) for depth in depths)
    return next((x for x in candidates if x.shared_bytes(job) <= shared_memory), None)
