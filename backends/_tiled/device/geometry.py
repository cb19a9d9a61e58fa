"""Device code: a program finds its rows, and the tiles that it walks over."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Lists, Packing, Problem, Walk
from ..functions import spread


class TileJob(NamedTuple):
    """One program's share. Positions are the tensors' own, and ranges exclude their ends."""

    batch: tl.tensor
    head: tl.tensor  # a key head if the program owns keys
    rank: tl.tensor  # among the programs of that head
    start: tl.tensor  # the first row of the tile
    row_low: tl.tensor  # rows that exist
    row_high: tl.tensor
    store_high: tl.tensor  # rows below this are written
    column_low: tl.tensor  # columns that exist
    column_high: tl.tensor
    offset: tl.tensor  # query i sits at key i + offset
    band_low: tl.tensor  # row r sees columns r + band_low to r + band_high, both included
    band_high: tl.tensor
    slot: tl.tensor  # for a partial result, or -1
    sequence: tl.tensor  # a function's `b`


class Place(NamedTuple):
    """The part of a `TileJob` that takes divisions and loads to find."""

    batch: tl.tensor
    head: tl.tensor
    rank: tl.tensor
    start: tl.tensor
    slot: tl.tensor
    q_low: tl.tensor
    q_high: tl.tensor
    k_low: tl.tensor
    k_high: tl.tensor


class Step(NamedTuple):
    """One tile of a job's walk."""

    problem: Problem
    walk: Walk
    job: TileJob
    head: tl.tensor  # of the queries
    random: tl.tuple  # that head's `dropout_keys`
    column: tl.tensor  # the first of the tile
    flagged: tl.tensor


@triton.jit
def locate(problem: Problem, walk: Walk, program: tl.tensor, C: tl.constexpr) -> Place:
    batch, head, rank = _take_turn(problem, walk, program, C)
    slot = -1
    if walk.parts is not None and walk.parts > 1:
        rank, slot = rank // walk.parts, rank % walk.parts * problem.batch + batch
    # Causal rows grow longer along the queries and shorter along the keys. Start with the long.
    tile = rank if C.owns_keys else walk.programs - 1 - rank
    if walk.lists is not None:
        item = _item(walk.lists, batch, head * problem.group if C.owns_keys else head, rank)
        tile = tl.load(item)
        if walk.parts is None:
            slot = tl.load(item + 3)

    if problem.packing is not None:
        start, q_low, q_high, k_low, k_high = _packed_tile(problem, problem.packing, tile, C)
    else:
        start = tile * C.own
        q_low, q_high = 0, problem.q_len
        k_low, k_high = 0, problem.kv_len
        if problem.lengths is not None:
            k_high = clamp(tl.load(problem.lengths + batch), 0, problem.kv_len)
        if problem.starts is not None:
            k_low = clamp(tl.load(problem.starts + batch), 0, k_high)
    return Place(batch, head, rank, start, slot, q_low, q_high, k_low, k_high)


@triton.jit
def job_at(problem: Problem, place: Place, skipped: tl.tensor, C: tl.constexpr) -> TileJob:
    """The job for a place's rows, less the first `skipped`."""
    batch, head, rank, start, slot, q_low, q_high, k_low, k_high = place
    start += skipped
    # Bounds that are the same everywhere need no registers.
    if problem.packing is None:
        q_low, q_high = 0, problem.q_len
        if problem.lengths is None:
            k_low, k_high = 0, problem.kv_len

    from_the_left = k_low - q_low if problem.packing is not None else 0
    offset = tl.where(problem.bottom_right != 0, k_high - q_high, from_the_left)
    sequence = batch
    if problem.packing is not None and (C.mask_mod is not None or C.score_mod is not None):
        sequence = _sequence_of(problem.packing, k_low if C.owns_keys else q_low, C)
    if C.owns_keys:
        written = k_high if problem.packing is not None else problem.kv_len
        low, high = -offset - problem.right, problem.left - offset
        job = TileJob(
            batch, head, rank, start, k_low, k_high, written, q_low, q_high, offset, low, high,
            slot, sequence,
        )  # fmt: skip
    else:
        low, high = offset - problem.left, offset + problem.right
        job = TileJob(
            batch, head, rank, start, q_low, q_high, q_high, k_low, k_high, offset, low, high,
            slot, sequence,
        )  # fmt: skip
    return job


@triton.jit
def find_job(problem: Problem, walk: Walk, C: tl.constexpr) -> TileJob:
    place = locate(problem, walk, tl.program_id(0), C)
    return job_at(problem, place, 0, C)  # type: ignore[no-any-return]


@triton.jit
def begin_walk(
    problem: Problem, walk: Walk, job: TileJob, head: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the walk starts for a query head, how many steps it has, and its first entry."""
    if walk.lists is not None:
        item = _item(walk.lists, job.batch, head, job.rank)
        skipped, steps = _own_part(problem, walk, job, head, tl.load(item + 2))
        first = tl.load(item + 1) + skipped
        entry = tl.load(walk.lists.entries + first, mask=steps > 0, other=0)
    else:
        first, end, is_empty = columns_in_band(job, C)
        if walk.bits is not None or problem.bias is not None:  # both are read in aligned tiles
            first = first // C.step * C.step
        elif C.owns_keys and not C.hopper:  # the rows' statistics are read four at a time
            first = first // 4 * 4
        steps = tl.where(is_empty, 0, tl.cdiv(end - first, C.step))
        skipped, steps = _own_part(problem, walk, job, head, steps)
        first += skipped * C.step
        entry = steps * 0
    return first, steps, entry


@triton.jit
def _own_part(
    problem: Problem, walk: Walk, job: TileJob, head: tl.tensor, steps: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """How many of a walk's steps the job leaves to others before its own, and how many it takes."""
    skipped = 0
    if walk.parts is not None and job.slot >= 0:
        part = (job.slot // problem.batch + head) % walk.parts  # odd steps fall to each in turn
        skipped = steps * part // walk.parts
        steps = steps * (part + 1) // walk.parts - skipped
    return skipped, steps


@triton.jit
def columns_in_band(job: TileJob, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first column that some row sees, one past the last, and whether there is none."""
    top = tl.maximum(job.start, job.row_low)
    bottom = tl.minimum(job.start + C.own, job.row_high)
    first = tl.maximum(job.column_low, top + job.band_low)
    end = tl.minimum(job.column_high, bottom + job.band_high)
    return first, end, (top >= bottom) | (first >= end)


@triton.jit
def first_column(job: TileJob, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Of a listed tile. TMA would read what lies before a sequence, so its tiles start there."""
    return job.column_low + tile * C.step if C.hopper else tile * C.step


@triton.jit
def function_indices(
    problem: Problem,
    job: TileJob,
    head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """A function's (b, h, p, j). A row or a column that does not exist borrows the nearest's."""
    rows = clamp(rows, job.row_low, job.row_high - 1)
    columns = clamp(columns, job.column_low, job.column_high - 1)
    queries, keys = columns if C.owns_keys else rows, rows if C.owns_keys else columns
    origin = 0
    if problem.packing is not None:
        origin = job.row_low if C.owns_keys else job.column_low
    return job.sequence, head, queries + (job.offset - origin), keys - origin


@triton.jit
def with_lines(
    at: tl.tuple,
    problem: Problem,
    job: TileJob,
    column: tl.tensor,
    diagonals: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """`function_indices`, and the lines of the tile at `column`, which borrow likewise."""
    rows, columns, differences = spread.numbered(diagonals)
    _, _, p, j = function_indices(problem, job, 0, job.start + rows, column + columns, C)
    last_row, last_column = job.start + diagonals.shape[0] - 1, column + diagonals.shape[1] - 1
    first = function_indices(problem, job, 0, job.start, column, C)
    last = function_indices(problem, job, 0, last_row, last_column, C)
    differences += job.start - column
    differences = job.offset - differences if C.owns_keys else job.offset + differences
    differences = clamp(differences, first[2] - last[3], last[2] - first[3])
    lines = spread.Lines(j if C.owns_keys else p, p if C.owns_keys else j, differences, diagonals)
    return at[0], at[1], at[2], at[3], lines


@triton.jit
def steps_in_reach(
    walk: Walk,
    job: TileJob,
    first: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """How many of a walk's steps the job's first `ROWS` rows need: they see none of the rest."""
    if walk.lists is None:
        reach = tl.cdiv(tl.maximum(job.start + ROWS + job.band_high - first, 0), C.step)
        steps = tl.minimum(steps, reach)
    return tl.where(job.start < job.row_high, steps, 0)


@triton.jit
def take_step(
    walk: Walk,
    job: TileJob,
    first: tl.tensor,
    steps: tl.tensor,
    index: tl.tensor,
    entry: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This step's first column, whether its tile is flagged, and the next step's entry."""
    flagged = (entry & 1) != 0
    if walk.lists is not None:
        column = first_column(job, entry >> 1, C)
        # Read a step ahead, so that no load of keys waits for it.
        entry = tl.load(walk.lists.entries + first + index + 1, mask=index + 1 < steps, other=0)
    else:
        column = first + index * C.step
    return column, flagged, entry


@triton.jit
def _take_turn(
    problem: Problem, walk: Walk, program: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Interleave as many heads as the L2 cache holds, so that their long rows all start early."""
    heads = problem.heads // problem.group if C.owns_keys else problem.heads
    section_size = walk.together * walk.programs
    first = program // section_size * walk.together
    turn = program % section_size
    members = tl.minimum(walk.together, problem.batch * heads - first)
    member = first + turn % members
    return member // heads, member % heads, turn // members


@triton.jit
def _item(lists: Lists, batch: tl.tensor, head: tl.tensor, rank: tl.tensor) -> tl.tensor:
    index = batch * lists.batch_stride + head * lists.head_stride + rank
    return lists.items + 4 * index.to(tl.int64)


@triton.jit
def _packed_tile(
    problem: Problem, packing: Packing, tile: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first row of a tile, and its sequence's queries and keys.

    Sequence s numbers its tiles from `first row // own + s`, which leaves few programs idle
    however uneven the lengths are. Rows before the first sequence and after the last count as
    two more sequences, with nothing to attend, so that they get their zeros.
    """
    cuts = packing.cu_k if C.owns_keys else packing.cu_q
    total = problem.kv_len if C.owns_keys else problem.q_len
    sequence = 0
    beyond = packing.sequences + 2
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = _cut(cuts, middle, packing.sequences, total) // C.own + middle <= tile
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)

    q_low = _cut(packing.cu_q, sequence, packing.sequences, problem.q_len)
    q_high = _cut(packing.cu_q, sequence + 1, packing.sequences, problem.q_len)
    k_low = _cut(packing.cu_k, sequence, packing.sequences, problem.kv_len)
    k_high = _cut(packing.cu_k, sequence + 1, packing.sequences, problem.kv_len)
    is_real = (sequence > 0) & (sequence <= packing.sequences)
    if C.owns_keys:
        q_high = tl.where(is_real, q_high, q_low)
    else:
        k_high = tl.where(is_real, k_high, k_low)
    low = k_low if C.owns_keys else q_low
    return low + (tile - low // C.own - sequence) * C.own, q_low, q_high, k_low, k_high


@triton.jit
def _sequence_of(packing: Packing, row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The last sequence that starts at or before a row."""
    cuts = packing.cu_k if C.owns_keys else packing.cu_q
    sequence = 0
    beyond = packing.sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = tl.load(cuts + middle) <= row
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)
    return sequence


@triton.jit
def _cut(cuts: tl.tensor, index: tl.tensor, sequences: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Element `index` of (0, *cuts, total), held within the tensor."""
    inside = (index > 0) & (index <= sequences + 1)
    cut = tl.load(cuts + index - 1, mask=inside, other=0)
    return tl.where(index > sequences + 1, total, clamp(cut, 0, total))


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)
