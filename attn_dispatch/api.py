"""`attention()` and `explain()`."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attn_dispatch import beams, compiled, torch_private
from attn_dispatch.arguments import (
    Masks,
    Options,
    check_tensor,
    checked_options,
    with_linear,
    with_masks,
)
from attn_dispatch.arrange import arrange
from attn_dispatch.backend import Inputs
from attn_dispatch.call import Window
from attn_dispatch.describe import describe, wanted_gradients
from attn_dispatch.dispatch.choose import Choice
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.dispatch.plans import Plan, forced_by, keep, key_of, plans
from attn_dispatch.frame import frame_of
from attn_dispatch.machine import Gpu, imagined, machine_of
from attn_dispatch.options import Linear, SeqLens
from attn_dispatch.torch_private import PLAIN_TENSORS, dispatch_modes

_new = tuple.__new__  # a third of the cost of calling a NamedTuple


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Masks = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    layout: Literal["bhsd", "bshd"] = "bhsd",
    align: Literal["top_left", "bottom_right"] = "top_left",
    window: Window | None = None,
    seqlens: SeqLens | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    linear: Linear | None = None,
    return_lse: bool = False,
    backend: str | Sequence[str] | None = None,
) -> Any:
    """Attention, on the fastest backend that can compute it rightly.

    The arguments up to `enable_gqa` are those of `F.scaled_dot_product_attention`.

    Args:
        attn_mask: Bool (True attends), additive float, a `BlockSparse`, or a tuple of these.
        layout: "bhsd" is (..., heads, length, dim) and "bshd" is (..., length, heads, dim).
        align: Query `i` sits at key `i` ("top_left") or `i + Lk - Lq` ("bottom_right").
        window: Keys seen to the (left, right) of that position. None is unbounded.
        seqlens: `Packed`, `KVLengths` or `Paged`.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: (heads,) or (..., heads). Subtracts `slope * distance` from each score.
        sinks: (heads,). A logit that joins the softmax's denominator and has no value.
        linear: Linear attention in place of softmax.
        return_lse: Also return each row's log-sum-exp, (..., heads, Lq).
        backend: A name, or names in order of preference, to force.

    Returns:
        The output; or `(output, lse)`; or, if `linear` asks for it, `(output, state)`.
    """
    tensors = (query, key, value, None, None, None, seqlens, alibi_slopes, sinks, None)
    options: Any = (
        dropout_p, is_causal, scale, enable_gqa, layout, align, window, softcap, return_lse, None
    )  # fmt: skip
    if is_compiling():
        return _traced(*_sorted(Inputs(*tensors), Options(*options), attn_mask, linear), backend)
    x = _new(Inputs, tensors)
    if attn_mask is not None or linear is not None:
        x, options = _sorted(x, _new(Options, options), attn_mask, linear)
    return _planned(x, options, backend)


def _sorted(
    x: Inputs, options: Options, attn_mask: Masks, linear: Linear | None
) -> tuple[Inputs, Options]:
    if attn_mask is not None:
        x, options = with_masks(x, options, attn_mask)
    return (x, options) if linear is None else with_linear(x, options, linear)


def _is_nested_or_sharded(x: Inputs) -> bool:
    for name, tensor in (("query", x.query), ("key", x.key), ("value", x.value)):
        check_tensor(name, tensor)
        if tensor.is_nested or hasattr(tensor, "device_mesh"):
            return True
    return False


def _traced(x: Inputs, options: Options, backend: str | Sequence[str] | None) -> Any:
    if _is_nested_or_sharded(x):
        return _not_plain(x, options, backend)
    if torch_private.functorch_active():
        return torch_private.outside_dynamo(_unplanned)(x, options, backend)
    return compiled.attention(x, options, backend)


def _planned(x: Inputs, options: Options, backend: str | Sequence[str] | None) -> Any:
    """Run by a kept plan if there is one."""
    plan = identity = None
    if type(x[0]) in PLAIN_TENSORS and not dispatch_modes():
        try:
            plan = plans.get(identity := key_of(x, options, backend))
        except (AttributeError, TypeError, RuntimeError):  # the slow path finds out why
            identity = None
    if plan is None:
        return _unplanned(x, _new(Options, options), backend, identity)
    return plan.result(x)


def _unplanned(
    x: Inputs, options: Options, backend: str | Sequence[str] | None, key: Hashable = None
) -> Any:
    if _is_nested_or_sharded(x) or torch_private.jit_tracing():
        return _not_plain(x, options, backend)
    if rows := beams.as_rows(x, options):
        return beams.from_rows(_planned(*rows, backend))
    forced = forced_by(backend)
    if torch_private.functorch_active():  # its tensors have no address to key a plan by
        return Plan(x, options, forced).result(x)
    if x.query.is_meta or torch_private.tracing(x.query):
        return compiled.attention(x, options, backend)
    # A list, or a number in a tensor, cannot be part of a key; its plain form can.
    if key is None or Tensor in map(type, options):
        options = checked_options(x, options)
        frame_of(x, options)
        key = key_of(x, options, tuple(backend) if isinstance(backend, list) else backend)
    return (plans.get(key) or keep(key, Plan(x, options, forced))).result(x)


def _not_plain(x: Inputs, options: Options, backend: str | Sequence[str] | None) -> Any:
    if hasattr(x.query, "device_mesh"):
        from attn_dispatch.parallel import dtensor  # slow to import

        if dtensor.splits_cleanly(x, options):
            return dtensor.attention(x, options, backend)
    return _hand_to_sdpa(x, options)


def _hand_to_sdpa(x: Inputs, options: Options) -> Tensor:
    options = checked_options(x, options)
    extras = {
        "a BlockSparse": x.sparse,
        "both a bool and an additive mask": x.bias if x.mask is not None else None,
        "align": options.align if options.align != "top_left" and options.is_causal else None,
        "window": options.window,
        "seqlens": x.seqlens,
        "softcap": options.softcap,
        "alibi_slopes": x.alibi_slopes,
        "sinks": x.sinks,
        "linear": options.linear,
        "return_lse": options.return_lse or None,
    }
    for name, given in extras.items():
        if given is not None:
            raise ValueError(
                "nested tensors, torch.jit.trace, and DTensors that are not 4-D and sharded by "
                f"batch or heads go to torch's own SDPA, which cannot take {name}"
            )
    bshd = options.layout == "bshd"
    output: Tensor = torch_private.sdpa(
        *(tensor.transpose(-3, -2) if bshd else tensor for tensor in x[:3]),
        x.bias if x.mask is None else x.mask,
        options.dropout_p,
        options.is_causal,
        scale=options.scale,
        enable_gqa=options.enable_gqa,
    )
    return output.transpose(-3, -2) if bshd else output


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Masks = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    layout: Literal["bhsd", "bshd"] = "bhsd",
    align: Literal["top_left", "bottom_right"] = "top_left",
    window: Window | None = None,
    seqlens: SeqLens | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    linear: Linear | None = None,
    return_lse: bool = False,
    backend: str | Sequence[str] | None = None,
    gpu: str | int | Gpu | None = None,
) -> Decision:
    """What `attention()` would choose for these arguments, and why. No backend is run.

    Meta tensors will do. `gpu` is None for the tensors' own device, or another GPU to imagine:
    "sm86", a card's name, or a `Gpu`.
    """
    x, options = _sorted(
        Inputs(query, key, value, seqlens=seqlens, alibi_slopes=alibi_slopes, sinks=sinks),
        Options(
            dropout_p, is_causal, scale, enable_gqa, layout, align, window, softcap, return_lse
        ),
        attn_mask,
        linear,
    )
    if _is_nested_or_sharded(x):
        raise TypeError("explain takes no nested tensors; of a DTensor, pass its to_local()")
    x, options = beams.as_rows(x, options) or (x, options)
    options = checked_options(x, options)
    machine = machine_of(query.device) if gpu is None else imagined(gpu)
    wanted = wanted_gradients(x)
    with torch.no_grad():
        inputs = arrange(frame_of(x, options), options, x)
    call = describe(inputs, options, wanted, machine.device)
    return Choice(call, machine, forced_by(backend), options.is_causal).decision
