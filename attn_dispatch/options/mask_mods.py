"""Joins functions that are passed as `mask_mod`."""

from collections.abc import Callable

import torch
from torch import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of b, h, p and j
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]  # of the score, and those


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    """A `mask_mod` that shows what all of these show. With none, that is everything."""
    return _joined(mask_mods, needs_all=True)


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    """A `mask_mod` that shows what any of these shows. With none, that is nothing."""
    return _joined(mask_mods, needs_all=False)


def _joined(mask_mods: tuple[MaskMod, ...], needs_all: bool) -> MaskMod:
    for mask_mod in mask_mods:
        if not callable(mask_mod):
            raise TypeError(f"a mask_mod must be a function, got {type(mask_mod).__name__}")

    def joined(b: Tensor, h: Tensor, p: Tensor, j: Tensor) -> Tensor:
        if not mask_mods:
            return b.new_full((), needs_all, dtype=torch.bool)
        shown = mask_mods[0](b, h, p, j)
        for mask_mod in mask_mods[1:]:
            shown = shown & mask_mod(b, h, p, j) if needs_all else shown | mask_mod(b, h, p, j)
        return shown

    return joined
