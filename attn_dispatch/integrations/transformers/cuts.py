"""Keeps a recurrence, and the short convolution before it, inside each document of a batch.

Dynamo traces this module, so it keeps to plain Python.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from attn_dispatch.integrations.transformers.documents import (
    Documents,
    first_seen,
    is_recorded,
    packed,
)
from attn_dispatch.options.seqlens import Packed


class Cuts(NamedTuple):
    restarts: Tensor  # (batch, length): the first token of every document but a row's first
    documents: Packed | None  # of all rows, end to end; None if they cannot be counted

    def over(self, x: Tensor) -> "Cuts":
        """Those of `x`, (batch, length, ...), which speculative decoding may have cut short."""
        restarts, documents, length = self.restarts.to(x.device), self.documents, x.shape[1]
        if length != restarts.shape[1]:
            message = "a document cannot begin among the tokens that a cache may roll back"
            torch._assert_async(~restarts[:, length:].any(), message)
            return Cuts(restarts[:, :length], None)
        if documents is not None:
            offsets = documents.cu_q.to(x.device)
            documents = Packed(offsets, offsets, documents.max_q, documents.max_q)
        return Cuts(restarts, documents)


def cuts_of(documents: Documents, tokens: Tensor, mask: object) -> Cuts | None:
    """None if it is known that each row is one document."""
    batch, length = tokens.shape[:2]
    if length <= 1 or not documents.fit(batch, length):
        return None
    mask = mask.get("linear_attention") if isinstance(mask, dict) else mask
    if isinstance(mask, Tensor) and mask.ndim == 2:
        real = mask[:, -length:].to(tokens.device, torch.bool)
    else:
        real = tokens.new_ones((batch, length), dtype=torch.bool)
    restarts, given = documents.restarts(real), documents.given(real)
    if given is not None or is_recorded():
        return Cuts(restarts, given)
    return Cuts(restarts, packed(restarts)) if is_tracing(restarts) or restarts.any() else None


def convolve_spread(
    convolve: Callable[[Tensor], Tensor], x: Tensor, restarts: Tensor, count: int, reach: int
) -> Tensor:
    """`convolve(x)` on (batch, channels, length), with `reach` zeros before each document, of
    which there are at most `count`."""
    batch, channels, length = x.shape
    starts = pad(restarts[:, 1:], (1, 0), value=True).flatten()
    places = torch.arange(batch * length, device=x.device) + reach * starts.cumsum(0)
    spread = x.new_zeros(batch * length + reach * count, channels)
    spread[places] = x.mT.flatten(0, 1)
    return convolve(spread[None].mT).mT[0].index_select(0, places).view(batch, length, -1).mT


def convolve_by_taps(
    x: Tensor, weight: Tensor, bias: Tensor | None, restarts: Tensor, dilation: int
) -> Tensor:
    """The same convolution in shapes that do not depend on the documents, for a graph."""
    length, taps = x.shape[2], weight.shape[1]
    age = (torch.arange(length, device=x.device) - first_seen(restarts, 0, None))[:, None]
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    output = x * weight[:, -1:]
    for tap in range(taps - 1):
        lag = (taps - 1 - tap) * dilation
        earlier = pad(x, (lag, 0))[..., :length].where(age >= lag, 0)
        output = torch.addcmul(output, earlier, weight[:, tap, None])
    return output if bias is None else output + bias[:, None]
