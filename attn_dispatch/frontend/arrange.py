"""From the caller's shapes and dtypes to the 4-D form that backends take, and back.

Dynamo traces this module, so it keeps to plain Python.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.frontend.arguments import Options
from attn_dispatch.frontend.frame import Frame
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.linear import LinearState
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged, SeqLens


def arrange(frame: Frame, options: Options, x: Inputs) -> Inputs:
    """Tensors that need nothing are returned as the same objects."""
    wide = torch.promote_types(frame.dtype, torch.float32)
    query, key, value = (_ranked(frame, _cast(frame, t), frame.bshd) for t in x[:3])
    if options.scale is not None and options.scale <= 0:
        # Kernels take the maximum before they scale, which holds for a positive scale only.
        query = query * (-1 if options.scale else 0)
    query = _flattened(frame, _expanded(query, (*frame.batch, frame.heads)))
    key, value = (_keys(frame, t, isinstance(x.seqlens, Paged)) for t in (key, value))
    mask = None if x.mask is None else _flattened(frame, _ranked(frame, x.mask))
    bias = None if x.bias is None else _flattened(frame, _ranked(frame, _cast(frame, x.bias)))
    slopes = None if x.alibi_slopes is None else _per_head(frame, x.alibi_slopes.to(wide))
    sinks = None if x.sinks is None else _per_head(frame, x.sinks.to(wide))
    state = None
    if x.state is not None:
        shape = (math.prod(frame.batch), frame.kv_heads, query.shape[3], value.shape[3])
        state = LinearState(
            x.state.kv.to(wide).reshape(shape), x.state.k_sum.to(wide).reshape(shape[:3])
        )
    if slopes is not None and slopes.ndim == 1:
        slopes = slopes[None]
    sparse = None if x.sparse is None else _layout(frame, x.sparse)
    seqlens = None if x.seqlens is None else _seqlens(frame, x.seqlens)
    return Inputs(query, key, value, mask, bias, sparse, seqlens, slopes, sinks, state)


def restore(frame: Frame, options: Options, outputs: Outputs) -> Any:
    """What `attention()` returns."""
    output = _unflattened(frame, outputs.output)
    if frame.bshd:
        output = output.transpose(-3, -2).contiguous()
    if options.return_lse:
        assert outputs.lse is not None
        return output, _unflattened(frame, outputs.lse[..., None])[..., 0]
    if options.linear is not None and options.linear.return_state:
        assert outputs.state is not None
        kv, k_sum = outputs.state
        if len(frame.batch) > 1:
            kv, k_sum = kv.unflatten(0, frame.batch), k_sum.unflatten(0, frame.batch)
        return output, LinearState(kv, k_sum)
    return output


def _cast(frame: Frame, x: Tensor) -> Tensor:
    return x.to(frame.dtype) if frame.autocast and x.dtype != torch.float64 else x


def _ranked(frame: Frame, x: Tensor, transposed: bool = False) -> Tensor:
    missing = len(frame.batch) + 3 - x.ndim
    x = x[(None,) * missing] if missing else x
    return x.transpose(-3, -2) if transposed else x


def _expanded(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    return x if tuple(x.shape[:-2]) == leading else x.expand(*leading, -1, -1)


def _key_batch(frame: Frame) -> tuple[int, ...]:
    return tuple(1 if i in frame.shared else size for i, size in enumerate(frame.batch))


def _keys(frame: Frame, x: Tensor, paged: bool) -> Tensor:
    if x.shape[-3] != 1 and x.shape[-3] != frame.kv_heads:
        x = x.repeat_interleave(frame.kv_heads // x.shape[-3], -3)
    batch = (x.shape[0],) if paged else _key_batch(frame)
    return _expanded(x, (*batch, frame.kv_heads)).flatten(0, -4)


def _fold_order(frame: Frame) -> list[int]:
    """Reorders (*batch, kv heads, group, ., .) so that beams stand beside the group."""
    count = len(frame.batch)
    kept = [i for i in range(count) if i not in frame.shared]
    return [*kept, count, *frame.shared, count + 1, count + 2, count + 3]


def _flattened(frame: Frame, x: Tensor) -> Tensor:
    """(*batch, heads, ., .) as 4-D. A batch or heads of 1 stay 1 where they can."""
    if x.ndim == 4 and not frame.shared:
        return x
    own = [i for i in range(len(frame.batch)) if i not in frame.shared]
    batch = _key_batch(frame) if any(x.shape[i] != 1 for i in own) else (1,) * len(frame.batch)
    if not frame.shared or all(x.shape[i] == 1 for i in (*frame.shared, -3)):
        return _expanded(x, (*batch, x.shape[-3])).flatten(0, -4)
    whole = tuple(frame.batch[i] if i in frame.shared else size for i, size in enumerate(batch))
    x = _expanded(x, (*whole, frame.heads)).unflatten(-3, (frame.kv_heads, -1))
    heads = frame.heads * math.prod([frame.batch[i] for i in frame.shared])
    return x.permute(_fold_order(frame)).reshape(math.prod(batch), heads, *x.shape[-2:])


def _unflattened(frame: Frame, x: Tensor) -> Tensor:
    if frame.shared:
        order = _fold_order(frame)
        sizes = (*frame.batch, frame.kv_heads, frame.heads // frame.kv_heads, *x.shape[-2:])
        x = x.reshape([sizes[i] for i in order])
        x = x.permute([order.index(i) for i in range(len(order))]).flatten(-4, -3)
    elif frame.rank > 4:
        x = x.unflatten(0, frame.batch)
    return x[(0,) * (4 - frame.rank)] if frame.rank < 4 else x


def _per_head(frame: Frame, x: Tensor) -> Tensor:
    """(heads,) if it was given for heads alone, else (batch|1, heads)."""
    if tuple(x.shape) == (frame.heads,) and not frame.shared:
        return x.contiguous()
    spread = _ranked(frame, x.expand(*x.shape[:-1], frame.heads)[..., None, None])
    flat = _flattened(frame, spread)[..., 0, 0]
    flat = flat.expand(-1, frame.heads * math.prod([frame.batch[i] for i in frame.shared]))
    return (flat[0] if x.ndim < 2 else flat).contiguous()


def _layout(frame: Frame, given: BlockSparse) -> BlockSparse:
    sparse = given.fitted(frame.q_len, frame.kv_len)
    shape, repeats = sparse.shape, math.prod(frame.batch[:-1])
    if len(shape) < 4 or shape[0] == 1 or repeats == 1:
        return sparse
    return sparse.members(tuple(range(shape[0])) * repeats, range(shape[1]))


def _indices(x: Tensor) -> Tensor:
    return x.to(torch.int32).contiguous()


def _seqlens(frame: Frame, given: SeqLens) -> SeqLens:
    if isinstance(given, Packed):
        cu_q = _indices(given.cu_q)
        cu_k = cu_q if given.cu_k is given.cu_q else _indices(given.cu_k)
        return Packed(cu_q, cu_k, given.max_q, given.max_k)
    if isinstance(given, Paged):
        cu_q_or_none = None if given.cu_q is None else _indices(given.cu_q)
        return Paged(
            _indices(given.block_table), _indices(given.lengths), cu_q_or_none, given.max_q
        )

    def per_sequence(x: Tensor) -> Tensor:
        batch = _key_batch(frame)
        if tuple(x.shape) != (math.prod(batch),):
            x = x.reshape(frame.lengths_shape).expand(batch).flatten()
        return _indices(x)

    starts = None if given.starts is None else per_sequence(given.starts)
    return KVLengths(per_sequence(given.lengths), starts)
