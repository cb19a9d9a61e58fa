"""Our fused kernel: every softmax option, skipping the tiles that a mask hides."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from attn_dispatch.contract import roofline
from attn_dispatch.contract.autograd import Backward
from attn_dispatch.contract.backend import Inputs, Runner
from attn_dispatch.contract.call import DECODE_QUERIES, Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import HeadDim, Rule

from .._shared.scaled import widen_cache
from .._tiled.backend import FEATURES, REQUIRES, TiledBackend, searching_planner, seconds
from .._tiled.search import sizes

if TYPE_CHECKING:
    from .._tiled.host.passes import TiledPlan


def _decodes_scaled(call: Call, machine: Machine) -> str | None:
    """A copy of the whole cache pays only where many queries read it."""
    is_step = call.q_len <= DECODE_QUERIES and Feature.SCALED in call.features
    return f"{call.q_len} queries" if is_step else None


def _may_overflow(call: Call, machine: Machine) -> str | None:
    """The copy holds `data * scale`, for which float16 lacks the range."""
    return "float16" if Feature.SCALED in call.features and call.dtype == torch.float16 else None


def _too_many_bits(call: Call, machine: Machine) -> str | None:
    if (pairs := sizes.picked_pairs(call)) > sizes.MOST_PICKED_PAIRS:
        return f"{pairs} bits"
    return None


@register
class TritonFused(TiledBackend):
    """Our fused kernel: every softmax option, skipping the tiles that a mask hides."""

    name = "triton_fused"
    requires = (
        *REQUIRES,
        HeadDim(max=512),
        Rule("seqlen", "picks whose mask has at most 2**34 bits", _too_many_bits),
        Rule("seqlen", f"with Scaled, more than {DECODE_QUERIES} queries", _decodes_scaled),
        Rule("dtype", "with Scaled, bfloat16 or float32", _may_overflow),
    )
    features = FEATURES | {Feature.SCALED, Feature.TOP_K}
    repairs = (widen_cache, *TiledBackend.repairs)

    def plan(self, call: Call, inputs: Inputs) -> TiledPlan:
        return _planner_for(call)(call, inputs.query.device)

    def bind(self, call: Call) -> Runner:
        plan_on = _plans_of(call)
        return lambda x: plan_on(x[0].device).forward(x)

    def bind_backward(self, call: Call) -> Backward:
        plan_on = _plans_of(call)
        return lambda x, outputs, grads: plan_on(x[0].device).backward(x, outputs, grads)

    def estimate(self, call: Call, machine: Machine) -> float:
        # Picks are taken to touch every tile.
        pairs = roofline.live_pairs(call.but(picks=0, pick_block=0) if call.pick_block else call)
        if call.mask_shape or call.mask_mod:  # a guess: padding often hides this much
            pairs *= 0.6
        launches = 7 if call.mask_shape or call.bias_shape or call.mask_mod else 5
        before = 0.0
        if call.pick_block:  # keys and values are made finite, and the bits are written
            dense = call.batch * call.kv_heads * call.kv_len * (call.head_dim + call.value_dim)
            moved = 5 * dense * call.dtype.itemsize + sizes.picked_pairs(call) / 2
            before, launches = moved / machine.bandwidth, launches + 16
        if Feature.SCALED in call.features:  # its copy is made, then scaled
            before += 7 * roofline.key_bytes(call) / machine.bandwidth
            launches += 8
        return before + seconds(call, machine, pairs, 1.0, launches)


def _plans_of(call: Call) -> Callable[[torch.device], TiledPlan]:
    """One call's plan on each device, found without hashing the call."""
    return functools.cache(lambda device: _planner_for(call)(call, device))


def _planner_for(call: Call) -> Callable[[Call, torch.device], TiledPlan]:
    return searching_planner() if call.mask_mod or call.score_mod or call.pick_block else _planner()


@functools.cache
def _planner() -> Callable[[Call, torch.device], TiledPlan]:
    from .plan import plan_for

    return plan_for
