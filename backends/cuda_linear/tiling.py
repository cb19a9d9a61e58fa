"""How a scan is cut up among blocks and warps. The terms are those of csrc/scan.cu."""

from collections.abc import Iterator
from typing import NamedTuple

from attn_dispatch.machine import Machine

FEW_ROWS = 4  # up to here a scan is a decoding step: all its time goes into moving the state
MIN_SEGMENT = 256  # rows; below this the extra launches cost more than splitting gains


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Tiling(NamedTuple):
    """The shape of one block."""

    tensor_cores: bool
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

    def shared_bytes(self, itemsize: int) -> int:
        """The size of `Shared` in csrc/layout.cuh, which asserts that the two agree."""

        def pitch(width: int) -> int:
            padded = self.tensor_cores and width * itemsize % 128
            return width * itemsize + (16 if padded else 0)

        stage = 2 * pitch(self.inner_warps * self.warp_inner) + pitch(self.columns) + 8
        partials = 4 * self.inner_warps * (self.columns + 8 + self.outer_warps)
        return self.chunk * (self.stages * stage + 2 * partials)


class Split(NamedTuple):
    """Segments are scanned at once. All but the last are totalled first, each in some parts."""

    segments: int
    parts_per_segment: int
    part_length: int

    @property
    def parts(self) -> int:
        return (self.segments - 1) * self.parts_per_segment

    @property
    def segment_length(self) -> int:
        return self.parts_per_segment * self.part_length


def tiling_for(inner: int, outer: int, itemsize: int, rows: int, machine: Machine) -> Tiling:
    """The best shape that fits the machine's shared memory."""
    if itemsize == 2 and (machine.sm or 0) >= 80 and rows > FEW_ROWS:
        candidates = _on_tensor_cores(inner, outer)
    else:
        candidates = _recurrent(inner, outer, rows)
    return next(x for x in candidates if x.shared_bytes(itemsize) <= machine.shared_memory)


def _on_tensor_cores(inner: int, outer: int) -> Iterator[Tiling]:
    slices = ceil_div(inner, 16)
    inner_warps = min(ceil_div(slices, 4), 4)
    warp_inner = 16 * ceil_div(slices, inner_warps)
    columns = min(16 * ceil_div(outer, 16), 64 if warp_inner <= 96 else 32)
    # Wide warps share their reads of a and b; narrow ones keep four warps busy, or spare registers.
    warp_outer = 32 if inner_warps > 1 and columns == 64 else 16
    shape = inner_warps, columns // warp_outer, warp_inner, warp_outer
    for chunk, stages in ((64, 4), (32, 4), (32, 3), (16, 4), (16, 3), (16, 2)):
        yield Tiling(True, *shape, chunk, stages)


def _recurrent(inner: int, outer: int, rows: int) -> Iterator[Tiling]:
    inner_warps = min(ceil_div(inner, 16), 8)
    warp_inner = 8 * ceil_div(inner, 8 * inner_warps)
    warp_outer = 64 if outer > 32 and warp_inner <= 40 else 32
    shape = ceil_div(inner, warp_inner), 1, warp_inner, warp_outer
    if rows > FEW_ROWS:
        for chunk, stages in ((16, 4), (16, 3), (8, 3), (8, 2)):
            yield Tiling(False, *shape, chunk, stages)
    yield Tiling(False, *shape, FEW_ROWS, 2)


def split_for(rows: int, blocks: int, machine: Machine) -> Split:
    """Cut the sequence when `blocks`, the count without a cut, would leave the GPU half empty."""
    segments = min(machine.multiprocessors // blocks, rows // MIN_SEGMENT)
    if segments < 2:
        return Split(1, 1, rows)
    parts = max(machine.multiprocessors // (blocks * (segments - 1)), 1)
    part_length = 64 * ceil_div(rows, 64 * segments * parts)  # whole chunks, whatever their size
    return Split(ceil_div(rows, parts * part_length), parts, part_length)
