"""`attn_implementation="attn_dispatch"` for Hugging Face transformers.

Dynamo traces the attention function, so it keeps to plain Python.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import assume_constant_result
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from attn_dispatch.api import attention
from attn_dispatch.contract.registry import REFERENCE
from attn_dispatch.integrations.transformers.batching import hook_batching
from attn_dispatch.integrations.transformers.calls import NAME, collects_weights, watch_calls
from attn_dispatch.integrations.transformers.gated import KEYWORD
from attn_dispatch.integrations.transformers.masks import build_mask
from attn_dispatch.integrations.transformers.paged import attend_in_step, take_step
from attn_dispatch.integrations.transformers.sources import watch_sources
from attn_dispatch.integrations.transformers.structured_mask import Structure, StructuredMask
from attn_dispatch.merge import merge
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
    watch_sources()


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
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
    """
    step = take_step(others)
    if isinstance(attention_mask, Tensor):  # MiniMax-M3 has then put its picks in the mask
        others.pop("block_indices", None)
    for name in others:
        if name not in _harmless and others[name] is not None:
            raise TypeError(
                f"{type(module).__name__} passed its attention the keyword {name!r}, which "
                f"attn_dispatch does not know. Use attn_implementation='eager'; or, if it does "
                f"not change the attention's result, call register(ignore=[{name!r}])"
            )
    if step is not None:
        dense = {"sinks": sinks, "indices": indices, "position_bias": position_bias}
        scoring = {"dropout_p": dropout, "scale": scaling, "softcap": softcap, "sinks": s_aux}
        return attend_in_step(step, module, (query, key, value), dense, scoring), None
    batch, _, q_len, _ = query.shape
    kv_len, bias = key.shape[2], position_bias

    # As in eager attention, a mask has the last word on causality and the window.
    has_documents, keyless = False, None
    if isinstance(attention_mask, StructuredMask):
        structure = attention_mask.structure
        fits = attention_mask.shape[2:] == (q_len, kv_len)
        if fits:
            has_documents, keyless = attention_mask.has_documents, attention_mask.keyless
        if attention_mask.elements is not None or not fits:
            # A mask alone would let NaN through from one document to the next.
            apart = structure.seqlens if fits and isinstance(structure.seqlens, Packed) else None
            structure, bias = Structure(seqlens=apart), _sum(bias, attention_mask.additive())
    elif attention_mask is None:
        structure = _without_mask(module, is_causal, sliding_window)
    elif attention_mask.dtype == torch.bool:
        structure = Structure(allowed=attention_mask)
    elif attention_mask.is_floating_point():
        structure, bias = Structure(), _sum(bias, attention_mask)
    else:
        got = attention_mask.dtype
        raise TypeError(f"a prepared attention_mask must be bool or float, got {got}")
    if cu_seq_lens_q is not None and not has_documents:
        cu_k = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
        longest = int(max_length_q or batch * q_len), int(max_length_k or batch * kv_len)
        structure = _with_sequences(structure, Packed(cu_seq_lens_q, cu_k, *longest), query, key)
    if indices is not None:
        structure = _with_selection(structure, indices, kv_len)

    tensors, weights = _Tensors(query, key, value, bias, sinks), None
    options = {"dropout_p": dropout, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    if output_attentions or collects_weights():
        visible = structure.visible(batch, q_len, kv_len, query.device)
        output, weights = _with_weights(tensors, visible, options)
    else:
        output = _attend(tensors, structure, options)
    if keyless is not None and s_aux is None and sinks is None:
        evenly = _attend_evenly(query, key, value, scaling).transpose(1, 2)
        output = torch.where(keyless[:, :, None, None], evenly.to(output.dtype), output)
    return output.contiguous(), weights


class _Tensors(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None  # of each query


def _attend(tensors: _Tensors, structure: Structure, options: dict[str, Any]) -> Tensor:
    """Returns (batch, length, heads, dim). `Packed` takes a batch of one, so rows are joined."""
    query, key, value, bias, sinks = tensors
    causal, window, align, seqlens, allowed = structure
    batch, _, q_len, _ = query.shape
    if batch > 1 and isinstance(seqlens, Packed):
        if bias is not None or (allowed is not None and allowed.shape[1:3] != (1, 1)):
            return _attend_by_row(tensors, structure, options)
        query, key, value = _joined(query), _joined(key), _joined(value)
        sinks = None if sinks is None else _joined(sinks)
        allowed = (
            None if allowed is None else allowed.expand(batch, -1, -1, -1).reshape(1, 1, 1, -1)
        )
    output = attention(
        query, key, value, allowed if bias is None else (allowed, bias), is_causal=causal,
        enable_gqa=True, align=align, window=window, seqlens=seqlens,
        return_lse=sinks is not None, **options,
    )  # fmt: skip
    if sinks is not None:
        output, _ = _with_sinks(output[0], output[1], sinks)
    rows: Tensor = output.transpose(1, 2).contiguous()
    return rows if rows.shape[0] == batch else rows.view(batch, q_len, *rows.shape[2:])


def _attend_by_row(tensors: _Tensors, structure: Structure, options: dict[str, Any]) -> Tensor:
    """Joined, a dense mask would grow with the square of the batch."""
    causal, window, align, seqlens, allowed = structure
    assert isinstance(seqlens, Packed)
    query, key, value, bias, sinks = tensors
    q_len, kv_len, outputs = query.shape[2], key.shape[2], []
    for row in range(query.shape[0]):
        # The other rows' sequences become empty.
        cu_q = cu_k = (seqlens.cu_q - row * q_len).clamp(0, q_len)
        if seqlens.cu_k is not seqlens.cu_q:
            cu_k = (seqlens.cu_k - row * kv_len).clamp(0, kv_len)
        own = Packed(cu_q, cu_k, seqlens.max_q, seqlens.max_k)
        part = Structure(causal, window, align, own, _row(allowed, row))
        q, k, v = query[row : row + 1], key[row : row + 1], value[row : row + 1]
        outputs.append(_attend(_Tensors(q, k, v, _row(bias, row), _row(sinks, row)), part, options))
    return torch.cat(outputs)


def _row(x: Tensor | None, row: int) -> Tensor | None:
    return x if x is None or x.ndim < 4 or x.shape[0] == 1 else x[row : row + 1]


def _attend_evenly(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Eager attention for a query with no key. Its mask swamps the scores, so it averages all the
    values; yet the scores get gradients, those of a softmax at zero."""
    group = query.shape[1] // key.shape[1]
    mean = value.mean(2, keepdim=True)
    output = mean.repeat_interleave(group, 1)
    if query.requires_grad or key.requires_grad:
        scale = query.shape[3] ** -0.5 if scale is None else scale
        slope = key.mT @ ((value - mean).detach() / key.shape[2])
        change = query @ slope.repeat_interleave(group, 1) * scale
        output = output + (change - change.detach())
    return output


def _sum(bias: Tensor | None, mask: Tensor) -> Tensor:
    return mask if bias is None else bias + mask


def _joined(x: Tensor) -> Tensor:
    """The batch's entries end to end."""
    return x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]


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


def _with_sequences(structure: Structure, packed: Packed, query: Tensor, key: Tensor) -> Structure:
    """Apply the boundaries of a padding-free batch, which a collator has passed as keywords."""
    causal, window, _, seqlens, allowed = structure
    if query.shape[2] != key.shape[2]:
        if seqlens is not None or (structure.align == "top_left" and (causal or window)):
            raise ValueError("cu_seq_lens_q cannot be combined with a static cache")
    elif causal:  # self-attention, which more kernels serve when they can see that it is
        packed = Packed(packed.cu_q, packed.cu_q, packed.max_q, packed.max_q)
    return Structure(causal, window, "bottom_right", packed, allowed)


def _with_selection(structure: Structure, indices: Tensor, kv_len: int) -> Structure:
    """Keep the keys that an indexer chose. Only some releases put them in the mask as well."""
    indices = indices[:, None] if indices.ndim == 3 else indices
    # A slot that names no key goes to a spare column.
    columns = indices.long().where((indices >= 0) & (indices < kv_len), kv_len)
    nothing = indices.new_zeros((*indices.shape[:3], kv_len + 1), dtype=torch.bool)
    chosen = nothing.scatter(3, columns, True)[..., :kv_len]
    return structure.restricted(chosen.contiguous())


def _with_sinks(output: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A query's sink is one more part of its softmax, whose output is zero."""
    return merge((output, torch.zeros_like(output)), (lse, sinks[..., 0].to(lse.dtype)))


def _with_weights(
    tensors: _Tensors, visible: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The output and the weights, which are the scores over the reference's denominator."""
    query, key, value, bias, sinks = tensors
    dropout, scale, softcap = options["dropout_p"], options["scale"], options["softcap"]
    wide = torch.promote_types(query.dtype, torch.float32)
    dtype, group = value.dtype, query.shape[1] // key.shape[1]
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    with torch.autocast(query.device.type, enabled=False):
        output, lse = attention(
            query, key, value, (visible, bias), scale=scale, enable_gqa=True, softcap=softcap,
            sinks=options["sinks"], return_lse=True, backend=REFERENCE,
        )  # fmt: skip
        if sinks is not None:
            output, lse = _with_sinks(output, lse, sinks)
        scores = query @ key.repeat_interleave(group, 1).mT * scale
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        scores = _sum(bias, scores).where(visible, -torch.inf)
        weights = (scores - lse.where(lse != -torch.inf, 0)[..., None]).exp()
        if dropout:
            weights = torch.nn.functional.dropout(weights, dropout)
            output = weights @ value.repeat_interleave(group, 1)
    return output.to(dtype).transpose(1, 2).contiguous(), weights.to(dtype)
