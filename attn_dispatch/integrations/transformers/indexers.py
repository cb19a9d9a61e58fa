"""Padding-free batches for models that pick keys with an indexer, such as DeepSeek-V3.2.

Their indexer keeps to a document only when it is given `cu_seq_lens_q` and a batch of one.
That of DeepSeek-V4 and a few others never does, so there each document is given a row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from attn_dispatch.integrations.transformers.documents import KEYWORDS, Documents, packed

_NEEDS_OFFSETS = (
    "in this graph, the model's indexer cannot find documents by position_ids alone: "
    "pass cu_seq_lens_q, as DataCollatorWithFlattening(return_flash_attn_kwargs=True) does"
)
_NOT_IN_A_GRAPH = (
    "this model needs a row for each packed document, which a graph cannot give it: "
    "pad the batch, or compile the model's layers alone"
)


def call_in_one_row(
    run: Callable[..., Any], named: dict[str, Any], documents: Documents, use_cache: bool
) -> Any:
    real, mask = real_tokens(named, documents), named.get("attention_mask")
    if real is None:
        return run(**named)
    batch, length = real.shape
    if documents.offsets is None:
        restarts = documents.restarts(real)
        keeps_cache = cache_of(named) is not None or (use_cache and batch > 1)
        if not is_tracing(restarts):
            if not restarts.any():
                return run(**named)
            restarts = _with_padding_apart(restarts, real, named)
        elif mask is not None or keeps_cache or not is_compiling():
            # Joining the rows would spoil a batch that turns out not to be packed.
            torch._assert_async(~restarts.any(), _NEEDS_OFFSETS)
            return run(**named)
        x = packed(restarts)
        named = named | {"cu_seq_lens_q": x.cu_q, "cu_seq_lens_k": x.cu_k, "attention_mask": None}
        named = named | {"max_length_q": x.max_q, "max_length_k": x.max_k}
    return run(**named) if batch == 1 else _call_joined(run, named, batch, length)


def real_tokens(named: dict[str, Any], documents: Documents) -> Tensor | None:
    """(batch, length), and False at padding. None if the call cannot be a packed one."""
    tokens = named.get("input_ids")
    tokens = named.get("inputs_embeds") if tokens is None else tokens
    mask = named.get("attention_mask")
    is_prepared = mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2)
    if tokens is None or is_prepared or tokens.shape[1] <= 1:
        return None
    batch, length = tokens.shape[:2]
    if not documents.fit(batch, length):
        return None
    real: Tensor = tokens.new_ones((batch, length)) if mask is None else mask[:, -length:]
    return real.bool()


class Spread(NamedTuple):
    """A batch with a row for each document, filled up on the right. Both count through rows."""

    sources: Tensor  # (documents, longest): each one's token in the packed batch
    places: Tensor  # (batch, length): where each token has gone


def spread_of(named: dict[str, Any], documents: Documents, real: Tensor) -> Spread | None:
    """None if each row is one document already."""
    restarts = documents.restarts(real)
    if is_tracing(restarts):
        torch._assert_async(~restarts.any(), _NOT_IN_A_GRAPH)
        return None
    if not restarts.any():
        return None
    if cache_of(named) is not None:
        raise ValueError("this model's indexer takes packed documents only without a cache")
    numbers = pad(restarts[:, 1:], (1, 0), value=True).flatten().cumsum(0)
    tokens = real.flatten().nonzero()[:, 0]
    lengths = numbers[tokens].unique_consecutive(return_counts=True)[1][:, None]
    steps = torch.arange(int(lengths.max()), device=real.device)
    # The filling repeats the document's last token, so that nothing of another is in its row.
    sources = tokens[lengths.cumsum(0) - lengths + steps.minimum(lengths - 1)]
    places = (steps < lengths).flatten().nonzero()[:, 0]
    return Spread(sources, torch.zeros_like(numbers).index_copy(0, tokens, places).view(real.shape))


def call_in_rows(run: Callable[..., Any], named: dict[str, Any], spread: Spread) -> Any:
    sources, places = spread
    batch, length = places.shape

    def moved(name: str, x: Any) -> Any:
        if name == "position_ids" and x is not None:
            return x.expand(*x.shape[:-2], batch, length).flatten(-2)[..., sources.to(x.device)]
        is_by_token = isinstance(x, Tensor) and x.shape[:2] == (batch, length)
        return x.flatten(0, 1)[sources.to(x.device)] if is_by_token else x

    def returned(x: Any, is_flat: bool) -> Any:
        if not isinstance(x, Tensor):
            return x and tuple(returned(layer, is_flat) for layer in x)
        index = places.to(x.device)
        return x[index.flatten()] if is_flat else x.flatten(0, 1)[index]

    rows = {name: moved(name, x) for name, x in named.items() if name not in KEYWORDS}
    # Causality hides the filling. Kolibri's indexer would take masked tokens to be on the left.
    rows["attention_mask"] = torch.ones_like(sources)
    output = run(**rows | {"use_cache": False, "return_dict": True})
    for name in ("last_hidden_state", "hidden_states", "router_logits"):
        if name in output:
            output[name] = returned(output[name], name == "router_logits")
    return output.to_tuple() if named.get("return_dict") is False else output


def _call_joined(run: Callable[..., Any], named: dict[str, Any], batch: int, length: int) -> Any:
    joined = {name: _joined(name, x, batch, length) for name, x in named.items()}
    output = run(**joined | {"use_cache": False, "return_dict": True})
    for name in ("last_hidden_state", "hidden_states", "attentions"):
        if name in output:
            output[name] = _rows(output[name], batch, name == "attentions")
    return output.to_tuple() if named.get("return_dict") is False else output


def cache_of(named: dict[str, Any]) -> Any:
    return named.get("cache") if named.get("past_key_values") is None else named["past_key_values"]


def _with_padding_apart(restarts: Tensor, real: Tensor, named: dict[str, Any]) -> Tensor:
    """The indexer reads no mask beside offsets, so each run of padding becomes a document."""
    cache = cache_of(named)
    if cache is not None and (len(real) > 1 or cache.get_seq_length() > 0):
        raise ValueError("this model's indexer takes packed documents only without a cache")
    edges = pad(real[:, 1:] != real[:, :-1], (1, 0))
    if (edges & real & ~restarts & (real.cumsum(1) > 1)).any():
        raise ValueError("this model's indexer takes no padding inside a packed document")
    return restarts | edges


def _joined(name: str, x: Any, batch: int, length: int) -> Any:
    if not isinstance(x, Tensor):
        return x
    if name == "position_ids":
        return x.expand(*x.shape[:-2], batch, length).flatten(-2).unsqueeze(-2)
    return x.flatten(0, 1)[None] if x.shape[:2] == (batch, length) else x


def _rows(x: Any, batch: int, is_weights: bool) -> Any:
    if not isinstance(x, Tensor):
        return x and tuple(_rows(layer, batch, is_weights) for layer in x)
    if is_weights:
        blocks = x[0].unflatten(2, (batch, -1)).unflatten(1, (batch, -1))
        return blocks.diagonal(dim1=1, dim2=3).movedim(-1, 0)
    return x[0].unflatten(0, (batch, -1))
