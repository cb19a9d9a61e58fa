"""Our block-sparse kernel: one softmax over a row's live blocks, for any block size."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from attn_dispatch.contract import roofline
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine, machine_of
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import HeadDim, Needs, Rule

from .._tiled.backend import FEATURES, REQUIRES, TiledBackend, searching_planner, seconds
from .._tiled.search import sizes

if TYPE_CHECKING:
    from .._tiled.host.passes import TiledPlan

WIDEST = 256


def _needs_search(call: Call) -> bool:
    """Kept tables cannot follow what changes on the device."""
    learns_slopes = Feature.ALIBI_GRAD in call.features
    return bool(call.seqlens or call.mask_mod or call.score_mod or learns_slopes)


def _fits_search(call: Call, x: Inputs) -> bool:
    assert x.sparse is not None
    shapes = ((1, 1, *x.sparse.shape)[-4:], call.mask_shape or (1, 1), call.bias_shape or (1, 1))
    members = max(shape[0] for shape in shapes) * max(shape[1] for shape in shapes)
    return sizes.layout_fits(call, machine_of(x.query.device), members)


def _too_many_tiles(call: Call, machine: Machine) -> str | None:
    if not (call.block and _needs_search(call)) or max(call.head_dim, call.value_dim) > WIDEST:
        return None
    return None if sizes.layout_fits(call, machine, call.batch * call.heads) else "more"


@register
class TritonSparse(TiledBackend):
    """Our block-sparse kernel: one softmax over a row's live blocks, for any block size."""

    name = "triton_sparse"
    requires = (
        Needs(Feature.BLOCK_SPARSE),
        *REQUIRES,
        HeadDim(max=WIDEST),
        Rule("seqlen", "with seqlens or a function, at most 2**30 tiles", _too_many_tiles),
    )
    features = FEATURES | {Feature.BLOCK_SPARSE}

    def plan(self, call: Call, inputs: Inputs) -> TiledPlan:
        if _needs_search(call) or (call.layout_on_gpu and _fits_search(call, inputs)):
            return searching_planner()(call, inputs.query.device)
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
