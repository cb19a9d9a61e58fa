"""`patch_sdpa()`: send `F.scaled_dot_product_attention` through the dispatcher."""

import contextlib
import sys
import threading
from typing import Self

import torch
from torch import Tensor
from torch.backends.cuda import cudnn_sdp_enabled, flash_sdp_enabled, mem_efficient_sdp_enabled
from torch.compiler import config as compiler_config
from torch.compiler import is_compiling
from torch.nn import functional

from attn_dispatch import torch_private
from attn_dispatch.api import attention
from attn_dispatch.registry import REFERENCE

_lock = threading.Lock()
_holders: set["patch_sdpa"] = set()
_restore = contextlib.ExitStack()
_is_on = False


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of this name, through `attn_dispatch.attention` while the patch is on."""
    # A module may have imported this name, and keep it. An export has to run without us.
    if not _is_on or torch_private.exporting():
        own: Tensor = torch_private.sdpa(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return own
    # Code that turns every fused kernel off is usually after second derivatives.
    fused = (
        is_compiling() or flash_sdp_enabled() or mem_efficient_sdp_enabled() or cudnn_sdp_enabled()
    )
    output: Tensor = attention(
        query, key, value, attn_mask, dropout_p, is_causal,
        scale=scale, enable_gqa=enable_gqa, backend=None if fused else REFERENCE,
    )  # fmt: skip
    return output


class patch_sdpa:
    """Send every thread's `F.scaled_dot_product_attention` through `attention()`.

    The patch is on from this call until `undo()`, or until the end of a `with` block. Patches
    nest: torch's function comes back when the last one is undone.
    """

    def __init__(self) -> None:
        with _lock:
            if not _holders:
                _switch_on()
            _holders.add(self)

    def undo(self) -> None:
        with _lock:
            _holders.discard(self)
            if not _holders:
                _restore.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def _switch_on() -> None:
    def replace(owner: object, name: str, value: object) -> None:
        _restore.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    replace(functional, "scaled_dot_product_attention", scaled_dot_product_attention)
    torch_private.script_as(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    replace(sys.modules[__name__], "_is_on", True)
    # torch's cache of compiled graphs does not look inside nn.MultiheadAttention, and would
    # hand a graph that holds our operator to a process without it.
    replace(compiler_config, "cache_key_tag", f"{compiler_config.cache_key_tag}+attn_dispatch")
    # In inference, nn.MultiheadAttention and nn.TransformerEncoder would not call SDPA at all.
    mha = torch.backends.mha
    _restore.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
