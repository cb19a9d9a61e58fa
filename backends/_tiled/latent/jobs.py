"""What the latent kernel is given. A backend's own kernel writes its jobs, with `write_job`."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.launch import View
from ..arguments import Scoring
from ..device.geometry import clamp
from ..device.memory import indices, row_pointers
from ..device.scores import NEG_INF, Positions, score_step


class Variant(NamedTuple):
    head_dim: int
    value_dim: int
    half: int  # the columns that one warp group sums
    block: int  # of picks, or 0
    page_size: int  # or 0
    banded: bool
    natural: bool  # these three are as in the tiled kernels
    fast_tanh: bool = False
    score_mod: None = None
    warps: int = 4
    stages: int = 1
    registers: int = 168


class Job(NamedTuple):
    """A tile of rows and a run of slots. A row is one head of one token, and heads vary fastest.

    A slot is a key of the sequence, or with picks a place among the keys of a list of blocks.
    """

    batch: tl.tensor
    kv_head: tl.tensor
    sequence: tl.tensor
    origin: tl.tensor  # the row of key 0, among packed keys
    q_begin: tl.tensor  # the token of row 0
    offset: tl.tensor  # token i sits at key i + offset
    first_row: tl.tensor
    last_row: tl.tensor  # below the first, in a spare job
    first: tl.tensor
    end: tl.tensor
    listing: tl.tensor  # the row of `Cache.blocks`
    split: tl.tensor
    splits: tl.tensor
    partial: tl.tensor  # the place of split 0 among the partial results


class Cache(NamedTuple):
    key: View
    table: tl.tensor | None
    table_width: int
    pages: int
    blocks: tl.tensor | None = None
    blocks_width: int = 0


class Problem(NamedTuple):
    query: View
    cache: Cache
    scoring: Scoring
    jobs: tl.tensor  # int32 (count, fields of a `Job`)
    count: int  # type: ignore[assignment]
    heads: int
    group: int
    q_len: int
    left: int
    right: int


class Results(NamedTuple):
    output: View
    lse: tl.tensor | None  # contiguous (batch, heads, q_len)
    sinks: tl.tensor | None
    partial: View  # float32 (places, 1, rows of a tile, 2 * half), each normalised
    partial_lse: tl.tensor


_FIELDS = tl.constexpr(len(Job._fields))


@triton.jit
def write_job(jobs: tl.tensor, item: tl.tensor, job: Job) -> None:
    for field in tl.static_range(_FIELDS):
        tl.store(jobs + item.to(tl.int64) * _FIELDS + field, job[field])


@triton.jit
def read_job(problem: Problem, item: tl.tensor) -> Job:
    fields = ()
    for field in tl.static_range(_FIELDS):
        cell = problem.jobs + item.to(tl.int64) * _FIELDS + field
        fields += (tl.load(cell),)  # type: ignore[assignment]
    return Job(*fields)  # type: ignore[call-arg]


@triton.jit
def heads_and_tokens(problem: Problem, job: Job, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`rows` count from the tile's first. Spare ones repeat the last, to stay valid."""
    rows = tl.minimum(job.first_row + rows, job.last_row)
    return job.kv_head * problem.group + rows % problem.group, job.q_begin + rows // problem.group


@triton.jit
def own_rows(view: View, problem: Problem, job: Job, rows: tl.tensor) -> tl.tensor:
    heads, tokens = heads_and_tokens(problem, job, rows)
    return row_pointers(view, job.batch, heads, tokens)


@triton.jit
def lse_places(problem: Problem, job: Job, rows: tl.tensor) -> tl.tensor:
    heads, tokens = heads_and_tokens(problem, job, rows)
    return (job.batch.to(tl.int64) * problem.heads + heads) * problem.q_len + tokens


@triton.jit
def store_lse(
    results: Results, problem: Problem, job: Job, rows: tl.tensor, lse: tl.tensor
) -> None:
    if results.lse is not None:
        places = lse_places(problem, job, rows)
        tl.store(results.lse + places, lse, job.first_row + rows <= job.last_row)


@triton.jit
def keys_in(cache: Cache, job: Job, slots: tl.tensor, C: tl.constexpr) -> tl.tensor:
    keys = slots
    if C.block > 0:
        listed = cache.blocks + job.listing.to(tl.int64) * cache.blocks_width
        keys = tl.load(listed + slots.to(tl.uint32) // C.block, slots < job.end, 0)
        keys = keys * C.block + (slots.to(tl.uint32) % C.block).to(tl.int32)
    return keys


@triton.jit
def key_rows(view: View, cache: Cache, job: Job, slots: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """In the keys, or in a tensor with their rows."""
    keys = keys_in(cache, job, slots, C)
    if C.page_size > 0:
        table = cache.table + job.sequence.to(tl.int64) * cache.table_width
        page = tl.load(table + keys.to(tl.uint32) // C.page_size, slots < job.end, 0)
        entry, row = clamp(page, 0, cache.pages - 1), keys.to(tl.uint32) % C.page_size
    else:
        entry, row = job.batch, job.origin + keys
    return row_pointers(view, entry, job.kv_head, row.to(tl.int32))


@triton.jit
def scores_of(
    products: tl.tensor, start: tl.tensor, job: Job, problem: Problem, C: tl.constexpr
) -> tl.tuple:
    """`score_step`, for the slots from `start` on."""
    heads, tokens = heads_and_tokens(problem, job, indices(products, 0)[:, None])
    slots = start + indices(products, 1)[None, :]
    at = Positions(job.batch, heads, tokens, keys_in(problem.cache, job, slots, C), job.offset)
    return score_step(products, None, at, problem.scoring, _hide, (at, start, job, problem), C)


@triton.jit
def _hide(scores: tl.tensor, step: tl.tuple, C: tl.constexpr) -> tl.tensor:
    at, start, job, problem = step
    columns = indices(scores, 1)[None, :]
    if C.banded:
        position = at.query + at.offset - start
        high = tl.minimum(position + problem.right, job.end - 1 - start)
        scores = tl.where((columns >= position - problem.left) & (columns <= high), scores, NEG_INF)
    elif start + scores.shape[1] > job.end:
        scores = tl.where(columns < job.end - start, scores, NEG_INF)
    return scores
