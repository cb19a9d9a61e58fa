"""Builds the `Call` that describes arranged tensors and checked options."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from attn_dispatch import torch_private
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call, Feature, GatedSpec, LinearSpec, Window, operand
from attn_dispatch.contract.strides import is_aligned
from attn_dispatch.frontend.arguments import GatedOptions, LinearOptions, Options
from attn_dispatch.options.seqlens import KVLengths, Packed, SeqLens

Wanted = tuple[str, ...]  # the operands whose gradients may be asked for

# Each new length pays for its `Call`, and filling a dict is far quicker than the constructor.
_DEFAULTS: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(Call)}


def wanted_gradients(x: Inputs) -> Wanted:
    if not torch.is_grad_enabled():
        return ()
    return tuple([name for name, tensor in x.operands().items() if tensor.requires_grad])


def describe(x: Inputs, options: Options, wanted: Wanted, device: str) -> Call:
    query, key, value = x.qkv
    call = _DEFAULTS.copy()
    call["device"], call["dtype"] = device, query.dtype
    call["batch"], call["heads"], call["q_len"], call["head_dim"] = query.shape
    _, call["kv_heads"], call["kv_len"], _ = key.shape
    call["value_dim"] = value.shape[3]
    call["strides"] = query.stride(), key.stride(), value.stride()
    call["aligned"] = is_aligned(query) and is_aligned(key) and is_aligned(value)
    call["dropout_p"], call["softcap"] = options.dropout_p, options.softcap
    call["mask_mod"], call["score_mod"] = options.mask_mod, options.score_mod
    call["return_lse"] = options.return_lse
    call["deterministic"] = torch_private.deterministic()
    call["allow_tf32"] = query.dtype is torch.float32 and torch_private.allows_tf32()
    call["transformed"] = torch_private.transformed()
    if x.seqlens is None:
        call["square"] = call["q_len"] == call["kv_len"]
    else:
        call |= _lengths(x, x.seqlens)
    if x.sparse is not None:
        call["block"], call["density"] = x.sparse.block, x.sparse.assumed_density
        call["layout_on_gpu"] = x.sparse.is_on_gpu
    if others := x.optional():
        call |= _optional(x, others)
    call["is_causal"], call["window"], call["align"] = _band(x, options, call)
    scale, linear = options.scale, options.linear
    if isinstance(linear, LinearOptions):
        call["linear"] = LinearSpec(*linear[:3], x.state is not None, linear.return_state)
    else:
        call["scale"] = max(call["head_dim"], 1) ** -0.5 if scale is None else abs(scale) or 1.0
        call["gated"] = None if linear is None else _gated(x, linear)
    if wanted:
        grads = {operand(name).grad for name in wanted} - {None, Feature.BACKWARD}
        call["training"], call["gradients"] = True, frozenset(grads)
        if Feature.CAPTURED_GRAD in grads:
            call["frozen"] = tuple(
                x for x in others if x.startswith("captured") and x not in wanted
            )
    return Call.of(call)


def _optional(x: Inputs, others: flat.Named) -> dict[str, Any]:
    """The fields for the operands beside query, key and value."""
    fields: dict[str, Any] = {}
    if (mask := others.pop("mask", None)) is not None:
        fields["mask_shape"] = tuple(mask.shape)
    if (bias := others.pop("bias", None)) is not None:
        fields["bias_shape"], fields["bias_dtype"] = tuple(bias.shape), bias.dtype
    if "picks" in others:
        fields["picks"], fields["pick_block"] = others["picks"].shape[3:]
    if "key_scale" in others:
        fields["key_dtype"] = x.key.dtype
    if "value_scale" in others:
        fields["value_dtype"] = x.value.dtype
    if others:
        fields["operands"] = tuple(_specs(others))
    return fields


def _gated(x: Inputs, options: GatedOptions) -> GatedSpec:
    decay, dtypes = x.extras.get("decay"), {name: t.dtype for name, t in x.extras.items()}
    return GatedSpec(
        decay=None if decay is None else "head" if decay.shape[3] == 1 else "feature",
        decay_dtype=dtypes.get("decay"),
        beta_dtype=dtypes.get("beta"),
        state_dtype=dtypes.get("state"),
        group=x.value.shape[1] // x.key.shape[1] if x.key.shape[1] else 1,
        **options._asdict(),
    )


def _specs(operands: flat.Named) -> Iterator[tuple[str, tuple[str | int, ...]]]:
    for name, tensor in operands.items():
        row = operand(name)
        dims: Sequence[str | int] = row.order() or tuple(tensor.shape)
        sizes = zip(dims, tensor.shape, strict=True)
        spread = ("heads",) if row.contiguous else ()
        yield (
            name,
            tuple(1 if n == 1 and row.broadcasts and d not in spread else d for d, n in sizes),
        )


def _lengths(x: Inputs, seqlens: SeqLens) -> dict[str, Any]:
    q_len, kv_len = x.query.shape[2], x.key.shape[2]
    if isinstance(seqlens, KVLengths):
        own: dict[str, Any] = {"seqlens": "kv_lengths", "has_starts": seqlens.starts is not None}
        sequences, max_q, max_k = x.query.shape[0], q_len, kv_len
    elif isinstance(seqlens, Packed):
        own = {"seqlens": "packed", "packed_queries": True, "square": seqlens.cu_q is seqlens.cu_k}
        sequences, max_q, max_k = seqlens.cu_q.shape[0] - 1, seqlens.max_q, seqlens.max_k
    else:
        packed = seqlens.cu_q is not None
        own = {"seqlens": "paged", "packed_queries": packed, "page_size": kv_len}
        sequences, width = seqlens.block_table.shape
        kv_len = max_k = kv_len * width if x.key.shape[0] else 0
        max_q = seqlens.max_q or 0 if packed else q_len
    own["max_q"] = min(int(max_q), q_len) if sequences else 0
    return {"kv_len": kv_len, "sequences": sequences, "max_k": min(int(max_k), kv_len), **own}


def _band(x: Inputs, options: Options, call: dict[str, Any]) -> tuple[bool, Window | None, str]:
    """Causality, window and alignment, less whatever hides no key."""
    left, right = options.window or (None, None)
    right = 0 if options.is_causal else right
    from_the_end = options.align == "bottom_right" and not isinstance(options.linear, GatedOptions)
    if options.linear is None:
        queries = call["max_q" if call["seqlens"] else "q_len"]
        keys = call["max_k" if call["seqlens"] else "kv_len"]
        behind, ahead = (keys, queries) if from_the_end else (queries, keys)
        left = None if left is None or left >= behind - 1 else left
        right = None if right is None or right >= ahead - 1 else right
    positional = left is not None or right is not None or x.alibi_slopes is not None
    positional = positional or bool(options.mask_mod or options.score_mod)
    matters = from_the_end and positional and not call["square"]
    window = None if left is None and not right else (left, right)
    return right == 0, window, "bottom_right" if matters else "top_left"
