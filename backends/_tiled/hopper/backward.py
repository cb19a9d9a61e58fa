"""Device code: the backward pass. Each warp group has 64 of a job's rows."""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_init, warpgroup_mma_wait

from ..._runtime.launch import View
from ..arguments import Problem, Walk
from ..device import backward
from ..device.backward import Statistics, product_gradient, recompute
from ..device.forward import Results
from ..device.geometry import Step, begin_walk, job_at, take_step
from ..device.memory import Source, indices, tile_pointers
from ..device.scores import drop, dropout_keys
from .parts import ROWS, operand_layout, product_layout
from .pieces import (
    as_weights,
    await_all,
    begin_scores,
    begin_sums,
    first_width,
    new_sums,
    pieces,
)
from .pipeline import (
    Pipeline,
    bias_of,
    keep_order,
    own_operand,
    own_tile,
    receive,
    receive_place,
    release,
    release_step,
    rows_layout,
    run,
    store,
)
from .query_shares import Rows, add_share, begin_share, hand_over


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
    run(
        _query_gradient, arguments, owned, target, key, value, None, bias, counter,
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
    target: Source,
    problem: Problem,
    walk: Walk,
    bias: Source,
    counter: tl.tensor,
    C: tl.constexpr,
) -> None:
    grads = (key_grad, value_grad)
    work: tl.constexpr = _key_gradients if C.only == "" else _one_gradient
    owned = (key,) if C.only == "values" else (key, value)
    run(work, grads, owned, target, query, out_grad, prepared, bias, counter, problem, walk, C)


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

        dq = new_sums(C.head_columns)
        for index in range(steps):
            column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
            q = own_operand(pipeline, 0, turn, count, GROUP, C)
            do = own_operand(pipeline, 1, turn, count, GROUP, C)
            k = receive(pipeline.first, count)  # (step, head_width)
            pending = begin_scores(q, k, C.head_columns)
            pending_dp = begin_scores(do, receive(pipeline.second, count), C.value_columns)
            bias = bias_of(pipeline, count, GROUP, C) if C.bias_tiles else None
            products = warpgroup_mma_wait(pieces(C.value_columns), [pending])  # (ROWS, step)
            step = Step(problem, walk, job, job.head, random, column, flagged)
            p, inner, keep = recompute(products, bias, shift[:, None], step, C)
            keep_order(pipeline.second, count)
            dp, p = warpgroup_mma_wait(0, [pending_dp, p])
            release(pipeline.second, count)
            ds = product_gradient(p, dp, delta[:, None], inner, keep, bias_grad, step, C)
            used = as_weights(ds, k.dtype, C.head_columns)
            dq, used = await_all(0, begin_sums(used, k, dq, C.head_columns), used)
            release(pipeline.first, count)
            count += 1
        release(pipeline.own, turn)
        dq = [piece * problem.scoring.scale for piece in dq]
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
        dk, dv = new_sums(C.head_columns), new_sums(C.value_columns)
        began, earlier = count, Rows(job.head, job.start)
        if C.lagging:
            summing_k = [warpgroup_mma_init(piece) for piece in dk]
            summing_v = [warpgroup_mma_init(piece) for piece in dv]
            used_p = gl.zeros([ROWS, C.step], dtype, operand_layout(first_width(C.value_columns)))
            used_ds = gl.zeros([ROWS, C.step], dtype, operand_layout(first_width(C.head_columns)))
        for member in range(problem.group):
            head = job.head * problem.group + member
            first, steps, entry = begin_walk(problem, walk, whole, head, C)
            random = dropout_keys(problem, job, head)
            for index in range(steps):
                column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
                k = own_operand(pipeline, 0, turn, count, GROUP, C)
                v = own_operand(pipeline, 1, turn, count, GROUP, C)
                q = receive(pipeline.first, count)  # (step, head_width)
                pending = begin_scores(k, q, C.head_columns)
                do = receive(pipeline.second, count)  # (step, value_width)
                pending_dp = begin_scores(v, do, C.value_columns)
                shift = pipeline.statistics.index(count % C.stages * 2).load(by_column)  # (step,)
                bias = bias_of(pipeline, count, GROUP, C) if C.bias_tiles else None
                if C.lagging:
                    products, dv, dk, used_p, used_ds = await_all(
                        pieces(C.value_columns), pending, summing_v, summing_k, used_p, used_ds
                    )
                    release_step(pipeline, count - 1, count > began)
                else:
                    products = warpgroup_mma_wait(pieces(C.value_columns), [pending])
                step = Step(problem, walk, job, head, random, column, flagged)
                p, inner, keep = recompute(products, bias, shift[None, :], step, C)
                used_p = as_weights(drop(p, keep, problem), q.dtype, C.value_columns)
                if problem.scoring.softcap is not None and C.score_mod is None:
                    p *= 1 - inner * inner  # one tile fewer waits in registers
                left = None if C.score_mod is None else inner
                summing_v = begin_sums(used_p, do, dv, C.value_columns)
                dp, p = warpgroup_mma_wait(len(summing_v), [pending_dp, p])
                delta = pipeline.statistics.index(count % C.stages * 2 + 1).load(by_column)
                ds = product_gradient(p, dp, delta[None, :], left, keep, None, step, C)
                used_ds = as_weights(ds, q.dtype, C.head_columns)
                summing_k = begin_sums(used_ds, q, dk, C.head_columns)
                if C.adds_queries:
                    summing_q = begin_share(pipeline, turn, count, GROUP, C)
                    hand_over(pipeline, count, used_ds, GROUP, C)
                    dv, dk, dq, used_p, used_ds = await_all(
                        0, summing_v, summing_k, summing_q, used_p, used_ds
                    )
                    release_step(pipeline, count)
                    add_share(pipeline, dq, job, earlier, count > began, count, GROUP, C)
                    earlier = Rows(head, column)
                elif not C.lagging:
                    dv, dk, used_p, used_ds = await_all(0, summing_v, summing_k, used_p, used_ds)
                    release_step(pipeline, count)
                count += 1
        if C.lagging:
            dv, dk, used_p, used_ds = await_all(0, summing_v, summing_k, used_p, used_ds)
            release_step(pipeline, count - 1, count > began)
        if C.adds_queries:
            last = warpgroup_mma_wait(0, [begin_share(pipeline, turn, count, GROUP, C)])
            add_share(pipeline, last, job, earlier, count > began, None, GROUP, C)
        release(pipeline.own, turn)
        dk = [backward.finish_key_gradient(piece, problem, job) for piece in dk]
        dv = [backward.finish_value_gradient(piece, problem, job) for piece in dv]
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
    columns: tl.constexpr = C.value_columns if of_values else C.head_columns
    later: tl.constexpr = 0 if of_values else pieces(C.value_columns)
    turn, count = 0, 0
    place = receive_place(pipeline, turn, C)
    while place.batch >= 0:
        job, whole = job_at(problem, place, GROUP * ROWS, C), job_at(problem, place, 0, C)
        total = new_sums(columns)
        for member in range(problem.group):
            head = job.head * problem.group + member
            first, steps, entry = begin_walk(problem, walk, whole, head, C)
            random = dropout_keys(problem, job, head)
            for index in range(steps):
                column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
                step = Step(problem, walk, job, head, random, column, flagged)
                q = receive(pipeline.first, count)  # (step, head_width)
                pending = begin_scores(
                    own_operand(pipeline, 0, turn, count, GROUP, C), q, C.head_columns
                )
                if not of_values:
                    v = own_operand(pipeline, 1, turn, count, GROUP, C)
                    pending_dp = begin_scores(v, receive(pipeline.second, count), C.value_columns)
                products = warpgroup_mma_wait(later, [pending])  # (ROWS, step)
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
                used = as_weights(tile, q.dtype, columns)
                total, used = await_all(0, begin_sums(used, walked, total, columns), used)
                if of_values:
                    release(pipeline.second, count)
                release(pipeline.first, count)
                count += 1
        release(pipeline.own, turn)
        if of_values:
            total = [backward.finish_value_gradient(piece, problem, job) for piece in total]
            store(grads[1], pipeline, job, total, C.value_dim, GROUP, C)
        else:
            total = [backward.finish_key_gradient(piece, problem, job) for piece in total]
            store(grads[0], pipeline, job, total, C.head_dim, GROUP, C)
        turn += 1
        place = receive_place(pipeline, turn, C)
