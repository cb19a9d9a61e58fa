"""Our block-sparse kernel: one softmax over a row's live blocks, for any block size."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from attn_dispatch.contract import roofline
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import HeadDim, Needs

from .._tiled.backend import FEATURES, REQUIRES, TiledBackend, seconds

if TYPE_CHECKING:
    from .._tiled.host.passes import TiledPlan


@register
class TritonSparse(TiledBackend):
    """Our block-sparse kernel: one softmax over a row's live blocks, for any block size."""

    name = "triton_sparse"
    requires = (Needs(Feature.BLOCK_SPARSE), *REQUIRES, HeadDim(max=256))
    features = FEATURES | {Feature.BLOCK_SPARSE}

    def plan(self, call: Call, inputs: Inputs) -> TiledPlan:
        return _planner()(call, inputs)

    def estimate(self, call: Call, machine: Machine) -> float:
        block = call.block or 1
        # Scattered blocks smaller than the smallest tile bring whole tiles with them.
        spread = min(max(16 / block, 1) ** 2, 1 / max(call.density, 1e-9))
        speed = min(max(block, 16) / 64, 1.0) ** 0.5
        pairs = roofline.live_pairs(call) * spread
        return seconds(call, machine, pairs, speed, 8 if call.mask_shape else 5)


@functools.cache
def _planner() -> Callable[[Call, Inputs], TiledPlan]:
    from .plan import plan_for

    return plan_for
