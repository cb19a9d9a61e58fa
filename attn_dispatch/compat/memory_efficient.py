"""xformers' `memory_efficient_attention`."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.api import attention
from attn_dispatch.frontend.arguments import check_tensor
from attn_dispatch.options.seqlens import Packed, Paged

_TOP_LEFT = {"is_causal": True}
_BOTTOM_RIGHT = {"is_causal": True, "align": "bottom_right"}

# Masks are known by their class's name, so that xformers need not be imported, or installed.
_DENSE: dict[str, dict[str, Any]] = {
    "LowerTriangularMask": _TOP_LEFT,
    "LowerTriangularMaskWithTensorBias": _TOP_LEFT,
    "LowerTriangularFromBottomRightMask": _BOTTOM_RIGHT,
    "LowerTriangularFromBottomRightLocalAttentionMask": _BOTTOM_RIGHT,
    "LocalAttentionFromBottomRightMask": {"align": "bottom_right"},
}
_PACKED: dict[str, dict[str, Any]] = {
    "BlockDiagonalMask": {},
    "BlockDiagonalCausalMask": _TOP_LEFT,
    "BlockDiagonalCausalLocalAttentionMask": _TOP_LEFT,
    "BlockDiagonalCausalFromBottomRightMask": _BOTTOM_RIGHT,
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": _BOTTOM_RIGHT,
}
_CACHED: dict[str, dict[str, Any]] = {
    "BlockDiagonalPaddedKeysMask": {},
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": _BOTTOM_RIGHT,
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": _BOTTOM_RIGHT,
    "BlockDiagonalLocalAttentionPaddedKeysMask": {"align": "bottom_right"},
    "PagedBlockDiagonalPaddedKeysMask": {},
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask": _BOTTOM_RIGHT,
}
_MASKS = _DENSE | _PACKED | _CACHED


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention on (batch, length, [[groups,] heads,] dim).

    `attn_bias` is an additive tensor, or one of xformers' masks.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.ndim not in (3, 4, 5) or tensor.ndim != query.ndim:
            raise ValueError(
                "query, key and value must all be (batch, length, [[groups,] heads,] dim), "
                f"got {name} of shape {tuple(tensor.shape)}"
            )
    if op is not None and op != (None, None):
        raise NotImplementedError(f"op must be None, got {op!r}: choose with ad.use_backend")
    if output_dtype not in (None, query.dtype):
        raise NotImplementedError(f"output_dtype must be the query's dtype, got {output_dtype}")
    shape, rank = (*query.shape[:-1], value.shape[-1]), query.ndim
    if rank == 3:
        query, key, value = query[:, :, None], key[:, :, None], value[:, :, None]
    elif rank == 5:
        query, key, value = query.flatten(2, 3), _distinct_heads(key), _distinct_heads(value)

    options: dict[str, Any] = {}
    additive = attn_bias
    if attn_bias is not None and not isinstance(attn_bias, Tensor):
        kind = type(attn_bias).__name__
        if kind not in _MASKS:
            raise NotImplementedError(
                f"attn_bias must be a tensor or one of {', '.join(_MASKS)}; got {kind}"
            )
        options = {**_MASKS[kind], "window": _window(attn_bias)}
        additive = getattr(attn_bias, "_bias", None)
        if kind in _PACKED:
            options["seqlens"] = _packed(attn_bias, query, key)
        elif kind in _CACHED:
            options["seqlens"], page_size = _paged(attn_bias, query)
            key, value = (x.flatten(0, 1).unflatten(0, (-1, page_size)) for x in (key, value))
            query = query.flatten(0, 1)[None]
    mask = None if additive is None else _additive(additive, rank)
    output: Tensor = attention(
        query, key, value, mask, p, scale=scale, enable_gqa=rank == 5, layout="bshd", **options
    )
    return output.reshape(shape)


def _distinct_heads(x: Tensor) -> Tensor:
    """xformers spells a shared head as a dimension that is expanded."""
    return x[:, :, :, 0] if x.stride(3) == 0 else x.flatten(2, 3)


def _additive(bias: Tensor, rank: int) -> Tensor:
    if not bias.is_floating_point():
        raise TypeError(f"attn_bias is added to the scores, so must be float, got {bias.dtype}")
    if bias.ndim != rank:
        raise ValueError(f"attn_bias must be {rank}-D like query, got shape {tuple(bias.shape)}")
    return bias[:, None] if rank == 3 else bias.flatten(1, -3)


def _window(bias: Any) -> tuple[int, int] | None:
    if hasattr(bias, "window_left"):
        return bias.window_left, bias.window_right
    return (bias._window_size - 1, 0) if hasattr(bias, "_window_size") else None


def _packed(bias: Any, query: Tensor, key: Tensor) -> Packed:
    queries, keys = bias.q_seqinfo, bias.k_seqinfo
    totals = (queries.seqstart_py[-1], keys.seqstart_py[-1])
    if totals != (query.shape[1], key.shape[1]):
        raise ValueError(
            f"attn_bias describes {totals[0]} queries and {totals[1]} keys, "
            f"got {query.shape[1]} and {key.shape[1]}"
        )
    cu_q = queries.seqstart.to(query.device)
    # One tensor for both sides tells the dispatcher that alignment does not matter.
    cu_k = cu_q if keys.seqstart_py == queries.seqstart_py else keys.seqstart.to(query.device)
    return Packed(cu_q, cu_k, queries.max_seqlen, keys.max_seqlen)


def _paged(bias: Any, query: Tensor) -> tuple[Paged, int]:
    """The layout and its page size. A padded cache has one page a sequence."""
    queries, keys, device = bias.q_seqinfo, bias.k_seqinfo, query.device
    lengths = keys.seqlen.to(device)
    if hasattr(bias, "block_tables"):
        table, page_size = bias.block_tables.to(device), bias.page_size
    else:
        table = torch.arange(lengths.shape[0], dtype=torch.int32, device=device)[:, None]
        page_size = keys.padding
    return Paged(table, lengths, queries.seqstart.to(device), queries.max_seqlen), page_size
