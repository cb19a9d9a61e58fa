"""Device code: what the warp groups do. Each has 64 of a job's rows, and products run unawaited.

Owned tiles stay in shared memory. Held in registers they are 3% faster, but ptxas 12.8 then
overwrites them inside the loop when another product has the same shape.
"""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from ..._runtime.launch import View
from ..arguments import Problem, Walk
from ..device import backward
from ..device.backward import Statistics, product_gradient, recompute
from ..device.forward import Results, finish_rows, softmax_step
from ..device.geometry import Step, begin_walk, job_at, steps_in_reach, take_step
from ..device.memory import Source, indices, tile_pointers
from ..device.scores import NEG_INF, drop, dropout_keys
from .parts import (
    ROWS,
    along_rows,
    as_operand,
    begin_scores,
    operand_layout,
    product_layout,
    zeros,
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
    release_step,
    rows_layout,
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
    targets = (target,) if C.tma_store else ()
    run(_attend, results, (query,), targets, key, value, None, bias, counter, problem, walk, C)


@gluon.jit
def query_gradient(
    query: Source,
    key: Source,
    value: Source,
    out: Source,
    out_grad: Source,
    statistics: Statistics,
    query_grad: Results,
    bias_grad: View,
    target: Source,
    problem: Problem,
    walk: Walk,
    bias: Source,
    counter: tl.tensor,
    C: tl.constexpr,
) -> None:
    arguments = (statistics, query_grad, bias_grad, out if C.lean else None)
    owned = (query, out_grad) if C.lean else (query, out_grad, out)
    targets = (target,) if C.tma_store else ()
    run(
        _query_gradient, arguments, owned, targets, key, value, None, bias, counter,
        problem, walk, C,
    )  # fmt: skip


@gluon.jit
def key_value_gradients(
    query: Source,
    key: Source,
    value: Source,
    out_grad: Source,
    prepared: View,
    key_grad: Results,
    value_grad: Results,
    problem: Problem,
    walk: Walk,
    bias: Source,
    counter: tl.tensor,
    C: tl.constexpr,
) -> None:
    grads = (key_grad, value_grad)
    work: tl.constexpr = _key_gradients if C.only == "" else _one_gradient
    owned = (key,) if C.only == "values" else (key, value)
    run(work, grads, owned, (), query, out_grad, prepared, bias, counter, problem, walk, C)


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
        out = zeros(C.value_width)
        if C.own > 2 * ROWS:
            needed = steps_in_reach(walk, job, first, steps, ROWS, C)
            for index in range(needed):
                column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
                pending = begin_scores(q, receive(pipeline.first, count), C.head_dim)
                products = warpgroup_mma_wait(0, [pending])  # (ROWS, step)
                release(pipeline.first, count)
                step = Step(problem, walk, job, job.head, random, column, flagged)
                p, alpha, row_max, row_sum = softmax_step(products, None, row_max, row_sum, step, C)
                out = _add_values(pipeline, count, as_operand(p, dtype, C.value_width), alpha, out)
                count += 1
            release(pipeline.own, turn)
            count = pass_over(pipeline, count, steps - needed)
        elif steps > 0:
            column, flagged, entry = take_step(walk, job, first, steps, 0, entry, C)
            k = receive(pipeline.first, count)  # (step, head_width)
            pending = begin_scores(q, k, C.head_dim)
            bias = bias_of(pipeline, count, GROUP, C) if C.bias_tiles else None
            products = warpgroup_mma_wait(0, [pending])  # (ROWS, step)
            release(pipeline.first, count)
            first_step = Step(problem, walk, job, job.head, random, column, flagged)
            p, alpha, row_max, row_sum = softmax_step(
                products, bias, row_max, row_sum, first_step, C
            )
            used = as_operand(p, dtype, C.value_width)
            for index in range(1, steps):
                column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
                q = own_operand(pipeline, 0, turn, count, GROUP, C)
                k = receive(pipeline.first, count + 1)  # (step, head_width)
                pending = begin_scores(q, k, C.head_dim)
                out *= along_rows(alpha, out)
                summing = warpgroup_mma(used, receive(pipeline.second, count), out, is_async=True)
                later = bias_of(pipeline, count + 1, GROUP, C) if C.bias_tiles else None
                products = warpgroup_mma_wait(1, [pending])  # (ROWS, step)
                release(pipeline.first, count + 1)
                step = Step(problem, walk, job, job.head, random, column, flagged)
                p, alpha, row_max, row_sum = softmax_step(
                    products, later, row_max, row_sum, step, C
                )
                keep_order(pipeline.second, count)
                out, p, used = warpgroup_mma_wait(0, [summing, p, used])
                release(pipeline.second, count)
                used = as_operand(p, dtype, C.value_width)
                count += 1
            release(pipeline.own, turn)
            out = _add_values(pipeline, count, used, alpha, out)
            count += 1
        else:
            release(pipeline.own, turn)

        out *= along_rows(finish_rows(row_max, row_sum, results, problem, job, C), out)
        store(results, pipeline, job, out, C.value_dim, GROUP, C)
        turn += 1
        place = receive_place(pipeline, turn, C)


@gluon.jit
def _add_values(
    pipeline: Pipeline, count: tl.tensor, used: tl.tensor, alpha: tl.tensor, out: tl.tensor
) -> tl.tensor:
    out *= along_rows(alpha, out)
    summing = warpgroup_mma(used, receive(pipeline.second, count), out, is_async=True)
    out, used = warpgroup_mma_wait(0, [summing, used])
    release(pipeline.second, count)
    return out


@gluon.jit
def _query_gradient(
    pipeline: Pipeline,
    arguments: tl.tuple,
    problem: Problem,
    walk: Walk,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    statistics, query_grad, bias_grad = arguments[0], arguments[1], arguments[2]
    layout: tl.constexpr = rows_layout(64) if C.lean else operand_layout(C.step)
    turn, count = 0, 0
    place = receive_place(pipeline, turn, C)
    while place.batch >= 0:
        job = job_at(problem, place, GROUP * ROWS, C)
        first, steps, entry = begin_walk(problem, walk, job_at(problem, place, 0, C), job.head, C)
        random = dropout_keys(problem, job, job.head)
        upstream = own_tile(pipeline, 1, turn, GROUP, C).load(layout)  # (ROWS, value_width)
        if C.lean:
            rows, columns = indices(upstream, 0)[:, None], indices(upstream, 1)[None, :]
            cells = tile_pointers(arguments[3], job.batch, job.head, job.start, rows, columns)
            o = gl.load(cells, (job.start + rows < job.row_high) & (columns < C.value_dim), 0.0)
        else:
            o = own_tile(pipeline, 2, turn, GROUP, C).load(layout)
        delta = gl.sum(o.to(gl.float32) * upstream.to(gl.float32), 1)
        delta = gl.convert_layout(delta, gl.SliceLayout(1, product_layout(C.step)))
        shift, delta = backward.prepare_rows(delta, statistics, problem, job, C)

        dq = zeros(C.head_width)
        for index in range(steps):
            column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
            q = own_operand(pipeline, 0, turn, count, GROUP, C)
            do = own_operand(pipeline, 1, turn, count, GROUP, C)
            k = receive(pipeline.first, count)  # (step, head_width)
            pending = begin_scores(q, k, C.head_dim)
            pending_dp = begin_scores(do, receive(pipeline.second, count), C.value_dim)
            bias = bias_of(pipeline, count, GROUP, C) if C.bias_tiles else None
            products = warpgroup_mma_wait(1, [pending])  # (ROWS, step)
            step = Step(problem, walk, job, job.head, random, column, flagged)
            p, inner, keep = recompute(products, bias, shift[:, None], step, C)
            keep_order(pipeline.second, count)
            dp, p = warpgroup_mma_wait(0, [pending_dp, p])
            release(pipeline.second, count)
            ds = product_gradient(p, dp, delta[:, None], inner, keep, bias_grad, step, C)
            used = as_operand(ds, k.dtype, C.head_width)
            dq, used = warpgroup_mma_wait(0, [warpgroup_mma(used, k, dq, is_async=True), used])
            release(pipeline.first, count)
            count += 1
        release(pipeline.own, turn)
        dq *= problem.scoring.scale
        store(query_grad, pipeline, job, dq, C.head_dim, GROUP, C)
        turn += 1
        place = receive_place(pipeline, turn, C)


@gluon.jit
def _key_gradients(
    pipeline: Pipeline,
    grads: tl.tuple,
    problem: Problem,
    walk: Walk,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    by_column: tl.constexpr = gl.SliceLayout(0, product_layout(C.step))
    dtype: tl.constexpr = pipeline.first.tiles.dtype
    turn, count = 0, 0
    place = receive_place(pipeline, turn, C)
    while place.batch >= 0:
        job, whole = job_at(problem, place, GROUP * ROWS, C), job_at(problem, place, 0, C)
        dk, dv = zeros(C.head_width), zeros(C.value_width)
        if C.lagging:
            summing_k, summing_v, began = warpgroup_mma_init(dk), warpgroup_mma_init(dv), count
            used_p = gl.zeros([ROWS, C.step], dtype, operand_layout(C.value_width))
            used_ds = gl.zeros([ROWS, C.step], dtype, operand_layout(C.head_width))
        for member in range(problem.group):
            head = job.head * problem.group + member
            first, steps, entry = begin_walk(problem, walk, whole, head, C)
            random = dropout_keys(problem, job, head)
            for index in range(steps):
                column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
                k = own_operand(pipeline, 0, turn, count, GROUP, C)
                v = own_operand(pipeline, 1, turn, count, GROUP, C)
                q = receive(pipeline.first, count)  # (step, head_width)
                pending = begin_scores(k, q, C.head_dim)
                do = receive(pipeline.second, count)  # (step, value_width)
                pending_dp = begin_scores(v, do, C.value_dim)
                shift = pipeline.statistics.index(count % C.stages * 2).load(by_column)  # (step,)
                bias = bias_of(pipeline, count, GROUP, C) if C.bias_tiles else None
                if C.lagging:
                    products, dv, dk, used_p, used_ds = warpgroup_mma_wait(
                        1, [pending, summing_v, summing_k, used_p, used_ds]
                    )
                    release_step(pipeline, count - 1, count > began)
                else:
                    products = warpgroup_mma_wait(1, [pending])  # (ROWS, step)
                step = Step(problem, walk, job, head, random, column, flagged)
                p, inner, keep = recompute(products, bias, shift[None, :], step, C)
                used_p = as_operand(drop(p, keep, problem), q.dtype, C.value_width)
                if problem.scoring.softcap is not None and C.score_mod is None:
                    p *= 1 - inner * inner  # one tile fewer waits in registers
                left = None if C.score_mod is None else inner
                summing_v = warpgroup_mma(used_p, do, dv, is_async=True)
                dp, p = warpgroup_mma_wait(1, [pending_dp, p])
                delta = pipeline.statistics.index(count % C.stages * 2 + 1).load(by_column)
                ds = product_gradient(p, dp, delta[None, :], left, keep, None, step, C)
                used_ds = as_operand(ds, q.dtype, C.head_width)
                summing_k = warpgroup_mma(used_ds, q, dk, is_async=True)
                if not C.lagging:
                    dv, dk, used_p, used_ds = warpgroup_mma_wait(
                        0, [summing_v, summing_k, used_p, used_ds]
                    )
                    release_step(pipeline, count)
                count += 1
        if C.lagging:
            dv, dk, used_p, used_ds = warpgroup_mma_wait(0, [summing_v, summing_k, used_p, used_ds])
            release_step(pipeline, count - 1, count > began)
        release(pipeline.own, turn)
        dk, dv = backward.finish_gradients(dk, dv, problem, job)
        store(grads[0], pipeline, job, dk, C.head_dim, GROUP, C)
        store(grads[1], pipeline, job, dv, C.value_dim, GROUP, C)
        turn += 1
        place = receive_place(pipeline, turn, C)


@gluon.jit
def _one_gradient(
    pipeline: Pipeline,
    grads: tl.tuple,
    problem: Problem,
    walk: Walk,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """dK or dV. The scores are computed for each, but every product has its full size."""
    by_column: tl.constexpr = gl.SliceLayout(0, product_layout(C.step))
    of_values: tl.constexpr = C.only == "values"
    width: tl.constexpr = C.value_width if of_values else C.head_width
    turn, count = 0, 0
    place = receive_place(pipeline, turn, C)
    while place.batch >= 0:
        job, whole = job_at(problem, place, GROUP * ROWS, C), job_at(problem, place, 0, C)
        total = zeros(width)
        for member in range(problem.group):
            head = job.head * problem.group + member
            first, steps, entry = begin_walk(problem, walk, whole, head, C)
            random = dropout_keys(problem, job, head)
            for index in range(steps):
                column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
                step = Step(problem, walk, job, head, random, column, flagged)
                q = receive(pipeline.first, count)  # (step, head_width)
                pending = begin_scores(
                    own_operand(pipeline, 0, turn, count, GROUP, C), q, C.head_dim
                )
                if not of_values:
                    v = own_operand(pipeline, 1, turn, count, GROUP, C)
                    pending_dp = begin_scores(v, receive(pipeline.second, count), C.value_dim)
                products = warpgroup_mma_wait(0 if of_values else 1, [pending])  # (ROWS, step)
                shift = pipeline.statistics.index(count % C.stages * 2).load(by_column)  # (step,)
                p, inner, keep = recompute(products, None, shift[None, :], step, C)
                if of_values:
                    tile, walked = drop(p, keep, problem), receive(pipeline.second, count)
                else:
                    keep_order(pipeline.first, count)
                    dp, p = warpgroup_mma_wait(0, [pending_dp, p])
                    release(pipeline.second, count)
                    delta = pipeline.statistics.index(count % C.stages * 2 + 1).load(by_column)
                    tile = product_gradient(p, dp, delta[None, :], inner, keep, None, step, C)
                    walked = q
                used = as_operand(tile, q.dtype, width)
                summing = warpgroup_mma(used, walked, total, is_async=True)
                total, used = warpgroup_mma_wait(0, [summing, used])
                if of_values:
                    release(pipeline.second, count)
                release(pipeline.first, count)
                count += 1
        release(pipeline.own, turn)
        total = backward.finish_gradients(total, total, problem, job)[1 if of_values else 0]
        dim: tl.constexpr = C.value_dim if of_values else C.head_dim
        store(grads[1 if of_values else 0], pipeline, job, total, dim, GROUP, C)
        turn += 1
        place = receive_place(pipeline, turn, C)
