"""Device code: the backward pass on a latent cache, scheduled by hand for Hopper in Gluon.

Its time is that of adding dK and dV to the second-level cache. So they go there straight from the
registers of two warp groups, while a third gathers the next step's keys.
"""

from __future__ import annotations

from typing import Any, NamedTuple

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

from .._runtime.launch import View
from .._runtime.releases import group_barrier
from .._tiled.device.memory import Source, indices
from .._tiled.device.scores import NEG_INF
from .._tiled.device.softmax import shift_of_lse, weights
from .._tiled.hopper.parts import ROWS, added_registers, new_barriers, product_layout, zeros
from .._tiled.latent import jobs, stages
from .._tiled.latent.jobs import Job, Problem
from .._tiled.latent.stages import STEP, TAIL, Stage, by_lines, opened
from .arguments import LatentGradients
from .backward import shifts_of

_LOADER_REGISTERS = tl.constexpr(40)


class Memory(NamedTuple):
    query: Stage
    out_grad: Stage  # its tail holds a step's weights
    keys: Stage
    score_grads: Source
    handed: Source  # barriers: the weights and their gradients are written, and they are used up


@gluon.jit
def latent_gradients(problem: Problem, grads: LatentGradients, C: tl.constexpr) -> None:
    dtype: tl.constexpr = problem.query.pointer.dtype.element_ty
    memory = Memory(
        stages.new_stage(dtype, C),
        stages.new_stage(dtype, C),
        stages.new_stage(dtype, C),
        stages.new_tile(dtype, STEP),
        new_barriers(2, 1),
    )
    gl.warp_specialize(
        [
            (_differentiate, (memory, problem, grads, 0, C)),
            (_differentiate, (memory, problem, grads, 1, C)),
            (_load, (memory, problem, grads.out_grad, C)),
        ],
        [4, 4],
        added_registers(2, C.registers, _LOADER_REGISTERS),
    )


@gluon.jit
def _load(memory: Memory, problem: Problem, out_grad: View, C: tl.constexpr) -> None:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, by_lines()))
    count = 0
    for item in range(gl.program_id(0), problem.count, gl.num_programs(0)):
        job, turn = jobs.read_job(problem, item), item // gl.num_programs(0)
        # First, since it waits for both warp groups, and the second reads all of the queries.
        own = jobs.own_rows(out_grad, problem, job, rows)
        stages.fill(memory.out_grad, turn, own, rows >= 0, C.value_dim)
        own = jobs.own_rows(problem.query, problem, job, rows)
        stages.fill(memory.query, turn, own, rows >= 0, C.head_dim)
        for start in range(job.first, job.end, STEP):
            keys = jobs.key_rows(problem.cache.key, problem.cache, job, start + rows, C)
            stages.fill(memory.keys, count, keys, start + rows < job.end, C.head_dim)
            count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _differentiate(
    memory: Memory, problem: Problem, grads: LatentGradients, SIDE: tl.constexpr, C: tl.constexpr
) -> None:
    """Each warp group has half of dQ. The first weighs the keys, and the second has the tail."""
    has_tail: tl.constexpr = SIDE == 1 and C.head_dim > 2 * C.half
    count = 0
    for item in range(gl.program_id(0), problem.count, gl.num_programs(0)):
        job, turn = jobs.read_job(problem, item), item // gl.num_programs(0)
        mbarrier.wait(memory.query.full.index(1), turn & 1)  # which comes last
        if SIDE == 0:
            shift, delta = _prepare_rows(opened(memory.out_grad, turn), job, problem, grads, C)
        dq, dq_tail = zeros(C.half), zeros(TAIL)
        for start in range(job.first, job.end, STEP):
            q, do = opened(memory.query, count), opened(memory.out_grad, count)
            k, ds = opened(memory.keys, count), memory.score_grads.index(count >> 31)
            if SIDE == 0:
                _weigh(memory, count, shift, delta, start, job, problem, C)
            else:
                mbarrier.wait(memory.handed.index(0), count & 1)
            dq = warpgroup_mma(ds, k.halves[SIDE], dq)
            if has_tail:
                dq_tail = warpgroup_mma(ds, k.tail, dq_tail)
            stages.release(k, True, SIDE)
            if SIDE == 1:  # while the first weighs the next step
                _scatter(
                    ds, q, grads.key, 0, C.head_dim, C.head_dim,
                    problem.scoring.scale, start, job, problem, C,
                )  # fmt: skip
            _scatter(
                do.tail, do, grads.value, SIDE * C.half, (SIDE + 1) * C.half, C.value_dim,
                1.0, start, job, problem, C,
            )  # fmt: skip
            if SIDE == 1:
                group_barrier()
                mbarrier.arrive(memory.handed.index(1))
            count += 1
        stages.release(memory.out_grad, True, SIDE)
        stages.release(memory.query, True, SIDE)
        _store(dq, SIDE * C.half, job, problem, grads, C)
        if has_tail:
            _store(dq_tail, 2 * C.half, job, problem, grads, C)


@gluon.jit
def _prepare_rows(
    do: Stage, job: Job, problem: Problem, grads: LatentGradients, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Their shifts and deltas, which are saved for the sinks. A spare row's weights are 0."""
    products = gl.zeros([ROWS, TAIL], gl.float32, by_lines())
    lines = jobs.own_rows(grads.out, problem, job, indices(products, 0))[:, None]
    for first in tl.static_range(0, C.value_dim, TAIL):
        columns = first + indices(products, 1)[None, :]
        o = gl.load(lines + columns, columns < C.value_dim, 0.0).to(gl.float32)
        products += o * _columns(do, first, C).load(by_lines()).to(gl.float32)
    delta = gl.convert_layout(gl.sum(products, 1), gl.SliceLayout(1, product_layout(STEP)))
    rows, statistics = indices(delta, 0), grads.statistics
    places, live = jobs.lse_places(problem, job, rows), job.first_row + rows <= job.last_row
    lse = gl.load(statistics.lse + places, live, NEG_INF)
    delta = gl.where(job.first < job.end, delta, 0.0)  # a row with no key may be given NaN
    if statistics.lse_grad is not None:
        delta -= gl.load(statistics.lse_grad + places, live, 0.0)
    shift, delta = shift_of_lse(lse, C), gl.where(lse == NEG_INF, 0.0, delta)
    heads, tokens = jobs.heads_and_tokens(problem, job, rows)
    shifts = shifts_of(statistics.prepared, job.batch, heads, tokens)
    gl.store(shifts, shift, live)
    gl.store(shifts + statistics.prepared.row_stride, delta, live)
    return shift, delta


@gluon.jit
def _weigh(
    memory: Memory,
    count: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
    start: tl.tensor,
    job: Job,
    problem: Problem,
    C: tl.constexpr,
) -> None:
    """Hand over a step's weights, and the gradients of its q·k."""
    do, k = opened(memory.out_grad, count), opened(memory.keys, count)
    pending = stages.begin_products(opened(memory.query, count), k, count, C.head_dim)
    pending_dp = stages.begin_products(do, k, count, C.value_dim)
    products, dp = warpgroup_mma_wait(0, [pending, pending_dp])
    scores, capped = jobs.scores_of(products, start, job, problem, C)
    p = weights(scores, shift[:, None], problem.scoring, C)
    ds = p * (dp - delta[:, None])
    if problem.scoring.softcap is not None:
        ds *= 1 - capped * capped
    mbarrier.wait(memory.handed.index(1), (count & 1) ^ 1)
    group_barrier()
    do.tail.store(p.to(do.tail.dtype))
    memory.score_grads.index(0).store(ds.to(do.tail.dtype))
    fence_async_shared()
    group_barrier()
    mbarrier.arrive(memory.handed.index(0))


@gluon.jit
def _scatter(
    by_key: Source,
    rows: Stage,
    total: View,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    DIM: tl.constexpr,
    factor: tl.tensor,
    start: tl.tensor,
    job: Job,
    problem: Problem,
    C: tl.constexpr,
) -> None:
    """Add `factor * by_key.T @ rows` to the keys' totals, from column FIRST to END."""
    layout: tl.constexpr = _swapped(2)
    slots = start + gl.arange(0, STEP, gl.SliceLayout(1, layout))
    lines = jobs.key_rows(total, problem.cache, job, slots, C)[:, None]
    for first in tl.static_range(FIRST, END if END < DIM else DIM, TAIL):
        tile = warpgroup_mma(
            by_key.permute((1, 0)), _columns(rows, first, C), zeros(TAIL), use_acc=False
        )
        tile = gl.convert_layout(_apart(gl.convert_layout(tile * factor, _swapped(1))), layout)
        columns, wanted = first + indices(tile, 1)[None, :], (slots < job.end)[:, None]
        if first + TAIL > DIM:
            wanted &= columns < DIM
        gl.atomic_add(lines + columns, tile, wanted, sem="relaxed")


@gluon.jit
def _columns(stage: Stage, FIRST: tl.constexpr, C: tl.constexpr) -> Source:
    if 2 * C.half <= FIRST:
        found = stage.tail
    else:
        found = stage.halves[FIRST // C.half].slice(FIRST % C.half, TAIL, dim=1)
    return found


@gluon.constexpr_function
def _swapped(times: int) -> Any:
    """A product's layout after threads swap halves: once for 16 bytes each, twice for whole lines.

    The cache adds a line of 128 bytes at 1.7 times the speed of four of its quarters.
    """
    in_thread, across = ([0, 16], [1, 0]) if times == 1 else ([1, 0], [0, 16])
    registers = [[0, 1], [0, 2], [8, 0], in_thread, [0, 32]]
    lanes = [[0, 8], [0, 4], across, [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 64])


@gluon.jit
def _apart(tile: tl.tensor) -> tl.tensor:
    """Keeps two conversions from becoming one, which would pass through shared memory."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [tile], gl.float32, True, 1)


@gluon.jit
def _store(
    dq: tl.tensor,
    FIRST: tl.constexpr,
    job: Job,
    problem: Problem,
    grads: LatentGradients,
    C: tl.constexpr,
) -> None:
    rows, columns = indices(dq, 0)[:, None], FIRST + indices(dq, 1)[None, :]
    wanted = (job.first_row + rows <= job.last_row) & (columns < C.head_dim)
    cells = jobs.own_rows(grads.query, problem, job, rows) + columns
    gl.store(cells, (dq * problem.scoring.scale).to(cells.dtype.element_ty), wanted)
