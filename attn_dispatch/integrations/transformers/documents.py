"""Where the documents of a padding-free batch begin. Tensors are (batch, length).

Dynamo traces this module, so it keeps to plain Python.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_cuda_stream_capturing, is_jit_tracing, is_tracing

from attn_dispatch import torch_private
from attn_dispatch.frontend.overrides import context_parallel_on
from attn_dispatch.options.seqlens import Packed
from attn_dispatch.parallel.context import whole

KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Documents:
    """What one call of a model says about them: by a collator's offsets or numbers, or else by
    its positions."""

    def __init__(self, positions: Tensor | None, keywords: dict[str, Any]) -> None:
        self.positions = positions
        self.offsets: Tensor | None = keywords.get("cu_seq_lens_q")
        self.numbers: Tensor | None = keywords.get("seq_idx")
        self.longest = keywords.get("max_length_q")
        self.splits_at_gaps = False  # as transformers does when it has neither mask nor cache

    def fit(self, batch: int, length: int) -> bool:
        marks = self.positions if self.numbers is None else self.numbers
        if marks is None:
            return True
        rows, columns = marks.shape
        return columns == length and (rows == 1 or rows == batch)

    def restarts(self, real: Tensor) -> Tensor:
        """The first token of every document but a row's first. Padding begins none."""
        if context_parallel_on():
            torch_private.outside_dynamo(Documents._refuse_several)(self, real)
            return torch.zeros_like(real)
        return self._restarts(real)

    def _refuse_several(self, real: Tensor) -> None:
        """A shard's positions have a gap, and may hide a restart: only the whole can tell."""
        positions, numbers = (
            None if x is None else whole(x.to(real.device)) for x in (self.positions, self.numbers)
        )
        entire = Documents(positions, {"cu_seq_lens_q": self.offsets, "seq_idx": numbers})
        entire.splits_at_gaps = self.splits_at_gaps
        if entire._restarts(whole(real)).any():
            raise RuntimeError(
                "under PyTorch's context_parallel, a row must be one document, but these "
                "position_ids, seq_idx or cu_seq_lens_q mark several. Make the positions for the "
                "whole sequence, and list them among its buffers"
            )

    def _restarts(self, real: Tensor) -> Tensor:
        if self.offsets is not None:
            offsets = self.offsets.to(real.device).long()
            inside = (offsets >= 0) & (offsets <= real.numel())
            torch._assert_async(inside.all(), "cu_seq_lens_q must be from 0 to the token count")
            marks = real.new_zeros(real.numel() + 1).index_fill(0, offsets, True)
            return pad(marks[:-1].view(real.shape)[:, 1:], (1, 0))
        if self.numbers is not None:
            changes = pad(self.numbers.to(real.device).diff() != 0, (1, 0))
            return real & changes & (real.cumsum(1) > 1)
        assert self.positions is not None
        positions = self.positions.to(real.device).expand_as(real)
        if self.splits_at_gaps:
            return pad(positions.diff() != 1, (1, 0))
        # Documents count from the same number, which is not 0 in every model.
        lowest = positions.where(real, positions.amax()).amin(1, keepdim=True)
        return real & (positions == lowest) & (real.cumsum(1) > 1)

    def given(self, real: Tensor) -> Packed | None:
        if self.offsets is None:
            return None
        offsets, longest = self.offsets.to(real.device), int(self.longest or real.numel())
        return Packed(offsets, offsets, longest, longest)


def is_recorded() -> bool:
    """A recording cannot wait to learn how many documents there are."""
    return not torch.compiler.is_compiling() and (is_cuda_stream_capturing() or is_jit_tracing())


def packed(restarts: Tensor) -> Packed:
    """The documents of all rows, end to end. It waits for the device, to learn their number."""
    starts = pad(restarts[:, 1:], (1, 0), value=True).flatten()
    offsets = pad(starts[1:].nonzero()[:, 0] + 1, (1, 0))
    offsets = pad(offsets, (0, 1), value=starts.shape[0]).int()
    longest = restarts.shape[1] if is_tracing(restarts) else int(offsets.diff().max())
    return Packed(offsets, offsets, longest, longest)


def first_seen(restarts: Tensor, origin: Tensor | int, chunk: int | None) -> Tensor:
    """For each token, the index at which its document begins, or its chunk of that document.
    A row's first document begins at `origin`, which is negative if a cache holds its start."""
    index = torch.arange(restarts.shape[1], device=restarts.device)
    latest = (index * restarts).cummax(1).values
    first = torch.where(latest > 0, latest, origin)
    return first if chunk is None else index - (index - first) % chunk
