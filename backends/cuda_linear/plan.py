"""How a call is cut up among blocks: by columns of the state, and along the sequence."""

from typing import NamedTuple

import torch

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

from .tiling import FEW_ROWS, BlockJob, Pass, Tiling, ceil_div, tilings

MIN_SEGMENT = 256  # rows; below this the extra launches cost more than splitting gains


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


class Grid(NamedTuple):
    """The blocks that one launch gives to each segment of each head."""

    jobs: tuple[tuple[BlockJob, Tiling], ...]

    @property
    def blocks(self) -> int:
        return sum(tiling.column_blocks(job) for job, tiling in self.jobs)


class ScanPlan(NamedTuple):
    """One scan, and the sums that come before it when the sequence is split."""

    scan: Grid
    sums: Grid
    split: Split
    heads: int  # that the scan serves


def forward_plan(call: Call, machine: Machine) -> ScanPlan:
    return _plan(call, machine, (Pass.FORWARD,), call.heads, call.q_len)


def backward_plans(call: Call, machine: Machine) -> tuple[ScanPlan, ScanPlan]:
    """For dq, which runs through the forward pass's states; and for dk with dv."""
    forward = forward_plan(call, machine)
    segments = call.batch * call.heads * forward.split.segments
    for_dq = _grid([_job(call, machine, Pass.DQ, call.q_len)], segments, machine)
    rows = call.q_len * call.group
    return forward._replace(scan=for_dq), _plan(
        call, machine, (Pass.DK, Pass.DV), call.kv_heads, rows
    )


def _job(call: Call, machine: Machine, which: Pass, rows: int) -> BlockJob:
    is_step = rows <= FEW_ROWS
    tensor_cores = call.dtype != torch.float32 and (machine.sm or 0) >= 80 and not is_step
    return BlockJob(which, False, call.dtype, call.head_dim, call.value_dim, tensor_cores, is_step)


def _grid(jobs: list[BlockJob], segments: int, machine: Machine, is_mapped: bool = False) -> Grid:
    def grid(level: int) -> Grid:
        shapes = (tilings(job, machine.shared_memory)[: level + 1][-1] for job in jobs)
        return Grid(tuple(zip(jobs, shapes, strict=True)))

    wide, narrow = grid(0), grid(1)
    just_fills = machine.multiprocessors // 2 < narrow.blocks * segments <= machine.multiprocessors
    # In dk and dv, a feature map and its slope need the movers that narrow blocks have room for.
    movers = [each.jobs[0][1].mover_warps for each in (wide, narrow)]
    return narrow if just_fills or (is_mapped and movers[0] < movers[1]) else wide


def _plan(
    call: Call, machine: Machine, passes: tuple[Pass, ...], heads: int, rows: int
) -> ScanPlan:
    jobs = [_job(call, machine, which, rows) for which in passes]
    is_mapped = bool(call.linear and call.linear.feature_map) and Pass.DK in passes
    scan = _grid(jobs, call.batch * heads, machine, is_mapped)
    sums = _grid([jobs[0]._replace(sums_only=True)], 0, machine)
    segments = min(
        machine.multiprocessors // (call.batch * heads * scan.blocks), rows // MIN_SEGMENT
    )
    split = split_for(rows, segments, call.batch * call.kv_heads * sums.blocks, machine)
    return ScanPlan(scan, sums, split, heads)


def split_for(rows: int, segments: int, blocks: int, machine: Machine) -> Split:
    """At most `segments` segments, in enough parts of `blocks` blocks each to fill the GPU."""
    if segments < 2:
        return Split(1, 1, rows)
    parts = min(machine.multiprocessors // (blocks * (segments - 1)), rows // (128 * segments))
    parts = max(parts, 1)
    part_length = 64 * ceil_div(rows, 64 * segments * parts)  # whole chunks, whatever their size
    return Split(ceil_div(rows, parts * part_length), parts, part_length)
