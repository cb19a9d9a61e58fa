"""Lists each program's live tiles, and flags those that are only partly visible. Part of a body."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime import launch
from ..arguments import WORD, Bits, Lists, Problem, Variant, Walk
from ..device.geometry import (
    TileJob,
    columns_in_band,
    find_job,
    first_column,
    function_indices,
    with_lines,
)
from ..host.masks import CELL, HIDES, SHOWS, Cells, pack, word_pointers

_WORD = tl.constexpr(WORD)
_SETTLING_PROGRAMS = 660  # a wave of them on an H100


class Squares(NamedTuple):
    """Cells of any side. Those of a layout are 1 where they show and 0 where they hide."""

    cells: Cells
    side: int = CELL
    heads_each: int = 1
    is_layout: int = 0


class Judges(NamedTuple):
    """The generated forms of a `mask_mod`."""

    mask_mod: Any = None
    tile_bounds: Any = None
    run_bounds: Any = None


class _Variant(NamedTuple):
    own: int
    step: int
    owns_keys: bool
    hopper: bool
    mask_mod: Any
    tile_bounds: Any
    run_bounds: Any
    chunk: int  # column tiles judged at a time: a run
    warps: int
    runs: int = 128  # judged at a time
    stages: int = 1
    score_mod: None = None


class _Room(NamedTuple):
    items: tl.tensor
    entries: tl.tensor  # one for each column tile, then each program's own
    column_tiles: int
    capacity: int  # of one program


def find_tiles(
    like: Tensor,
    problem: Problem,
    variant: Variant,
    programs: int,
    cutting: Squares | None,
    hiding: tuple[Squares, ...],
    judges: Judges,
    bits: Bits | None,
    most_entries: int | None,
) -> Lists:
    """`problem` has the batch and heads for which the lists differ, and a group of 1.

    A tile is live if every restriction shows some of it. It is flagged if `cutting` or the function
    hides some of it. If there are `bits`, a second launch writes the function into them.
    A program that outgrows its share of `most_entries` gets every tile from its first live one to
    its last, all flagged.
    """
    jobs = problem.batch * problem.heads * programs
    column_tiles = -(-(problem.q_len if variant.owns_keys else problem.kv_len) // variant.step)
    capacity = column_tiles if most_entries is None else min(column_tiles, most_entries // jobs)
    if (jobs + 1) * capacity >= 2**31:
        raise ValueError(f"{jobs} lists of {capacity} tiles are over the limit of 2**31 entries")
    items = like.new_empty(4 * jobs, dtype=torch.int32)
    room = _Room(items, items.new_empty(column_tiles + jobs * capacity), column_tiles, capacity)
    sizes = (32, 8 if variant.own * variant.step > 4096 else 4) if judges.mask_mod else (128, 1)
    own = _Variant(variant.own, variant.step, variant.owns_keys, variant.hopper, *judges, *sizes)
    walk = Walk(programs, 1)
    sharers = None if bits is None else min(max(_SETTLING_PROGRAMS // jobs, 1), own.chunk)
    launch.launch(
        *(_find_tiles, (jobs, 1, 1), own),
        *(problem, walk, cutting, hiding or None, sharers, room),
    )
    if sharers:
        settling = own._replace(warps=4)
        launch.launch(_settle_tiles, (jobs, sharers, 1), settling, problem, walk, bits, room)
    batch_stride = problem.heads * programs * (problem.batch > 1)
    return Lists(items, batch_stride, programs * (problem.heads > 1), room.entries)


@triton.jit
def _find_tiles(
    problem: Problem,
    walk: Walk,
    cutting: Squares,
    hiding: tl.tuple,
    sharers: tl.tensor,
    room: _Room,
    C: tl.constexpr,
) -> None:
    """With `sharers`, the tiles in doubt are flagged, and left to so many programs to settle."""
    job = find_job(problem, walk, C)
    begin, end, is_empty = columns_in_band(job, C)
    origin = first_column(job, 0, C)
    low = tl.where(is_empty, 0, (begin - origin) // C.step)
    high = tl.where(is_empty, 0, tl.cdiv(end - origin, C.step))
    if C.mask_mod is not None and high - low > 2 * C.chunk:
        low, high = _narrowed(problem, job, low, high, C)

    first = room.column_tiles + tl.program_id(0) * room.capacity
    lanes = tl.arange(0, C.chunk)
    lowest, highest, count = high + lanes * 0, low + lanes * 0, 0
    for chunk in range(low, high, C.chunk):
        tiles = chunk + lanes
        starts = first_column(job, tl.minimum(tiles, high - 1), C)
        live, flagged = tiles < high, lanes < 0
        if cutting is not None:
            flags = _union(cutting, job, starts, C)
            live &= (flags & SHOWS) != 0
            flagged = (flags & HIDES) != 0
        if hiding is not None:
            for index in tl.static_range(len(hiding)):
                live &= (_union(hiding[index], job, starts, C) & SHOWS) != 0
        if C.mask_mod is not None:
            flags = _judged(problem, job, starts, live, sharers is None, C)
            live &= (flags & SHOWS) != 0
            flagged |= (flags & HIDES) != 0
        places = count + tl.cumsum(live.to(tl.int32), 0) - 1
        entry = 2 * tiles + flagged.to(tl.int32)
        tl.store(room.entries + first + places, entry, mask=live & (places < room.capacity))
        count += tl.sum(live.to(tl.int32))
        lowest = tl.where(live, tl.minimum(lowest, tiles), lowest)
        highest = tl.where(live, tiles, highest)

    if count > room.capacity:  # all such programs write the same numbers into one list
        first = tl.min(lowest)
        count = tl.max(highest) + 1 - first
        for chunk in range(first, first + count, C.chunk):
            shared = chunk + lanes
            tl.store(room.entries + shared, 2 * shared + 1, mask=shared < first + count)
    item = room.items + 4 * tl.program_id(0).to(tl.int64)
    tl.store(item, job.rank if C.owns_keys else walk.programs - 1 - job.rank)
    tl.store(item + 1, first)
    tl.store(item + 2, count)
    tl.store(item + 3, -1 if sharers is None else -1 - sharers)


@triton.jit
def _settle_tiles(problem: Problem, walk: Walk, bits: Bits, room: _Room, C: tl.constexpr) -> None:
    """Evaluate a share of a list's flagged tiles. The last program to finish drops the empty."""
    job, item = find_job(problem, walk, C), room.items + 4 * tl.program_id(0).to(tl.int64)
    entries, count = room.entries + tl.load(item + 1), tl.load(item + 2)
    lanes, sharers = tl.arange(0, C.chunk), tl.num_programs(1)
    for first in range(tl.program_id(1), count, sharers * C.chunk):
        places = first + sharers * lanes
        entry = tl.load(entries + places, places < count, 0)
        in_doubt = (entry & 1) != 0
        flags = _evaluated_where(in_doubt, problem, job, first_column(job, entry >> 1, C), bits, C)
        entry = tl.where((flags & HIDES) != 0, entry, entry - 1)
        tl.store(entries + places, tl.where((flags & SHOWS) != 0, entry, -1), in_doubt)
    tl.debug_barrier()  # one thread releases what all have stored
    if tl.atomic_add(item + 3, 1, sem="acq_rel") == -2:
        kept = 0
        for first in range(0, count, C.runs):
            places = first + tl.arange(0, C.runs)
            entry = tl.load(entries + places, places < count, -1, cache_modifier=".cg")
            is_live = (entry >= 0).to(tl.int32)
            moved = kept + tl.cumsum(is_live, 0) - 1
            tl.debug_barrier()
            tl.store(entries + moved, entry, entry >= 0)
            kept += tl.sum(is_live)
        tl.store(item + 2, kept)


@triton.jit
def _union(squares: Squares, job: TileJob, starts: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For a run of tiles, the flags of all the cells that each one touches."""
    cells, side = squares.cells, squares.side
    row_stride = cells.key_stride if C.owns_keys else cells.query_stride
    column_stride = cells.query_stride if C.owns_keys else cells.key_stride
    corner = cells.flags + job.batch * cells.batch_stride
    corner += job.head // squares.heads_each * cells.head_stride
    top, bottom = tl.maximum(job.start, job.row_low), tl.minimum(job.start + C.own, job.row_high)
    left = tl.maximum(starts, job.column_low) // side
    right = (tl.minimum(starts + C.step, job.column_high) - 1) // side
    widest = tl.max(right - left) + 1
    flags = starts * 0
    for row in range(top // side, tl.cdiv(bottom, side)):
        for across in range(widest):
            pointers = corner + row * row_stride + tl.minimum(left + across, right) * column_stride
            cell = tl.load(pointers).to(tl.int32)
            flags |= tl.where((squares.is_layout != 0) & (cell == 0), HIDES, cell)
    return flags


@triton.jit
def _narrowed(
    problem: Problem, job: TileJob, low: tl.tensor, high: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Leave out the runs at either end that bounds on their indices alone rule out."""
    lanes = tl.arange(0, C.runs)
    lowest, highest = high + lanes * 0, low + lanes * 0
    for chunk in range(low, high, C.runs * C.chunk):
        begins = tl.minimum(chunk + lanes * C.chunk, high - 1)
        ends = tl.minimum(begins + C.chunk, high)
        firsts = _arguments(problem, job, first_column(job, begins, C), C)
        lasts = _arguments(problem, job, first_column(job, ends, C) - 1, C)
        b, h, p, j = firsts
        at = (b, h, (p, lasts[2]), j) if C.owns_keys else (b, h, p, (j, lasts[3]))
        possible = C.run_bounds(at, problem.scoring.captured)[1]
        lowest = tl.where(possible, tl.minimum(lowest, begins), lowest)
        highest = tl.where(possible, tl.maximum(highest, ends), highest)
    return tl.min(lowest), tl.max(highest)


@triton.jit
def _arguments(problem: Problem, job: TileJob, columns: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """For bounds, which take the job's rows as (1, own)."""
    rows = job.start + tl.arange(0, C.own)[None, :]
    return function_indices(problem, job, job.head, rows, columns, C)


@triton.jit
def _judged(
    problem: Problem,
    job: TileJob,
    starts: tl.tensor,
    live: tl.tensor,
    EVALUATES: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """The function's flags for a run of tiles. Those that bounds leave in doubt get both."""
    at = _arguments(problem, job, starts[:, None] + tl.arange(0, C.step)[None, :], C)
    sure, possible = C.tile_bounds(at, problem.scoring.captured)
    in_doubt, found = live & possible & ~sure, SHOWS | HIDES
    if EVALUATES:
        found = _evaluated_where(in_doubt, problem, job, starts, None, C)
    return tl.where(in_doubt, found, tl.where(live & sure, SHOWS, 0))


@triton.jit
def _evaluated_where(
    wanted: tl.tensor,
    problem: Problem,
    job: TileJob,
    starts: tl.tensor,
    bits: Bits,
    C: tl.constexpr,
) -> tl.tensor:
    turns, flags = tl.where(wanted, tl.cumsum(wanted.to(tl.int32), 0) - 1, -1), starts * 0
    for turn in range(tl.max(turns) + 1):
        start = tl.sum(tl.where(turns == turn, starts, 0))
        flags = tl.where(turns == turn, _evaluated(problem, job, start, bits, C), flags)
    return flags


@triton.jit
def _evaluated(
    problem: Problem, job: TileJob, start: tl.tensor, bits: Bits, C: tl.constexpr
) -> tl.tensor:
    """One tile's flags. A tile that is narrower than a word is judged by all of its word."""
    width: tl.constexpr = C.step if C.step > _WORD else _WORD
    if C.step < _WORD:
        start = start // _WORD * _WORD
    rows, columns = tl.arange(0, C.own)[:, None], tl.arange(0, width)[None, :]
    diagonals = rows + (width - 1 - columns)
    at = function_indices(problem, job, job.head, job.start + rows, start + columns, C)
    at = with_lines(at, problem, job, start, diagonals, C)
    words = pack(tl.broadcast(C.mask_mod(at, problem.scoring.captured), diagonals)[0])
    if bits is not None:
        pointers = word_pointers(bits, job.batch, job.head, job.start, start, C.own, width // _WORD)
        tl.store(pointers, words, mask=job.start + rows < job.row_high)
    return tl.reduce_or(
        tl.ravel(tl.where(words != 0, SHOWS, 0) | tl.where(words != -1, HIDES, 0)), 0
    )
