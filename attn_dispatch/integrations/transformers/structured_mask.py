"""A model's attention mask, kept as its structure until something asks for its elements.

Dynamo traces this module, so it keeps to plain Python.
"""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.integrations.transformers.stand_in import StandIn
from attn_dispatch.integrations.transformers.structure import Structure


class StructuredMask(StandIn):
    """Stands for eager attention's additive mask. Some models slice their mask, add a bias to it,
    or apply it themselves. They get the elements, and from then on so does the attention function.
    """

    requires_grad = False

    def __init__(
        self,
        structure: Structure,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        has_documents: bool = False,
        keyless: Tensor | None = None,
    ) -> None:
        super().__init__(shape, dtype, device)
        self.structure = structure
        self.has_documents = has_documents  # whether it keeps a batch's documents apart already
        self.keyless = keyless  # (batch, q_len): queries with no key, if their output is used
        self._portable: Structure | None = None  # with a tensor in the overlay's place

    def make(self) -> Tensor:
        batch, _, q_len, kv_len = self.shape
        visible = self.structure.visible(batch, q_len, kv_len, self.device)
        zeros = torch.zeros(visible.shape, dtype=self.dtype, device=self.device)
        return zeros.masked_fill(~visible, torch.finfo(self.dtype).min)

    def contiguous(self) -> "StructuredMask":
        return self

    def to(self, *arguments: Any, **keywords: Any) -> "StructuredMask | Tensor":
        """A model that is spread over devices moves its mask to each layer's."""
        if self.elements is not None:
            return self.elements.to(*arguments, **keywords)
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if not like.is_floating_point():
            return self.tensor().to(like)
        structure = self.structure  # it stays as it is: a checkpoint runs earlier layers again
        if like.device != self.device:
            if self._portable is None:  # once, for all the layers that lie elsewhere
                batch, _, q_len, kv_len = self.shape
                self._portable = structure.evaluated(batch, q_len, kv_len, self.device)
            structure = self._portable
        keyless = None if self.keyless is None else self.keyless.to(like.device)
        moved = structure.moved(like.device)
        return StructuredMask(
            moved, self.shape, like.dtype, like.device, self.has_documents, keyless
        )
