"""Builds the `Call` that describes arranged tensors and checked options."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from attn_dispatch import torch_private
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call, Feature, GatedSpec, LinearSpec, operand
from attn_dispatch.contract.strides import is_aligned
from attn_dispatch.frontend.arguments import GatedOptions, LinearOptions, Options
from attn_dispatch.options.seqlens import KVLengths, Packed

Wanted = tuple[str, ...]  # the operands whose gradients may be asked for


def wanted_gradients(x: Inputs) -> Wanted:
    if not torch.is_grad_enabled():
        return ()
    return tuple(name for name, tensor in x.operands().items() if tensor.requires_grad)


def describe(x: Inputs, options: Options, wanted: Wanted, device: str) -> Call:
    batch, heads, q_len, head_dim = x.query.shape
    lengths = _lengths(x)
    linear = options.linear if isinstance(options.linear, LinearOptions) else None
    picks, pick_block = x.extras["picks"].shape[3:] if "picks" in x.extras else (0, 0)
    scale = max(head_dim, 1) ** -0.5 if options.scale is None else abs(options.scale) or 1.0
    return Call(
        device=device,
        dtype=x.query.dtype,
        batch=batch,
        heads=heads,
        kv_heads=x.key.shape[1],
        q_len=q_len,
        head_dim=head_dim,
        value_dim=x.value.shape[3],
        scale=1.0 if linear else scale,
        dropout_p=options.dropout_p,
        softcap=options.softcap,
        mask_mod=options.mask_mod,
        score_mod=options.score_mod,
        mask_shape=None if x.mask is None else tuple(x.mask.shape),
        bias_shape=None if x.bias is None else tuple(x.bias.shape),
        bias_dtype=None if x.bias is None else x.bias.dtype,
        block=None if x.sparse is None else x.sparse.block,
        density=1.0 if x.sparse is None else x.sparse.assumed_density,
        layout_on_gpu=x.sparse is not None and x.sparse.is_on_gpu,
        picks=picks,
        pick_block=pick_block,
        key_dtype=x.key.dtype if "key_scale" in x.extras else None,
        value_dtype=x.value.dtype if "value_scale" in x.extras else None,
        operands=tuple(_specs(x)),
        linear=linear and LinearSpec(*linear[:3], x.state is not None, linear.return_state),
        gated=_gated(x, options.linear) if isinstance(options.linear, GatedOptions) else None,
        return_lse=options.return_lse,
        training=bool(wanted),
        gradients=frozenset(filter(None, (operand(name).grad for name in wanted)))
        - {Feature.BACKWARD},
        deterministic=torch_private.deterministic(),
        allow_tf32=x.query.dtype == torch.float32 and torch_private.allows_tf32(),
        transformed=torch_private.transformed(),
        aligned=is_aligned(x.query) and is_aligned(x.key) and is_aligned(x.value),
        strides=(x.query.stride(), x.key.stride(), x.value.stride()),
        **lengths,
        **_band(x, options, lengths),
    )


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


def _specs(x: Inputs) -> Iterator[tuple[str, tuple[str | int, ...]]]:
    for name, tensor in x._replace(mask=None, bias=None).optional().items():
        row = operand(name)
        dims: Sequence[str | int] = row.order() or tuple(tensor.shape)
        sizes = zip(dims, tensor.shape, strict=True)
        spread = ("heads",) if row.contiguous else ()
        yield (
            name,
            tuple(1 if n == 1 and row.broadcasts and d not in spread else d for d, n in sizes),
        )


def _lengths(x: Inputs) -> dict[str, Any]:
    seqlens, q_len, kv_len = x.seqlens, x.query.shape[2], x.key.shape[2]
    if seqlens is None:
        return {"kv_len": kv_len, "square": q_len == kv_len}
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


def _band(x: Inputs, options: Options, lengths: dict[str, Any]) -> dict[str, Any]:
    """Causality, window and alignment, less whatever hides no key."""
    left, right = options.window or (None, None)
    right = 0 if options.is_causal else right
    from_the_end = options.align == "bottom_right" and not isinstance(options.linear, GatedOptions)
    if options.linear is None:
        queries = lengths.get("max_q", x.query.shape[2])
        keys = lengths.get("max_k", lengths["kv_len"])
        behind, ahead = (keys, queries) if from_the_end else (queries, keys)
        left = None if left is None or left >= behind - 1 else left
        right = None if right is None or right >= ahead - 1 else right
    positional = left is not None or right is not None or x.alibi_slopes is not None
    positional = positional or bool(options.mask_mod or options.score_mod)
    matters = from_the_end and positional and not lengths.get("square")
    return {
        "is_causal": right == 0,
        "window": None if left is None and not right else (left, right),
        "align": "bottom_right" if matters else "top_left",
    }
