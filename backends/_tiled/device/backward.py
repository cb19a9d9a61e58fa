"""The backward kernels. Each gradient row has one owner, so no sum depends on timing."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.launch import View
from ..arguments import Problem, Walk
from .forward import Results
from .geometry import TileJob, begin_walk, find_job, take_step
from .memory import Source, indices, load_own, load_step, store_own
from .products import add_product, as_factor, inner_products
from .scores import NEVER, bias_tile, drop, dropout_keys, kept, score_tile, shift_of_lse, weights


class Statistics(NamedTuple):
    """Float32 numbers for each query."""

    lse: Any  # contiguous (batch, heads, q_len)
    lse_grad: Any
    # A View (batch, heads, 2, q_len rounded up to 4) that the first kernel writes for the second:
    # the shift that `weights` takes, and delta, which is sum(out * out_grad) - lse_grad.
    prepared: Any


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
    q = as_factor(load_own(query, job, C.head_dim, C.head_width, C), C)
    do = load_own(out_grad, job, C.value_dim, C.value_width, C)
    o = load_own(out, job, C.value_dim, C.value_width, C)
    delta = tl.sum(o.to(tl.float32) * do.to(tl.float32), 1)
    shift, delta = prepare_rows(delta, statistics, problem, job, C)
    do = as_factor(do, C)

    dq = tl.zeros([C.own, C.head_width], tl.float32)
    for index in range(steps):
        column, flagged, entry = take_step(walk, first, steps, index, entry, C)
        k = load_step(key, job, kv_head, column, 0, C.head_dim, C.head_width, C)
        v = load_step(value, job, kv_head, column, 0, C.value_dim, C.value_width, C)
        products = inner_products(q, k, C)
        dp = inner_products(do, v, C)
        scores, capped = score_tile(
            products, None, problem, walk, job, job.head, column, flagged, C
        )
        p = weights(scores, shift[:, None], problem, C)
        keep = kept(p, problem, job, random, column, C)
        ds = product_gradient(
            p, dp, delta[:, None], capped, keep, bias_grad, problem, job, column, C
        )
        dq = add_product(dq, ds, k, C)
    store_own(query_grad.whole, query_grad.partial, job, 0, dq * problem.scale, C.head_dim, C)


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
    k = as_factor(load_own(key, job, C.head_dim, C.head_width, C), C)
    v = as_factor(load_own(value, job, C.value_dim, C.value_width, C), C)

    dk = tl.zeros([C.own, C.head_width], tl.float32)
    dv = tl.zeros([C.own, C.value_width], tl.float32)
    for member in range(problem.group):
        head = job.head * problem.group + member
        first, steps, entry = begin_walk(problem, walk, job, head, C)
        random = dropout_keys(problem, job, head)
        shifts, deltas = prepared_rows(prepared, job, head)
        for index in range(steps):
            column, flagged, entry = take_step(walk, first, steps, index, entry, C)
            q = load_step(query, job, head, column, 0, C.head_dim, C.head_width, C)
            do = load_step(out_grad, job, head, column, 0, C.value_dim, C.value_width, C)
            queries = tl.arange(0, C.step)
            exists = queries < tl.cdiv(job.column_high, 4) * 4 - column
            shift = tl.load(shifts + column + queries, mask=exists, other=0.0)
            delta = tl.load(deltas + column + queries, mask=exists, other=0.0)
            if problem.packing is not None:  # the ends of the tile may be another sequence's NaN
                is_own = _in_sequence(column + queries, job)
                shift, delta = tl.where(is_own, shift, 0.0), tl.where(is_own, delta, 0.0)

            products = inner_products(k, q, C)
            dp = inner_products(v, do, C)
            # Never taken. Where Triton sees one product feed another, it has both warp groups
            # compute all 64 rows. Behind a branch, each takes half of the columns.
            if C.own == 64 and C.warps == 8 and index < 0:
                dp *= 2
            scores, capped = score_tile(
                products, None, problem, walk, job, head, column, flagged, C
            )
            p = weights(scores, shift[None, :], problem, C)
            keep = kept(p, problem, job, random, column, C)
            used = drop(p, keep, problem)
            dv = add_product(dv, used, do, C)
            ds = product_gradient(
                p, dp, delta[None, :], capped, keep, None, problem, job, column, C
            )
            dk = add_product(dk, ds, q, C)

    dk, dv = finish_keys(dk * problem.scale, problem, job), finish_values(dv, problem, job)
    store_own(key_grad.whole, key_grad.partial, job, 0, dk, C.head_dim, C)
    store_own(value_grad.whole, value_grad.partial, job, 0, dv, C.value_dim, C)


@triton.jit
def product_gradient(
    p: tl.tensor,
    dp: tl.tensor,
    delta: tl.tensor,
    capped: tl.tensor,
    keep: tl.tensor,
    bias_grad: View,
    problem: Problem,
    job: TileJob,
    column: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """The gradient of scale * q·k for one tile. The bias's is written on the way."""
    if problem.dropout is not None:
        dp = drop(dp * problem.dropout.boost, keep, problem)
    ds = p * (dp - delta)
    if bias_grad is not None:
        pointers, exists = bias_tile(bias_grad, ds, problem, job, job.head, column, C)
        if problem.packing is not None:  # a row of NaN must not spill into the next sequence
            ds = tl.where(_in_sequence(column + indices(ds, 1), job)[None, :], ds, 0.0)
        if C.shared_bias_grad:
            tl.atomic_add(pointers, ds, mask=exists, sem="relaxed")
        else:
            tl.store(pointers, ds.to(pointers.dtype.element_ty), mask=exists)
    if problem.softcap is not None and capped is not None:
        ds *= 1 - capped * capped
    return ds


@triton.jit
def _in_sequence(columns: tl.tensor, job: TileJob) -> tl.tensor:
    return (columns >= job.column_low) & (columns < job.column_high)


@triton.jit
def finish_keys(grad: tl.tensor, problem: Problem, job: TileJob) -> tl.tensor:
    if problem.lengths is not None:  # keys that do not exist were not hidden, and are written
        rows = job.start + indices(grad, 0)[:, None]
        grad = tl.where((rows >= job.row_low) & (rows < job.row_high), grad, 0.0)
    return grad


@triton.jit
def finish_values(grad: tl.tensor, problem: Problem, job: TileJob) -> tl.tensor:
    if problem.dropout is not None:
        grad *= problem.dropout.boost
    return finish_keys(grad, problem, job)


@triton.jit
def prepare_rows(
    delta: tl.tensor, statistics: Statistics, problem: Problem, job: TileJob, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows' shifts and deltas, given sum(out * out_grad). They are saved for dK and dV."""
    rows = job.start + indices(delta, 0)
    exists = rows < job.row_high
    places = (job.batch * problem.heads + job.head).to(tl.int64) * problem.q_len + rows
    lse = tl.load(statistics.lse + places, mask=exists, other=NEVER)
    if problem.packing is not None:  # a spare row's gradient may be NaN, and a sink would sum it
        delta = tl.where(job.column_low < job.column_high, delta, 0.0)
    if statistics.lse_grad is not None:
        delta -= tl.load(statistics.lse_grad + places, mask=exists, other=0.0)
    delta = tl.where(lse == NEVER, 0.0, delta)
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
