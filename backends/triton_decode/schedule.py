"""Which rows and keys each program of the decode kernel works on.

A row is one query token of one head. The rows that share a key head are cut into tiles, and the
keys that a tile sees are cut into splits. Lengths are asserted by the launch before this one.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from .._tiled.device.geometry import clamp


class Share(NamedTuple):
    kv_head: tl.tensor
    sequence: tl.tensor  # as `sequence_bounds` counts them
    row_tile: tl.tensor
    split: tl.tensor
    splits: tl.tensor  # 0 for a spare program
    slot: tl.tensor  # of split 0


class Tile(NamedTuple):
    """The rows of one program: token-major, so that a tile covers consecutive tokens."""

    sequence: tl.tensor
    batch: tl.tensor
    kv_head: tl.tensor
    q_begin: tl.tensor
    first_row: tl.tensor
    last_row: tl.tensor
    origin: tl.tensor  # the key position of the sequence's first query


@triton.jit
def share_of_program(cache, sizes, variant: tl.constexpr):
    # Heads vary fastest: where they are interleaved in memory, neighbours read the same rows.
    item, kv_head = tl.program_id(0) // sizes.kv_heads, tl.program_id(0) % sizes.kv_heads
    if variant.sequences > 0:
        found = balanced_share(item, tl.num_programs(0) // sizes.kv_heads, cache, sizes, variant)
    else:
        found = even_share(item, sizes)
    return Share(kv_head, *found)


@triton.jit
def work_of(share, cache, sizes, variant: tl.constexpr):
    """Its tile, its first key and the end of its keys."""
    index = share.sequence
    q_begin, q_len, first, length = sequence_bounds(index, cache, sizes, variant)
    tile = Tile(
        index - 1 if variant.packed else index,
        index * 0 if variant.packed else index,
        share.kv_head,
        q_begin,
        share.row_tile * variant.rows,
        tl.minimum((share.row_tile + 1) * variant.rows, q_len * sizes.group) - 1,
        position_of(q_begin * 0, q_len, length, variant),
    )
    lowest, highest = positions_of(tile, sizes)
    first, end = seen_keys(lowest, highest, first, length, sizes, variant)
    first, end = split_of(first, end, share.split, tl.maximum(share.splits, 1), variant.keys)
    return tile, first, end


@triton.jit
def positions_of(tile, sizes):
    """The key positions of the tile's first and last query."""
    return tile.origin + tile.first_row // sizes.group, tile.origin + tile.last_row // sizes.group


@triton.jit
def sequence_bounds(index, cache, sizes, variant: tl.constexpr):
    """For one sequence or a vector of them: first query, queries, first key, end of the keys."""
    q_begin = index * 0
    q_len = q_begin + sizes.q_len
    first = index * 0
    length = first + sizes.kv_len
    sequence = index
    if variant.packed:
        # Queries before cu_q[0] and after cu_q[-1] make two more sequences, which have no keys.
        sequence = index - 1
        has_begin = (index > 0) & (sequence <= sizes.sequences)
        q_begin = clamp(tl.load(cache.cu_q + sequence, has_begin, 0), 0, sizes.q_len)
        q_end = tl.load(cache.cu_q + index, index <= sizes.sequences, sizes.q_len)
        q_len = clamp(q_end, q_begin, sizes.q_len) - q_begin
    exists = (sequence >= 0) & (sequence < sizes.sequences)
    if cache.lengths is not None:
        length = clamp(tl.load(cache.lengths + sequence, exists, 0), 0, sizes.kv_len)
    if cache.starts is not None:
        first = clamp(tl.load(cache.starts + sequence, exists, 0), 0, length)
    return q_begin, q_len, first, length


@triton.jit
def position_of(token, q_len, length, variant: tl.constexpr):
    """The key position at which a sequence's query sits."""
    if variant.bottom_right:
        token += length - q_len
    return token


@triton.jit
def seen_keys(lowest, highest, first, end, sizes, variant: tl.constexpr):
    """The part of keys `first:end` that some query at positions `lowest..highest` sees."""
    if variant.banded:
        first = tl.maximum(first, lowest - sizes.left)
        end = tl.maximum(tl.minimum(end, highest + sizes.right + 1), first)
    return first, end


@triton.jit
def even_share(item, sizes):
    """Cut every sequence alike. Returns (sequence, row tile, split, splits, slot of split 0)."""
    unit = item // sizes.splits
    split = item % sizes.splits
    return unit // sizes.row_tiles, unit % sizes.row_tiles, split, sizes.splits, item - split


@triton.jit
def balanced_share(item, items, cache, sizes, variant: tl.constexpr):
    """As `even_share`, but in about `sizes.splits` like pieces however ragged the batch is.

    Every program works out the same plan from the lengths. A spare one gets 0 splits.
    """
    index = tl.arange(0, variant.sequences)
    _, q_len, first, length = sequence_bounds(index, cache, sizes, variant)
    lowest = position_of(0, q_len, length, variant)
    first, end = seen_keys(lowest, lowest + q_len - 1, first, length, sizes, variant)
    present = index < sizes.sequences + 2 * variant.packed
    row_tiles = tl.where(present, tl.cdiv(q_len * sizes.group, variant.rows), 0)
    key_tiles = tl.cdiv(end - first, variant.keys)

    work = tl.sum(row_tiles.to(tl.int64) * key_tiles)
    piece = clamp(tl.cdiv(work, sizes.splits), 1, 2**30).to(tl.int32)
    # One program merges the splits, so past this many they cost more than they save.
    worthwhile = tl.sqrt(((end - first) // variant.merged_rows).to(tl.float32)).to(tl.int32)
    splits = tl.maximum(tl.minimum(tl.cdiv(key_tiles, piece), worthwhile), 1)

    counts = row_tiles * splits
    ends = tl.cumsum(counts)
    begins = ends - counts
    mine = (begins <= item) & (item < ends) & (ends <= items)
    # Only sequences that are split take slots, so there are at most 2 * sizes.splits of them.
    slots = tl.where((ends <= item) & (splits > 1), counts, 0)
    found = tl.join(
        tl.join(tl.where(mine, index, 0), tl.where(mine, item - begins, 0)),
        tl.join(tl.where(mine, splits, 0), slots),
    )
    left, right = tl.split(tl.sum(found, 0))
    sequence, offset = tl.split(left)
    own_splits, slot = tl.split(right)
    split = offset % tl.maximum(own_splits, 1)
    return sequence, offset // tl.maximum(own_splits, 1), split, own_splits, slot + offset - split


@triton.jit
def split_of(first, end, split, splits, keys: tl.constexpr):
    """One of `splits` runs of whole tiles that cover keys `first:end`."""
    tiles = tl.cdiv(end - first, keys)
    each, extra = tiles // splits, tiles % splits
    begin = first + (split * each + tl.minimum(split, extra)) * keys
    return begin, tl.minimum(begin + (each + (split < extra).to(tl.int32)) * keys, end)
