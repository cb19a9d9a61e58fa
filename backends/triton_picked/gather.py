"""Device code: a program's query, the keys in its slots, and their scores."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .._runtime.launch import View
from .._tiled.device import widen
from .._tiled.device.geometry import clamp
from .._tiled.device.memory import row_pointers
from .._tiled.device.scores import NEG_INF, Positions, score_step
from . import parts
from .arguments import Problem, Record, Sizes
from .lists import record_of


class Owner(NamedTuple):
    """Whose keys a program reads."""

    batch: tl.tensor
    kv_head: tl.tensor
    sequence: tl.tensor
    origin: tl.tensor


class Job(NamedTuple):
    """One token, for a tile of the heads that share a key head."""

    owner: Owner
    token: tl.tensor
    heads: tl.tensor  # (rows,). Spare rows repeat the last, to stay valid
    live: tl.tensor  # (rows,)
    record: Record
    blocks: tl.tensor  # its list


class Step(NamedTuple):
    """A tile of a job's slots."""

    k: tl.tuple  # parts of (keys, head_dim) and (keys, value_dim)
    v: tl.tuple
    seen: tl.tensor  # (keys,)
    entry: tl.tensor  # as `locate` gives them
    row: tl.tensor
    at: Positions  # of its (rows, keys) scores


@triton.jit
def find_job(item: tl.tensor, problem: Problem, C: tl.constexpr) -> Job:
    """Key heads vary slowest, so that the programs which run together read the same keys."""
    sizes, lists = problem.sizes, problem.lists
    tiles: tl.constexpr = (C.group + C.rows - 1) // C.rows
    token, member = item // tiles % sizes.q_len, item // tiles // sizes.q_len
    batch, kv_head = member // sizes.kv_heads, member % sizes.kv_heads
    row = list_row(batch, kv_head, token, sizes)
    record = record_of(lists, row)
    places = item % tiles * C.rows + tl.arange(0, C.rows)
    return Job(
        Owner(batch, kv_head, record.sequence, record.origin),
        token,
        kv_head * C.group + tl.minimum(places, C.group - 1),
        places < C.group,
        record,
        lists.blocks + row.to(tl.int64) * lists.width,
    )


@triton.jit
def list_row(batch: tl.tensor, kv_head: tl.tensor, token: tl.tensor, sizes: Sizes) -> tl.tensor:
    return (batch * sizes.pick_heads + kv_head % sizes.pick_heads) * sizes.q_len + token


@triton.jit
def own_rows(view: View, job: Job) -> tl.tensor:
    return row_pointers(view, job.owner.batch, job.heads, job.token)


@triton.jit
def own_places(job: Job, sizes: Sizes, C: tl.constexpr) -> tl.tensor:
    """In a contiguous (batch, heads, q_len) tensor."""
    return (job.owner.batch * sizes.kv_heads * C.group + job.heads) * sizes.q_len + job.token


@triton.jit
def take_step(
    first: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    job: Job,
    problem: Problem,
    C: tl.constexpr,
) -> Step:
    """Of the `count` slots from `first` on, those from `start` on."""
    index = start + tl.arange(0, C.keys)
    seen, slots = index < count, (first + index).to(tl.uint32)
    keys = tl.load(job.blocks + slots // C.block, seen, 0)
    if C.block > 1:
        keys = keys * C.block + (slots % C.block).to(tl.int32)
    entry, row = locate(keys, seen, job.owner, problem, C)
    k, v = keys_and_values(entry, row, seen, job.owner, problem, C)
    offset = job.record.position - job.token
    # No function is given any arguments, but Triton 3.6 returns no None.
    at = Positions(job.owner.batch, job.heads[:, None], job.token, keys[None, :], offset, 0)
    return Step(k, v, seen, entry, row, at)


@triton.jit
def locate(
    keys: tl.tensor, seen: tl.tensor, owner: Owner, problem: Problem, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each key's index in the first and in the third dimension of the cache."""
    if C.page_size > 0:
        cache, keys = problem.cache, keys.to(tl.uint32)
        table = cache.table + owner.sequence.to(tl.int64) * (problem.sizes.kv_len // C.page_size)
        entry = clamp(tl.load(table + keys // C.page_size, seen, 0), 0, cache.pages - 1)
        row = (keys % C.page_size).to(tl.int32)
    else:
        entry, row = owner.batch, owner.origin + keys
    return entry, row


@triton.jit
def keys_and_values(
    entry: tl.tensor,
    row: tl.tensor,
    seen: tl.tensor,
    owner: Owner,
    problem: Problem,
    C: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """In the query's dtype, and without their scales. Those not `seen` are zeros, and not read."""
    cache = problem.cache
    dtype: tl.constexpr = problem.query.pointer.dtype.element_ty
    rows = row_pointers(cache.key, entry, owner.kv_head, row)
    k = _widened(parts.load(rows, seen, C.head_dim, C.head_dim, C), dtype, C.key_encoding)
    if cache.value is None:
        v = parts.leading(k, C.value_dim, C)
    else:
        rows = row_pointers(cache.value, entry, owner.kv_head, row)
        v = _widened(parts.load(rows, seen, C.value_dim, C.value_dim, C), dtype, C.value_encoding)
    return k, v


@triton.jit
def scales(owner: Owner, record: Record, problem: Problem) -> tuple[tl.tensor, tl.tensor]:
    """Of the keys and of the values. A row with no key stays zero, whatever they hold."""
    key_scale, value_scale = 1.0, 1.0
    if problem.cache.key_scale is not None:
        key_scale = widen.scale_of(problem.cache.key_scale, owner, problem.sizes)
        key_scale = tl.where(record.listed > 0, key_scale, 0.0)
    if problem.cache.value_scale is not None:
        value_scale = widen.scale_of(problem.cache.value_scale, owner, problem.sizes)
        value_scale = tl.where(record.listed > 0, value_scale, 0.0)
    return key_scale, value_scale


@triton.jit
def scores_of(
    products: tl.tensor, at: Positions, seen: tl.tensor, problem: Problem, C: tl.constexpr
) -> tl.tuple:
    """The scores, and the soft cap's tanh."""
    return score_step(products, None, at, problem.scoring, _hide, seen, C)


@triton.jit
def _hide(scores: tl.tensor, seen: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.where(seen, scores, NEG_INF)


@triton.jit
def _widened(tiles: tl.tuple, dtype: tl.constexpr, encoding: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    for index in tl.static_range(len(tiles)):
        found += (widen.widened(tiles[index], dtype, encoding),)
    return found
