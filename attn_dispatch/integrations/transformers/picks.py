"""Takes the picks of models that have an indexer, where they would build a mask from them.

Most call one helper for that mask. MiniMax-M3 and DeepSeek-V4 have ways of their own, so their
layers are given one more keyword, which they pass on to the attention function.

Dynamo traces this module, so it keeps to plain Python.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.integrations.transformers.calls import NAME
from attn_dispatch.integrations.transformers.structure import Structure, columns_of
from attn_dispatch.integrations.transformers.structured_mask import StructuredMask
from attn_dispatch.options.seqlens import KVLengths
from attn_dispatch.options.top_k import TopK

KEYWORD = "attn_dispatch_mask"

Function = Callable[..., Any]


def keeping_picks(own: Function) -> Function:
    """Wraps `build_attention_mask_from_topk`, whose first argument is a config or a layer."""

    @functools.wraps(own)
    def build(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        if getattr(config, "config", config)._attn_implementation != NAME:
            return own(config, topk_indices, query_states, kv_length)
        return PickedMask(topk_indices, kv_length, query_states.dtype)

    return build


class PickedMask(StructuredMask):
    def __init__(self, indices: Tensor, kv_len: int, dtype: torch.dtype) -> None:
        picks = as_picks(indices)
        shape = (*picks.indices.shape[:3], kv_len)
        super().__init__(Structure(picks=picks), shape, dtype, indices.device)
        self.made_from = indices


def as_picks(indices: Tensor, block: int = 1) -> TopK:
    return TopK(indices[:, None] if indices.ndim == 3 else indices, block)


def chosen(
    module: Any, mask: object, indices: Tensor | None, block_indices: Tensor | None
) -> TopK | None:
    """The picks that a layer passes as keywords, unless its mask is made of them."""
    if block_indices is None:
        is_in_mask = isinstance(mask, PickedMask) and mask.made_from is indices
        return None if indices is None or is_in_mask else as_picks(indices)
    block = getattr(getattr(module, "indexer", None), "block_size", None)
    if block is None or mask is None or indices is not None:
        raise TypeError(
            f"{type(module).__name__} passed its attention block_indices, but not the block size "
            "and the mask that go with them. Call register() before the model is loaded"
        )
    return as_picks(block_indices, block)


def with_padding(own: Function) -> Function:
    """Wraps the `forward` of MiniMax-M3's layer. With blocks for a kernel, it drops its mask."""

    @functools.wraps(own)
    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any,
        *arguments: Any, **keywords: Any,
    ) -> Any:  # fmt: skip
        is_counts = isinstance(attention_mask, Tensor) and attention_mask.ndim == 2
        if is_counts and self.indexer is not None and self.config._attn_implementation == NAME:
            keywords[KEYWORD] = Counted(attention_mask)
        return own(self, hidden_states, position_embeddings, attention_mask, *arguments, **keywords)

    return forward


class Counted:
    """A causal mask as transformers gives it to an indexer: the running count of real tokens,
    (batch, keys + 1). A static cache's spare rows are in front, as negative counts."""

    def __init__(self, counts: Tensor) -> None:
        self._counts = counts

    def mask(self, given: object, query: Tensor, kv_len: int) -> StructuredMask:
        counts = self._counts
        room = counts.shape[1] - 1
        places = (torch.arange(kv_len, device=counts.device) - counts[:, :1]).clamp_max(room - 1)
        is_real = counts.diff().gather(1, places)[:, None, None] > 0
        # With as many queries as keys, no row is spare.
        lengths = None if query.shape[2] == kv_len else KVLengths((counts[:, 0] + room).int())
        return _standing(Structure(True, None, "bottom_right", lengths, is_real), query, kv_len)


def with_window_aside(own: Function) -> Function:
    """Wraps the `forward` of DeepSeek-V4's layer, which appends columns for its compressed keys to
    the window's mask. It gets an empty one, so the attention function receives those alone."""

    @functools.wraps(own)
    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Any, position_ids: Tensor,
        attention_mask: Any, *arguments: Any, **keywords: Any,
    ) -> Any:  # fmt: skip
        is_table = isinstance(attention_mask, dict)
        window = attention_mask["sliding_attention"] if is_table else attention_mask
        if isinstance(window, StructuredMask) and self.compressor is not None:
            if window.elements is None:
                keywords[KEYWORD] = Compressed(window, _most_picks(self.compressor))
                window = torch.empty(*window.shape[:3], 0, dtype=window.dtype, device=window.device)
            else:
                window = window.elements
            attention_mask = {**attention_mask, "sliding_attention": window} if is_table else window
        given = hidden_states, position_embeddings, position_ids, attention_mask
        return own(self, *given, *arguments, **keywords)

    return forward


def _most_picks(compressor: Any) -> int | None:
    indexer = getattr(compressor, "indexer", None)
    return None if indexer is None else indexer.index_topk


def with_picks_aside(own: Function, unmasked: Function) -> Function:
    """Wraps the `forward` of DeepSeek-V4's compressor. `unmasked` returns picks for a mask."""

    @functools.wraps(own)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if KEYWORD not in keywords or self.indexer is None:
            return own(self, *arguments, **keywords)
        keys, picks = unmasked(self, *arguments, **keywords)
        keywords[KEYWORD].picks = picks[:, None]
        return keys, picks.new_empty((*picks.shape[:2], 0), dtype=torch.bool)

    return forward


class Compressed:
    """The keys of a window, followed by compressed keys. One list of picks covers both."""

    def __init__(self, window: StructuredMask, most: int | None) -> None:
        self._window, self._most = window, most
        self.picks: Tensor | None = None  # among the compressed keys

    def mask(self, given: Tensor, query: Tensor, kv_len: int) -> StructuredMask:
        """`given` ends with the compressed keys' columns, unless `picks` stands for them."""
        batch, _, q_len, recent = self._window.shape
        picks, most = self.picks, self._most
        if picks is None:
            picks = columns_of(given[..., given.shape[3] - (kv_len - recent) :] == 0)
            if most is not None and most < picks.shape[3]:
                picks = picks.topk(most).values
        near = self._window.structure.listed(batch, q_len, recent, query.device)
        both = torch.cat((near, (picks + recent).where(picks >= 0, -1).int()), 3)
        return _standing(Structure(picks=TopK(both)), query, kv_len)


def _standing(structure: Structure, query: Tensor, kv_len: int) -> StructuredMask:
    shape = query.shape[0], 1, query.shape[2], kv_len
    return StructuredMask(structure, shape, query.dtype, query.device)
