"""Turns a layer's tensors and their `Structure` into calls of `attention()`.

Dynamo traces this module, so it keeps to plain Python.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.api import attention
from attn_dispatch.contract.geometry import sequence_of
from attn_dispatch.contract.registry import REFERENCE
from attn_dispatch.integrations.transformers.structure import (
    MaskFunction,
    Overlay,
    Structure,
    columns_of,
    single_keys,
)
from attn_dispatch.merge import merge
from attn_dispatch.options.scaled import Scaled
from attn_dispatch.options.seqlens import Packed
from attn_dispatch.options.top_k import TopK

_LEAST_PICKS = 16


class Tensors(NamedTuple):
    query: Tensor
    key: Any  # a tensor, or outside `attend_with_weights` a `Scaled`
    value: Any
    bias: Tensor | None
    sinks: Tensor | None  # of each query


def attend_to(tensors: Tensors, structure: Structure, options: dict[str, Any]) -> Tensor:
    """Returns (batch, length, heads, dim). `Packed` takes a batch of one, so rows are joined."""
    query, key, value, bias, sinks = tensors
    batch, _, q_len, _ = query.shape
    if torch_private.exporting_to_onnx():
        structure = _in_tensors(structure, query, _data(key).shape[2])
    causal, window, align, seqlens, allowed, overlay, picks = structure
    if batch > 1 and isinstance(seqlens, Packed):
        is_dense = bias is not None or (allowed is not None and allowed.shape[1:3] != (1, 1))
        is_scaled = isinstance(key, Scaled) or isinstance(value, Scaled)
        if is_dense or is_scaled or overlay is not None or picks is not None:
            return _attend_by_row(tensors, structure, options)
        query, key, value = _joined(query), _joined(key), _joined(value)
        sinks = None if sinks is None else _joined(sinks)
        allowed = (
            None if allowed is None else allowed.expand(batch, -1, -1, -1).reshape(1, 1, 1, -1)
        )
    _, key_heads, kv_len, _ = _data(key).shape
    mask: Any = allowed if bias is None else (allowed, bias)
    if picks is not None:
        mask = allowed, bias, _fitted(picks, seqlens, query, key_heads, kv_len)
    mask_mod = None if overlay is None else _mask_mod(overlay.function, structure, q_len, kv_len)
    output = attention(
        query, key, value, mask, is_causal=causal, enable_gqa=True, align=align, window=window,
        seqlens=seqlens, mask_mod=mask_mod, return_lse=sinks is not None, **options,
    )  # fmt: skip
    if sinks is not None:
        output, _ = _with_sinks(output[0], output[1], sinks)
    rows: Tensor = output.transpose(1, 2).contiguous()
    return rows if rows.shape[0] == batch else rows.view(batch, q_len, *rows.shape[2:])


def _in_tensors(structure: Structure, query: Tensor, kv_len: int) -> Structure:
    """With a mask in the place of a function and of picks."""
    batch, heads, q_len, _ = query.shape
    structure, picks = structure.evaluated(batch, q_len, kv_len, query.device), structure.picks
    if picks is None:
        return structure
    return structure.but(picks=None).restricted(_for_each_head(picks, heads, kv_len))


def _for_each_head(picks: TopK, heads: int, kv_len: int) -> Tensor:
    return picks.to_dense(kv_len).repeat_interleave(heads // picks.indices.shape[1], 1)


def _mask_mod(
    function: MaskFunction, structure: Structure, q_len: int, kv_len: int
) -> MaskFunction:
    """From `attention()`'s sequences and aligned positions to rows and their tokens."""
    seqlens, from_the_end = structure.seqlens, structure.align == "bottom_right"
    if isinstance(seqlens, Packed):  # of one row
        cu_q, cu_k = seqlens.cu_q, seqlens.cu_k
        origins = cu_q[1:] - cu_k.diff() if from_the_end else cu_q
        return lambda b, h, p, j: function(b - b, h - h, p + origins[b], j + cu_k[b])
    if not from_the_end:
        return lambda b, h, p, j: function(b, h - h, p, j)
    if seqlens is None:
        return lambda b, h, p, j: function(b, h - h, p - (kv_len - q_len), j)
    shifts = seqlens.lengths - q_len
    return lambda b, h, p, j: function(b, h - h, p - shifts[b], j)


def _fitted(
    picks: TopK, seqlens: object, query: Tensor, key_heads: int, kv_len: int
) -> TopK | Tensor:
    """Picks as `attention()` takes them. Heads that share keys but not picks need a mask."""
    indices, block, heads = picks.indices, picks.block, picks.indices.shape[1]
    if key_heads % heads != 0:
        return _for_each_head(picks, query.shape[1], kv_len)
    if not torch.compiler.is_compiling():
        # Indexers pad to their budget, which for a short text is mostly padding.
        room = max(1 << (-(-kv_len // block) - 1).bit_length(), _LEAST_PICKS)
        if room < indices.shape[3]:
            indices = columns_of(TopK(indices).to_dense(room))
    if isinstance(seqlens, Packed):
        indices, block = single_keys(TopK(indices, block)), 1  # a document may begin in a block
        queries = torch.arange(query.shape[2], device=indices.device)
        indices = indices - seqlens.cu_k[sequence_of(queries, seqlens.cu_q)[0]][:, None]
    if heads not in (1, key_heads):
        indices = indices.repeat_interleave(key_heads // heads, 1)
    return TopK(indices, block)


def _attend_by_row(tensors: Tensors, structure: Structure, options: dict[str, Any]) -> Tensor:
    """Joined, a dense mask would grow with the square of the batch. Overlays and picks count
    within a row."""
    seqlens, allowed, overlay, picks = structure[3:]
    assert isinstance(seqlens, Packed)
    q_len, kv_len, outputs = tensors.query.shape[2], _data(tensors.key).shape[2], []
    for row in range(tensors.query.shape[0]):
        # The other rows' sequences become empty.
        cu_q = cu_k = (seqlens.cu_q - row * q_len).clamp(0, q_len)
        if seqlens.cu_k is not seqlens.cu_q:
            cu_k = (seqlens.cu_k - row * kv_len).clamp(0, kv_len)
        part = structure.but(
            seqlens=Packed(cu_q, cu_k, seqlens.max_q, seqlens.max_k),
            allowed=_row(allowed, row),
            overlay=None if overlay is None else _from_row(overlay, row),
            picks=None if picks is None else TopK(_row(picks.indices, row), picks.block),
        )
        outputs.append(attend_to(Tensors(*[_row(x, row) for x in tensors]), part, options))
    return torch.cat(outputs)


def _from_row(overlay: Overlay, row: int) -> Overlay:
    return Overlay(lambda b, h, i, j: overlay.function(b + row, h, i, j), overlay.needs_vmap)


def _row(x: Any, row: int) -> Any:
    if isinstance(x, Scaled):
        return Scaled(_row(x.data, row), x.scale)
    return x if x is None or x.ndim < 4 or x.shape[0] == 1 else x[row : row + 1]


def _data(x: Tensor | Scaled) -> Tensor:
    return x.data if isinstance(x, Scaled) else x


def attend_evenly(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Eager attention for a query with no key. Its mask swamps the scores, so it averages all the
    values; yet the scores get gradients, those of a softmax at zero."""
    group = query.shape[1] // key.shape[1]
    mean = value.mean(2, keepdim=True)
    output = mean.repeat_interleave(group, 1)
    if query.requires_grad or key.requires_grad:
        slope = key.mT @ ((value - mean).detach() / key.shape[2])
        change = query @ slope.repeat_interleave(group, 1) * scale
        output = output + (change - change.detach())
    return output


def summed(bias: Tensor | None, mask: Tensor) -> Tensor:
    return mask if bias is None else bias + mask


def _joined(x: Tensor) -> Tensor:
    """The batch's entries end to end."""
    return x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]


def _with_sinks(output: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A query's sink is one more part of its softmax, whose output is zero."""
    return merge((output, torch.zeros_like(output)), (lse, sinks[..., 0].to(lse.dtype)))


def attend_with_weights(
    tensors: Tensors, structure: Structure, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The output and the weights, which are the scores over the reference's denominator."""
    query, key, value, bias, sinks = tensors
    batch, _, q_len, _ = query.shape
    kv_len = key.shape[2]
    visible = _in_tensors(structure, query, kv_len).visible(batch, q_len, kv_len, query.device)
    dropout, scale, softcap = options["dropout_p"], options["scale"], options["softcap"]
    wide = torch.promote_types(query.dtype, torch.float32)
    dtype, group = value.dtype, query.shape[1] // key.shape[1]
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    with torch.autocast(query.device.type, enabled=False):
        output, lse = attention(
            query, key, value, (visible, bias), scale=scale, enable_gqa=True, softcap=softcap,
            sinks=options["sinks"], return_lse=True, backend=REFERENCE,
        )  # fmt: skip
        if sinks is not None:
            output, lse = _with_sinks(output, lse, sinks)
        scores = query @ key.repeat_interleave(group, 1).mT * scale
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        scores = summed(bias, scores).where(visible, -torch.inf)
        weights = (scores - lse.where(lse != -torch.inf, 0)[..., None]).exp()
        if dropout:
            weights = torch.nn.functional.dropout(weights, dropout)
            output = weights @ value.repeat_interleave(group, 1)
    return output.to(dtype).transpose(1, 2).contiguous(), weights.to(dtype)
