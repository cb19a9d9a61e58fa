"""Device code: one program attends a tile of rows to one split of their keys."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._tiled.device.scores import LOG2_E, tanh
from . import masks, merge, schedule


class Tile(NamedTuple):
    """The rows of one program: token-major, so that a tile covers consecutive tokens."""

    sequence: Any
    batch: Any
    kv_head: Any
    q_begin: Any
    first_row: Any
    last_row: Any
    origin: Any  # the key position of the sequence's first query


@triton.jit
def decode(query, key, value, output, lse, scratch, cache, options, sizes, variant: tl.constexpr):
    # Heads vary fastest: where they are interleaved in memory, neighbours read the same rows.
    item, kv_head = tl.program_id(0) // sizes.kv_heads, tl.program_id(0) % sizes.kv_heads
    if variant.sequences > 0:
        items = tl.num_programs(0) // sizes.kv_heads
        index, row_tile, split, splits, slot = schedule.balanced_share(
            item, items, cache, sizes, variant
        )
        if splits == 0:
            return
    else:
        index, row_tile, split, splits, slot = schedule.even_share(item, sizes)
    slots = scratch.pointer + kv_head * scratch.head_stride + slot.to(tl.int64) * variant.slot_size
    counter = merge.counter_of(slots, variant)
    found = tl.load(counter, splits > 1, 0, volatile=True)

    q_begin, q_len, first, length = schedule.sequence_bounds(index, cache, sizes, variant)
    tile = Tile(
        index - 1 if variant.packed else index,
        index * 0 if variant.packed else index,
        kv_head,
        q_begin,
        row_tile * variant.rows,
        tl.minimum((row_tile + 1) * variant.rows, q_len * sizes.group) - 1,
        schedule.position_of(q_begin * 0, q_len, length, variant),
    )
    lowest, highest = _positions(tile, sizes)
    first, end = schedule.seen_keys(lowest, highest, first, length, sizes, variant)
    first, end = schedule.split_of(first, end, split, splits, variant.keys)
    weighted, peak, total = _attend(
        query, key, value, tile, first, end, cache, options, sizes, variant
    )

    if splits == 1:
        _finish(weighted, peak, total, output, lse, tile, options, sizes, variant)
    else:
        merge.open_counter(counter, found)
        own = slots + split * variant.slot_size
        if merge.arrive(own, counter, splits, weighted, peak, total, variant):
            all_weighted, all_peak, all_total = merge.merged(slots, counter, splits, variant)
            _finish(all_weighted, all_peak, all_total, output, lse, tile, options, sizes, variant)


@triton.jit
def _positions(tile, sizes):
    """The key positions of the tile's first and last query."""
    return tile.origin + tile.first_row // sizes.group, tile.origin + tile.last_row // sizes.group


@triton.jit
def _rows(tile, sizes, count: tl.constexpr):
    """The head and token of the first `count` rows. Spare rows repeat the last, to stay valid."""
    row = tl.minimum(tile.first_row + tl.arange(0, count), tile.last_row)
    return tile.kv_head * sizes.group + row % sizes.group, tile.q_begin + row // sizes.group


@triton.jit
def _attend(query, key, value, tile, first, end, cache, options, sizes, variant: tl.constexpr):
    """The online softmax over keys `first:end`: unnormalised sums, peaks and totals."""
    head, token = _rows(tile, sizes, variant.rows)
    queries = _load(
        _row_pointers(query, tile.batch, head, token),
        head >= 0,
        variant.head_dim,
        variant.head_width,
    )
    is_plain = True
    if options.mask is not None or options.bias is not None:
        scan_head, scan_token = _rows(tile, sizes, variant.mask_rows)
        first, end, is_plain = masks.trim(
            first, end, options, tile.batch, scan_head, scan_token, variant
        )

    weighted = tl.zeros((variant.rows, variant.value_width), tl.float32)
    peak = tl.full((variant.rows,), float("-inf"), tl.float32)
    total = tl.zeros((variant.rows,), tl.float32)
    # From 0: if a loop starts where `trim` says, Triton 3.9 loads its keys one element at a time.
    for offset in range(0, end - first, variant.keys):
        start = first + offset
        keys = start + tl.arange(0, variant.keys)
        key_rows, value_rows = _locate(key, value, tile, start, end, cache, sizes, variant)
        k = _load(key_rows, keys < end, variant.head_dim, variant.head_width)
        v = _load(value_rows, keys < end, variant.value_dim, variant.value_width)
        scores = tl.dot(queries, k.T, input_precision=variant.precision)
        scores = _adjust(scores, tile, head, token, start, end, is_plain, options, sizes, variant)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        origin = merge.finite_or_zero(new_peak)
        decay = tl.exp2((peak - origin) * LOG2_E)
        weights = tl.exp2((scores - origin[:, None]) * LOG2_E)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision=variant.precision)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    return weighted, peak, total


@triton.jit
def _locate(key, value, tile, start, end, cache, sizes, variant: tl.constexpr):
    """Where one step's keys and values begin."""
    step = tl.arange(0, variant.keys)
    if variant.page_size > 0:
        keys = (start + step).to(tl.uint32)
        table = cache.table + tile.sequence.to(tl.int64) * (sizes.kv_len // variant.page_size)
        page = tl.load(table + keys // variant.page_size, start + step < end, 0)
        page = tl.minimum(tl.maximum(page, 0), cache.pages - 1)
        row = (keys % variant.page_size).to(tl.int32)
        key_rows = _row_pointers(key, page, tile.kv_head, row)
        value_rows = _row_pointers(value, page, tile.kv_head, row)
    else:
        key_rows = _row_pointers(key, tile.batch, tile.kv_head, start) + step * key.row_stride
        value_rows = _row_pointers(value, tile.batch, tile.kv_head, start) + step * value.row_stride
    return key_rows, value_rows


@triton.jit
def _adjust(scores, tile, head, token, start, end, is_plain, options, sizes, variant: tl.constexpr):
    """From products to scores, with -inf for the keys that a row does not see."""
    keys = start + tl.arange(0, variant.keys)
    distance = (tile.origin + token - tile.q_begin)[:, None] - keys[None, :]
    if sizes.softcap is not None:
        scores = sizes.softcap * tanh(scores * (sizes.scale / sizes.softcap), variant.fast_tanh)
    else:
        scores *= sizes.scale
    if options.slopes is not None:
        own = options.slopes.pointer + tile.batch * options.slopes.batch_stride + head
        scores -= tl.load(own).to(tl.float32)[:, None] * tl.abs(distance).to(tl.float32)
    if options.mask is not None or options.bias is not None:  # noqa: SIM102 (known when compiling)
        if not is_plain:
            heads, tokens = _rows(tile, sizes, 1 if variant.mask_rows == 1 else variant.rows)
            added = masks.addend(keys, end, options, tile.batch, heads, tokens)
            scores = tl.where(added == float("-inf"), added, scores + added)
    if variant.banded:
        lowest, highest = _positions(tile, sizes)
        last = start + variant.keys - 1
        if (start < highest - sizes.left) | (last > tl.minimum(lowest + sizes.right, end - 1)):
            seen = (distance <= sizes.left) & (distance >= -sizes.right) & (keys < end)[None, :]
            scores = tl.where(seen, scores, float("-inf"))
    else:
        scores = tl.where((keys < end)[None, :], scores, float("-inf"))
    return scores


@triton.jit
def _finish(weighted, peak, total, output, lse, tile, options, sizes, variant: tl.constexpr):
    """Add the sinks, normalise and store."""
    head, token = _rows(tile, sizes, peak.shape[0])
    live = tile.first_row + tl.arange(0, peak.shape[0]) <= tile.last_row
    share = 1.0
    if options.sinks is not None:
        sink = tl.load(options.sinks + head).to(tl.float32)
        new_peak = tl.maximum(peak, sink)
        origin = merge.finite_or_zero(new_peak)
        share = tl.exp(peak - origin)
        total = total * share + tl.exp(sink - origin)
        peak = new_peak
    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    result = tl.where(is_empty[:, None], 0.0, weighted * (share / total)[:, None])
    column = tl.arange(0, variant.value_width)[None, :]
    cells = _row_pointers(output, tile.batch, head, token)[:, None] + column
    tl.store(cells, result, live[:, None] & (column < variant.value_dim))
    if lse is not None:
        row = (tile.batch.to(tl.int64) * sizes.kv_heads * sizes.group + head) * sizes.q_len + token
        tl.store(lse + row, peak + tl.log(total), live)


@triton.jit
def _row_pointers(view, batch, head, row):
    offset = batch.to(tl.int64) * view.batch_stride + head.to(tl.int64) * view.head_stride
    return view.pointer + (offset + tl.cast(row, tl.int64) * view.row_stride)


@triton.jit
def _load(rows, exists, dim: tl.constexpr, width: tl.constexpr):
    column = tl.arange(0, width)[None, :]
    wanted = exists[:, None]
    if dim < width:
        wanted &= column < dim
    return tl.load(rows[:, None] + column, wanted, 0.0)
