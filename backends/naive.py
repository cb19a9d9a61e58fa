"""Plain PyTorch: the definition of right, and the last resort."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attn_dispatch import geometry, roofline
from attn_dispatch.backend import Backend, Inputs, Outputs, Runner
from attn_dispatch.call import Call, Feature
from attn_dispatch.machine import Machine
from attn_dispatch.options import LinearState
from attn_dispatch.registry import register

from .repairs import gather_pages, without_garbage

# Scores held at once. Queries are worked through in slices of this many scores.
SLICE_SCORES = {"cpu": 2**23, "cuda": 2**26}

SliceFunction = Callable[..., tuple[Tensor, Tensor]]


@register
class Naive(Backend):
    """Plain PyTorch: every option, dtype and device."""

    name = "naive"
    features = frozenset(Feature)

    def prepare(self, call: Call) -> Runner:
        if Feature.EMPTY in call.features and not call.linear and call.head_dim * call.value_dim:
            return functools.partial(_nothing_to_attend, call)
        return gather_pages(call, lambda padded: functools.partial(_attend, padded))

    def run(self, call: Call, inputs: Inputs) -> Outputs:
        return self.prepare(call)(inputs)

    def estimate(self, call: Call, machine: Machine) -> float:
        pairs = roofline.all_pairs(call)
        compute = 2 * pairs * (call.head_dim + call.value_dim) / (0.7 * machine.float_flops)
        memory = (48 * pairs + 5 * roofline.least_bytes(call)) / machine.bandwidth
        return (compute + memory + 30 * machine.launch) * (4 if call.training else 1)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _nothing_to_attend(call: Call, x: Inputs) -> Outputs:
    # Sums of empty slices are exact zeros that keep every input in the graph.
    parts = (x.query, x.key, x.value, x.bias, x.sinks, x.alibi_slopes)
    zero = sum(part[..., :0].sum().to(call.dtype) for part in parts if part is not None)
    rows = (call.batch, call.heads, call.q_len)
    lse = x.query.new_full(rows, -math.inf, dtype=_wide(call.dtype))
    if x.sinks is not None:
        lse = x.sinks.to(lse.dtype)[:, None].expand(rows)
    return Outputs(x.query.new_zeros(*rows, call.value_dim) + zero, lse + zero)


def _attend(call: Call, inputs: Inputs) -> Outputs:
    wide = _wide(call.dtype)
    x = without_garbage(call, inputs)
    x = Inputs(x.query.to(wide), x.key.to(wide), x.value.to(wide), *x[3:])
    output, lse, state, _ = _linear(call, x) if call.linear else _softmax(call, x)
    return Outputs(output.to(call.dtype), lse, state)


def _by_slices(call: Call, function: SliceFunction, *per_row: Tensor | None) -> Outputs:
    """Apply `function` to slices of tensors whose third dimension is the query, or 1."""
    budget = SLICE_SCORES.get(call.device, SLICE_SCORES["cpu"])
    step = max(1, budget // max(1, call.batch * call.heads * call.kv_len))
    if step >= call.q_len:
        return Outputs(*function(*per_row))
    if torch.is_grad_enabled() and call.training and not call.transformed:
        function = functools.partial(
            checkpoint, function, use_reentrant=False, preserve_rng_state=call.dropout_p > 0
        )

    def slices(x: Tensor | None) -> Sequence[Tensor | None]:
        if x is None or x.shape[2] == 1:
            return [x] * math.ceil(call.q_len / step)
        return tuple(x.split(step, 2))

    parts = [function(*arguments) for arguments in zip(*map(slices, per_row), strict=True)]
    output, lse = (torch.cat(pieces, 2) for pieces in zip(*parts, strict=True))
    return Outputs(output, lse)


def _grouped(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where consecutive heads of `left` share a head of `right`."""
    batch, heads, rows, inner = left.shape
    shared = right.shape[1]
    product = left.reshape(batch, shared, heads // max(shared, 1) * rows, inner) @ right
    return product.reshape(batch, heads, rows, right.shape[3])


def _softmax(call: Call, x: Inputs) -> Outputs:
    keys = torch.arange(call.kv_len, device=x.query.device)
    restricted = call.seqlens is not None or call.band != (None, None)

    def attend(
        query: Tensor, mask: Tensor | None, bias: Tensor | None, index: Tensor, *bounds: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = geometry.Rows(*bounds)
        scores = _grouped(query, x.key.mT) * call.scale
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
        return _weighted_sum(call, scores, x)

    index = torch.arange(call.q_len, device=keys.device)[None, None]
    return _by_slices(call, attend, x.query, x.mask, x.bias, index, *geometry.rows_of(call, x))


def _weighted_sum(call: Call, scores: Tensor, x: Inputs) -> tuple[Tensor, Tensor]:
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
    if call.dropout_p:
        weights = torch.nn.functional.dropout(weights, call.dropout_p)
    lse = (total.log() + peak).masked_fill(empty, -math.inf)
    return _grouped(weights, x.value), lse[..., 0]


def _features(name: str | None, x: Tensor) -> Tensor:
    if name == "elu":  # elu(x) + 1 would round its small values to 0
        return torch.where(x > 0, x + 1, x.clamp_max(0).exp())
    return x.relu() if name == "relu" else x


def _linear(call: Call, x: Inputs) -> Outputs:
    linear = call.linear
    assert linear is not None
    query, key, value = _features(linear.feature_map, x.query), x.key, x.value
    if x.mask is None:
        key = _features(linear.feature_map, key)
    else:
        kept = x.mask.mT
        key = _features(linear.feature_map, key.where(kept, 0)).where(kept, 0)
        value = value.where(kept, 0)
    keys = torch.arange(call.kv_len, device=query.device)

    def attend(query: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        weights = _grouped(query, key.mT).where(keys < end, 0)
        output, total = _grouped(weights, value), weights.sum(-1, keepdim=True)
        if x.state is not None:
            output = output + _grouped(query, x.state.kv)
            total = total + _grouped(query, x.state.k_sum[..., None])
        return output / (total + linear.eps) if linear.normalize else output, total[..., 0]

    output = _by_slices(call, attend, query, geometry.rows_of(call, x).end).output
    if not linear.return_state:
        return Outputs(output)
    state = LinearState(key.mT @ value, key.sum(2))
    if x.state is not None:
        state = LinearState(state.kv + x.state.kv, state.k_sum + x.state.k_sum)
    return Outputs(output, state=state)
