"""Device code: the forward pass. Each warp group has 64 of a job's rows.

Owned tiles stay in shared memory. Held in registers they are 3% faster, but ptxas 12.8 then
overwrites them inside the loop when another product has the same shape.
"""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ..arguments import Problem, Walk
from ..device.forward import Results, finish_rows, softmax_step
from ..device.geometry import Step, begin_walk, job_at, steps_in_reach, take_step
from ..device.memory import Source
from ..device.scores import NEG_INF, dropout_keys
from .parts import ROWS, product_layout
from .pieces import (
    as_weights,
    await_all,
    begin_scores,
    begin_sums,
    new_sums,
    rescaled,
    times_rows,
)
from .pipeline import (
    Pipeline,
    bias_of,
    keep_order,
    own_operand,
    own_tile,
    pass_over,
    receive,
    receive_place,
    release,
    run,
    store,
)


@gluon.jit
def attend(
    query: Source,
    key: Source,
    value: Source,
    results: Results,
    target: Source,
    problem: Problem,
    walk: Walk,
    bias: Source,
    counter: tl.tensor,
    C: tl.constexpr,
) -> None:
    run(_attend, results, (query,), target, key, value, None, bias, counter, problem, walk, C)


@gluon.jit
def _attend(
    pipeline: Pipeline,
    results: Results,
    problem: Problem,
    walk: Walk,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """A step's softmax runs while the step before it is multiplied by its values.

    Three or four warp groups lack the registers for that, and fill each other's waits instead.
    """
    by_row: tl.constexpr = gl.SliceLayout(1, product_layout(C.step))
    dtype: tl.constexpr = pipeline.first.tiles.dtype
    turn, count = 0, 0
    place = receive_place(pipeline, turn, C)
    while place.batch >= 0:
        job = job_at(problem, place, GROUP * ROWS, C)
        first, steps, entry = begin_walk(problem, walk, job_at(problem, place, 0, C), job.head, C)
        random = dropout_keys(problem, job, job.head)
        q = own_tile(pipeline, 0, turn, GROUP, C)  # (ROWS, head_width)
        row_max = gl.full([ROWS], NEG_INF, gl.float32, by_row)
        row_sum = gl.zeros([ROWS], gl.float32, by_row)
        out = new_sums(C.value_columns)
        needed = steps_in_reach(walk, job, first, steps, ROWS, C)
        if C.own > 2 * ROWS:
            for index in range(needed):
                column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
                pending = begin_scores(q, receive(pipeline.first, count), C.head_columns)
                products = warpgroup_mma_wait(0, [pending])  # (ROWS, step)
                release(pipeline.first, count)
                step = Step(problem, walk, job, job.head, random, column, flagged)
                p, alpha, row_max, row_sum = softmax_step(products, None, row_max, row_sum, step, C)
                used = as_weights(p, dtype, C.value_columns)
                out = _add_values(pipeline, count, used, alpha, out, C)
                count += 1
            release(pipeline.own, turn)
        elif needed > 0:
            column, flagged, entry = take_step(walk, job, first, steps, 0, entry, C)
            k = receive(pipeline.first, count)  # (step, head_width)
            pending = begin_scores(q, k, C.head_columns)
            bias = bias_of(pipeline, count, GROUP, C) if C.bias_tiles else None
            products = warpgroup_mma_wait(0, [pending])  # (ROWS, step)
            release(pipeline.first, count)
            first_step = Step(problem, walk, job, job.head, random, column, flagged)
            p, alpha, row_max, row_sum = softmax_step(
                products, bias, row_max, row_sum, first_step, C
            )
            used = as_weights(p, dtype, C.value_columns)
            for index in range(1, needed):
                column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
                q = own_operand(pipeline, 0, turn, count, GROUP, C)
                k = receive(pipeline.first, count + 1)  # (step, head_width)
                pending = begin_scores(q, k, C.head_columns)
                out = rescaled(out, alpha)
                summing = begin_sums(used, receive(pipeline.second, count), out, C.value_columns)
                later = bias_of(pipeline, count + 1, GROUP, C) if C.bias_tiles else None
                products = warpgroup_mma_wait(len(summing), [pending])  # (ROWS, step)
                release(pipeline.first, count + 1)
                step = Step(problem, walk, job, job.head, random, column, flagged)
                p, alpha, row_max, row_sum = softmax_step(
                    products, later, row_max, row_sum, step, C
                )
                keep_order(pipeline.second, count)
                out, p, used = await_all(0, summing, p, used)
                release(pipeline.second, count)
                used = as_weights(p, dtype, C.value_columns)
                count += 1
            release(pipeline.own, turn)
            out = _add_values(pipeline, count, used, alpha, out, C)
            count += 1
        else:
            release(pipeline.own, turn)
        count = pass_over(pipeline, count, steps - needed)

        out = times_rows(out, finish_rows(row_max, row_sum, results, problem, job, C))
        store(results, pipeline, job, out, C.value_dim, GROUP, C)
        turn += 1
        place = receive_place(pipeline, turn, C)


@gluon.jit
def _add_values(
    pipeline: Pipeline,
    count: tl.tensor,
    used: tl.tensor,
    alpha: tl.tensor,
    out: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    out = rescaled(out, alpha)
    summing = begin_sums(used, receive(pipeline.second, count), out, C.value_columns)
    out, used = await_all(0, summing, used)
    release(pipeline.second, count)
    return out
