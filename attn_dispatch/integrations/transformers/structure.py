"""Which keys each query of a batch sees, in `attention()`'s terms.

Dynamo traces this module, so it keeps to plain Python.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from attn_dispatch.contract.call import Window
from attn_dispatch.contract.flat import map_seqlens
from attn_dispatch.contract.geometry import sequence_of
from attn_dispatch.options.seqlens import KVLengths, Packed
from attn_dispatch.options.top_k import TopK

MaskFunction = Callable[..., Any]


class Overlay(NamedTuple):
    """A mask function of the row of the batch, head 0, and a query and a key of that row."""

    function: MaskFunction
    needs_vmap: bool = False  # it may not broadcast

    def dense(self, batch: int, q_len: int, kv_len: int, device: torch.device) -> Tensor:
        seen: Tensor = masking_utils.sdpa_mask(
            batch, q_len, kv_len, mask_function=self.function, allow_is_causal_skip=False,
            use_vmap=self.needs_vmap, device=device,
        )  # type: ignore[assignment]  # fmt: skip
        return seen


class Structure(NamedTuple):
    is_causal: bool = False
    window: Window | None = None
    align: Literal["top_left", "bottom_right"] = "top_left"
    seqlens: KVLengths | Packed | None = None  # Packed counts tokens through the whole batch
    allowed: Tensor | None = None  # bool: key padding, or a mask that the caller has prepared
    overlay: Overlay | None = None
    picks: TopK | None = None  # counted from the start of the row, even under Packed

    def but(self, **changes: Any) -> "Structure":
        """`_replace`, whose result torch 2.11 cannot carry over a graph break."""
        fields: Any = [changes.get(name, self[n]) for n, name in enumerate(self._fields)]
        return Structure(*fields)

    def visible(self, batch: int, q_len: int, kv_len: int, device: torch.device) -> Tensor:
        """The same as one bool mask, (batch, 1 or heads, q_len, kv_len). Picks keep their heads."""
        seen = self._in_band(torch.arange(kv_len, device=device), batch, q_len, kv_len)
        seen = seen.expand(batch, 1, q_len, kv_len)
        if self.overlay is not None:
            seen = seen & self.overlay.dense(batch, q_len, kv_len, device)
        if self.picks is not None:
            seen = seen & self.picks.to_dense(kv_len)
        return seen if self.allowed is None else seen & self.allowed

    def listed(self, batch: int, q_len: int, kv_len: int, device: torch.device) -> Tensor:
        """The same as picks of single keys. Picks or a causal window bound their number."""
        left = self.window[0] if self.is_causal and self.window is not None else None
        if self.overlay is None and self.picks is not None:
            keys = single_keys(self.picks).long()
        elif self.overlay is None and left is not None:
            steps = torch.arange(left + 1, device=device)
            keys = self._positions(batch, q_len, kv_len, device) - steps
            keys = keys.expand(batch, 1, q_len, -1)
        else:
            return columns_of(self.visible(batch, q_len, kv_len, device))
        seen = (keys >= 0) & (keys < kv_len) & self._in_band(keys, batch, q_len, kv_len)
        if self.allowed is not None:
            allowed = self.allowed.expand(*keys.shape[:3], kv_len)
            seen = seen & allowed.gather(3, keys.clamp(0, kv_len - 1))
        return keys.where(seen, -1).int()

    def _positions(self, batch: int, q_len: int, kv_len: int, device: torch.device) -> Tensor:
        """The key of its row that each query is aligned with."""
        queries, seqlens = torch.arange(q_len, device=device)[:, None], self.seqlens
        from_the_end = self.align == "bottom_right"
        if isinstance(seqlens, Packed):
            rows = torch.arange(batch, device=device)[:, None, None, None]
            queries = queries + rows * q_len
            anchor = sequence_of(queries, seqlens.cu_q)[0] + int(from_the_end)
            return queries - seqlens.cu_q[anchor] + seqlens.cu_k[anchor] - rows * kv_len
        if not from_the_end:
            return queries
        end = kv_len if seqlens is None else seqlens.lengths[:, None, None, None]
        return queries + end - q_len

    def _in_band(self, keys: Tensor, batch: int, q_len: int, kv_len: int) -> Tensor:
        """Whether `seqlens`, causality and the window leave these keys to each query."""
        seqlens, device = self.seqlens, keys.device
        seen = torch.ones_like(keys, dtype=torch.bool)
        if isinstance(seqlens, Packed):
            rows = torch.arange(batch, device=device)[:, None, None, None]
            queries = torch.arange(q_len, device=device)[:, None] + rows * q_len
            index, belongs = sequence_of(queries, seqlens.cu_q)
            tokens = keys + rows * kv_len
            seen = belongs & (tokens >= seqlens.cu_k[index]) & (tokens < seqlens.cu_k[index + 1])
        elif seqlens is not None:
            seen = keys < seqlens.lengths[:, None, None, None]
        positions = self._positions(batch, q_len, kv_len, device)
        left, right = (None, None) if self.window is None else self.window
        right = 0 if self.is_causal else right
        if left is not None:
            seen = seen & (keys >= positions - left)
        return seen if right is None else seen & (keys <= positions + right)

    def restricted(self, allowed: Tensor) -> "Structure":
        return self.but(allowed=allowed if self.allowed is None else allowed & self.allowed)

    def overlaid(self, overlay: Overlay) -> "Structure":
        if self.overlay is not None:
            both = masking_utils.and_masks(self.overlay.function, overlay.function)
            overlay = Overlay(both, self.overlay.needs_vmap or overlay.needs_vmap)
        return self.but(overlay=overlay)

    def evaluated(self, batch: int, q_len: int, kv_len: int, device: torch.device) -> "Structure":
        """With a tensor in the overlay's place."""
        if self.overlay is None:
            return self
        seen = self.overlay.dense(batch, q_len, kv_len, device)
        return self.but(overlay=None).restricted(seen)

    def picking(self, picks: TopK) -> "Structure":
        return self.but(picks=picks if self.picks is None else self.picks & picks)

    def hides_nothing(self) -> bool:
        limits = (self.window, self.seqlens, self.allowed, self.overlay, self.picks)
        return not self.is_causal and all(limit is None for limit in limits)

    def moved(self, device: torch.device) -> "Structure":
        """What an overlay has captured stays where it is."""
        seqlens: Any = map_seqlens(self.seqlens, lambda x: x.to(device))
        allowed, picks = None if self.allowed is None else self.allowed.to(device), self.picks
        picks = None if picks is None else TopK(picks.indices.to(device), picks.block)
        return self.but(seqlens=seqlens, allowed=allowed, picks=picks)


def columns_of(seen: Tensor) -> Tensor:
    """A bool mask as picks, one for each of its columns."""
    return torch.arange(seen.shape[-1], dtype=torch.int32, device=seen.device).where(seen, -1)


def single_keys(picks: TopK) -> Tensor:
    if picks.block == 1:
        return picks.indices
    steps = torch.arange(picks.block, device=picks.indices.device)
    return (picks.indices[..., None] * picks.block + steps).flatten(3)
