"""torch's `flex_attention`, with no compilation."""

from typing import Any

from torch import Tensor

from attn_dispatch.api import attention
from attn_dispatch.options.mask_mods import ScoreMod


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`kernel_options` tune torch's own kernels, and are left to the backend here."""
    if return_aux is not None and return_lse:
        raise ValueError("pass return_lse or return_aux, not both")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("return_aux.max_scores is not supported: no backend keeps them")
    with_lse = return_lse if return_aux is None else return_aux.lse
    result = attention(
        query, key, value, block_mask, scale=scale, enable_gqa=enable_gqa, score_mod=score_mod,
        return_lse=with_lse,
    )  # fmt: skip
    if return_aux is None:
        return result
    from torch.nn.attention.flex_attention import AuxOutput  # slow to import

    return (result[0], AuxOutput(lse=result[1])) if with_lse else (result, AuxOutput())
