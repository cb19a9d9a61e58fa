"""The backward kernels. Each gradient row has one owner, so no sum depends on timing."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.launch import View
from ..arguments import Problem, Walk
from .forward import Results
from .geometry import Step, TileJob, begin_walk, find_job, take_step
from .memory import Source, indices, load_own, load_step, store_own
from .products import add_product, as_factor, inner_products
from .scores import NEG_INF, bias_tile, drop, dropout_keys, kept, positions, score_tile
from .softmax import shift_of_lse, weights


class Statistics(NamedTuple):
    """Float32 numbers for each query."""

    lse: tl.tensor  # contiguous (batch, heads, q_len)
    lse_grad: tl.tensor | None
    # (batch, heads, 2, q_len rounded up to 4) that the first kernel writes for the second:
    # the shift that `weights` takes, and delta, which is sum(out * out_grad) - lse_grad.
    prepared: View


@triton.jit
def query_gradient(
    query: View,
    key: Source,
    value: Source,
    out: View,
    out_grad: View,
    statistics: Statistics,
    query_grad: Results,
    bias_grad: View,
    problem: Problem,
    walk: Walk,
    C: tl.constexpr,
) -> None:
    """dQ and the bias's gradient for one tile of queries, and the statistics of its rows."""
    job = find_job(problem, walk, C)
    first, steps, entry = begin_walk(problem, walk, job, job.head, C)
    random = dropout_keys(problem, job, job.head)
    kv_head = job.head // problem.group
    q = as_factor(load_own(query, job, C.head_dim, C.head_width, C), C)  # (own, head_width)
    do = load_own(out_grad, job, C.value_dim, C.value_width, C)  # (own, value_width)
    o = load_own(out, job, C.value_dim, C.value_width, C)
    delta = tl.sum(o.to(tl.float32) * do.to(tl.float32), 1)  # (own,)
    shift, delta = prepare_rows(delta, statistics, problem, job, C)
    do = as_factor(do, C)

    dq = tl.zeros([C.own, C.head_width], tl.float32)
    for index in range(steps):
        column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
        step = Step(problem, walk, job, job.head, random, column, flagged)
        # (step, head_width) and (step, value_width)
        k = load_step(key, job, kv_head, column, 0, C.head_dim, C.head_width, C)
        v = load_step(value, job, kv_head, column, 0, C.value_dim, C.value_width, C)
        products, dp = inner_products(q, k, C), inner_products(do, v, C)  # (own, step)
        p, inner, keep = recompute(products, None, shift[:, None], step, C)
        ds = product_gradient(p, dp, delta[:, None], inner, keep, bias_grad, step, C)
        dq = add_product(dq, ds, k, C)
    dq *= problem.scoring.scale
    store_own(query_grad.whole, query_grad.partial, job, 0, dq, C.head_dim, C)


@triton.jit
def key_value_gradients(
    query: Source,
    key: View,
    value: View,
    out_grad: Source,
    prepared: View,
    key_grad: Results,
    value_grad: Results,
    problem: Problem,
    walk: Walk,
    C: tl.constexpr,
) -> None:
    """dK and dV for one tile of keys, over every query head of its group. Tiles are transposed."""
    job = find_job(problem, walk, C)
    k = as_factor(load_own(key, job, C.head_dim, C.head_width, C), C)  # (own, head_width)
    v = as_factor(load_own(value, job, C.value_dim, C.value_width, C), C)  # (own, value_width)

    dk = tl.zeros([C.own, C.head_width], tl.float32)
    dv = tl.zeros([C.own, C.value_width], tl.float32)
    for member in range(problem.group):
        head = job.head * problem.group + member
        first, steps, entry = begin_walk(problem, walk, job, head, C)
        random = dropout_keys(problem, job, head)
        shifts, deltas = prepared_rows(prepared, job, head)
        for index in range(steps):
            column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
            step = Step(problem, walk, job, head, random, column, flagged)
            # (step, head_width) and (step, value_width)
            q = load_step(query, job, head, column, 0, C.head_dim, C.head_width, C)
            do = load_step(out_grad, job, head, column, 0, C.value_dim, C.value_width, C)
            queries = tl.arange(0, C.step)
            exists = queries < tl.cdiv(job.column_high, 4) * 4 - column
            shift = tl.load(shifts + column + queries, mask=exists, other=0.0)  # (step,)
            delta = tl.load(deltas + column + queries, mask=exists, other=0.0)
            if problem.packing is not None:  # the ends of the tile may be another sequence's NaN
                is_own = _in_sequence(column + queries, job)
                shift, delta = tl.where(is_own, shift, 0.0), tl.where(is_own, delta, 0.0)

            products, dp = inner_products(k, q, C), inner_products(v, do, C)  # (own, step)
            # Never taken. Where Triton sees one product feed another, it has both warp groups
            # compute all 64 rows. Behind a branch, each takes half of the columns.
            if C.own == 64 and C.warps == 8 and index < 0:
                dp *= 2
            p, inner, keep = recompute(products, None, shift[None, :], step, C)
            dv = add_product(dv, drop(p, keep, problem), do, C)
            ds = product_gradient(p, dp, delta[None, :], inner, keep, None, step, C)
            dk = add_product(dk, ds, q, C)

    dk, dv = finish_key_gradient(dk, problem, job), finish_value_gradient(dv, problem, job)
    store_own(key_grad.whole, key_grad.partial, job, 0, dk, C.head_dim, C)
    store_own(value_grad.whole, value_grad.partial, job, 0, dv, C.value_dim, C)


@triton.jit
def recompute(
    products: tl.tensor, bias: tl.tensor, shift: tl.tensor, step: Step, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The forward pass's weights, `score_step`'s second result, and what dropout kept."""
    scores, inner = score_tile(products, bias, step, C)
    return weights(scores, shift, step.problem.scoring, C), inner, kept(scores, step, C)


@triton.jit
def product_gradient(
    p: tl.tensor,
    dp: tl.tensor,
    delta: tl.tensor,
    inner: tl.tensor,
    keep: tl.tensor,
    bias_grad: View,
    step: Step,
    C: tl.constexpr,
) -> tl.tensor:
    """The gradient of scale * q·k for one tile. The bias's and a function's are written too."""
    problem = step.problem
    if problem.dropout is not None:
        dp = drop(dp * problem.dropout.boost, keep, problem)
    ds = p * (dp - delta)
    capped = inner
    if C.score_mod is not None:
        capped, given = inner
        job, rows = step.job, step.job.start + indices(ds, 0)[:, None]
        seen = (p != 0) & (rows >= job.row_low) & (rows < job.row_high)
        arguments = positions(ds, step, C).arguments
        ds = C.score_gradient(ds, seen, given, arguments, problem.scoring.captured)
    if bias_grad is not None:
        pointers, exists = bias_tile(bias_grad, ds, step, C)
        if problem.packing is not None:  # a row of NaN must not spill into the next sequence
            ds = tl.where(_in_sequence(step.column + indices(ds, 1), step.job)[None, :], ds, 0.0)
        if C.shared_bias_grad:
            tl.atomic_add(pointers, ds, mask=exists, sem="relaxed")
        else:
            tl.store(pointers, ds.to(pointers.dtype.element_ty), mask=exists)
    if problem.scoring.softcap is not None and capped is not None:
        ds *= 1 - capped * capped
    return ds


@triton.jit
def _in_sequence(columns: tl.tensor, job: TileJob) -> tl.tensor:
    return (columns >= job.column_low) & (columns < job.column_high)


@triton.jit
def finish_key_gradient(dk: tl.tensor, problem: Problem, job: TileJob) -> tl.tensor:
    return _existing(dk * problem.scoring.scale, problem, job)


@triton.jit
def finish_value_gradient(dv: tl.tensor, problem: Problem, job: TileJob) -> tl.tensor:
    return _existing(dv if problem.dropout is None else dv * problem.dropout.boost, problem, job)


@triton.jit
def _existing(grad: tl.tensor, problem: Problem, job: TileJob) -> tl.tensor:
    if problem.lengths is not None:  # keys that do not exist were not hidden, and are written
        rows = job.start + indices(grad, 0)[:, None]
        grad = tl.where((rows >= job.row_low) & (rows < job.row_high), grad, 0.0)
    return grad


@triton.jit
def prepare_rows(
    delta: tl.tensor, statistics: Statistics, problem: Problem, job: TileJob, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows' shifts and deltas, given sum(out * out_grad). They are saved for dK and dV."""
    rows = job.start + indices(delta, 0)
    exists = rows < job.row_high
    places = (job.batch * problem.heads + job.head).to(tl.int64) * problem.q_len + rows
    lse = tl.load(statistics.lse + places, mask=exists, other=NEG_INF)
    if problem.packing is not None:  # a spare row's gradient may be NaN, and a sink would sum it
        delta = tl.where(job.column_low < job.column_high, delta, 0.0)
    if statistics.lse_grad is not None:
        delta -= tl.load(statistics.lse_grad + places, mask=exists, other=0.0)
    delta = tl.where(lse == NEG_INF, 0.0, delta)
    shift = shift_of_lse(lse, C)
    shifts, deltas = prepared_rows(statistics.prepared, job, job.head)
    is_padding = (rows >= problem.q_len) & (rows < tl.cdiv(problem.q_len, 4) * 4)
    tl.store(shifts + rows, shift, mask=exists | is_padding)
    tl.store(deltas + rows, delta, mask=exists | is_padding)
    return shift, delta


@triton.jit
def prepared_rows(prepared: View, job: TileJob, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    shifts = prepared.pointer + job.batch.to(tl.int64) * prepared.batch_stride
    shifts += head.to(tl.int64) * prepared.head_stride
    return shifts, shifts + prepared.row_stride
