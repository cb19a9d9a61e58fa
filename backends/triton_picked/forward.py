"""The forward kernels. A program attends one token's heads to its slots, or to a split of them."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .._runtime.launch import View
from .._tiled.device.memory import row_pointers
from .._tiled.device.scores import NEG_INF
from .._tiled.device.softmax import in_natural_units, merge_parts, normalize, online_softmax
from . import gather, parts
from .arguments import Problem, Sizes


class Results(NamedTuple):
    output: View
    lse: tl.tensor | None  # contiguous (batch, heads, q_len)
    sinks: tl.tensor | None
    splits: int
    # Float32, and read only with several splits. Rows count through (batch, heads, q_len).
    partial: View  # (rows, splits, 1, value_dim), each normalised
    partial_lse: tl.tensor  # (rows, splits)


class MergeVariant(NamedTuple):
    dim: int
    width: int
    warps: int = 4
    stages: int = 1
    splits: int = 8  # in one step


@triton.jit
def attend_picked(problem: Problem, results: Results, C: tl.constexpr) -> None:
    job, split = gather.find_job(tl.program_id(0), problem, C), tl.program_id(1)
    share = tl.cdiv(job.record.end_slot - job.record.first_slot, results.splits * C.keys) * C.keys
    first = job.record.first_slot + split * share
    count = tl.minimum(share, job.record.end_slot - first)
    q = parts.load(gather.own_rows(problem.query, job), job.live, C.head_dim, C.head_dim, C)
    key_scale, value_scale = gather.scales(job.owner, job.record, problem)

    out = parts.zeros(C.rows, C.value_dim, C.value_held, C)
    row_max = tl.full([C.rows], NEG_INF, tl.float32)
    row_sum = tl.zeros([C.rows], tl.float32)
    for start in tl.range(0, count, C.keys, disable_licm=C.halves):
        step = gather.take_step(first, start, count, job, problem, C)
        products = parts.inner_products(q, step.k, start, C) * key_scale  # (rows, keys)
        scores = gather.scores_of(products, step.at, step.seen[None, :], problem, C)[0]
        p, alpha, row_max, row_sum = online_softmax(scores, row_max, row_sum, problem.scoring, C)
        out = parts.add_products(parts.scaled(out, alpha[:, None]), p, step.v, C)

    row_max = in_natural_units(row_max, problem.scoring, C)
    places = gather.own_places(job, problem.sizes, C)
    if results.splits > 1:
        factor, lse = normalize(row_max, row_sum, None, job.heads)
        tl.store(results.partial_lse + places * results.splits + split, lse, job.live)
        rows = row_pointers(results.partial, places, split, split * 0)
        finished = parts.scaled(out, (factor * value_scale)[:, None])
        parts.store(rows, job.live, finished, C.value_dim, C)
    else:
        factor, lse = normalize(row_max, row_sum, results.sinks, job.heads)
        if results.lse is not None:
            tl.store(results.lse + places, lse, job.live)
        finished = parts.scaled(out, (factor * value_scale)[:, None])
        parts.store(gather.own_rows(results.output, job), job.live, finished, C.value_dim, C)


@triton.jit
def merge_splits(results: Results, heads: tl.tensor, sizes: Sizes, C: tl.constexpr) -> None:
    """One row of the output, from its splits, in a fixed order."""
    place = tl.program_id(0) + tl.arange(0, 1)
    columns = tl.arange(0, C.width)[None, :]
    out = tl.zeros([1, C.width], tl.float32)
    row_max = tl.full([1], NEG_INF, tl.float32)
    row_sum = tl.zeros([1], tl.float32)
    for start in range(0, results.splits, C.splits):
        # Unrolled, so that the loads are in flight together.
        outs: tl.tuple = ()
        maxes: tl.tuple = (row_max,)
        sums: tl.tuple = (row_sum,)
        for index in tl.static_range(C.splits):
            split = place * 0 + start + index
            exists = split < results.splits
            cells = row_pointers(results.partial, place, split, place * 0)[:, None] + columns
            outs += (tl.load(cells, exists[:, None] & (columns < C.dim), 0.0),)
            maxes += (
                tl.load(results.partial_lse + place * results.splits + split, exists, NEG_INF),
            )
            sums += (1.0,)
        shares, row_max, row_sum = merge_parts(maxes, sums)
        out *= shares[0][:, None]
        for index in tl.static_range(C.splits):
            out += outs[index] * shares[index + 1][:, None]

    token, member = place % sizes.q_len, place // sizes.q_len
    factor, lse = normalize(row_max, row_sum, results.sinks, member % heads)
    if results.lse is not None:
        tl.store(results.lse + place, lse)
    row = row_pointers(results.output, member // heads, member % heads, token)
    tl.store(row[:, None] + columns, out * factor[:, None], columns < C.dim)
