"""The plan of a call with functions, picks, or a layout for which no tables are kept."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine, machine_of
from attn_dispatch.options.block_sparse import BlockSparse

from ..arguments import Bits, Problem, Route, Walk
from ..fill import zeros
from ..functions import captured, generate
from ..host.kernel import Kernel, Role
from ..host.masks import as_bits, scan_bias, scan_mask, shape_of_words
from ..host.passes import TiledPlan
from ..host.readable import Operands
from ..host.tiles import Tile, Tiles, has_shifted_keys
from . import layouts, sizes
from .lists import Judges, Squares, find_tiles
from .picks import scan_picks, with_finite_values


class SearchedPlan(TiledPlan):
    """One restriction owns the bits of flagged tiles: the layout, picks, function or dense mask.

    A `mask_mod` is written into bits where they fit, since heads share those and no attention
    kernel is compiled for it. Otherwise the kernels evaluate it in each flagged tile.
    """

    def __init__(self, call: Call, machine: Machine) -> None:
        side = call.block and sizes.side_for(call.block)
        is_shifted = has_shifted_keys(call)
        self._blocks_cut = bool(call.block and side and (call.block % side or is_shifted))
        self._writes_mask = (
            bool(call.mask_mod)
            and not (call.block or call.pick_block or is_shifted)
            and sizes.mask_fits(call)
        )
        like = call.but(mask_mod=None) if self._writes_mask else call
        if self._blocks_cut or self._writes_mask or call.pick_block:
            like = like.but(mask_shape=(1, 1, 1, 1))  # bits are read as a dense mask's are
        super().__init__(call, machine, side, like)
        if Feature.CAPTURED_GRAD in call.features:
            names = (name for name, _ in call.operands if name.startswith("captured"))
            self.learned = tuple(name for name in names if name not in call.frozen)

    def extras(self, inputs: Inputs) -> Mapping[str, Tensor]:
        found = captured.operands_of(inputs.extras)
        if self.call.pick_block:
            found["picks"] = inputs.extras["picks"][..., 0]
        if inputs.sparse is not None:
            found["layout"] = inputs.sparse.grid(inputs.query.device)
        return found

    def kernel(self, role: Role, tile: Tile, x: Operands) -> Kernel:
        call, mods, owns_keys = self.call, {}, role == "key_grad"
        walked = ("p" if owns_keys else "j") if tile.hopper else None
        if call.mask_mod and not self._writes_mask:
            mods["mask_mod"] = generate.mask(generate.typed(call.mask_mod, x.extras), walked)
        if call.score_mod:
            program = generate.typed(call.score_mod, x.extras)
            mods["score_mod"] = generate.score(program, walked)
            if role != "forward":
                gradient = generate.score_gradient(program, owns_keys, self.learned, walked)
                mods["score_gradient"] = gradient
        return Kernel(role, self.call, self._machine, tile, **mods)

    def forward(self, inputs: Inputs) -> Outputs:
        if self.call.pick_block:
            inputs = with_finite_values(inputs, is_backward=False)
        return super().forward(inputs)

    def backward(self, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        if self.call.pick_block:
            inputs = with_finite_values(inputs, is_backward=True)
        found = super().backward(inputs, outputs, grads)
        extras = {name: x.to(inputs.extras[name].dtype) for name, x in found.extras.items()}
        return found._replace(extras=extras)

    def _attend(self, chosen: Tiles, x: Operands, sparse: BlockSparse | None) -> flat.Tensors:
        x = x._replace(captured=captured.for_forward(self.call, x.extras, x.query))
        results = super()._attend(chosen, x, sparse)
        captured.assert_indices(x.captured)
        return results

    def _differentiate(
        self, chosen: Tiles, x: Operands, sparse: BlockSparse | None
    ) -> flat.Tensors:
        sums = {name: zeros(x.query, x.extras[name].shape, torch.float32) for name in self.learned}
        x = x._replace(captured=captured.for_backward(self.call, x.extras, sums))
        return *super()._differentiate(chosen, x, sparse), *sums.values()

    def _problem(self, x: Operands) -> Problem:
        """Without what the search alone reads, whose types would each be compiled for."""
        is_read = self.call.score_mod or not self._writes_mask
        return super()._problem(x if is_read else x._replace(captured=None))

    def routes(
        self, x: Operands, sparse: BlockSparse | None, kernels: Sequence[Kernel]
    ) -> list[Route]:
        call, variants = self.call, [kernel.variant for kernel in kernels]
        problem = super()._problem(x)._replace(bias=None, padding_level=None, dropout=None)
        cutting: Squares | None = None
        hiding: list[Squares] = []
        flagged: Sequence[Bits | None] = [None] * len(kernels)
        everywhere = flagged
        if call.block:
            layout = x.extras["layout"]
            cutting = layouts.squares_of(layout, call.block)
            if self._blocks_cut:
                lengths = (call.q_len if v.owns_keys else call.kv_len for v in variants)
                flagged = [
                    layouts.bits_of(layout, call.block, columns, variant.owns_keys)
                    for variant, columns in zip(variants, lengths, strict=True)
                ]
        elif call.pick_block:
            cutting, flagged = scan_picks(call, problem, x.extras["picks"], variants)
        elif self._writes_mask:
            flagged = [self._room_for_mask(x.query, variant.owns_keys) for variant in variants]
        if x.mask is not None:
            cells, bits = scan_mask(x.mask, variants)
            if cutting or self._writes_mask:
                hiding, everywhere = [Squares(cells)], bits
            else:
                cutting, flagged = Squares(cells), bits
        if x.bias is not None and not call.score_mod:  # which may raise a bias that is merely low
            hiding.append(Squares(scan_bias(x.bias)))
        if not (cutting or hiding or call.mask_mod):
            return [Route(kernel.walk) for kernel in kernels]

        problem = self._by_member(problem, [*hiding, *filter(None, [cutting])])
        # A list that is too long can be replaced only if every tile can be masked.
        is_exact = self._writes_mask or (call.block and not self._blocks_cut)
        most_entries = None if is_exact else min(sizes.room_for(call) // 8, sizes.MOST_ENTRIES)
        routes, each = [], cutting.heads_each if cutting and call.pick_block else None
        for kernel, own, dense in zip(kernels, flagged, everywhere, strict=True):
            lists = find_tiles(
                *(x.query, problem, kernel.variant, kernel.walk.programs, cutting, tuple(hiding)),
                *(self._judges(kernel, x), own if self._writes_mask else None, most_entries),
            )
            routes.append(Route(Walk(*kernel.walk[:2], lists, own, dense, each)))
        return routes

    def _room_for_mask(self, like: Tensor, owns_keys: bool) -> Bits:
        lengths = (self.call.q_len, self.call.kv_len)[:: -1 if owns_keys else 1]
        shape = shape_of_words(sizes.members_of_mask(self.call), *lengths)
        return as_bits(like.new_empty(shape, dtype=torch.int32))

    def _by_member(self, problem: Problem, restrictions: Sequence[Squares]) -> Problem:
        """With one batch entry or head, where all have the same lists."""
        batch, heads = sizes.members_of_mask(self.call)
        for squares in restrictions:
            batch = problem.batch if squares.cells.batch_stride else batch
            heads = problem.heads if squares.cells.head_stride else heads
        return problem._replace(batch=batch, heads=heads, group=1)

    def _judges(self, kernel: Kernel, x: Operands) -> Judges:
        if not self.call.mask_mod:
            return Judges()
        mask = generate.typed(self.call.mask_mod, x.extras)
        walked = "p" if kernel.variant.owns_keys else "j"
        bounds = generate.tile_bounds(mask), generate.run_bounds(mask, walked)
        return Judges(generate.mask(mask, walked), *bounds)


@functools.lru_cache(maxsize=256)
def plan_for(call: Call, device: torch.device) -> TiledPlan:
    return SearchedPlan(call, machine_of(device))
