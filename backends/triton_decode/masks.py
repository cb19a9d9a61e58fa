"""Device code: masks, biases and a `mask_mod`, and the keys that they let a split skip."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl

from .._tiled.device.scores import NEG_INF


@triton.jit
def trim(first, end, options, tile, head, token, variant: tl.constexpr):
    """Narrow keys `first:end` to those between the first and the last that some row sees.

    Also returns whether the masks and the bias change nothing there, so need not be read again.
    """
    first = tl.minimum(first, end)  # a split with no keys may begin past its end
    step = tl.arange(0, variant.scan_keys)
    lowest = end + step * 0
    highest = first - 1 + step * 0
    plain = step * 0
    for start in range(first, end, variant.scan_keys):
        keys = start + step
        added = addend(keys, end, options, tile, head, token, variant)  # (mask_rows, scan_keys)
        seen = tl.max((added != NEG_INF).to(tl.int32), 0) > 0
        lowest = tl.minimum(lowest, tl.where(seen, keys, end))
        highest = tl.where(seen, keys, highest)
        plain += tl.min((added == 0).to(tl.int32), 0)
    first, end = tl.min(lowest), tl.max(highest) + 1
    return first, end, tl.sum(plain) == end - first


@triton.jit
def addend(keys, end, options, tile, head, token, variant: tl.constexpr):
    """What the masks and the bias add to the scores: -inf where they hide a key."""
    exists = (keys < end)[None, :]
    added = tl.zeros((head.shape[0], keys.shape[0]), tl.float32)
    if options.bias is not None:
        bias = tl.load(_cells(options.bias, tile.batch, head, token, keys), exists, NEG_INF)
        added = bias.to(tl.float32)
        # Models write "hidden" as their dtype's lowest value.
        lowest: tl.constexpr = -65504.0 if bias.dtype == tl.float16 else -3.38e38
        added = tl.where(added <= lowest, NEG_INF, added)
    if options.mask is not None:
        allowed = tl.load(_cells(options.mask, tile.batch, head, token, keys), exists, 0)
        added = tl.where(allowed, added, NEG_INF)
    if variant.mask_mod is not None:
        at = function_indices(keys, end, tile, head, token)
        added = tl.where(variant.mask_mod(at, options.scoring.captured), added, NEG_INF)
        added = tl.where(exists, added, NEG_INF)
    return added


@triton.jit
def function_indices(keys, end, tile, head, token):
    """A function's (b, h, p, j). Keys from `end` on borrow the last one's."""
    p = token + (tile.origin - tile.q_begin)
    return tile.sequence, head[:, None], p[:, None], tl.minimum(keys, end - 1)[None, :]


@triton.jit
def _cells(tensor, batch, head, token, keys):
    rows = head.to(tl.int64) * tensor.head_stride + token.to(tl.int64) * tensor.row_stride
    rows += batch.to(tl.int64) * tensor.batch_stride
    return tensor.pointer + rows[:, None] + (keys.to(tl.int64) * tensor.column_stride)[None, :]
