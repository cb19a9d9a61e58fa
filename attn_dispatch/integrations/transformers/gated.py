"""Brings the gated linear layers of hybrid models to `attention()`.

transformers has no interface for them. Each family's source has its own copy of the same few
functions, under the same names, so those are wrapped. A model that has chosen our attention hands
its layers one more keyword, and a call without it runs as before. Unlike anything kept on a
thread, a keyword is still there when a checkpointed layer is run again.

Dynamo traces this module, so it keeps to plain Python.
"""

import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result, is_compiling
from torch.nn.functional import pad
from transformers.activations import ACT2FN

from attn_dispatch import compat
from attn_dispatch.compat.recurrence import end_to_end, from_rows, to_rows
from attn_dispatch.integrations.transformers.cuts import (
    Cuts,
    convolve_by_taps,
    convolve_spread,
    cuts_of,
)
from attn_dispatch.integrations.transformers.documents import Documents

KEYWORD = "attn_dispatch_cuts"
# The cuts stand for the last two, which not every layer is given.
_OURS = (KEYWORD, "seq_idx", "cu_seqlens")

Function = Callable[..., Any]


class _Running(threading.local):
    def __init__(self) -> None:
        self.is_ours = False


_running = _Running()
_hooking = threading.Lock()


def call_with_cuts(
    run: Function,
    named: dict[str, Any],
    documents: Documents | None,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """Run a stack of layers, some of them gated. `named` is all its arguments, by name."""
    tokens = named.get("input_ids")
    tokens = named.get("inputs_embeds") if tokens is None else tokens
    cuts = None
    if documents is not None and tokens is not None:
        cuts = cuts_of(documents, tokens, named.get("attention_mask"))
    added: dict[str, Any] = {KEYWORD: cuts}
    if cuts is not None and named.get("seq_idx") is None:  # Qwen4's n-grams read it
        added["seq_idx"] = cuts.restarts.cumsum(1, dtype=torch.int32)
    outer, _running.is_ours = _running.is_ours, True
    try:
        return run(*arguments, **keywords | added)
    finally:
        _running.is_ours = outer


def _known(function: Function) -> tuple[str, ...]:
    """Models hand these functions every keyword that they were given."""
    return tuple(inspect.signature(function).parameters)


def _stepping(function: Function) -> Function:
    known = _known(function)

    def step(own: Function, cuts: Cuts | None, /, *arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{name: x for name, x in keywords.items() if name in known})

    return step


def _delta_rule(function: Function) -> Function:
    known = _known(function)

    def scan(
        own: Function, cuts: Cuts | None, /, q: Tensor, k: Tensor, v: Tensor, g: Tensor,
        beta: Tensor, initial_state: Tensor | None = None, **keywords: Any,
    ) -> Any:  # fmt: skip
        options = {name: x for name, x in keywords.items() if name in known}
        restarts, documents = (None, None) if cuts is None else cuts.over(v)
        state = _kept(initial_state)
        if documents is None:
            if restarts is not None:
                g = g.masked_fill(restarts.view(restarts.shape + (1,) * (g.ndim - 2)), -math.inf)
            return function(q, k, v, g, beta, initial_state=state, **options)
        batch, length = v.shape[:2]
        joined = [end_to_end(x) for x in (q, k, v, g, beta)]
        state = from_rows(state, documents, length)
        output, final = function(*joined, initial_state=state, cu_seqlens=documents, **options)
        final = None if final is None else to_rows(final, documents, batch, length)
        return output.view(v.shape), final

    return scan


_SCAN_KNOWS = _known(compat.mamba_chunk_scan_combined)


def _mamba_scan(
    own: Function, cuts: Cuts | None, /, x: Tensor, *arguments: Any, **keywords: Any
) -> Any:
    options = {name: value for name, value in keywords.items() if name in _SCAN_KNOWS}
    options["initial_states"] = _kept(options.get("initial_states"))
    if cuts is not None:
        restarts, documents = cuts.over(x)
        options["cu_seqlens"] = documents
        options["seq_idx"] = restarts.cumsum(1) if documents is None else None
    return compat.mamba_chunk_scan_combined(x, *arguments, **options)


def _kept(state: Tensor | None) -> Tensor | None:
    """The cache overwrites its state before a backward pass could read it."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def _unfused(own: Function, cuts: Cuts | None, /, *arguments: Any, **keywords: Any) -> None:
    """mamba-ssm's kernel for a whole layer. Given None, the model takes the layer step by step."""


def _convolution(
    own: Function, cuts: Cuts | None, /, x: Tensor, weight: Tensor, bias: Tensor | None = None,
    activation: str | None = None, **keywords: Any,
) -> Any:  # fmt: skip
    convolve = functools.partial(own, weight=weight, bias=bias, activation=activation, **keywords)
    if cuts is None:
        return convolve(x)
    # What a cache has put in front belongs to the first document.
    restarts = pad(cuts.restarts.to(x.device), (x.shape[2] - cuts.restarts.shape[1], 0))
    dilation = keywords.get("dilation", 1)
    if cuts.documents is None or is_compiling():
        output = convolve_by_taps(x, weight, bias, restarts, dilation)
        return (output if activation is None else ACT2FN[activation](output)).to(x.dtype)
    count = len(cuts.documents.cu_q) + len(x)
    return convolve_spread(convolve, x, restarts, count, (weight.shape[1] - 1) * dilation)


_SCANS = {
    "torch_chunk_gated_delta_rule": _delta_rule(compat.chunk_gated_delta_rule),
    "chunk_kimi_delta_attention": _delta_rule(compat.chunk_kda),
    "mamba2_chunk_scan": _mamba_scan,
}
_STEPS = {
    "torch_recurrent_gated_delta_rule": _stepping(compat.fused_recurrent_gated_delta_rule),
    "recurrent_kimi_delta_attention": _stepping(compat.fused_recurrent_kda),
    "mamba2_selective_state_update": _stepping(compat.selective_state_update),
}
_AROUND = {"causal_conv1d_fn": _convolution, "mamba2_split_conv1d_scan_combined": _unfused}


@assume_constant_result  # type: ignore[untyped-decorator]
def hook_gated_layers(model: type[torch.nn.Module]) -> bool:
    """Wrap the functions that the gated layers of `model` call, and say whether it has any."""
    with _hooking:
        return _hook_model(model)  # type: ignore[arg-type]  # a class is hashable


@functools.cache
def _hook_model(model: type[torch.nn.Module]) -> bool:
    sources = [sys.modules.get(base.__module__) for base in model.__mro__]
    hooked = [_hook_source(source) for source in sources if source is not None]
    parameters = inspect.signature(model.forward).parameters.values()
    return any(hooked) and any(x.kind is x.VAR_KEYWORD for x in parameters)


@functools.cache
def _hook_source(source: ModuleType) -> bool:
    """Only transformers' own: code from the Hub has the same names, but passes on no keywords."""
    names = vars(source)
    if not source.__name__.startswith("transformers.models.") or not names.keys() & _SCANS:
        return False
    for name, ours in (_SCANS | _STEPS | _AROUND).items():
        if isinstance(own := names.get(name), torch.nn.Module):
            # The `kernels` package has made it a module, which pickle finds by this name.
            kind: Any = type(own)
            kind.forward = _hooked(kind.forward, ours, name in _STEPS, bound=1)
        elif own is not None:
            setattr(source, name, _hooked(own, ours, name in _STEPS, bound=0))
    return True


def _hooked(own: Function, ours: Function, is_step: bool, bound: int) -> Function:
    """`own` takes `bound` arguments, a `self` or none, before those of the function."""

    @functools.wraps(own)
    def hooked(*arguments: Any, **keywords: Any) -> Any:
        # In 5.17 Falcon-H1 gives its step no keywords. A step has a cache, so no checkpoint.
        if KEYWORD not in keywords and not (is_step and _running.is_ours):
            return own(*arguments, **keywords)
        others = {name: x for name, x in keywords.items() if name not in _OURS}
        plain = functools.partial(own, *arguments[:bound])
        return ours(plain, keywords.get(KEYWORD), *arguments[bound:], **others)

    return hooked
