"""The operator in torch's plain operators, for the ONNX exporter: its graphs run without us.

Sizes may be symbols here, so nothing branches on a length or a batch.
"""

import functools
import math

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.compiled.signature import Signature, blank_results
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.geometry import Rows
from attn_dispatch.frontend.arguments import SOFTMAX_ARGUMENTS, refuse_unlisted, unlisted
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged

_FUSED = ("dropout_p", "is_causal", "scale", "enable_gqa")  # the exporter may keep these one node


def attention(s: Signature) -> tuple[Tensor, ...]:
    """The operator's results."""
    x, options = s.inputs(), s.options()
    if s.linear:
        raise ValueError("an ONNX export cannot take linear attention")
    refuse_unlisted(x, options, SOFTMAX_ARGUMENTS, "an ONNX export")
    if isinstance(x.seqlens, Paged):
        x = _gathered(x, x.seqlens)
    group = x.query.shape[1] // x.key.shape[1]
    if group > 1:
        x = x.with_qkv(x.query, *(t.repeat_interleave(group, 1) for t in x.qkv[1:]))
    _, lse, *rest = blank_results(s, s.query.device)
    if s.block or unlisted(x, options, _FUSED):
        output, lse = _by_formula(s, x)
    else:
        output = torch_private.sdpa(*x.qkv, None, s.dropout_p, s.is_causal, scale=s.scale)
    order = s.output_order()  # the views that follow were traced for it
    output = output.permute(order).clone(memory_format=torch.contiguous_format).permute(order)
    return output, lse, *rest, s.query.new_empty(0, dtype=torch.uint8)


def _gathered(x: Inputs, paged: Paged) -> Inputs:
    if paged.cu_q is not None:
        raise ValueError("an ONNX export cannot take Paged with cu_q")
    table = paged.block_table.long().clamp_min(0).clamp_max(x.key.shape[0] - 1)
    key, value = (pool[table].transpose(1, 2).flatten(2, 3) for pool in x.qkv[1:])
    return x._replace(key=key, value=value, seqlens=KVLengths(paged.lengths))


def _rows(s: Signature, x: Inputs) -> Rows:
    """Where each query sits, and the keys of its sequence. The band is not applied."""
    seqlens, q_len, from_the_end = x.seqlens, x.query.shape[2], s.align == "bottom_right"
    position = torch.arange(q_len, device=x.query.device)[None]
    first, end = position.new_zeros(1, 1), position.new_zeros(1, 1) + x.key.shape[2]
    if isinstance(seqlens, Packed):
        cu_q, cu_k = seqlens.cu_q.long(), seqlens.cu_k.long()
        own = ((position[..., None] >= cu_q[:-1]) & (position[..., None] < cu_q[1:])).long()
        first, end = (own * cu_k[:-1]).sum(-1), (own * cu_k[1:]).sum(-1)
        shifts = (cu_k - cu_q)[1:] if from_the_end else (cu_k - cu_q)[:-1]
        position = position + (own * shifts).sum(-1)
    else:
        if isinstance(seqlens, KVLengths):
            end = seqlens.lengths.long()[:, None]
            first = first if seqlens.starts is None else seqlens.starts.long()[:, None]
        position = position + (end - q_len) if from_the_end else position
    return Rows(*(t[:, None, :, None] for t in (position, first, end)))


def _blocks_seen(s: Signature, keys: Tensor) -> Tensor:
    layout = s.tensors()["layout"]
    if layout.dtype != torch.bool:
        raise ValueError(
            "an ONNX export cannot take a BlockSparse that is held as a list of its blocks: "
            "pass its to_dense()"
        )
    queries = torch.arange(s.query.shape[2], device=keys.device)
    layout = layout.to(keys.device)
    return layout.index_select(-2, queries // s.block).index_select(-1, keys // s.block)


def _by_formula(s: Signature, x: Inputs) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(x.query.dtype, torch.float32)
    query, key, value = (t.to(wide) for t in x.qkv)
    keys, rows = torch.arange(key.shape[2], device=key.device), _rows(s, x)
    ahead = keys - rows.position
    scores = query @ key.mT * (query.shape[3] ** -0.5 if s.scale is None else s.scale)
    if s.softcap is not None:
        scores = s.softcap * torch.tanh(scores / s.softcap)
    if x.alibi_slopes is not None:
        scores = scores - x.alibi_slopes[..., None, None] * ahead.abs().to(wide)
    if x.bias is not None:
        scores = scores + x.bias.to(wide)
    seen = [] if x.mask is None else [x.mask]
    if s.left is not None:
        seen.append(ahead >= -s.left)
    if (right := 0 if s.is_causal else s.right) is not None:
        seen.append(ahead <= right)
    if s.block:
        seen.append(_blocks_seen(s, keys))
    if x.seqlens is not None:
        seen.append(rows.sees(keys))
        exists = seen[-1].to(wide).amax(2)[..., None] > 0  # the other values may be NaN
        value = value.masked_fill(~exists, 0)
    if seen:
        scores = scores.masked_fill(~functools.reduce(torch.logical_and, seen), -math.inf)
    weights, lse = _softmax(scores, x.sinks)
    if s.dropout_p:
        weights = torch.nn.functional.dropout(weights, s.dropout_p)
    return (weights @ value).to(x.query.dtype), lse


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights and the LSE. A row with no key has zeros."""
    peak = scores.amax(-1, keepdim=True)
    peak = peak if sinks is None else torch.maximum(peak, sinks[:, None, None])
    empty = peak == -math.inf
    peak = peak.masked_fill(empty, 0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    total = total if sinks is None else total + (sinks[:, None, None] - peak).exp()
    return weights / total.masked_fill(empty, 1), (total.log() + peak)[..., 0]
