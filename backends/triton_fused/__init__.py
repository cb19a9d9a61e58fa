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

from .._shared.mask_mod import MASK_MOD_FITS, seconds_to_write, write_mask_mod
from .._shared.scaled import widen_cache
from .._tiled.backend import FEATURES, REQUIRES, TiledBackend, seconds

if TYPE_CHECKING:
    from .._tiled.host.passes import TiledPlan


def _decodes_scaled(call: Call, machine: Machine) -> str | None:
    """A copy of the whole cache pays only where many queries read it."""
    is_step = call.q_len <= DECODE_QUERIES and Feature.SCALED in call.features
    return f"{call.q_len} queries" if is_step else None


def _may_overflow(call: Call, machine: Machine) -> str | None:
    """The copy holds `data * scale`, for which float16 lacks the range."""
    return "float16" if Feature.SCALED in call.features and call.dtype == torch.float16 else None


@register
class TritonFused(TiledBackend):
    """Our fused kernel: every softmax option, skipping the tiles that a mask hides."""

    name = "triton_fused"
    requires = (
        *REQUIRES,
        HeadDim(max=512),
        MASK_MOD_FITS,
        Rule("seqlen", f"with Scaled, more than {DECODE_QUERIES} queries", _decodes_scaled),
        Rule("dtype", "with Scaled, bfloat16 or float32", _may_overflow),
    )
    features = FEATURES | {Feature.PACKED, Feature.KV_LENGTHS, Feature.SCALED, Feature.MASK_MOD}
    repairs = (write_mask_mod, widen_cache, *TiledBackend.repairs)
    asserts_lengths = True

    def plan(self, call: Call, inputs: Inputs) -> TiledPlan:
        return _planner()(call, inputs.query.device)

    def bind(self, call: Call) -> Runner:
        plan_on = _plans_of(call)
        return lambda x: plan_on(x[0].device).forward(x)

    def bind_backward(self, call: Call) -> Backward:
        plan_on = _plans_of(call)
        return lambda x, outputs, grads: plan_on(x[0].device).backward(x, outputs, grads)

    def estimate(self, call: Call, machine: Machine) -> float:
        pairs = roofline.live_pairs(call)
        if call.mask_shape or call.mask_mod:  # a guess: padding often hides this much
            pairs *= 0.6
        launches = 7 if call.mask_shape or call.bias_shape else 5
        before = seconds_to_write(call, machine)
        if Feature.SCALED in call.features:  # its copy is made, then scaled
            before += 7 * roofline.key_bytes(call) / machine.bandwidth
            launches += 8
        return before + seconds(call, machine, pairs, 1.0, launches)


def _plans_of(call: Call) -> Callable[[torch.device], TiledPlan]:
    """One call's plan on each device, found without hashing the call."""
    return functools.cache(lambda device: _planner()(call, device))


@functools.cache
def _planner() -> Callable[[Call, torch.device], TiledPlan]:
    from .plan import plan_for

    return plan_for
