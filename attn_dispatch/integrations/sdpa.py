"""`patch_sdpa()`: send `F.scaled_dot_product_attention` through the dispatcher."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import (
    cudnn_sdp_enabled,
    flash_sdp_enabled,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
)
from torch.compiler import config as compiler_config
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import has_torch_function, has_torch_function_unary

from attn_dispatch import torch_private
from attn_dispatch.api import attention, makes_sense
from attn_dispatch.contract.registry import REFERENCE
from attn_dispatch.frontend import overrides, proxies

_holders: set[object] = set()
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
    other = torch_private.sdpa if not _is_on or torch_private.exporting() else None
    if other is None and has_torch_function_unary(query):
        other = _for_overrides(query)
    if other is None and attn_mask is not None and is_causal is True:
        other = _by_torch  # whether it takes both depends on its release and its kernel
    backend = None
    if other is None and not (
        is_compiling() or flash_sdp_enabled() or mem_efficient_sdp_enabled() or cudnn_sdp_enabled()
    ):
        # Code that turns every fused kernel off is after second derivatives, or under autocast
        # after the math kernel's own rounding. With that off too, torch has an error for it.
        backend = REFERENCE
        other = _by_torch if torch_private.any_autocast() or not math_sdp_enabled() else None
    if other is None:
        try:
            return attention(
                query, key, value, attn_mask, dropout_p, is_causal,
                scale=scale, enable_gqa=enable_gqa, backend=backend,
            )  # fmt: skip
        except (TypeError, ValueError):
            given = (query, key, value, attn_mask, dropout_p, is_causal)
            if makes_sense(*given, scale=scale, enable_gqa=enable_gqa):
                raise
        other = _by_torch  # which raises the error that SDPA's callers catch
    output: Tensor = other(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return output


def _by_torch(*arguments: Any, **keywords: Any) -> Any:
    """Lifting the patch breaks a compiled graph, and only an override needs it lifted."""
    sdpa = overrides.offer if has_torch_function(arguments[:4]) else torch_private.sdpa
    return sdpa(*arguments, **keywords)


def _for_overrides(query: Tensor) -> Callable[..., Any] | None:
    if not is_compiling() and (tracer := proxies.tracer_of([query])):
        return functools.partial(proxies.recorded, tracer, scaled_dot_product_attention)
    return overrides.offer if overrides.mode_may_override() else None


class patch_sdpa(contextlib.AbstractContextManager["patch_sdpa"]):
    """Send every thread's `F.scaled_dot_product_attention` through `attention()`.

    The patch is on from this call until `undo()`, or until the end of a `with` block. Patches
    nest: torch's function comes back when the last one is undone.
    """

    def __init__(self) -> None:
        teach_causal_bias()
        hold(self)

    def undo(self) -> None:
        with overrides.lock.current:
            _holders.discard(self)
            if not _holders:
                _restore.close()

    def __exit__(self, *exception: object) -> None:
        self.undo()


def hold(holder: object) -> None:
    """The patch without `teach_causal_bias`, which imports the compiler and Triton."""
    with overrides.lock.current:
        if not _holders:
            _switch_on()
        _holders.add(holder)


@functools.cache
def teach_causal_bias() -> None:
    """It knows SDPA by the name that we take, and else passes for an empty tensor."""
    from torch.nn.attention.bias import CausalBias

    handler = vars(CausalBias)["__torch_function__"].__func__

    def recognise(cls: type, func: Any, *rest: Any, **named: Any) -> Any:
        func = functional.scaled_dot_product_attention if func is torch_private.sdpa else func
        return handler(cls, func, *rest, **named)

    CausalBias.__torch_function__ = classmethod(recognise)  # type: ignore[assignment]


def _take_the_name() -> None:
    before = functional.scaled_dot_product_attention

    def give_back() -> None:
        # context_parallel keeps its wrapper, and will put back our function, which is then idle.
        if not overrides.context_parallel_on():
            functional.scaled_dot_product_attention, overrides.stand_in = before, None

    if before is scaled_dot_product_attention:
        return
    overrides.stand_in = scaled_dot_product_attention
    functional.scaled_dot_product_attention = scaled_dot_product_attention  # type: ignore[assignment]
    _restore.callback(give_back)


def _switch_on() -> None:
    def replace(owner: object, name: str, value: object) -> None:
        _restore.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    if not overrides.context_parallel_on():  # whose wrapper alone knows the other shards
        _take_the_name()
    torch_private.script_as(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    replace(sys.modules[__name__], "_is_on", True)
    # torch's cache of compiled graphs does not look inside nn.MultiheadAttention, and would
    # hand a graph that holds our operator to a process without it.
    replace(compiler_config, "cache_key_tag", f"{compiler_config.cache_key_tag}+attn_dispatch")
    # In inference, nn.MultiheadAttention and nn.TransformerEncoder would not call SDPA at all.
    mha = torch.backends.mha
    _restore.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
