"""Our fused kernel: every softmax option, skipping the tiles that a mask hides."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from attn_dispatch.contract import roofline
from attn_dispatch.contract.autograd import Backward
from attn_dispatch.contract.backend import Inputs, Runner
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import HeadDim

from .._shared.mask_mod import MASK_MOD_FITS, seconds_to_write, write_mask_mod
from .._tiled.backend import FEATURES, REQUIRES, TiledBackend, seconds

if TYPE_CHECKING:
    from .._tiled.host.passes import TiledPlan


@register
class TritonFused(TiledBackend):
    """Our fused kernel: every softmax option, skipping the tiles that a mask hides."""

    name = "triton_fused"
    requires = (*REQUIRES, HeadDim(max=512), MASK_MOD_FITS)
    features = FEATURES | {Feature.PACKED, Feature.KV_LENGTHS, Feature.MASK_MOD}
    repairs = (write_mask_mod, *TiledBackend.repairs)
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
        if (
            call.mask_shape or call.mask_mod
        ):  # nobody knows how much it hides; padding often hides this much
            pairs *= 0.6
        launches = 7 if call.mask_shape or call.bias_shape else 5
        return seconds(call, machine, pairs, 1.0, launches) + seconds_to_write(call, machine)


def _plans_of(call: Call) -> Callable[[torch.device], TiledPlan]:
    """One call's plan on each device, found without hashing the call."""
    return functools.cache(lambda device: _planner()(call, device))


@functools.cache
def _planner() -> Callable[[Call, torch.device], TiledPlan]:
    from .plan import plan_for

    return plan_for
