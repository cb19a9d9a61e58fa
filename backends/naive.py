"""Plain PyTorch: the definition of right, and the last resort."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from attn_dispatch.contract import geometry, roofline
from attn_dispatch.contract.backend import Backend, Inputs, Outputs, Runner
from attn_dispatch.contract.call import (
    FUNCTION_FEATURES,
    GATED_FEATURES,
    LINEAR_FEATURES,
    SOFTMAX_FEATURES,
    Call,
    Feature,
)
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.options.linear import LinearState

from ._shared import gathering, strip_softmax, tiles
from ._shared.plain import (
    by_slices,
    grouped,
    nothing_to_attend,
    recomputed,
    seconds,
    slice_scores,
    softmax,
    widened,
)
from ._shared.recurrence import recurrence
from ._shared.repairs import gather_pages, skip_padding, without_garbage
from ._shared.scaled import unscaled, widened_cache
from ._shared.unpacking import unpack_sequences


@register
class Naive(Backend):
    """Plain PyTorch: every option, dtype and device."""

    name = "naive"
    features = SOFTMAX_FEATURES | LINEAR_FEATURES | GATED_FEATURES | FUNCTION_FEATURES
    features |= {Feature.TOP_K, Feature.SCALED, Feature.EMPTY, Feature.TRANSFORM}

    def prepare(self, call: Call) -> Runner:
        if unlisted := sorted(call.features - self.features):  # checks and autograd do not ask
            raise NotImplementedError(f"naive cannot take {', '.join(unlisted)}")
        if call.gated:
            return skip_padding(call, functools.partial(_unpacked, recurrence))
        if call.linear:
            return _unpacked(_attend, call)
        if call.mask_mod or call.score_mod:
            return functools.partial(strip_softmax.by_formula, call)
        has_pairs = call.batch * call.heads * call.q_len * call.picked_keys
        if call.pick_block and has_pairs and (call.max_q * call.max_k or not call.seqlens):
            return functools.partial(gathering.by_autograd, call)
        if Feature.EMPTY in call.features and (call.head_dim * call.value_dim or call.pick_block):
            return functools.partial(nothing_to_attend, call)
        return gather_pages(call, lambda padded: functools.partial(_attend, padded))

    def run(self, call: Call, inputs: Inputs) -> Outputs:
        return self.prepare(call)(inputs)

    def estimate(self, call: Call, machine: Machine) -> float:
        if call.gated:  # each token passes over the whole state several times
            steps = call.max_q or call.q_len
            copied = (
                32.0 * call.batch * call.q_len * call.value_heads * call.head_dim * call.value_dim
            )
            return seconds(call, machine, 0, copied, launches=30 + 10 * steps)
        if call.pick_block:
            return gathering.seconds(call, machine)
        pairs, copied = roofline.all_pairs(call), 5 * roofline.least_bytes(call)
        if call.seqlens == "packed":
            tiled = tiles.tiled_call(call, tiles.size_of(call))
            pairs, copied = roofline.all_pairs(tiled), copied + 12 * roofline.least_bytes(tiled)
        return seconds(call, machine, pairs, copied, launches=100 if call.seqlens else 30)


def _unpacked(attend: Callable[[Call, Inputs], Outputs], call: Call) -> Runner:
    return unpack_sequences(call, lambda dense: functools.partial(attend, dense))


def _attend(call: Call, inputs: Inputs) -> Outputs:
    if Feature.SCALED in call.features:
        wide = torch.promote_types(call.dtype, torch.float32)
        call, inputs = unscaled(call), widened_cache(inputs, wide)
    if call.linear:
        found = _linear(call, widened(call, inputs))
    elif call.seqlens == "packed" and Feature.EMPTY not in call.features:
        found = _packed(call, widened(call, inputs))
    else:
        restricted = call.seqlens is not None or call.band != (None, None)
        x = widened(call, without_garbage(call, inputs))
        found = softmax(call, x, geometry.rows_of(call, x), restricted)
    return Outputs(found.output.to(call.dtype), found.lse, found.state)


def _packed(call: Call, x: Inputs) -> Outputs:
    size = tiles.size_of(call)
    source = tiles.Tiles(call, x, size)
    held = max(size.height, call.head_dim + call.value_dim)  # for each key: scores, or its copy
    step = max(1, slice_scores(call) // (call.heads * held * size.width))

    def attend(start: int) -> Outputs:
        stop = min(start + step, size.tiles)
        part = tiles.tiled_call(call, size._replace(tiles=stop - start))
        return softmax(part, *source.take(start, stop), restricted=True)

    function = attend if step >= size.tiles else recomputed(call, attend, x)
    parts = [function(start)[:2] for start in range(0, size.tiles, step)]
    output, lse = (torch.cat(pieces) for pieces in zip(*parts, strict=True))
    return source.packed(Outputs(output, lse))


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
        weights = grouped(query, key.mT).where(keys < end, 0)
        output, total = grouped(weights, value), weights.sum(-1, keepdim=True)
        if x.state is not None:
            output = output + grouped(query, x.state.kv)
            total = total + grouped(query, x.state.k_sum[..., None])
        if linear.normalize:
            output = output / (total + linear.eps).where(total != -linear.eps, torch.inf)
        return output, total[..., 0]

    output = by_slices(call, x, attend, query, geometry.rows_of(call, x).end).output
    if not linear.return_state:
        return Outputs(output)
    state = LinearState(key.mT @ value, key.sum(2))
    if x.state is not None:
        state = LinearState(state.kv + x.state.kv, state.k_sum + x.state.k_sum)
    return Outputs(output, state=state)
