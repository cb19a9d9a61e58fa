"""Routes for dense attention: the tiles in the band, less those that a mask or bias hides."""

import functools
from collections.abc import Sequence

import torch

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import machine_of
from attn_dispatch.options.block_sparse import BlockSparse

from .._tiled.arguments import Bits, Route, Variant, Walk
from .._tiled.host.kernel import Kernel
from .._tiled.host.masks import scan_bias, scan_mask
from .._tiled.host.passes import TiledPlan
from .._tiled.host.readable import Operands
from .lists import MAX_ENTRIES, list_tiles

WORTH_LISTING = 128  # with fewer keys, finding the hidden tiles costs more than it can save


class FusedPlan(TiledPlan):
    def routes(
        self, inputs: Operands, sparse: BlockSparse | None, kernels: Sequence[Kernel]
    ) -> list[Route]:
        if inputs.mask is None and inputs.bias is None:
            return [Route(kernel.walk) for kernel in kernels]
        variants, walks = [x.variant for x in kernels], [x.walk for x in kernels]
        bits: Sequence[Bits | None] = [None] * len(variants)
        mask_cells = None
        if inputs.mask is not None:
            mask_cells, bits = scan_mask(inputs.mask, variants)
        if not self._makes_lists(variants):
            return [Route(walk._replace(bits=own)) for walk, own in zip(walks, bits, strict=True)]
        bias_cells = None if inputs.bias is None else scan_bias(inputs.bias)
        return [
            Route(
                Walk(*walk[:2], list_tiles(self.problem, variant, mask_cells, bias_cells), flagged)
            )
            for variant, walk, flagged in zip(variants, walks, bits, strict=True)
        ]

    def _makes_lists(self, variants: Sequence[Variant]) -> bool:
        call = self.call
        if call.seqlens or call.kv_len < WORTH_LISTING:  # `seqlens` moves the band on the device
            return False
        shapes = [shape for shape in (call.mask_shape, call.bias_shape) if shape]
        members = max(shape[0] for shape in shapes) * max(shape[1] for shape in shapes)
        side = min(min(variant.own, variant.step) for variant in variants)
        return members * (call.q_len // side + 1) * (call.kv_len // side + 1) <= MAX_ENTRIES


@functools.lru_cache(maxsize=256)
def plan_for(call: Call, device: torch.device) -> TiledPlan:
    return FusedPlan(call, machine_of(device))
