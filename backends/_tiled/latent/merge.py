"""The kernel that joins the splits of the latent kernel's jobs, in a fixed order."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import GROUP_ROWS
from ..device.memory import row_pointers
from ..device.scores import NEG_INF
from ..device.softmax import merge_parts, normalize
from .jobs import Problem, Results, heads_and_tokens, own_rows, read_job, store_lse

_ROWS = tl.constexpr(GROUP_ROWS)


class MergeVariant(NamedTuple):
    dim: int
    width: int
    rows: int = 2  # of one program
    splits: int = 4  # in one step
    warps: int = 4
    stages: int = 1


@triton.jit
def merge_latent(problem: Problem, results: Results, C: tl.constexpr) -> None:
    """The programs of a tile's splits share its rows out among them."""
    job = read_job(problem, tl.program_id(0))
    if (job.splits < 2) | (job.last_row < job.first_row):
        return
    columns = tl.arange(0, C.width)[None, :]
    share = job.split * tl.num_programs(1) + tl.program_id(1)
    for first in range(share * C.rows, _ROWS, job.splits * tl.num_programs(1) * C.rows):
        rows = first + tl.arange(0, C.rows)
        out = tl.zeros([C.rows, C.width], tl.float32)
        row_max = tl.full([C.rows], NEG_INF, tl.float32)
        row_sum = tl.zeros([C.rows], tl.float32)
        for start in range(0, job.splits, C.splits):
            # Unrolled, so that the loads are in flight together.
            outs: tl.tuple = ()
            maxes: tl.tuple = (row_max,)
            sums: tl.tuple = (row_sum,)
            for index in tl.static_range(C.splits):
                place, exists = job.partial + start + index, rows * 0 + start + index < job.splits
                cells = row_pointers(results.partial, place, place * 0, rows)[:, None] + columns
                outs += (tl.load(cells, exists[:, None], 0.0),)
                maxes += (tl.load(results.partial_lse + place * _ROWS + rows, exists, NEG_INF),)
                sums += (1.0,)
            shares, row_max, row_sum = merge_parts(maxes, sums)
            out *= shares[0][:, None]
            for index in tl.static_range(C.splits):
                out += outs[index] * shares[index + 1][:, None]
        heads = heads_and_tokens(problem, job, rows)[0]
        factor, lse = normalize(row_max, row_sum, results.sinks, heads)
        store_lse(results, problem, job, rows, lse)
        wanted = (job.first_row + rows <= job.last_row)[:, None] & (columns < C.dim)
        cells = own_rows(results.output, problem, job, rows)[:, None] + columns
        tl.store(cells, out * factor[:, None], wanted)
