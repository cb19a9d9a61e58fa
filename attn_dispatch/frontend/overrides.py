"""Code that gives SDPA a meaning of its own: tensor subclasses, function modes and patches.

Dynamo traces the questions in this module, so they keep to plain Python.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from attn_dispatch import torch_private
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.locks import ForkSafeLock
from attn_dispatch.frontend.arguments import SDPA_ARGUMENTS, Options, unlisted

lock = ForkSafeLock()  # held to change F.scaled_dot_product_attention
stand_in: Any = None  # what `patch_sdpa()` has put there
across_ranks: Any = None  # serves a call under `context_parallel`; `parallel/` puts it here
_borrowers = 0


def context_parallel_on() -> bool:
    """Whether PyTorch's `context_parallel` has wrapped SDPA, so that plain tensors are shards."""
    home = getattr(functional.scaled_dot_product_attention, "__module__", None)
    return isinstance(home, str) and home.startswith("torch.distributed.")


def subclasses(tensors: Iterable[Any]) -> list[Any]:
    """Their classes, but for plain tensors and those that torch itself traces with."""
    kinds = [type(t) for t in tensors if isinstance(t, Tensor)]
    return [
        kind
        for kind in kinds
        if kind not in torch_private.PLAIN_TENSORS
        and not kind.__module__.startswith("torch._subclasses.")
    ]


def with_own_sdpa(x: Inputs) -> list[Any]:
    """The classes of SDPA's operands that may have an SDPA of their own."""
    return [
        kind
        for kind in subclasses((*x.qkv, x.mask, x.bias))
        if torch_private.overrides_functions(kind)
    ]


def with_own_operators(x: Inputs) -> list[Any]:
    """The classes whose memory a kernel may not read."""
    return [kind for kind in subclasses(flat.tensors(x)) if torch_private.overrides_operators(kind)]


def beyond_sdpa(x: Inputs, options: Options) -> list[str]:
    """The arguments that SDPA has no word for."""
    if x.mask is not None and x.bias is not None:
        return ["both a bool and an additive mask"]
    return unlisted(x, options, SDPA_ARGUMENTS if options.is_causal else (*SDPA_ARGUMENTS, "align"))


def as_sdpa(x: Inputs, options: Options, sdpa: Callable[..., Tensor]) -> Tensor:
    bshd = options.layout == "bshd"
    output = sdpa(
        *(tensor.transpose(-3, -2) if bshd else tensor for tensor in x.qkv),
        attn_mask=x.bias if x.mask is None else x.mask,
        dropout_p=options.dropout_p,
        is_causal=options.is_causal,
        scale=options.scale,
        enable_gqa=options.enable_gqa,
    )
    return output.transpose(-3, -2).contiguous() if bshd else output


def mode_may_override() -> bool:
    """Whether a function mode is on. torch's own, which set a device or trace, do not count."""
    modes = torch_private.function_modes()
    return any(not type(mode).__module__.startswith("torch.") for mode in modes)


def offer(*arguments: Any, **keywords: Any) -> Any:
    """Call torch's SDPA, so that subclasses and modes recognise it."""
    if stand_in is None:
        return torch_private.sdpa(*arguments, **keywords)
    unpatched = torch_private.outside_dynamo(_unpatched) if is_compiling() else _unpatched
    return unpatched(*arguments, **keywords)


def _unpatched(*arguments: Any, **keywords: Any) -> Any:
    """Overrides ask `func is F.scaled_dot_product_attention`, then or at their import.

    Only with the patch lifted are both true. Other threads meanwhile get torch's own kernels.
    """
    global _borrowers
    with lock.current:
        _borrowers += 1
        if functional.scaled_dot_product_attention is stand_in:
            functional.scaled_dot_product_attention = torch_private.sdpa
    try:
        return torch_private.sdpa(*arguments, **keywords)
    finally:
        with lock.current:
            _borrowers -= 1
            lifted = functional.scaled_dot_product_attention is torch_private.sdpa
            if lifted and stand_in is not None and not _borrowers:
                functional.scaled_dot_product_attention = stand_in
