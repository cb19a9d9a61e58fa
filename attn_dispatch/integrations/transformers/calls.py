"""Notes the documents of a padding-free batch as it enters a model, for its masks and layers.

Only the model's own call is sure to have the position ids: many models show them neither to
their masks nor to their attention. Dynamo traces this module, so it keeps to plain Python.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import assume_constant_result, is_compiling
from transformers import PreTrainedModel, QuantizedCache, masking_utils
from transformers.utils.output_capturing import _active_collector

from attn_dispatch.integrations.transformers.documents import KEYWORDS, Documents
from attn_dispatch.integrations.transformers.fp8 import call_on_fp8
from attn_dispatch.integrations.transformers.gated import call_with_cuts, hook_gated_layers
from attn_dispatch.integrations.transformers.indexers import (
    cache_of,
    call_in_one_row,
    call_in_rows,
    real_tokens,
    spread_of,
)

NAME = "attn_dispatch"
_CROSS_INPUTS = ("encoder_hidden_states", "encoder_outputs", "cross_attention_states")
_INDEX_BY_ROW = ("deepseek_v4", "kolibri1_1", "minimax_m3_vl")


class ModelCall(NamedTuple):
    documents: Documents
    config: object  # of the text
    attends_across: bool  # to another sequence, whose mask looks like an encoder's


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: ModelCall | None = None


_running = _Running()
_find_packed = masking_utils.find_packed_sequence_indices


def watch_calls() -> None:
    """Models with any other attention run as before."""
    PreTrainedModel.__call__ = _call  # type: ignore[method-assign]
    masking_utils.find_packed_sequence_indices = _leave_packing_to_us


def documents_for(config: object, batch: int, length: int, is_causal: bool) -> Documents | None:
    """Those of the running model, if the mask being built is for its self-attention."""
    call = _running.call
    if call is None or length <= 1 or not call.documents.fit(batch, length):
        return None
    is_own = is_causal or (_text(config) is call.config and not call.attends_across)
    return call.documents if is_own or call.documents.splits_at_gaps else None


def collects_weights() -> bool:
    """Some models, GPT-2 among them, keep `output_attentions` from their layers."""
    if is_compiling() and not _active_collector.compiling:
        return False
    wanted = _active_collector.get()
    return bool(wanted) and any(name.endswith("attentions") for name in wanted)


def _call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
    run: Callable[..., Any] = super(PreTrainedModel, self).__call__
    outer, config = _running.call, _text(getattr(self, "config", None))
    call = None
    if getattr(config, "_attn_implementation", None) == NAME:
        if outer is not None and outer.config is not config and not _takes_text(type(self)):
            # A tower is handed all of its model's keywords, but these describe the text.
            keywords = _without_documents(keywords)
        names = _parameters(type(self)) if arguments else ()
        named = {**dict(zip(names, arguments, strict=False)), **keywords}
        call = _noted(config, named)
        is_stack = hasattr(self, "layers")
        is_gated = is_stack and hook_gated_layers(type(self))
        if isinstance(cache_of(named), QuantizedCache):
            run = functools.partial(call_on_fp8, run)
        rearranged = functools.partial(_call_rearranged, run) if is_gated else run
        if call is not None and is_stack and _indexes_by_row(type(self)):
            real = real_tokens(named, call.documents)
            spread = None if real is None else spread_of(named, call.documents, real)
            if spread is not None:
                return _as(None, call_in_rows, rearranged, named, spread)
            if real is not None:  # each row is one document, and offsets would mislead the indexer
                call, keywords = None, _without_documents(keywords)
        elif call is not None and is_stack and _has_indexer(type(self)):
            return call_in_one_row(rearranged, named, call.documents, _uses_cache(config, named))
        if is_gated:
            is_untold = call is None and named.get("position_ids") is None
            if is_untold and outer is not None and outer.config is config:
                call = outer  # in 5.17 Mamba-2's head gives its stack no keywords
            documents = None if call is None else call.documents
            if documents is not None:  # the cuts are made before the masks, and must agree
                documents.splits_at_gaps = _has_no_mask_or_cache(self, named)
            run = functools.partial(call_with_cuts, run, named, documents)
    if call is None and outer is None:
        return run(*arguments, **keywords)
    return _as(call, run, *arguments, **keywords)


def _as(
    call: ModelCall | None, run: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    outer, _running.call = _running.call, call
    try:
        return run(*arguments, **keywords)
    finally:
        _running.call = outer


def _without_documents(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in keywords.items() if name not in KEYWORDS}


def _call_rearranged(run: Callable[..., Any], /, **named: Any) -> Any:
    """For gated layers beside an indexer, whose rows may have been joined."""
    call = _noted(None, named)
    return call_with_cuts(run, named, None if call is None else call.documents, **named)


def _takes_text(model: type[torch.nn.Module]) -> bool:
    names = _parameters(model)
    return "input_ids" in names or "inputs_embeds" in names


def _uses_cache(config: object, named: dict[str, Any]) -> bool:
    asked = named.get("use_cache")
    return bool(getattr(config, "use_cache", False) if asked is None else asked)


def _has_no_mask_or_cache(model: Any, named: dict[str, Any]) -> bool:
    is_checkpointed = model.training and getattr(model, "gradient_checkpointing", False)
    makes_cache = _uses_cache(model.config, named) and not is_checkpointed
    return named.get("attention_mask") is None and cache_of(named) is None and not makes_cache


def _noted(config: object, named: dict[str, Any]) -> ModelCall | None:
    documents = Documents(_text_positions(named.get("position_ids")), named)
    if documents.positions is None and documents.offsets is None and documents.numbers is None:
        return None
    return ModelCall(documents, config, any(named.get(x) is not None for x in _CROSS_INPUTS))


def _text_positions(ids: object) -> Tensor | None:
    """Multimodal rotary positions repeat within an image. Of four sets, the first is the text's."""
    if not isinstance(ids, Tensor):
        return None
    if ids.ndim == 3 and ids.shape[0] == 4:
        return ids[0]
    rows = ids[None] if ids.ndim == 1 else ids
    return rows if rows.ndim == 2 else None


def _text(config: object) -> object:
    text = getattr(config, "text_config", None)
    return config if text is None else text


def _leave_packing_to_us(position_ids: Tensor) -> Tensor | None:
    """transformers' own overlay cannot be read in a graph, and in 5.17 it misplaces chunks."""
    call = _running.call
    if call is None or call.attends_across or not call.documents.fit(*position_ids.shape[-2:]):
        return _find_packed(position_ids)
    call.documents.splits_at_gaps = True
    return None


@assume_constant_result  # type: ignore[untyped-decorator]
def _parameters(model: type[torch.nn.Module]) -> tuple[str, ...]:
    return tuple(inspect.signature(model.forward).parameters)[1:]


@assume_constant_result  # type: ignore[untyped-decorator]
def _indexes_by_row(model: type) -> bool:
    """Such a model groups its keys from the start of a row, whatever documents the row holds."""
    families = _INDEX_BY_ROW if _has_indexer(model) else (*_INDEX_BY_ROW, "glm5_next")  # in 5.17
    folders = tuple(f"transformers.models.{family}." for family in families)
    return any(base.__module__.startswith(folders) for base in model.__mro__)


@assume_constant_result  # type: ignore[untyped-decorator]
def _has_indexer(model: type) -> bool:
    """Such a model builds no mask through transformers' interface."""
    sources = (sys.modules.get(base.__module__) for base in model.__mro__)
    return any(hasattr(source, "create_compression_mask") for source in sources)
