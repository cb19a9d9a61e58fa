"""From the caller's shapes and dtypes to the 4-D form that backends take, and back.

Dynamo traces this module, so it keeps to plain Python.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.call import BATCH_DIMS, Operand, operand
from attn_dispatch.frontend.arguments import Options
from attn_dispatch.frontend.frame import Frame
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.linear import LinearState
from attn_dispatch.options.scaled import FLOAT8
from attn_dispatch.options.seqlens import KVLengths, Paged, SeqLens
from attn_dispatch.torch_private import surely


def arrange(frame: Frame, options: Options, x: Inputs) -> Inputs:
    """Tensors that need nothing are returned as the same objects."""
    query, key, value = _qkv(frame, options, x)
    sparse = None if x.sparse is None else _layout(frame, x.sparse)
    seqlens = None if x.seqlens is None else _seqlens(frame, x.seqlens)
    arranged, optional = Inputs(query, key, value, None, None, sparse, seqlens), x.optional()
    for name, tensor in list(optional.items()):
        optional[name] = _operand(frame, operand(name), tensor)
    return arranged.with_optional(optional) if optional else arranged


def needs_nothing(frame: Frame, options: Options, x: Inputs) -> bool:
    """Whether `arrange` would change no tensor, for the commonest calls. Others get False."""
    _, _, _, mask, bias, sparse, seqlens, slopes, sinks, state, extras = x
    return (
        slopes is sinks is None
        and not (sparse or seqlens or state or extras or frame.bshd)
        and (mask is None or mask.ndim == 4)
        and (bias is None or bias.ndim == 4)
        and _fill_the_frame(frame, options, x)
    )


def _fill_the_frame(frame: Frame, options: Options, x: Inputs) -> bool:
    """Whether query, key and value need at most a transpose."""
    if frame.traced or frame.autocast or (options.scale is not None and options.scale <= 0):
        return False
    q, k, v, heads = x.query.shape, x.key.shape, x.value.shape, 2 if frame.bshd else 1
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and (q[heads], k[heads], v[heads]) == (frame.heads, frame.kv_heads, frame.value_heads)
    )


def _qkv(frame: Frame, options: Options, x: Inputs) -> Sequence[Tensor]:
    if _fill_the_frame(frame, options, x):
        return [t.transpose(1, 2) for t in x.qkv] if frame.bshd else x.qkv
    query, key, value = [_ranked(frame, _cast(frame, t), 3, frame.bshd) for t in x.qkv]
    if options.scale is not None and options.scale <= 0:
        # Kernels take the maximum before they scale, which holds for a positive scale only.
        query = query * (-1 if options.scale else 0)
    query = _flattened(frame, _expanded(frame, query, (*frame.batch, frame.heads)))
    paged = isinstance(x.seqlens, Paged)
    key = _keys(frame, key, frame.kv_heads, paged)
    return query, key, _keys(frame, value, frame.value_heads, paged)


def restore(frame: Frame, options: Options, outputs: Outputs) -> Any:
    """What `attention()` returns."""
    output = _unflattened(frame, outputs.output)
    if frame.bshd:
        output = output.transpose(-3, -2).contiguous()
    if options.return_lse:
        assert outputs.lse is not None
        return output, _unflattened(frame, outputs.lse[..., None])[..., 0]
    if options.returned():
        assert outputs.state is not None
        state = outputs.state
        if len(frame.batch) > 1 and isinstance(state, Tensor):
            state = state.unflatten(0, frame.sequences)
        elif len(frame.batch) > 1:
            state = LinearState(*[part.unflatten(0, frame.sequences) for part in state])
        return output, state
    return output


def _cast(frame: Frame, x: Tensor) -> Tensor:
    return x.to(frame.dtype) if frame.autocast and x.dtype not in (torch.float64, *FLOAT8) else x


def _ranked(frame: Frame, x: Tensor, dims: int, transposed: bool) -> Tensor:
    """With all the batch dimensions and `dims` more, of which the first is the heads."""
    missing = len(frame.batch) + dims - x.ndim
    x = x[(None,) * missing] if missing else x
    return x.transpose(-dims, 1 - dims) if transposed else x


def _operand(frame: Frame, row: Operand, x: Tensor) -> Tensor:
    dims = row.dims.split()
    if not dims:
        return x
    if row.dtype in ("float", "wide"):
        wide = torch.float64 if frame.dtype == torch.float64 else torch.float32
        x = x.to(wide) if row.dtype == "wide" else _cast(frame, x)
    batched = dims[0] in BATCH_DIMS
    if batched or frame.shared or x.ndim < len(dims):
        x = _ranked(frame, x, len(dims) - batched, frame.bshd and row.follows_layout)
        x = _flattened(frame, x) if row.broadcasts else x.flatten(0, len(frame.batch) - 1)
        x = x if batched else x[0]
    if row.broadcasts and "kv_heads" in dims and x.shape[1] != 1 and x.shape[1] != frame.kv_heads:
        x = x.repeat_interleave(frame.kv_heads // x.shape[1], 1)  # as `_keys` does
    if not row.contiguous:
        return x
    heads = frame.heads * math.prod([frame.batch[i] for i in frame.shared if not frame.as_rows])
    shape = [heads if dim == "heads" else size for dim, size in zip(dims, x.shape, strict=True)]
    return (x if shape == list(x.shape) else x.expand(shape)).contiguous()


def _expanded(frame: Frame, x: Tensor, leading: tuple[int, ...]) -> Tensor:
    if frame.traced:
        fits = all(surely(a == b) for a, b in zip(x.shape, leading, strict=False))
    else:
        fits = tuple(x.shape)[:-2] == leading
    return x if fits else x.expand(*leading, -1, -1)


def _key_batch(frame: Frame) -> tuple[int, ...]:
    return tuple(1 if i in frame.shared else size for i, size in enumerate(frame.batch))


def _keys(frame: Frame, x: Tensor, heads: int, paged: bool) -> Tensor:
    if x.shape[-3] != 1 and x.shape[-3] != heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    batch = (x.shape[0],) if paged else _key_batch(frame)
    x = _expanded(frame, x, (*batch, heads))
    return x if len(batch) == 1 else x.flatten(0, -4)


def _fold_order(frame: Frame, rank: int) -> list[int]:
    """Reorders (*batch, heads, ...) so that beams stand between the heads and the rows."""
    count = len(frame.batch)
    kept = [i for i in range(count) if i not in frame.shared]
    return [*kept, count, *frame.shared, *range(count + 1, rank)]


def _flattened(frame: Frame, x: Tensor) -> Tensor:
    """(*batch, heads, ...) with one batch dimension. Sizes of 1 stay 1 where they can."""
    count = len(frame.batch)
    if count == 1 and not frame.shared:
        return x
    kept = [i for i in range(count) if i not in frame.shared]
    folded = [*frame.shared] if frame.as_rows or not frame.shared else [*frame.shared, count]
    sizes, whole = list(x.shape), (*frame.batch, frame.heads)
    holds = surely if frame.traced else bool
    for merged in (kept, folded):
        if not all(holds(sizes[i] == 1) for i in merged):
            sizes = [whole[i] if i in merged else size for i, size in enumerate(sizes)]
    beams = math.prod([sizes[i] for i in frame.shared])
    into = count + 1 if frame.as_rows else count
    rest = [size * beams if i == into else size for i, size in enumerate(sizes)][count:]
    x = x.expand(sizes).permute(_fold_order(frame, x.ndim))
    return x.reshape(math.prod([sizes[i] for i in kept]), *rest)


def _unflattened(frame: Frame, x: Tensor) -> Tensor:
    if frame.shared:
        sizes = (*frame.batch, frame.heads, frame.q_len, x.shape[-1])
        order = _fold_order(frame, len(sizes))
        x = x.reshape([sizes[i] for i in order]).permute(
            [order.index(i) for i in range(len(order))]
        )
    elif frame.rank > 4:
        x = x.unflatten(0, frame.batch)
    return x[(0,) * (4 - frame.rank)] if frame.rank < 4 else x


def _layout(frame: Frame, given: BlockSparse) -> BlockSparse:
    sparse = given.fitted(frame.q_len, frame.kv_len)
    shape, repeats = sparse.shape, math.prod(frame.batch[:-1])
    if len(shape) < 4 or shape[0] == 1 or repeats == 1:
        return sparse
    return sparse.members(tuple(range(shape[0])) * repeats, range(shape[1]))


def _seqlens(frame: Frame, given: SeqLens) -> SeqLens | None:
    def indices(x: Tensor) -> Tensor:
        if isinstance(given, KVLengths) and tuple(x.shape) != (math.prod(_key_batch(frame)),):
            x = x.reshape(frame.lengths_shape).expand(_key_batch(frame)).flatten()
        return x.to(torch.int32).contiguous()

    return flat.map_seqlens(given, indices)
