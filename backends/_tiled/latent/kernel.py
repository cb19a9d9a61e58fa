"""Device code: two warp groups attend a tile of 64 rows to a latent cache.

Each sums half of the output's columns, which is all that its registers hold. They take turns to
weigh a step of keys, so that one's softmax runs beside the other's products, as in FlashMLA.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..._runtime.releases import group_barrier
from ..device.memory import Source, indices, row_pointers
from ..device.scores import NEG_INF
from ..device.softmax import in_natural_units, normalize, online_softmax
from ..hopper.parts import ROWS, added_registers, along_rows, new_barriers, product_layout, zeros
from . import jobs, stages
from .jobs import Job, Problem, Results
from .stages import STEP, Stage, by_lines, opened, release

_LOADER_REGISTERS = tl.constexpr(72)


class Memory(NamedTuple):
    query: Stage
    keys: tl.tuple  # two stages. A step's weights take its tail's place once that is multiplied
    weighed: Source  # a barrier for each of them
    statistics: tl.tuple  # for each, its alpha, row max and row sum


@gluon.jit
def attend_latent(problem: Problem, results: Results, C: tl.constexpr) -> None:
    dtype: tl.constexpr = problem.query.pointer.dtype.element_ty
    plain: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    memory = Memory(
        stages.new_stage(dtype, C),
        (stages.new_stage(dtype, C), stages.new_stage(dtype, C)),
        new_barriers(2, 1),
        (
            gl.allocate_shared_memory(gl.float32, [3, ROWS], plain),
            gl.allocate_shared_memory(gl.float32, [3, ROWS], plain),
        ),
    )
    gl.warp_specialize(
        [
            (_attend, (memory, problem, results, 0, C)),
            (_attend, (memory, problem, results, 1, C)),
            (_load, (memory, problem, C)),
        ],
        [4, 4],
        added_registers(2, C.registers, _LOADER_REGISTERS),
    )


@gluon.jit
def _pairs_of(job: Job) -> tl.tensor:
    """Steps come in pairs. A job without keys has one too, and a spare job has none."""
    pairs = gl.maximum(gl.cdiv(job.end - job.first, 2 * STEP), 1)
    return gl.where(job.first_row <= job.last_row, pairs, 0)


@gluon.jit
def _load(memory: Memory, problem: Problem, C: tl.constexpr) -> None:
    rows, cache = gl.arange(0, ROWS, gl.SliceLayout(1, by_lines())), problem.cache
    turn, count = 0, 0
    for item in range(gl.program_id(0), problem.count, gl.num_programs(0)):
        job = jobs.read_job(problem, item)
        if _pairs_of(job) > 0:
            slots = job.first + rows
            keys = jobs.key_rows(cache.key, cache, job, slots, C)
            queries = jobs.own_rows(problem.query, problem, job, rows)
            stages.fill(memory.query, turn, queries, rows >= 0, C.head_dim)
            for _ in range(_pairs_of(job)):
                for stage in tl.static_range(2):
                    # Found a step ahead, so that no copy waits for a list or a page table.
                    coming = jobs.key_rows(cache.key, cache, job, slots + STEP, C)
                    stages.fill(memory.keys[stage], count, keys, slots < job.end, C.head_dim)
                    keys, slots = coming, slots + STEP
                count += 1
            turn += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _attend(
    memory: Memory, problem: Problem, results: Results, SIDE: tl.constexpr, C: tl.constexpr
) -> None:
    by_row: tl.constexpr = gl.SliceLayout(1, product_layout(STEP))
    turn, count = 0, 0
    for item in range(gl.program_id(0), problem.count, gl.num_programs(0)):
        job = jobs.read_job(problem, item)
        pairs = _pairs_of(job)
        if pairs > 0:
            row_max = gl.full([ROWS], NEG_INF, gl.float32, by_row)
            row_sum = gl.zeros([ROWS], gl.float32, by_row)
            out = zeros(C.half)
            mbarrier.wait(memory.query.full.index(1), turn & 1)  # which comes last
            for pair in range(pairs):
                start, is_last = job.first + (2 * pair + SIDE) * STEP, pair == pairs - 1
                first, second = opened(memory.keys[0], count), opened(memory.keys[1], count)
                own = second if SIDE == 1 else first
                pending = stages.begin_products(opened(memory.query, count), own, count, C.head_dim)
                if SIDE == 1:
                    alpha, row_max, row_sum = _receive(memory, 0, count)
                    summing = _begin_values(first, alpha, out, SIDE)
                products = warpgroup_mma_wait(SIDE, [pending])  # (ROWS, STEP)
                scores = jobs.scores_of(products, start, job, problem, C)[0]
                p, alpha, row_max, row_sum = online_softmax(
                    scores, row_max, row_sum, problem.scoring, C
                )
                _publish(memory, own.tail, p, (alpha, row_max, row_sum), SIDE)
                mbarrier.arrive(memory.query.empty.index(1 - SIDE), pred=is_last)
                if SIDE == 0:
                    summing = _begin_values(first, alpha, out, SIDE)
                out = warpgroup_mma_wait(0, [summing])
                release(first, True, SIDE)
                if SIDE == 0:
                    alpha, row_max, row_sum = _receive(memory, 1, count)
                out = warpgroup_mma_wait(0, [_begin_values(second, alpha, out, SIDE)])
                release(second, ~is_last, SIDE)
                count += 1
            staging = opened(memory.keys[1], count).halves[SIDE]
            _finish(out, row_max, row_sum, staging, job, problem, results, SIDE, C)
            release(memory.keys[1], True, SIDE)
            turn += 1


@gluon.jit
def _begin_values(keys: Stage, alpha: tl.tensor, out: tl.tensor, SIDE: tl.constexpr) -> Source:
    return warpgroup_mma(keys.tail, keys.halves[SIDE], out * along_rows(alpha, out), is_async=True)


@gluon.jit
def _publish(
    memory: Memory, weights: Source, p: tl.tensor, statistics: tl.tuple, SIDE: tl.constexpr
) -> None:
    group_barrier()  # every warp has multiplied the tail
    weights.store(p.to(weights.dtype))
    for index in tl.static_range(3):
        memory.statistics[SIDE].index(index).store(statistics[index])
    fence_async_shared()
    group_barrier()
    mbarrier.arrive(memory.weighed.index(SIDE))


@gluon.jit
def _receive(memory: Memory, SIDE: tl.constexpr, count: tl.tensor) -> tl.tuple:
    by_row: tl.constexpr = gl.SliceLayout(1, product_layout(STEP))
    mbarrier.wait(memory.weighed.index(SIDE), count & 1)
    found = memory.statistics[SIDE]
    return found.index(0).load(by_row), found.index(1).load(by_row), found.index(2).load(by_row)


@gluon.jit
def _finish(
    out: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    staging: Source,
    job: Job,
    problem: Problem,
    results: Results,
    SIDE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    row_max, rows = in_natural_units(row_max, problem.scoring, C), indices(row_max, 0)
    if job.splits > 1:
        factor, lse = normalize(row_max, row_sum, None, rows)
        place = job.partial + job.split
        if SIDE == 0:
            gl.store(results.partial_lse + place * ROWS + rows, lse)
        cells = row_pointers(results.partial, place, place * 0, indices(out, 0)[:, None])
        gl.store(cells + SIDE * C.half + indices(out, 1)[None, :], _scaled(out, factor))
    else:
        heads = jobs.heads_and_tokens(problem, job, rows)[0]
        factor, lse = normalize(row_max, row_sum, results.sinks, heads)
        if SIDE == 0:
            jobs.store_lse(results, problem, job, rows, lse)
        staging.store(_scaled(out, factor).to(staging.dtype))
        tile = staging.load(by_lines())
        lines, columns = indices(tile, 0)[:, None], SIDE * C.half + indices(tile, 1)[None, :]
        wanted = (job.first_row + lines <= job.last_row) & (columns < C.value_dim)
        gl.store(jobs.own_rows(results.output, problem, job, lines) + columns, tile, wanted)


@gluon.jit
def _scaled(out: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """A row without keys is zero, even if another row's key is NaN."""
    factor = along_rows(factor, out)
    return gl.where(factor == 0, 0.0, out * factor)
