"""The forward kernel, and the one that merges rows that several programs shared."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.launch import View
from ..arguments import Problem, Splits, Walk
from .geometry import TileJob, begin_walk, find_job, take_step
from .memory import (
    Source,
    indices,
    load_own,
    load_step,
    row_statistics,
    store_own,
    store_rows,
    tile_pointers,
)
from .products import add_product, as_factor, inner_products
from .scores import (
    NEVER,
    as_shift,
    drop,
    dropout_keys,
    exp_of_shift,
    from_shift,
    kept,
    score_tile,
    shifted_weights,
)


class Results(NamedTuple):
    """Where rows go. A gradient has no LSE, and a walk without splits has no partial results."""

    whole: Any  # View
    partial: Any = None  # View, float32 (batch, heads, slots * own, dim)
    lse: Any = None
    partial_lse: Any = None
    partial_rows: Any = 0
    sinks: Any = None


class MergeVariant(NamedTuple):
    own: int
    dim: int
    width: int
    rows: int = 16  # of one program
    warps: int = 4
    stages: int = 1


@triton.jit
def attend(
    query: View,
    key: Source,
    value: Source,
    results: Results,
    problem: Problem,
    walk: Walk,
    C: tl.constexpr,
) -> None:
    """Online softmax over one tile of queries. The grid's second axis cuts up wide values."""
    job = find_job(problem, walk, C)
    first, steps, entry = begin_walk(problem, walk, job, job.head, C)
    random = dropout_keys(problem, job, job.head)
    kv_head = job.head // problem.group
    first_dim = tl.program_id(1) * C.value_width if C.value_width < C.value_dim else 0
    q = as_factor(load_own(query, job, C.head_dim, C.head_width, C), C)

    peak = tl.full([C.own], NEVER, tl.float32)
    total = tl.zeros([C.own], tl.float32)
    out = tl.zeros([C.own, C.value_width], tl.float32)
    for index in range(steps):
        column, flagged, entry = take_step(walk, first, steps, index, entry, C)
        k = load_step(key, job, kv_head, column, 0, C.head_dim, C.head_width, C)
        products = inner_products(q, k, C)
        p, decay, peak, total = softmax_step(
            products, None, peak, total, problem, walk, job, random, column, flagged, C
        )
        v = load_step(value, job, kv_head, column, first_dim, C.value_dim, C.value_width, C)
        out = add_product(out * decay[:, None], p, v, C)

    out *= finish_rows(peak, total, results, problem, job, C)[:, None]
    store_own(results.whole, results.partial, job, first_dim, out, C.value_dim, C)


@triton.jit
def softmax_step(
    products: tl.tensor,
    bias: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    problem: Problem,
    walk: Walk,
    job: TileJob,
    random: tl.tuple,
    column: tl.tensor,
    flagged: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One tile's weights, the factor for what came before it, and the new peak and total."""
    scores = score_tile(products, bias, problem, walk, job, job.head, column, flagged, C)[0]
    new_peak = tl.maximum(peak, as_shift(tl.max(scores, 1), problem, C))
    shift = _finite(new_peak)
    p = shifted_weights(scores, shift, problem, C)
    decay = exp_of_shift(peak - shift, C)
    total = total * decay + tl.sum(p, 1)
    p = drop(p, kept(p, problem, job, random, column, C), problem)
    return p, decay, new_peak, total


@triton.jit
def finish_rows(
    peak: tl.tensor,
    total: tl.tensor,
    results: Results,
    problem: Problem,
    job: TileJob,
    C: tl.constexpr,
) -> tl.tensor:
    """Write the LSE, and return the factor that normalises the output."""
    if problem.bias is not None:
        # What such a row sees depends on which tiles were skipped, so it counts as empty.
        total = tl.where(peak <= problem.padding_level, total * 0, total)
    factor, lse = _normalize(from_shift(peak, problem, C), total)
    if problem.dropout is not None:
        factor *= problem.dropout.boost
    rows = job.start + indices(peak, 0)
    if results.partial is not None and job.slot >= 0:
        lses = row_statistics(
            results.partial_lse, job.batch, job.head, problem.heads, results.partial_rows
        )
        tl.store(lses + job.slot * C.own + rows % C.own, lse)
    else:
        factor, lse = _add_sink(factor, lse, results.sinks, job.head)
        if results.lse is not None:
            lses = row_statistics(results.lse, job.batch, job.head, problem.heads, problem.q_len)
            tl.store(lses + rows, lse, mask=rows < job.row_high)
    return factor


@triton.jit
def merge(
    results: Results, splits: Splits, heads: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> None:
    """Join the parts of split rows: weighted by their LSEs if they have them, or else summed."""
    member, split = tl.program_id(0) // splits.count, tl.program_id(0) % splits.count
    batch, head = member // heads, member % heads
    item = splits.table + 3 * (batch * splits.batch_stride + head * splits.head_stride + split)
    start = tl.load(item) * C.own + tl.program_id(1) * C.rows
    first_slot, slots = tl.load(item + 1), tl.load(item + 2)
    rows, dims = tl.arange(0, C.rows), tl.arange(0, C.width)[None, :]

    peak = tl.full([C.rows], NEVER, tl.float32)
    total = tl.zeros([C.rows], tl.float32)
    out = tl.zeros([C.rows, C.width], tl.float32)
    for slot in tl.range(first_slot, first_slot + slots, num_stages=4):
        source = slot * C.own + tl.program_id(1) * C.rows
        pointers = tile_pointers(results.partial, batch, head, source, rows[:, None], dims)
        part = tl.load(pointers, mask=dims < C.dim, other=0.0)
        if results.partial_lse is not None:
            lses = row_statistics(results.partial_lse, batch, head, heads, results.partial_rows)
            part_lse = tl.load(lses + source + rows)
            new_peak = tl.maximum(peak, part_lse)
            decay, share = tl.exp(peak - _finite(new_peak)), tl.exp(part_lse - _finite(new_peak))
            peak, total = new_peak, total * decay + share
            out = out * decay[:, None] + part * share[:, None]
        else:
            out += part

    if results.partial_lse is not None:
        factor, lse = _normalize(peak, total)
        factor, lse = _add_sink(factor, lse, results.sinks, head)
        out *= factor[:, None]
        if results.lse is not None:
            lses = row_statistics(results.lse, batch, head, heads, length)
            tl.store(lses + start + rows, lse, mask=start + rows < length)
    store_rows(results.whole, batch, head, start, length, 0, out, C.dim)


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """A shift that gives a row with no key yet weights of zero, and not NaN."""
    return tl.where(peak == NEVER, 0.0, peak)


@triton.jit
def _normalize(peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """1 / total and the LSE, which are 0 and -inf for an empty row."""
    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    return tl.where(is_empty, 0.0, 1 / total), tl.where(is_empty, NEVER, peak + tl.log(total))


@triton.jit
def _add_sink(
    factor: tl.tensor, lse: tl.tensor, sinks: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        peak = _finite(tl.maximum(lse, sink))
        share = tl.exp(lse - peak)
        inverse, lse = _normalize(peak, share + tl.exp(sink - peak))
        factor *= share * inverse
    return factor, lse
