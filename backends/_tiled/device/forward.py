"""The forward kernel, and the one that merges rows that several programs shared."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.launch import View
from ..arguments import Problem, Splits, Walk
from .geometry import Step, TileJob, begin_walk, find_job, take_step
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
from .scores import NEG_INF, drop, dropout_keys, kept, score_tile
from .softmax import in_natural_units, merge_parts, normalize, online_softmax


class Results(NamedTuple):
    """Where rows go. A gradient has no LSE, and a walk without splits has no partial results."""

    whole: View
    partial: View | None = None  # float32 (batch, heads, slots * own, dim), or see `shared_walks`
    lse: tl.tensor | None = None
    partial_lse: tl.tensor | None = None
    partial_rows: int = 0
    sinks: tl.tensor | None = None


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
    q = as_factor(load_own(query, job, C.head_dim, C.head_width, C), C)  # (own, head_width)

    row_max = tl.full([C.own], NEG_INF, tl.float32)
    row_sum = tl.zeros([C.own], tl.float32)
    out = tl.zeros([C.own, C.value_width], tl.float32)
    for index in range(steps):
        column, flagged, entry = take_step(walk, job, first, steps, index, entry, C)
        step = Step(problem, walk, job, job.head, random, column, flagged)
        # (step, head_width)
        k = load_step(key, job, kv_head, column, 0, C.head_dim, C.head_width, C)
        products = inner_products(q, k, C)  # (own, step)
        p, alpha, row_max, row_sum = softmax_step(products, None, row_max, row_sum, step, C)
        # (step, value_width)
        v = load_step(value, job, kv_head, column, first_dim, C.value_dim, C.value_width, C)
        out = add_product(out * alpha[:, None], p, v, C)

    out *= finish_rows(row_max, row_sum, results, problem, job, C)[:, None]
    store_own(results.whole, results.partial, job, first_dim, out, C.value_dim, C)


@triton.jit
def softmax_step(
    products: tl.tensor,
    bias: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    step: Step,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`online_softmax`, from a tile of q·k to the weights that dropout leaves."""
    scores = score_tile(products, bias, step, C)[0]
    scoring = step.problem.scoring
    p, alpha, row_max, row_sum = online_softmax(scores, row_max, row_sum, scoring, C, C.hopper)
    return drop(p, kept(p, step, C), step.problem), alpha, row_max, row_sum


@triton.jit
def finish_rows(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    results: Results,
    problem: Problem,
    job: TileJob,
    C: tl.constexpr,
) -> tl.tensor:
    """Write the LSE, and return the factor that normalises the output."""
    if problem.bias is not None:
        # What such a row sees depends on which tiles were skipped, so it counts as empty.
        row_max = tl.where(row_max <= problem.padding_level, NEG_INF, row_max)
        row_sum = tl.where(row_max == NEG_INF, row_sum * 0, row_sum)
    row_max = in_natural_units(row_max, problem.scoring, C)
    rows = job.start + indices(row_max, 0)
    if results.partial is not None and job.slot >= 0:
        factor, lse = normalize(row_max, row_sum, None, job.head)
        lses = row_statistics(
            results.partial_lse, job.batch, job.head, problem.heads, results.partial_rows
        )
        tl.store(lses + job.slot * C.own + rows % C.own, lse)
    else:
        factor, lse = normalize(row_max, row_sum, results.sinks, job.head)
        if results.lse is not None:
            lses = row_statistics(results.lse, job.batch, job.head, problem.heads, problem.q_len)
            tl.store(lses + rows, lse, mask=rows < job.row_high)
    return factor if problem.dropout is None else factor * problem.dropout.boost


@triton.jit
def merge(
    results: Results, splits: Splits, heads: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> None:
    """Join the parts of split rows: out by their LSEs if they have them, or else summed."""
    member, split = tl.program_id(0) // splits.count, tl.program_id(0) % splits.count
    batch, head = member // heads, member % heads
    item = splits.table + 3 * (batch * splits.batch_stride + head * splits.head_stride + split)
    start = tl.load(item) * C.own + tl.program_id(1) * C.rows
    first_slot, slots = tl.load(item + 1), tl.load(item + 2)
    rows, dims = tl.arange(0, C.rows), tl.arange(0, C.width)[None, :]

    row_max = tl.full([C.rows], NEG_INF, tl.float32)
    row_sum = tl.zeros([C.rows], tl.float32)
    out = tl.zeros([C.rows, C.width], tl.float32)
    for slot in tl.range(first_slot, first_slot + slots, num_stages=4):
        source = slot * C.own + tl.program_id(1) * C.rows
        pointers = tile_pointers(results.partial, batch, head, source, rows[:, None], dims)
        part = tl.load(pointers, mask=dims < C.dim, other=0.0)  # (rows, width)
        if results.partial_lse is not None:
            lses = row_statistics(results.partial_lse, batch, head, heads, results.partial_rows)
            part_lse = tl.load(lses + source + rows)
            shares, row_max, row_sum = merge_parts((row_max, part_lse), (row_sum, 1.0))
            out = out * shares[0][:, None] + part * shares[1][:, None]
        else:
            out += part

    if results.partial_lse is not None:
        factor, lse = normalize(row_max, row_sum, results.sinks, head)
        out *= factor[:, None]
        if results.lse is not None:
            lses = row_statistics(results.lse, batch, head, heads, length)
            tl.store(lses + start + rows, lse, mask=start + rows < length)
    store_rows(results.whole, batch, head, start, length, 0, out, C.dim)
