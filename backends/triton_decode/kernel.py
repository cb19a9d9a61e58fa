"""Device code: one program attends a tile of rows to one split of their keys."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl

from .._tiled.device import widen
from .._tiled.device.memory import row_pointers
from .._tiled.device.scores import NEG_INF, Positions, score_step
from .._tiled.device.softmax import normalize, online_softmax
from . import columns, masks, merge, schedule


@triton.jit
def decode(query, key, value, output, lse, scratch, cache, options, sizes, variant: tl.constexpr):
    share = schedule.share_of_program(cache, sizes, variant)
    kv_head, split, splits = share.kv_head, share.split, share.splits
    if splits == 0:
        return
    slots = scratch.pointer + kv_head * scratch.head_stride
    slots += share.slot.to(tl.int64) * variant.slot_size
    counter = merge.counter_of(slots, variant)
    found = tl.load(counter, splits > 1, 0, volatile=True)

    tile, first, end = schedule.work_of(share, cache, sizes, variant)
    out, row_max, row_sum = _attend(
        query, key, value, tile, first, end, cache, options, sizes, variant
    )

    if splits == 1:
        _finish(out, row_max, row_sum, output, lse, tile, options, sizes, variant)
    else:
        merge.open_counter(counter, found)
        own = slots + split * variant.slot_size
        if merge.arrive(own, counter, splits, out, row_max, row_sum, variant):
            all_out, all_max, all_sum = merge.merged(slots, counter, splits, variant)
            _finish(all_out, all_max, all_sum, output, lse, tile, options, sizes, variant)


@triton.jit
def _rows(tile, sizes, count: tl.constexpr):
    """The head and token of the first `count` rows. Spare rows repeat the last, to stay valid."""
    row = tl.minimum(tile.first_row + tl.arange(0, count), tile.last_row)
    return tile.kv_head * sizes.group + row % sizes.group, tile.q_begin + row // sizes.group


@triton.jit
def _attend(query, key, value, tile, first, end, cache, options, sizes, variant: tl.constexpr):
    """The online softmax over keys `first:end`: unnormalised output, row max and row sum."""
    head, token = _rows(tile, sizes, variant.rows)
    q, q_tail, q_scale = _query(row_pointers(query, tile.batch, head, token), head >= 0, variant)
    is_plain = True
    if options.mask is not None or options.bias is not None or variant.mask_mod is not None:
        scan_head, scan_token = _rows(tile, sizes, variant.mask_rows)
        first, end, is_plain = masks.trim(first, end, options, tile, scan_head, scan_token, variant)

    if options.key_scale is not None:
        key_scale = widen.scale_of(options.key_scale, tile, sizes) * q_scale

    sums = columns.no_sums(variant)
    row_max = tl.full((variant.rows,), NEG_INF, tl.float32)
    row_sum = tl.zeros((variant.rows,), tl.float32)
    # From 0: if a loop starts where `trim` says, Triton 3.9 loads its keys one element at a time.
    for offset in range(0, end - first, variant.keys):
        start = first + offset
        keys = start + tl.arange(0, variant.keys)
        key_rows, value_rows = _locate(key, value, tile, start, end, cache, sizes, variant)
        k = columns.load_parts(
            key_rows, keys < end, variant.head_dim, variant.head_width, variant.key_encoding, q[0]
        )
        v = k
        if not variant.latent:
            v = columns.load_parts(
                value_rows,
                keys < end,
                variant.value_dim,
                variant.value_width,
                variant.value_encoding,
                q[0],
            )
        products = columns.add_products(None, q, k, variant)  # (rows, keys)
        if variant.tail_width > 0:
            k_tail = columns.load_parts(
                key_rows + variant.head_width,
                keys < end,
                variant.head_dim - variant.head_width,
                variant.tail_width,
                variant.key_encoding,
                q[0],
            )
            products = columns.add_products(products, q_tail, k_tail, variant)
        if options.key_scale is not None:
            products *= key_scale
        arguments = None
        if variant.score_mod is not None:
            arguments = masks.function_indices(keys, end, tile, head, token)
        offset_of_queries = tile.origin - tile.q_begin
        at = Positions(
            tile.batch, head[:, None], token[:, None], keys[None, :], offset_of_queries, arguments
        )
        bias = None
        if options.bias is not None:
            bias = tl.zeros(products.shape, tl.float32)
            # Outside a branch its tiles load ahead. Taller ones lack the shared memory for that.
            if (variant.mask_rows > 1 and variant.rows == 16) or not is_plain:
                bias += _addend(tile, keys, end, options, sizes, variant)
            products = tl.where(bias == NEG_INF, 0.0, products)  # a hidden key may hold NaN
        step = (tile, at, start, end, is_plain, options, sizes)
        scores = score_step(products, bias, at, options.scoring, _mask, step, variant)[0]
        p, alpha, row_max, row_sum = online_softmax(
            scores, row_max, row_sum, options.scoring, variant
        )
        sums = columns.add_values(sums, alpha, p, v, variant)
    out = columns.joined(sums, variant)
    if options.value_scale is not None:
        out *= widen.scale_of(options.value_scale, tile, sizes)
    return out, row_max, row_sum


@triton.jit
def _query(rows, exists, variant: tl.constexpr):
    """The parts of its leading columns and of its tail, and a factor that its products lack."""
    q = columns.load(rows, exists, variant.head_dim, variant.head_width)
    tail, factor, scale = None, None, 1.0
    if variant.tail_width > 0:
        tail_dim: tl.constexpr = variant.head_dim - variant.head_width
        tail = columns.load(rows + variant.head_width, exists, tail_dim, variant.tail_width)
    if variant.key_encoding != "" and q.dtype == tl.bfloat16:
        factor, scale = columns.float16_range(q, tail)
    tail_parts = ()
    if variant.tail_width > 0:
        tail_parts = columns.query_parts(tail, factor, variant.key_encoding)
    return columns.query_parts(q, factor, variant.key_encoding), tail_parts, scale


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
        key_rows = row_pointers(key, page, tile.kv_head, row)
        value_rows = row_pointers(value, page, tile.kv_head, row)
    else:
        key_rows = row_pointers(key, tile.batch, tile.kv_head, start) + step * key.row_stride
        value_rows = row_pointers(value, tile.batch, tile.kv_head, start) + step * value.row_stride
    return key_rows, value_rows


@triton.jit
def _addend(tile, keys, end, options, sizes, variant: tl.constexpr):
    head, token = _rows(tile, sizes, 1 if variant.mask_rows == 1 else variant.rows)
    return masks.addend(keys, end, options, tile, head, token, variant)


@triton.jit
def _mask(scores, step, variant: tl.constexpr):
    """Write -inf for the keys that a row does not see."""
    tile, at, start, end, is_plain, options, sizes = step
    has_mask: tl.constexpr = options.mask is not None or variant.mask_mod is not None
    if has_mask and options.bias is None and not is_plain:  # else it is in the bias
        hidden = _addend(tile, start + tl.arange(0, variant.keys), end, options, sizes, variant)
        scores = tl.where(hidden == NEG_INF, NEG_INF, scores)
    if variant.banded:
        lowest, highest = schedule.positions_of(tile, sizes)
        last = start + variant.keys - 1
        if (start < highest - sizes.left) | (last > tl.minimum(lowest + sizes.right, end - 1)):
            distance = at.query + at.offset - at.key
            seen = (distance <= sizes.left) & (distance >= -sizes.right) & (at.key < end)
            scores = tl.where(seen, scores, NEG_INF)
    else:
        scores = tl.where(at.key < end, scores, NEG_INF)
    return scores


@triton.jit
def _finish(out, row_max, row_sum, output, lse, tile, options, sizes, variant: tl.constexpr):
    """Add the sinks, normalise and store."""
    head, token = _rows(tile, sizes, row_max.shape[0])
    live = tile.first_row + tl.arange(0, row_max.shape[0]) <= tile.last_row
    factor, row_lse = normalize(row_max, row_sum, options.sinks, head)
    result = tl.where((row_sum == 0)[:, None], 0.0, out * factor[:, None])  # (rows, value_width)
    column = tl.arange(0, variant.value_width)[None, :]
    cells = row_pointers(output, tile.batch, head, token)[:, None] + column
    tl.store(cells, result, live[:, None] & (column < variant.value_dim))
    if lse is not None:
        row = (tile.batch.to(tl.int64) * sizes.kv_heads * sizes.group + head) * sizes.q_len + token
        tl.store(lse + row, row_lse, live)
