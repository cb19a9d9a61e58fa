"""Device code: one warp finds jobs and loads their tiles, while warp groups multiply them.

A program stays on its multiprocessor and takes job after job from a counter. Tiles pass through
rings of shared memory, where each stage has a barrier for "full" and one for "empty".
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ..._runtime.launch import View
from ..._runtime.releases import async_load, tma_load, tma_store
from ..arguments import Problem, Walk
from ..device.backward import prepared_rows
from ..device.geometry import Place, Step, TileJob, begin_walk, job_at, locate, take_step
from ..device.memory import Source, store_own
from .parts import (
    ROWS,
    added_registers,
    added_warps,
    as_matrix,
    await_stage,
    corner_of,
    new_barriers,
    new_buffer,
    product_layout,
    stage_of,
    vector_layout,
)
from .pieces import pieces_of

_PLACE_FIELDS = tl.constexpr(len(Place._fields))


class Ring(NamedTuple):
    full: Source
    empty: Source
    tiles: Source


class Handed(NamedTuple):
    """Two stages of each warp group's dS, for `query_shares`."""

    full: Source
    tiles: Source


class Pipeline(NamedTuple):
    own: Ring  # its tiles are a tuple, with a buffer for each owned tensor
    places: Source  # the job that goes with each stage of `own`; a batch of -1 ends the work
    first: Ring  # the two walked tensors
    second: Ring
    statistics: Source  # shifts and deltas that go with each stage of `first`, for dK and dV
    biases: Source  # likewise, a tile of the bias for each warp group
    outlet: tl.tuple  # empty; or the descriptor of a result, and a tile of it for each warp group
    handed: tl.tuple  # empty, or a `Handed`


@gluon.jit
def run(
    work: tl.constexpr,
    arguments: tl.tuple,
    owned: tl.tuple,
    target: Source,
    first: Source,
    second: Source,
    prepared: View,
    bias: Source,
    counter: tl.tensor,
    problem: Problem,
    walk: Walk,
    C: tl.constexpr,
) -> None:
    """Run `work(pipeline, arguments, problem, walk, GROUP, C)` on each warp group."""
    groups: tl.constexpr = C.own // ROWS
    buffers = ()
    for index in tl.static_range(len(owned)):
        buffers += (new_buffer(owned[index], C.own_stages * groups),)  # type: ignore[assignment]
    plain: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    pipeline = Pipeline(
        Ring(new_barriers(C.own_stages, 1), new_barriers(C.own_stages, groups), buffers),
        gl.allocate_shared_memory(gl.int32, [C.own_stages * _PLACE_FIELDS, 1], plain),
        _ring(first, C.stages, groups),
        _ring(second, C.second_stages, groups),
        gl.allocate_shared_memory(gl.float32, [2 * C.stages, C.step], plain),
        new_buffer(bias, C.stages * groups) if C.bias_tiles else None,
        (target, new_buffer(target, groups)) if target is not None else (),
        _handed(first, groups, C) if C.adds_queries else (),
    )
    hopper.fence_async_shared()

    sources = (owned, first, second, prepared, bias, counter)
    gl.warp_specialize(
        [
            (_work, (work, pipeline, arguments, problem, walk, part, C))
            if part < groups
            else (_load, (pipeline, sources, problem, walk, C))
            for part in (0, 1, 2, 3, 4)[: groups + 1]
        ],
        added_warps(groups),
        added_registers(groups, C.registers),
    )


@gluon.jit
def _work(
    work: tl.constexpr,
    pipeline: Pipeline,
    arguments: tl.tuple,
    problem: Problem,
    walk: Walk,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    work(pipeline, arguments, problem, walk, GROUP, C)
    if len(pipeline.outlet) > 0:
        tma.store_wait(0)


@gluon.jit
def receive_place(pipeline: Pipeline, turn: tl.tensor, C: tl.constexpr) -> Place:
    """Wait for a program's next job, and for the tiles that it owns."""
    stage = await_stage(pipeline.own.full, turn, 0)
    fields = ()
    for index in tl.static_range(_PLACE_FIELDS):
        field = pipeline.places.index(stage * _PLACE_FIELDS + index)
        fields += (gl.sum(field.load(vector_layout(4)), 0),)  # type: ignore[assignment]
    return Place(*fields)  # type: ignore[call-arg]


@gluon.jit
def own_tile(
    pipeline: Pipeline, INDEX: tl.constexpr, turn: tl.tensor, GROUP: tl.constexpr, C: tl.constexpr
) -> Source:
    stage = turn % C.own_stages * (C.own // ROWS) + GROUP
    return as_matrix(pipeline.own.tiles[INDEX].index(stage))


@gluon.jit
def own_operand(
    pipeline: Pipeline,
    INDEX: tl.constexpr,
    turn: tl.tensor,
    count: tl.tensor,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> Source:
    """`own_tile` for one step's product. The compiler does not know that `count` is not negative.

    If it knew the tile's address, it would keep a register for each matrix instruction.
    """
    stage = turn % C.own_stages * (C.own // ROWS) + GROUP + (count >> 31)
    return as_matrix(pipeline.own.tiles[INDEX].index(stage))


@gluon.jit
def receive(ring: Ring, count: tl.tensor) -> Source:
    """Wait for a walked tile. `count` numbers a program's steps over all its jobs."""
    return as_matrix(ring.tiles.index(await_stage(ring.full, count, 0)))


@gluon.jit
def bias_of(pipeline: Pipeline, count: tl.tensor, GROUP: tl.constexpr, C: tl.constexpr) -> Source:
    """The tile of the bias that came with a step's first tile."""
    stage = stage_of(pipeline.first.full, count)
    stored = as_matrix(pipeline.biases.index(stage * (C.own // ROWS) + GROUP))
    tile = stored.permute((1, 0)) if C.owns_keys else stored
    return tile.load(product_layout(C.step))


@gluon.jit
def keep_order(ring: Ring, count: tl.tensor) -> None:
    """Wait again for a tile that has arrived.

    That ends a basic block. Within one, ptxas moves the wait for a product ahead of the
    arithmetic that should overlap it.
    """
    await_stage(ring.full, count, 0)


@gluon.jit
def release(ring: Ring, count: tl.tensor, wanted: tl.tensor = True) -> None:
    mbarrier.arrive(ring.empty.index(stage_of(ring.empty, count)), pred=wanted)


@gluon.jit
def release_step(pipeline: Pipeline, count: tl.tensor, wanted: tl.tensor = True) -> None:
    release(pipeline.second, count, wanted)
    release(pipeline.first, count, wanted)


@gluon.jit
def pass_over(pipeline: Pipeline, count: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Let tiles go by that only other warp groups need. Returns the next count."""
    for _ in range(steps):
        await_stage(pipeline.first.full, count, 0)
        await_stage(pipeline.second.full, count, 0)
        release_step(pipeline, count)
        count += 1
    return count


@gluon.jit
def store(
    results: tl.tuple,
    pipeline: Pipeline,
    job: TileJob,
    sums: tl.tuple,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    dtype: tl.constexpr = results.whole.pointer.dtype.element_ty
    FIRST: tl.constexpr = sums[0].shape[1]
    if results.partial is not None and job.slot >= 0:
        for index in tl.static_range(len(sums)):
            store_own(results.whole, results.partial, job, index * FIRST, sums[index], DIM, C)
    elif C.tma_store:
        target, staged = pipeline.outlet[0], pipeline.outlet[1].index(GROUP)
        views = pieces_of(as_matrix(staged), FIRST + (len(sums) - 1) * sums[-1].shape[1])
        tma.store_wait(0)
        for index in tl.static_range(len(sums)):
            views[index].store(sums[index].to(dtype))
        hopper.fence_async_shared()
        corner = corner_of(target, job.batch, job.head, job.start, job.store_high, 0)
        tma_store(target, corner, staged)
    else:
        for index in tl.static_range(len(sums)):
            narrow = sums[index].to(dtype)
            if C.head_width <= 256 and not C.lean:  # or else no shared memory is left for it
                narrow = gl.convert_layout(narrow, rows_layout(narrow.shape[1]))
            store_own(results.whole, None, job, index * FIRST, narrow, DIM, C)


@gluon.jit
def _load(
    pipeline: Pipeline, sources: tl.tuple, problem: Problem, walk: Walk, C: tl.constexpr
) -> None:
    owned, first, second, prepared, bias, counter = sources
    heads = problem.heads // problem.group if C.owns_keys else problem.heads
    jobs = problem.batch * heads * walk.programs
    extra: tl.constexpr = bias.block_type.nbytes * (C.own // ROWS) if C.bias_tiles else 0
    program, turn, count = gl.program_id(0), 0, 0
    while program < jobs:
        place = locate(problem, walk, program, C)
        job = job_at(problem, place, 0, C)
        _send_own(pipeline, owned, place, turn, C)
        for member in range(problem.group if C.owns_keys else 1):
            head = job.head * problem.group + member if C.owns_keys else job.head
            walked_head = head if C.owns_keys else head // problem.group
            begin, steps, entry = begin_walk(problem, walk, job, head, C)
            for index in range(steps):
                column, flagged, entry = take_step(walk, job, begin, steps, index, entry, C)
                step = Step(problem, walk, job, head, (), column, flagged)
                stage = await_stage(pipeline.first.empty, count, 1)
                if C.owns_keys:
                    _send_statistics(pipeline, stage, prepared, step)
                _send(pipeline.first, stage, first, step, walked_head, extra)
                if C.bias_tiles:
                    _send_bias(pipeline, stage, bias, step, C)
                stage = await_stage(pipeline.second.empty, count, 1)
                _send(pipeline.second, stage, second, step, walked_head, 0)
                count += 1
        turn += 1
        program = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")

    if program == gl.num_programs(0) + jobs - 1:  # the last draw leaves the counter as it was
        gl.store(counter, 0)
    stage = await_stage(pipeline.own.empty, turn, 1)
    pipeline.places.index(stage * _PLACE_FIELDS).store(gl.full([1], -1, gl.int32, vector_layout(1)))
    mbarrier.arrive(pipeline.own.full.index(stage))


@gluon.jit
def _send_own(
    pipeline: Pipeline, owned: tl.tuple, place: Place, turn: tl.tensor, C: tl.constexpr
) -> None:
    groups: tl.constexpr = C.own // ROWS
    stage = await_stage(pipeline.own.empty, turn, 1)
    for index in tl.static_range(_PLACE_FIELDS):
        field = gl.full([1], place[index], gl.int32, vector_layout(1))
        pipeline.places.index(stage * _PLACE_FIELDS + index).store(field)
    full = pipeline.own.full.index(stage)
    mbarrier.expect(full, groups * _bytes(owned.type))
    for index in tl.static_range(len(owned)):
        for group in tl.static_range(groups):
            corner = [place.batch, place.head, place.start + group * ROWS, 0]
            tile = pipeline.own.tiles[index].index(stage * groups + group)
            tma_load(owned[index], corner, full, tile)


@gluon.jit
def _send(
    ring: Ring, stage: tl.tensor, tensor: Source, step: Step, head: tl.tensor, EXTRA: tl.constexpr
) -> None:
    full = ring.full.index(stage)
    mbarrier.expect(full, tensor.block_type.nbytes + EXTRA)
    corner = corner_of(tensor, step.job.batch, head, step.column, step.job.column_high, 0)
    tma_load(tensor, corner, full, ring.tiles.index(stage))


@gluon.jit
def _send_bias(
    pipeline: Pipeline, stage: tl.tensor, bias: Source, step: Step, C: tl.constexpr
) -> None:
    groups: tl.constexpr = C.own // ROWS
    job, column = step.job, step.column
    batch, head = gl.minimum(job.batch, bias.shape[0] - 1), gl.minimum(step.head, bias.shape[1] - 1)
    for group in tl.static_range(groups):
        row = job.start + group * ROWS
        corner = [batch, head, column, row] if C.owns_keys else [batch, head, row, column]
        tile = pipeline.biases.index(stage * groups + group)
        tma_load(bias, corner, pipeline.first.full.index(stage), tile)


@gluon.jit
def _send_statistics(pipeline: Pipeline, stage: tl.tensor, prepared: View, step: Step) -> None:
    queries = step.column + gl.arange(0, pipeline.statistics.shape[1], vector_layout(1))
    rows = prepared_rows(prepared, step.job, step.head)
    for index in tl.static_range(2):
        destination = pipeline.statistics.index(2 * stage + index)
        async_load(destination, rows[index] + queries, queries < step.job.column_high)
    async_copy.mbarrier_arrive(pipeline.first.full.index(stage))


@gluon.jit
def _ring(tensor: Source, STAGES: tl.constexpr, GROUPS: tl.constexpr) -> Ring:
    return Ring(new_barriers(STAGES, 1), new_barriers(STAGES, GROUPS), new_buffer(tensor, STAGES))


@gluon.jit
def _handed(like: Source, GROUPS: tl.constexpr, C: tl.constexpr) -> Handed:
    layout: tl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, C.step], like.dtype)
    tiles = gl.allocate_shared_memory(like.dtype, [2 * GROUPS, ROWS, C.step], layout)
    return Handed(new_barriers(2, GROUPS), tiles)


@gluon.constexpr_function
def _bytes(descriptors: Any) -> int:
    return sum(descriptor.block_type.nbytes for descriptor in descriptors.types)


@gluon.constexpr_function
def rows_layout(width: int) -> Any:
    """A layout in which each thread writes 16 bytes at a time."""
    across = min(width // 8, 32)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])
