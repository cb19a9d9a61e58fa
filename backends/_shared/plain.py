"""Softmax attention by its formula in plain PyTorch, a slice of the queries at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attn_dispatch import torch_private
from attn_dispatch.contract import flat, geometry
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

# Scores held at once. Queries are worked through in slices of this many scores.
SLICE_SCORES = {"cpu": 2**23, "cuda": 2**26}

SliceFunction = Callable[..., tuple[Tensor, Tensor]]
Result = TypeVar("Result")


def seconds(call: Call, machine: Machine, pairs: float, copied: float, launches: float) -> float:
    """The time of `softmax` on so many query-key pairs, beside copying so many bytes."""
    compute = 2 * pairs * (call.head_dim + call.value_dim) / (0.7 * machine.float_flops)
    memory = (48 * pairs + copied) / machine.bandwidth
    return (compute + memory + launches * machine.launch) * (4 if call.training else 1)


def slice_scores(call: Call) -> int:
    return SLICE_SCORES.get(call.device, SLICE_SCORES["cpu"])


def recomputed(call: Call, function: Callable[..., Result], x: Inputs) -> Callable[..., Result]:
    """`function`, which reads `x`. The backward pass runs it again, so no scores are kept."""
    if not (torch.is_grad_enabled() and call.training) or call.transformed:
        return function
    # A checkpoint notices a change only in its own arguments, and offloading would copy those.
    watched = [(t, torch_private.version_of(t)) for t in flat.tensors(x) if t is not None]

    def checked(_: Tensor, *arguments: object) -> Result:
        for tensor, version in watched:
            if torch_private.version_of(tensor) != version:
                raise RuntimeError(
                    f"an input of attention(), of shape {tuple(tensor.shape)}, has been modified "
                    "by an inplace operation since the forward pass, and its backward pass needs it"
                )
        return function(*arguments)

    on_device = x.query.new_empty(0)  # by which it finds the generator
    return functools.partial(
        checkpoint, checked, on_device, use_reentrant=False, preserve_rng_state=call.dropout_p > 0
    )


def nothing_to_attend(call: Call, x: Inputs) -> Outputs:
    # Sums of empty slices are exact zeros that keep every input in the graph.
    parts = (part[None][:0] for part in x.operands().values())
    zero = sum(part.to(call.dtype).sum() for part in parts)
    rows = (call.batch, call.heads, call.q_len)
    lse = x.query.new_full(rows, -math.inf, dtype=torch.promote_types(call.dtype, torch.float32))
    if x.sinks is not None:
        lse = x.sinks.to(lse.dtype)[:, None].expand(rows)
    return Outputs(x.query.new_zeros(*rows, call.value_dim) + zero, lse + zero)


def widened(call: Call, x: Inputs) -> Inputs:
    wide = torch.promote_types(call.dtype, torch.float32)
    return x.with_qkv(x.query.to(wide), x.key.to(wide), x.value.to(wide))


def by_slices(
    call: Call, inputs: Inputs, function: SliceFunction, *per_row: Tensor | None
) -> Outputs:
    """Apply `function` to slices of tensors whose third dimension is the query, or 1."""
    step = max(1, slice_scores(call) // max(1, call.batch * call.heads * call.kv_len))
    if step >= call.q_len:
        return Outputs(*function(*per_row))
    function = recomputed(call, function, inputs)

    def slices(x: Tensor | None) -> Sequence[Tensor | None]:
        if x is None or x.shape[2] == 1:
            return [x] * math.ceil(call.q_len / step)
        return tuple(x.split(step, 2))

    parts = [function(*arguments) for arguments in zip(*map(slices, per_row), strict=True)]
    output, lse = (torch.cat(pieces, 2) for pieces in zip(*parts, strict=True))
    return Outputs(output, lse)


def grouped(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where consecutive heads of `left` share a head of `right`."""
    batch, heads, rows, inner = left.shape
    shared = right.shape[1]
    product = left.reshape(batch, shared, heads // max(shared, 1) * rows, inner) @ right
    return product.reshape(batch, heads, rows, right.shape[3])


def softmax(call: Call, x: Inputs, places: geometry.Rows, restricted: bool) -> Outputs:
    """Attention on widened tensors. Unless `restricted`, `places` hides no key."""
    keys = torch.arange(call.kv_len, device=x.query.device)

    def attend(
        query: Tensor, mask: Tensor | None, bias: Tensor | None, index: Tensor, *bounds: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = geometry.Rows(*bounds)
        scores = grouped(query, x.key.mT) * call.scale
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        if x.alibi_slopes is not None:
            slopes = x.alibi_slopes.to(scores.dtype)[..., None, None]
            scores = scores - slopes * (rows.position - keys).abs()
        seen = [] if mask is None else [mask]
        if bias is not None:
            scores = scores + bias.to(scores.dtype)
            seen.append(bias != -math.inf)
        if restricted:
            seen.append(rows.sees(keys))
        if x.sparse is not None:
            seen.append(geometry.layout_sees(x.sparse, index.flatten(), keys))
        if seen:
            scores = scores.where(functools.reduce(torch.logical_and, seen), -math.inf)
        return weighted_sum(call, scores, x)

    index = torch.arange(call.q_len, device=keys.device)[None, None]
    return by_slices(call, x, attend, x.query, x.mask, x.bias, index, *places)


def weighted_sum(
    call: Call, scores: Tensor, x: Inputs, kept: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. Dropout draws its own mask, unless it is given as `kept`."""
    peak = scores.new_full((*scores.shape[:3], 1), -math.inf)
    if call.kv_len:
        peak = scores.detach().amax(-1, keepdim=True)
    sinks = None if x.sinks is None else x.sinks.to(scores.dtype)[:, None, None]
    if sinks is not None:
        peak = torch.maximum(peak, sinks.detach())
    empty = peak == -math.inf
    peak = peak.masked_fill(empty, 0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(empty, 1)
    if sinks is not None:
        total = total + (sinks - peak).exp()
    weights = weights / total
    if kept is not None:
        weights = weights * kept / ((1 - call.dropout_p) or 1)
    elif call.dropout_p:
        weights = torch.nn.functional.dropout(weights, call.dropout_p)
    lse = (total.log() + peak).masked_fill(empty, -math.inf)
    return grouped(weights, x.value), lse[..., 0]
