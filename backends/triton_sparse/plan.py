"""Routes for a block layout. Their tables are built once and kept on the `BlockSparse`."""

from collections.abc import Sequence

import torch

from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import machine_of
from attn_dispatch.options.block_sparse import BlockSparse

from .._runtime import replay
from .._tiled.arguments import Route, Variant, Walk
from .._tiled.host.kernel import Kernel
from .._tiled.host.masks import scan_mask
from .._tiled.host.passes import TiledPlan
from .._tiled.host.readable import Operands
from . import tables


class SparsePlan(TiledPlan):
    def routes(
        self, inputs: Operands, sparse: BlockSparse | None, kernels: Sequence[Kernel]
    ) -> list[Route]:
        device = replay.device() if inputs.query.is_meta else inputs.query.device
        assert sparse is not None
        routes = [self._route(sparse, device, kernel) for kernel in kernels]
        if inputs.mask is None:
            return routes
        bits = scan_mask(inputs.mask, [kernel.variant for kernel in kernels])[1]
        return [
            Route(walk._replace(bits=own), splits)
            for (walk, splits), own in zip(routes, bits, strict=True)
        ]

    def _route(self, sparse: BlockSparse, device: torch.device, kernel: Kernel) -> Route:
        tiling = self._tiling(kernel.variant)
        walk, splits = sparse.derived(
            ("triton route", device, tiling),
            lambda: tables.route(sparse.blocks_on(device), sparse.block, tiling),
        )
        return Route(Walk(walk.programs, kernel.walk.together, *walk[2:]), splits)

    def _tiling(self, variant: Variant) -> tables.Tiling:
        call = self.call
        offset = call.kv_len - call.q_len if call.align == "bottom_right" else 0
        left, right = call.band
        low = None if left is None else offset - self.problem.left
        high = None if right is None else offset + self.problem.right
        rows, columns, group = call.q_len, call.kv_len, 1
        if variant.owns_keys:
            rows, columns, group = columns, rows, call.group
            low, high = high and -high, low and -low
        counts = (-(-rows // variant.own), -(-columns // variant.step))
        return tables.Tiling(
            variant.own, variant.step, *counts, low, high, variant.owns_keys, group
        )


def plan_for(call: Call, inputs: Inputs) -> TiledPlan:
    sparse, device = inputs.sparse, inputs.query.device
    assert sparse is not None
    # Its recordings hold the addresses of this layout's tables.
    return sparse.derived(("triton plan", call, device), lambda: _plan(call, sparse, device))


def _plan(call: Call, sparse: BlockSparse, device: torch.device) -> TiledPlan:
    side = sparse.derived(
        "triton side", lambda: tables.cheapest_side(sparse.blocks_on(device), sparse.block)
    )
    machine = machine_of(device)
    return SparsePlan(call, machine, side)
