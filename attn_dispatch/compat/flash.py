"""flash-attn 2's `flash_attn_func` and `flash_attn_varlen_func`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.api import attention
from attn_dispatch.frontend.arguments import check_tensor
from attn_dispatch.options.seqlens import Packed, Paged, SeqLens

WindowSize = Sequence[int | None]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on (batch, length, heads, dim), with the last query at the last key.

    With `return_attn_probs` it returns `(out, lse, an empty tensor)`.
    """
    check_rank("batch, length, heads, dim", q=q, k=k, v=v)
    _check_honoured((q, k, v), dropout_p, deterministic, return_attn_probs)
    options = translated(softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = attention(q, k, v, dropout_p=dropout_p, return_lse=return_attn_probs, **options)
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on sequences end to end, (tokens, heads, dim). The LSE is (heads, tokens).

    With `block_table`, `k` and `v` are pools, (pages, page size, heads, dim).
    """
    check_rank("tokens, heads, dim", q=q)
    check_rank("sequences + 1", cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    _check_honoured((q, k, v), dropout_p, deterministic, return_attn_probs)
    if isinstance(alibi_slopes, Tensor) and alibi_slopes.ndim == 2 and alibi_slopes.shape[0] > 1:
        raise NotImplementedError(
            "alibi_slopes must be (heads,) for packed sequences: "
            f"a set for each is not supported, got shape {tuple(alibi_slopes.shape)}"
        )
    seqlens: SeqLens
    if block_table is None:
        check_rank("tokens, heads, dim", k=k, v=v)
        k, v = k[None], v[None]
        seqlens = Packed(cu_seqlens_q, cu_seqlens_k, _count(max_seqlen_q), _count(max_seqlen_k))
    else:
        check_rank("pages, page size, heads, dim", k=k, v=v)
        seqlens = Paged(block_table, cu_seqlens_k.diff(), cu_seqlens_q, _count(max_seqlen_q))
    options = translated(softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = attention(
        q[None], k, v, dropout_p=dropout_p, seqlens=seqlens, return_lse=return_attn_probs, **options
    )
    if return_attn_probs:
        return result[0].squeeze(0), result[1].squeeze(0), q.new_empty(0)
    return result.squeeze(0)


def translated(
    scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """flash-attn's conventions, as keywords of `attention()`."""
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(
            f"window_size must be (left, right), with -1 for no bound, got {window_size!r}"
        )
    left, right = (None if isinstance(side, int) and side < 0 else side for side in window_size)
    return {
        "is_causal": causal,
        "scale": scale,
        "enable_gqa": True,
        "layout": "bshd",
        "align": "bottom_right",
        "window": None if left is None and right is None else (left, right),
        "softcap": softcap or None,
        "alibi_slopes": alibi_slopes,
    }


def check_rank(dims: str, **tensors: Tensor) -> None:
    """`attention()` would take another rank too, and read it as something else."""
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        if tensor.ndim != dims.count(",") + 1:
            raise ValueError(f"{name} must be ({dims}), got shape {tuple(tensor.shape)}")


def _count(longest: int | Tensor) -> int:
    return int(longest) if isinstance(longest, Tensor) else longest


def _check_honoured(
    tensors: tuple[Tensor, ...], dropout_p: float, deterministic: bool, return_attn_probs: bool
) -> None:
    if return_attn_probs and dropout_p:
        raise NotImplementedError(
            f"return_attn_probs cannot return the dropout mask: got dropout_p={dropout_p}"
        )
    if (
        deterministic
        and torch.is_grad_enabled()
        and any(x.requires_grad for x in tensors)
        and not torch.are_deterministic_algorithms_enabled()
    ):
        raise NotImplementedError(
            "deterministic=True cannot be set for one call: "
            "call torch.use_deterministic_algorithms(True) first"
        )
