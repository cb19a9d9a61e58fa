"""The backward kernel in which a program has one token's heads, and walks over its slots."""

from __future__ import annotations

import triton
import triton.language as tl

from .._runtime.launch import View
from .._tiled.device.backward import Statistics
from .._tiled.device.memory import row_pointers
from .._tiled.device.scores import NEG_INF, Positions
from .._tiled.device.softmax import shift_of_lse, weights
from . import gather, parts
from .arguments import Problem, Totals
from .gather import Job


@triton.jit
def gradients_by_query(
    problem: Problem,
    out: View,
    out_grad: View,
    statistics: Statistics,
    query_grad: View,
    totals: Totals,
    C: tl.constexpr,
) -> None:
    """dQ and the statistics of its rows. Each step's dK and dV are added to any `totals`."""
    job = gather.find_job(tl.program_id(0), problem, C)
    q = parts.load(gather.own_rows(problem.query, job), job.live, C.head_dim, C.head_dim, C)
    do = parts.load(gather.own_rows(out_grad, job), job.live, C.value_dim, C.value_held, C)
    key_scale, value_scale = gather.scales(job.owner, job.record, problem)
    places = gather.own_places(job, problem.sizes, C)
    lse = tl.load(statistics.lse + places, job.live, NEG_INF)  # a spare head's weights are 0
    shift = shift_of_lse(lse, C)
    if problem.cache.value_scale is None:
        delta = _delta_of_output(out, do, job, C)
    else:
        delta = _delta_of_weights(q, do, shift, job, problem, C)
    if statistics.lse_grad is not None:
        delta -= tl.load(statistics.lse_grad + places, job.live, 0.0)
    delta = tl.where(lse == NEG_INF, 0.0, delta)
    shifts = shifts_of(statistics.prepared, job.owner.batch, job.heads, job.token)
    tl.store(shifts, shift, job.live)
    tl.store(shifts + statistics.prepared.row_stride, delta, job.live)

    dq = parts.zeros(C.rows, C.head_dim, C.head_dim, C)
    first, count = job.record.first_slot, job.record.end_slot - job.record.first_slot
    for start in tl.range(0, count, C.keys, disable_licm=C.halves):
        step = gather.take_step(first, start, count, job, problem, C)
        products = parts.inner_products(q, step.k, start, C) * key_scale  # (rows, keys)
        dp = parts.inner_products(do, step.v, start, C) * value_scale
        p, ds = recompute(
            products, dp, shift[:, None], delta[:, None], step.at, step.seen[None, :], problem, C
        )
        dq = parts.add_products(dq, ds, step.k, C)
        if totals.key is not None:
            rows = row_pointers(totals.key, step.entry, job.owner.kv_head, step.row)
            _scatter(rows, step.seen, ds, q, problem.scoring.scale, C.head_dim, C)
        if totals.value is not None:
            rows = row_pointers(totals.value, step.entry, job.owner.kv_head, step.row)
            _scatter(rows, step.seen, p, do, 1.0, C.value_dim, C)

    dq = parts.scaled(dq, problem.scoring.scale * key_scale)
    parts.store(gather.own_rows(query_grad, job), job.live, dq, C.head_dim, C)


@triton.jit
def recompute(
    products: tl.tensor,
    dp: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
    at: Positions,
    seen: tl.tensor,
    problem: Problem,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The forward pass's weights, and the gradient of scale * q·k."""
    scores, capped = gather.scores_of(products, at, seen, problem, C)
    p = weights(scores, shift, problem.scoring, C)
    ds = p * (dp - delta)
    if problem.scoring.softcap is not None:
        ds *= 1 - capped * capped
    return p, ds


@triton.jit
def _delta_of_output(out: View, do: tl.tuple, job: Job, C: tl.constexpr) -> tl.tensor:
    o = parts.load(gather.own_rows(out, job), job.live, C.value_dim, C.value_held, C)
    delta = tl.zeros([C.rows], tl.float32)
    for index in tl.static_range(len(o)):
        delta += tl.sum(o[index].to(tl.float32) * do[index].to(tl.float32), 1)
    # The gradient of a row with no key may be NaN, and a sink would sum it.
    return tl.where(job.record.listed > 0, delta, 0.0)


@triton.jit
def _delta_of_weights(
    q: tl.tuple, do: tl.tuple, shift: tl.tensor, job: Job, problem: Problem, C: tl.constexpr
) -> tl.tensor:
    """sum(out * out_grad) from the values, in a walk of its own.

    The output rounds a scaled value: where one key has all the weight, dp - delta would not be 0.
    """
    key_scale, value_scale = gather.scales(job.owner, job.record, problem)
    first, count = job.record.first_slot, job.record.end_slot - job.record.first_slot
    delta = tl.zeros([C.rows], tl.float32)
    for start in tl.range(0, count, C.keys, disable_licm=C.halves):
        step = gather.take_step(first, start, count, job, problem, C)
        products = parts.inner_products(q, step.k, start, C) * key_scale
        dp = parts.inner_products(do, step.v, start, C) * value_scale
        scores = gather.scores_of(products, step.at, step.seen[None, :], problem, C)[0]
        delta += tl.sum(weights(scores, shift[:, None], problem.scoring, C) * dp, 1)
    return delta


@triton.jit
def shifts_of(prepared: View, batch: tl.tensor, heads: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Their deltas lie one row further on."""
    return row_pointers(prepared, batch, heads, batch * 0) + token


@triton.jit
def _scatter(
    rows: tl.tensor,
    seen: tl.tensor,
    tile: tl.tensor,
    right: tl.tuple,
    factor: tl.tensor,
    DIM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Add factor * tile.T @ right to the keys' rows, a part at a time, which spares registers."""
    tile = tile.to(right[0].dtype)
    for index in tl.static_range(len(right)):
        if C.rows == 64:  # Hopper's instruction takes 64 rows, which the keys do not fill
            product = tl.dot(right[index].T, tile, input_precision=C.precision).T
        else:
            product = tl.dot(tile.T, right[index], input_precision=C.precision)
        parts.add_to(rows, seen, product * factor, index * C.part, DIM)
