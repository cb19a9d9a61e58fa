"""`attn_implementation="attn_dispatch"` for Hugging Face transformers.

Dynamo traces the attention function, so it keeps to plain Python.
"""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    GenerationMixin,
    PreTrainedModel,
)

from attn_dispatch.contract import registry
from attn_dispatch.dispatch import hurry
from attn_dispatch.integrations.transformers import picks
from attn_dispatch.integrations.transformers.attending import (
    Tensors,
    attend_evenly,
    attend_to,
    attend_with_weights,
    summed,
)
from attn_dispatch.integrations.transformers.batching import hook_batching
from attn_dispatch.integrations.transformers.calls import NAME, collects_weights, watch_calls
from attn_dispatch.integrations.transformers.fp8 import as_cached, hook_fp8_cache
from attn_dispatch.integrations.transformers.gated import KEYWORD
from attn_dispatch.integrations.transformers.latent import latents_of
from attn_dispatch.integrations.transformers.masks import build_mask
from attn_dispatch.integrations.transformers.paged import attend_in_step, take_step
from attn_dispatch.integrations.transformers.sources import watch_sources
from attn_dispatch.integrations.transformers.stand_in import StandIn, real
from attn_dispatch.integrations.transformers.structure import Structure
from attn_dispatch.integrations.transformers.structured_mask import StructuredMask
from attn_dispatch.options.seqlens import Packed

__all__ = ["register"]

# Models hand their attention function every keyword that they were given. These leave it alone.
_harmless = {
    KEYWORD,
    "cache_position",
    "deterministic",
    "encoder_attention_mask",
    "encoder_hidden_states",
    "grid_thw",
    "image_sizes",
    "input_ids",
    "interpolate_pos_encoding",
    "labels",
    "logits_to_keep",
    "mm_token_type_ids",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "seq_idx",
    "shift_labels",
    "token_type_ids",
    "use_cache",
    # A CTC model's `generate` is one forward pass, which is given the options for decoding.
    *("do_sample", "max_length", "max_new_tokens", "num_beams", "output_logits", "output_scores"),
}


def register(*, ignore: Iterable[str] = ()) -> None:
    """Make `attn_implementation="attn_dispatch"` available to transformers' models.

    Args:
        ignore: Keywords that reach the attention function and do not change what it computes.
            Any other keyword that it does not know raises a `TypeError`.
    """
    _harmless.update([ignore] if isinstance(ignore, str) else ignore)
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, build_mask)
    watch_calls()
    hook_batching()
    hook_fp8_cache()
    watch_sources()
    hurry.callers.add(inspect.unwrap(GenerationMixin.generate).__code__)
    registry.backends()  # imported now, and not in the first `generate`


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | StandIn,
    value: Tensor | StandIn,
    attention_mask: StructuredMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """transformers' attention interface: takes (batch, heads, length, dim), and returns
    (batch, length, heads, dim) and the weights.

    `s_aux` is a sink for each head, and `sinks` one for each query: (batch, heads, length, 1).
    `indices` lists the keys that each query may see: (batch, [heads,] length, count).
    `block_indices` lists blocks, of the size that the module's indexer has.
    """
    step, aside = take_step(others), others.pop(picks.KEYWORD, None)
    for name in others:
        if name not in _harmless and others[name] is not None:
            raise TypeError(
                f"{type(module).__name__} passed its attention the keyword {name!r}, which "
                f"attn_dispatch does not know. Use attn_implementation='eager'; or, if it does "
                f"not change the attention's result, call register(ignore=[{name!r}])"
            )
    scale = query.shape[3] ** -0.5 if scaling is None else scaling  # whatever the query absorbs
    options = {"dropout_p": dropout, "scale": scale, "softcap": softcap, "sinks": s_aux}
    if step is not None:
        dense = {"sinks": sinks, "indices": indices, "position_bias": position_bias}
        dense["block_indices"] = block_indices
        return attend_in_step(step, module, (query, key, value), dense, options), None
    batch, _, q_len, _ = query.shape
    kv_len, bias = key.shape[2], position_bias
    if aside is not None:
        attention_mask = aside.mask(attention_mask, query, kv_len)
    chosen = picks.chosen(module, attention_mask, indices, block_indices)

    # As in eager attention, a mask has the last word on causality and the window.
    has_documents, keyless = False, None
    if isinstance(attention_mask, StructuredMask):
        structure = attention_mask.structure
        is_by_row = structure.overlay is not None or structure.seqlens is not None
        is_shared = is_by_row and attention_mask.shape[0] != batch  # only its elements broadcast
        fits = attention_mask.shape[2:] == (q_len, kv_len) and not is_shared
        if fits:
            has_documents, keyless = attention_mask.has_documents, attention_mask.keyless
        # In 5.17 an indexer reads the mask's elements, and leaves them as they are.
        is_read = indices is not None and type(module).__module__.startswith("transformers.models.")
        if (attention_mask.elements is not None and not is_read) or not fits:
            # A mask alone would let NaN through from one document to the next.
            apart = structure.seqlens if fits and isinstance(structure.seqlens, Packed) else None
            structure, bias = Structure(seqlens=apart), summed(bias, attention_mask.tensor())
    elif attention_mask is None:
        structure = _without_mask(module, is_causal, sliding_window)
    elif attention_mask.dtype == torch.bool:
        structure = Structure(allowed=attention_mask)
    elif attention_mask.is_floating_point():
        structure, bias = Structure(), summed(bias, attention_mask)
    else:
        got = attention_mask.dtype
        raise TypeError(f"a prepared attention_mask must be bool or float, got {got}")
    if cu_seq_lens_q is not None and not has_documents:
        cu_k = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
        longest = int(max_length_q or batch * q_len), int(max_length_k or batch * kv_len)
        packed = Packed(cu_seq_lens_q, cu_k, *longest)
        structure = _with_sequences(structure, packed, q_len, kv_len)
    if chosen is not None:
        structure = structure.picking(chosen)
    keyless = None if keyless is None else keyless[:, None]
    if block_indices is not None and aside is None and structure.allowed is not None:
        # In 5.17 MiniMax-M3 may pick nothing but padding, even for a real token.
        keyless = (structure.listed(batch, q_len, kv_len, query.device) < 0).all(3)

    if output_attentions or collects_weights():
        tensors = Tensors(query, real(key), real(value), bias, sinks)
        output, weights = attend_with_weights(tensors, structure, options)
    else:
        output = _attend_as_cached(query, key, value, bias, sinks, structure, options)
        weights = None
    if keyless is not None and s_aux is None and sinks is None:
        evenly = attend_evenly(query, real(key), real(value), scale).transpose(1, 2)
        keyless = keyless.repeat_interleave(query.shape[1] // keyless.shape[1], 1)
        output = torch.where(keyless.mT[..., None], evenly.to(output.dtype), output)
    return output.contiguous(), weights


def _attend_as_cached(
    query: Tensor,
    key: Tensor | StandIn,
    value: Tensor | StandIn,
    bias: Tensor | None,
    sinks: Tensor | None,
    structure: Structure,
    options: dict[str, Any],
) -> Tensor:
    """Reads latents and 8 bits as they are."""
    latents, q_len, kv_len = latents_of(query, key, value), query.shape[2], key.shape[2]
    seen = structure.seqlens.max_k if isinstance(structure.seqlens, Packed) else kv_len
    # A picked latent is gathered once for all the heads, and that outweighs its width.
    if latents is None or (structure.picks is None and not latents.is_cheaper(q_len, kv_len, seen)):
        tensors = Tensors(query, as_cached(key), as_cached(value), bias, sinks)
        return attend_to(tensors, structure, options)
    tensors = Tensors(*latents.absorb(query), bias, sinks)
    return latents.project(attend_to(tensors, structure, options))


def _without_mask(
    module: torch.nn.Module, is_causal: bool | None, sliding_window: int | tuple[int, int] | None
) -> Structure:
    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    # An encoder that wants its window builds a mask. Without one, eager attention sees every key.
    if not causal or _is_eager_only(type(module).__module__):
        return Structure()
    if isinstance(sliding_window, int):  # it counts the query's own token
        sliding_window = (sliding_window - 1, sliding_window - 1)
    return Structure(causal, sliding_window, "bottom_right")


@assume_constant_result  # type: ignore[untyped-decorator]
def _is_eager_only(source: str) -> bool:
    """Eager attention never reads `is_causal`, so a model with no other kind may have it wrong."""
    classes = (x for x in vars(sys.modules[source]).values() if isinstance(x, type))
    models = [x for x in classes if issubclass(x, PreTrainedModel) and x.__module__ == source]
    return bool(models) and not any(x._supports_sdpa or x._supports_flash_attn for x in models)


def _with_sequences(structure: Structure, packed: Packed, q_len: int, kv_len: int) -> Structure:
    """Apply the boundaries of a padding-free batch, which a collator has passed as keywords."""
    causal, window, _, seqlens = structure[:4]
    if q_len != kv_len:
        if seqlens is not None or (structure.align == "top_left" and (causal or window)):
            raise ValueError("cu_seq_lens_q cannot be combined with a static cache")
    elif causal:  # self-attention, which more kernels serve when they can see that it is
        packed = Packed(packed.cu_q, packed.cu_q, packed.max_q, packed.max_q)
    return structure.but(align="bottom_right", seqlens=packed)
