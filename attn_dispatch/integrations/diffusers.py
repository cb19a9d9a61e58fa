"""`set_attention_backend("attn_dispatch")` for diffusers."""

from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor

from attn_dispatch.api import attention
from attn_dispatch.integrations.diffusers_parallel import attend_across_ranks

__all__ = ["register"]

NAME = "attn_dispatch"


def register() -> None:
    """Make `"attn_dispatch"` one of diffusers' attention backends."""
    names: Any = AttentionBackendName
    if NAME not in names._value2member_map_:  # diffusers takes only members of this enum
        member = str.__new__(names, NAME)
        member._name_, member._value_ = NAME.upper(), NAME
        type.__setattr__(names, member._name_, member)
        names._member_map_[member._name_] = names._value2member_map_[NAME] = member
        names._member_names_.append(member._name_)
    _AttentionBackendRegistry.register(names(NAME), supports_context_parallel=True)(attend)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Tensors are (batch, length, heads, dim), and the LSE (batch, length, heads)."""
    if attn_mask is not None and attn_mask.ndim == 2 and len(attn_mask) == len(query):
        attn_mask = attn_mask[:, None, None]  # as diffusers does, take it for a mask of keys
    options = {
        "dropout_p": dropout_p,
        "is_causal": is_causal,
        "scale": scale,
        "enable_gqa": enable_gqa,
        "return_lse": return_lse,
        "layout": "bshd",
    }
    config = None if _parallel_config is None else _parallel_config.context_parallel_config
    result: Any
    if config is None:
        result = attention(query, key, value, attn_mask, **options)  # type: ignore[call-overload]
    else:
        result = attend_across_ranks(config, query, key, value, attn_mask, options)
    return (result[0], result[1].mT) if return_lse else result
