"""Repairs that widen a kernel's reach. All are differentiable, and none syncs the device.

Each takes a call and `inner`, which prepares the rest of the chain for a call of its choosing.
Where it is not needed, it returns `inner(call)` and so costs nothing at run time.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch.contract import geometry
from attn_dispatch.contract.backend import Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call, Feature, Shape
from attn_dispatch.contract.kernel_backend import Repair
from attn_dispatch.contract.lengths import pages_in_use
from attn_dispatch.contract.strides import is_aligned
from attn_dispatch.options.seqlens import KVLengths, Paged

from . import tiles
from .listed import refuse_unlisted, unlisted

Inner = Callable[[Call], Runner]


def aligned(x: Tensor) -> Tensor:
    """The tensor itself if a vectorised kernel can read it, else a copy."""
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def realign(call: Call, inner: Inner) -> Runner:
    """Copy a query, key or value whose rows are strided, misaligned or expanded."""
    if call.aligned:
        return inner(call)
    run = inner(call.but(aligned=True))
    return lambda x: run(x.with_qkv(aligned(x.query), aligned(x.key), aligned(x.value)))


def pad_head_dim(multiple: int = 8, *, equal: bool = False) -> Repair:
    """Pad head dims with zeros to a multiple, and with `equal` to one width."""

    def repair(call: Call, inner: Inner) -> Runner:
        head_dim, value_dim = round_up(call.head_dim, multiple), round_up(call.value_dim, multiple)
        if equal:
            head_dim = value_dim = max(head_dim, value_dim)
        if (head_dim, value_dim) == (call.head_dim, call.value_dim):
            return inner(call)
        if not call.gated:
            refuse_unlisted(call, "pad_head_dim", "head_dim", "value_dim")
        run = inner(call.but(head_dim=head_dim, value_dim=value_dim, aligned=False))

        def widen(x: Tensor, width: int) -> Tensor:
            return x if x.shape[3] == width else pad(x, (0, width - x.shape[3]))

        def padded(x: Inputs) -> Outputs:
            query, key = widen(x.query, head_dim), widen(x.key, head_dim)
            x = x.with_qkv(query, key, widen(x.value, value_dim))
            outputs = _with_padded_state(call, run, x) if call.gated else run(x)
            return Outputs(outputs.output[..., : call.value_dim].contiguous(), *outputs[1:3])

        return padded

    return repair


def _with_padded_state(call: Call, run: Runner, x: Inputs) -> Outputs:
    """Run a gated call whose query, key and value have been padded."""
    rows, columns = x.key.shape[3] - call.head_dim, x.value.shape[3] - call.value_dim
    extras = dict(x.extras)
    if Feature.FEATURE_DECAY in call.features and rows:
        extras["decay"] = pad(extras["decay"], (0, rows))
    if "state" in extras:
        extras["state"] = pad(extras["state"], (0, columns, 0, rows))
    output, lse, state, _ = run(x._replace(extras=extras))
    own = ..., slice(call.head_dim), slice(call.value_dim)
    if Feature.IN_PLACE in call.features:
        return Outputs(output, lse, x.extras["state"].copy_(extras["state"][own]))
    return Outputs(output, lse, state[own].contiguous() if isinstance(state, Tensor) else None)


def skip_padding(call: Call, inner: Inner) -> Runner:
    """Turn a gated call's mask into tokens that neither decay the state nor write to it."""
    if not (call.gated and call.mask_shape):
        return inner(call)
    # `where` takes its strides from the mask too, so `realign` belongs after this repair.
    run = inner(call.but(mask_shape=None, aligned=False))

    def skipping(x: Inputs) -> Outputs:
        assert x.mask is not None
        kept = x.mask.mT
        extras = {name: t if name == "state" else t.where(kept, 0) for name, t in x.extras.items()}
        key, value = x.key.where(kept, 0), x.value.where(kept, 0)
        return run(x._replace(key=key, value=value, mask=None, extras=extras))

    return skipping


def fold_query_heads(call: Call, inner: Inner) -> Runner:
    """Turn the query heads that share keys into rows of one head, so keys are read once."""
    shapes = [shape for shape in (call.mask_shape, call.bias_shape) if shape]
    by_row_or_head = call.band != (None, None) or call.has_alibi or call.has_sinks or call.block
    by_row_or_head = by_row_or_head or any(s[1:3] != (1, 1) for s in shapes)
    if call.group == 1 or by_row_or_head or call.seqlens or unlisted(call, "heads", "q_len"):
        return inner(call)
    rows = call.group * call.q_len
    run = inner(call.but(heads=call.kv_heads, q_len=rows))
    unfolded = (call.batch, call.heads, call.q_len)

    def folded(x: Inputs) -> Outputs:
        query = x.query.reshape(call.batch, call.kv_heads, rows, call.head_dim)
        output, lse, *_ = run(x.with_qkv(query, x.key, x.value))
        return Outputs(
            output.reshape(*unfolded, call.value_dim),
            None if lse is None else lse.reshape(unfolded),
        )

    return folded


def repeat_kv_heads(call: Call, inner: Inner) -> Runner:
    """Give each query head a copy of its keys and values."""
    if call.group == 1:
        return inner(call)
    refuse_unlisted(call, "repeat_kv_heads", "kv_heads")
    run = inner(call.but(kv_heads=call.heads))

    def repeat(x: Tensor) -> Tensor:
        return x[:, :, None].expand(-1, -1, call.group, -1, -1).contiguous().flatten(1, 2)

    return lambda x: run(x.with_qkv(x.query, repeat(x.key), repeat(x.value)))


def split_batch(limit: Callable[[Call], int]) -> Repair:
    """Run a batch in pieces of at most `limit(call)` entries."""

    def repair(call: Call, inner: Inner) -> Runner:
        size = max(limit(call), 1)
        if call.batch <= size:
            return inner(call)
        refuse_unlisted(call, "split_batch")
        cuts = [range(call.batch)[start : start + size] for start in range(0, call.batch, size)]
        runs = {batch: inner(call.resized(batch=batch)) for batch in set(map(len, cuts))}

        def in_pieces(x: Inputs) -> Outputs:
            parts = [runs[len(entries)](x.slice(batch=entries)) for entries in cuts]
            lses = [part.lse for part in parts if call.return_lse and part.lse is not None]
            output = torch.cat([part.output for part in parts])
            return Outputs(output, torch.cat(lses) if lses else None)

        return in_pieces

    return repair


def tile_size(call: Call) -> tiles.Size:
    """Tiles that every kernel is right on: lengths from 16, and none 64 past a multiple of 128."""
    size = tiles.size_of(call, least=16)
    return size._replace(width=size.width + 8 * (size.width % 128 == 64))


def dense_mask_shape(call: Call) -> Shape:
    """The largest shape that one mask for all of a call's restrictions can have."""
    if call.seqlens == "packed":
        size = tile_size(call)
        heads = call.heads if call.block else call.mask_shape[1] if call.mask_shape else 1
        return size.tiles, heads, size.height, size.width
    by_row = call.band != (None, None) or call.block
    shape = (call.batch if call.seqlens else 1, 1, call.q_len if by_row else 1, call.kv_len)
    if call.block:
        shape = (call.batch, call.heads, *shape[2:])
    return tuple(map(max, shape, call.mask_shape or shape))


def as_dense_mask(is_native: Callable[[Call], bool]) -> Repair:
    """Unless the kernel takes them itself, turn `seqlens`, the band and a layout into a mask."""

    def repair(call: Call, inner: Inner) -> Runner:
        if is_native(call):
            return inner(call)
        if call.seqlens == "packed":
            return _as_masked_tiles(call, inner)
        refuse_unlisted(call, "as_dense_mask", "sequences")
        shape = dense_mask_shape(call)
        run = inner(geometry.unrestricted(call).but(mask_shape=shape))

        def masked(x: Inputs) -> Outputs:
            keys = torch.arange(call.kv_len, device=x.key.device)
            rows = geometry.Rows(*(bound[:, :, : shape[2]] for bound in geometry.rows_of(call, x)))
            mask = rows.sees(keys) if x.mask is None else rows.sees(keys) & x.mask
            if x.sparse is not None:
                queries = torch.arange(call.q_len, device=keys.device)
                mask = mask & geometry.layout_sees(x.sparse, queries, keys)
            return run(without_garbage(call, x)._replace(mask=mask, sparse=None, seqlens=None))

        return masked

    return repair


def _as_masked_tiles(call: Call, inner: Inner) -> Runner:
    size = tile_size(call)
    run = inner(tiles.tiled_call(call, size).but(mask_shape=dense_mask_shape(call)))

    def tiled(x: Inputs) -> Outputs:
        source = tiles.Tiles(call, x, size)
        x, rows = source.take(0, size.tiles)
        mask = rows.sees(torch.arange(size.width, device=x.key.device))
        return source.packed(run(x._replace(mask=mask if x.mask is None else mask & x.mask)))

    return tiled


def without_garbage(call: Call, x: Inputs) -> Inputs:
    """Zero the keys and values that do not exist: a weight of 0 does not stop a NaN."""
    exists = geometry.existing_keys(call, x)
    if exists is None:
        return x
    return x._replace(key=x.key.where(exists, 0), value=x.value.where(exists, 0))


def gather_pages(call: Call, inner: Inner) -> Runner:
    """Copy a paged cache into a padded batch, and packed queries with it."""
    if call.seqlens != "paged":
        return inner(call)
    run = inner(padded_call(call))

    def gathered(x: Inputs) -> Outputs:
        assert isinstance(x.seqlens, Paged)
        pages = x.seqlens.block_table.clamp(0, x.key.shape[0] - 1)
        key, value = (pool[pages].transpose(1, 2).flatten(2, 3) for pool in (x.key, x.value))
        return run_padded(call, run, x._replace(key=key, value=value))

    return gathered


def padded_call(call: Call) -> Call:
    """A paged call as a batch of its sequences, with `KVLengths`."""
    refuse_unlisted(call, "gather_pages", "batch", "q_len", "kv_len")
    padded = call.but(seqlens="kv_lengths", page_size=0, packed_queries=False, aligned=False)
    if call.packed_queries:
        mask, bias = (
            shape and (call.sequences, shape[1], call.max_q, shape[3])
            for shape in (call.mask_shape, call.bias_shape)
        )
        padded = padded.but(
            batch=call.sequences, q_len=call.max_q, mask_shape=mask, bias_shape=bias
        )
    return padded.but(has_starts=_skips_pages(call))


def run_padded(call: Call, run: Runner, x: Inputs) -> Outputs:
    """Give `run` the queries and lengths of `padded_call(call)`. Keys pass as they are."""
    paged = x.seqlens
    assert isinstance(paged, Paged)
    lengths = _keys_in_use(call, paged) if _skips_pages(call) else KVLengths(paged.lengths)
    x = x._replace(seqlens=lengths)
    return run(x) if paged.cu_q is None else _run_unpacked(call, run, x, paged.cu_q)


def _skips_pages(call: Call) -> bool:
    return call.packed_queries or call.band != (None, None)


def _keys_in_use(call: Call, paged: Paged) -> KVLengths:
    """A page that no query sees may have been freed. Those in use lie in one run."""
    in_use = pages_in_use(call, paged)
    starts = (in_use.cumsum(1) == 0).sum(1, dtype=torch.int32) * call.page_size
    ends = starts + in_use.sum(1, dtype=torch.int32) * call.page_size
    return KVLengths(paged.lengths.minimum(ends), starts)


def _run_unpacked(call: Call, run: Runner, x: Inputs, cu_q: Tensor) -> Outputs:
    # Each sequence's queries go to the side that they are aligned to, so positions are kept.
    origin = cu_q[1:] - call.max_q if call.align == "bottom_right" else cu_q[:-1]
    slots = origin[:, None] + torch.arange(call.max_q, device=cu_q.device)
    own = ((slots >= cu_q[:-1, None]) & (slots < cu_q[1:, None]))[:, None, :, None]
    slots = slots.clamp(0, call.q_len - 1)

    def spread(packed: Tensor) -> Tensor:
        return packed[0].expand(-1, call.q_len, -1)[:, slots].transpose(0, 1)

    mask = None if x.mask is None else spread(x.mask)
    bias = None if x.bias is None else spread(x.bias).where(own, 0)
    outputs = run(x._replace(query=spread(x.query).where(own, 0), mask=mask, bias=bias))
    rows = torch.arange(call.q_len, device=cu_q.device)
    sequence, belongs = geometry.sequence_of(rows, cu_q)
    slot = (rows - origin[sequence]).clamp(0, call.max_q - 1)
    return tiles.in_packed_rows(call, x, outputs, sequence, slot, belongs)
