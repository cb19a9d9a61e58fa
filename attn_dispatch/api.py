"""`attention()` and `explain()`."""

import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from attn_dispatch import compiled, torch_private
from attn_dispatch.compiled.operators import teach_counters
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import OPERANDS, Window
from attn_dispatch.contract.machine import Gpu, imagined, machine_of
from attn_dispatch.contract.registry import REFERENCE
from attn_dispatch.dispatch.choose import Choice, Forced
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.dispatch.plans import (
    CallPlan,
    first_plan,
    forced_by,
    key_of,
    new_plan,
    plans,
    put_first,
)
from attn_dispatch.errors import reraise_interruption
from attn_dispatch.frontend import overrides, proxies
from attn_dispatch.frontend.arguments import (
    FLOATS,
    Masks,
    Options,
    check_tensor,
    checked_options,
    savable,
    with_functions,
    with_linear,
    with_masks,
    with_scales,
)
from attn_dispatch.frontend.arrange import arrange
from attn_dispatch.frontend.describe import describe, wanted_gradients
from attn_dispatch.frontend.frame import frame_of
from attn_dispatch.options.linear import Gated, Linear
from attn_dispatch.options.mask_mods import MaskMod, ScoreMod
from attn_dispatch.options.scaled import Scaled
from attn_dispatch.options.seqlens import SeqLens
from attn_dispatch.torch_private import PLAIN_TENSORS, dispatch_modes

Cache = Tensor | Scaled
Names = str | Sequence[str] | None
Arguments = dict[str, Any]  # unchecked

_MASK_DTYPES = frozenset({torch.bool, *FLOATS})
_new = tuple.__new__  # a third of the cost of calling a NamedTuple
_grad_enabled = torch.is_grad_enabled
_harmless_sdpa: object = None  # F.scaled_dot_product_attention, when it was last looked into


class Keywords(TypedDict, total=False):
    """The keywords of `attention()` that leave the type of its result alone."""

    scale: float | None
    enable_gqa: bool
    layout: Literal["bhsd", "bshd"]
    align: Literal["top_left", "bottom_right"]
    window: Window | None
    seqlens: SeqLens | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    mask_mod: MaskMod | None
    score_mod: ScoreMod | None
    backend: Names


@overload
def attention(
    query: Tensor, key: Cache, value: Cache, attn_mask: Masks = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, linear: None = None, return_lse: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    query: Tensor, key: Cache, value: Cache, attn_mask: Masks = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, linear: None = None, return_lse: Literal[True],
    **keywords: Unpack[Keywords],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention(
    query: Tensor, key: Cache, value: Cache, attn_mask: Masks = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, linear: Linear | Gated | None = None, return_lse: bool = False,
    **keywords: Unpack[Keywords],
) -> Any: ...  # fmt: skip
def attention(
    query: Annotated[Tensor, "... heads q_len head_dim"],
    key: Annotated[Cache, "... kv_heads kv_len head_dim"],
    value: Annotated[Cache, "... kv_heads kv_len value_dim"],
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
    alibi_slopes: Annotated[Tensor, "... heads"] | None = None,
    sinks: Annotated[Tensor, "heads"] | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    linear: Linear | Gated | None = None,
    return_lse: bool = False,
    backend: str | Sequence[str] | None = None,
) -> Any:
    """Attention, on the fastest backend that can compute it rightly.

    The arguments up to `enable_gqa` are those of `F.scaled_dot_product_attention`.

    Args:
        key, value: Tensors, or `Scaled` for a cache in 8 bits.
        attn_mask: Bool (True attends), additive float, `BlockSparse`, `TopK`, FlexAttention's
            `BlockMask`, or a tuple of these.
        layout: "bhsd" is (..., heads, length, dim) and "bshd" is (..., length, heads, dim).
        align: Query `i` sits at key `i` ("top_left") or `i + Lk - Lq` ("bottom_right").
        window: Keys seen to the (left, right) of that position. None is unbounded.
        seqlens: `Packed`, `KVLengths` or `Paged`.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: (heads,) or (..., heads). Subtracts `slope * distance` from each score.
        sinks: (heads,). A logit that joins the softmax's denominator and has no value.
        mask_mod: `(b, h, p, j) -> bool` on scalar tensors: whether the query at `p` sees key `j`.
        score_mod: `(score, b, h, p, j) -> score`. It comes after the cap, ALiBi and additive mask.
        linear: `Linear` or `Gated` linear attention in place of softmax.
        return_lse: Also return each row's log-sum-exp, (..., heads, Lq).
        backend: A name, or names in order of preference, to force.

    Returns:
        The output; or `(output, lse)`; or, if `linear` asks for it, `(output, state)`.
    """
    tensors: Any = (query, key, value, None, None, None, seqlens, alibi_slopes, sinks, None, {})
    options: Any = (
        dropout_p, is_causal, scale, enable_gqa, layout, align, window, softcap, return_lse,
        mask_mod, score_mod, None,
    )  # fmt: skip
    # This runs on every call, so it is written flat.
    if is_compiling() or not (
        type(query) in PLAIN_TENSORS
        and type(key) in PLAIN_TENSORS
        and type(value) in PLAIN_TENSORS
        and functional.scaled_dot_product_attention is _harmless_sdpa
        and mask_mod is None
        and score_mod is None
    ):
        return _unusual(Inputs(*tensors), Options(*options), attn_mask, linear, backend)
    if attn_mask is None and linear is None:
        x = _new(Inputs, tensors)
    elif type(attn_mask) is Tensor and linear is None and attn_mask.dtype in _MASK_DTYPES:
        masks = (attn_mask, None) if attn_mask.dtype is torch.bool else (None, attn_mask)
        x = _new(Inputs, (query, key, value, *masks, *tensors[5:]))
    else:
        x, options = _sorted(_new(Inputs, tensors), _new(Options, options), attn_mask, linear)
        return (_planned if _extras_are_plain(x) else _looked_into)(x, options, backend)
    if seqlens is None and alibi_slopes is None and sinks is None:
        if query.is_cpu and not dispatch_modes():
            plan = first_plan(query, x[1], x[2], attn_mask, options, backend)
            if plan is not None:
                return plan.result(x)
        if attn_mask is None:
            return _planned(x, options, backend)
    if _extras_are_plain(x):
        return _planned(x, options, backend)
    return _looked_into(x, _new(Options, options), backend)


_SIGNATURE = inspect.signature(attention)


def arguments_of(*arguments: Any, **keywords: Any) -> Arguments:
    """All the arguments of `attention()` by name, for the functions that take the same."""
    bound = _SIGNATURE.bind(*arguments, **keywords)
    bound.apply_defaults()
    return bound.arguments


def parted(given: Arguments) -> tuple[Inputs, Options]:
    """All but `attn_mask` and `linear`, which `with_masks` and `with_linear` add."""
    x = Inputs(given["query"], given["key"], given["value"], seqlens=given["seqlens"])
    names = [name for name in OPERANDS if name not in x.operands() and given.get(name) is not None]
    x = with_scales(x.with_optional({name: given[name] for name in names}))
    options = Options(*(given[name] for name in Options._fields))._replace(linear=None)
    return with_functions(x, options)


def attend_sorted(x: Inputs, options: Options, backend: Names) -> Any:
    """`attention()` on this rank's tensors alone, for arguments that have been sorted already."""
    if is_compiling():
        return _traced(x, options, backend)
    plain = all(type(t) in PLAIN_TENSORS for t in x.qkv) and _extras_are_plain(x)
    return (_planned if plain else _looked_into)(x, options, backend)


def makes_sense(*arguments: Any, **keywords: Any) -> bool:
    """Whether these arguments pass the checks of `attention()`."""
    given = arguments_of(*arguments, **keywords)
    try:
        x, options = _sorted(*parted(given), given["attn_mask"], given["linear"])
        options = checked_options(x, options)
        if not _is_nested_or_sharded(x):
            frame_of(x, options)
    except (TypeError, ValueError) as error:
        reraise_interruption(error)
        return False
    return True


def _unusual(
    x: Inputs, options: Options, attn_mask: Masks, linear: Linear | Gated | None, backend: Names
) -> Any:
    """A call with a function, under a trace, not on plain tensors, or with SDPA's name retaken."""
    global _harmless_sdpa
    current = functional.scaled_dot_product_attention
    if overrides.context_parallel_on():
        if not _is_nested_or_sharded(with_scales(x)):
            given = _keywords(x, options, attn_mask, linear, backend)
            return torch_private.outside_dynamo(overrides.across_ranks)(*x.qkv, **given)
        _refuse_split_dtensors(with_scales(x), options)
    elif not is_compiling():
        _harmless_sdpa = current
        if tracer := proxies.tracer_of((*x.qkv, attn_mask)):
            given = _keywords(x, options, attn_mask, linear, backend)
            return proxies.recorded(tracer, attention, *x.qkv, **given)
    x, options = with_functions(with_scales(x), options)
    return attend_sorted(*_sorted(x, options, attn_mask, linear), backend)


def _keywords(
    x: Inputs, options: Options, attn_mask: Masks, linear: Linear | Gated | None, backend: Names
) -> Arguments:
    """All but query, key and value, as the caller wrote them."""
    given = dict(zip(Options._fields, options, strict=True))
    rest = {"attn_mask": attn_mask, "seqlens": x.seqlens, "linear": linear, "backend": backend}
    return {**given, **x.optional(), **rest}


def _refuse_split_dtensors(x: Inputs, options: Options) -> None:
    """Those that go to torch's SDPA reach its ring. Any others would attend to one shard."""
    from attn_dispatch.frontend import dtensor  # slow to import

    if hasattr(x.query, "device_mesh") and dtensor.splits_cleanly(x, options):
        raise RuntimeError(
            "under PyTorch's context_parallel, attention() would see only this rank's shard of "
            "DTensors that are split by batch or heads: pass their to_local()"
        )


def _extras_are_plain(x: Inputs) -> bool:
    """Whether a kernel may read, and autograd save, the tensors beside query, key and value."""
    _, _, _, mask, bias, _, seqlens, slopes, sinks, state, extras = x
    tensors: tuple[Any, ...] = (mask, bias, slopes, sinks)
    if seqlens is not None:
        tensors += flat.seqlens_tensors(seqlens) if isinstance(seqlens, flat.SEQLENS) else ()
    if state is not None:
        tensors += state
    if extras:
        tensors += tuple(extras.values())
    for t in tensors:
        if t is not None and (
            type(t) not in PLAIN_TENSORS or (_grad_enabled() and t.is_inference())
        ):
            return False
    return True


def _sorted(
    x: Inputs, options: Options, attn_mask: Masks, linear: Linear | Gated | None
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


def _traced(x: Inputs, options: Options, backend: Names) -> Any:
    if _is_nested_or_sharded(x):
        return _not_plain(x, options, backend)
    if overrides.with_own_sdpa(x) or overrides.with_own_operators(x):
        return _overridden(x, options)
    if torch_private.functorch_active():
        return torch_private.outside_dynamo(_unplanned)(x, options, backend)
    return compiled.attention(x, options, backend)


def _looked_into(x: Inputs, options: Options, backend: Names) -> Any:
    """A call in which a tensor may have changed what SDPA means, or what memory holds."""
    if _is_nested_or_sharded(x):
        return _not_plain(x, options, backend)
    if overrides.with_own_sdpa(x) or overrides.with_own_operators(x):
        return _overridden(x, options)
    result = _planned(savable(x) if _grad_enabled() else x, options, backend)
    kinds = overrides.subclasses(x.qkv)
    if not kinds or issubclass(kinds[0], torch.nn.Parameter):
        return result
    # As from any function of torch's, a subclass that overrides nothing comes back as itself.
    return kinds[0].__torch_function__(lambda: result, kinds[:1])


def _overridden(x: Inputs, options: Options) -> Any:
    """A subclass's memory is not ours to read: it gets SDPA, or else torch's plain operators."""
    options = checked_options(x, options)
    if not (extra := overrides.beyond_sdpa(x, options)):
        return overrides.as_sdpa(x, options, overrides.offer)
    if kinds := overrides.with_own_sdpa(x):
        raise TypeError(
            f"{kinds[0].__name__} has its own __torch_function__, so the call goes to torch's "
            f"SDPA, which cannot take {extra[0]}. If its values can be read as they are, pass "
            "x.as_subclass(torch.Tensor)"
        )
    return torch_private.outside_dynamo(_by_reference)(x, options)


def _by_reference(x: Inputs, options: Options) -> Any:
    return CallPlan(x, options, Forced((REFERENCE,), "a tensor subclass")).result(x)


def _planned(x: Inputs, options: Options, backend: Names) -> Any:
    """Run by a kept plan if there is one."""
    plan = identity = None
    if type(x.query) in PLAIN_TENSORS and not dispatch_modes():
        try:
            plan = plans.get(identity := key_of(x, options, backend))
            if plan is not None and plan.goes_first:
                put_first(plan, x, options, backend)
        except (AttributeError, TypeError, RuntimeError) as error:  # the slow path finds out why
            reraise_interruption(error)
            identity = None
    if plan is None:
        return _unplanned(x, _new(Options, options), backend, identity)
    return plan.result(x)


def _unplanned(x: Inputs, options: Options, backend: Names, key: Hashable = None) -> Any:
    """A `key` vouches for plain tensors, and that no dispatch mode is on."""
    if (key is None and _is_nested_or_sharded(x)) or torch_private.jit_tracing():
        return _not_plain(x, options, backend)
    forced = forced_by(backend)
    if torch_private.functorch_active():  # its tensors have no address to key a plan by
        return CallPlan(x, options, forced).result(x)
    is_traced = x.query.is_meta or (key is None and torch_private.tracing(x.query))
    if is_traced or (dispatch_modes() and _is_watched()):
        teach_counters()
        return compiled.attention(x, options, backend, is_traced)
    # A list, or a number in a tensor, cannot be part of a key; its plain form can.
    if key is None or Tensor in map(type, options):
        options = checked_options(x, options)
        frame_of(x, options)
        key = key_of(x, options, tuple(backend) if isinstance(backend, list) else backend)
    return (plans.get(key) or new_plan(key, x, options, forced)).result(x)


def _is_watched() -> bool:
    """Tools cannot see our kernels, so they get the operator. It has no forward-mode AD."""
    return not torch_private.transformed() and torch_private.wants_one_operator()


def _not_plain(x: Inputs, options: Options, backend: Names) -> Any:
    if hasattr(x.query, "device_mesh"):
        from attn_dispatch.frontend import dtensor  # slow to import

        if dtensor.splits_cleanly(x, options):
            return dtensor.attention(x, options, functools.partial(attend_sorted, backend=backend))
    options = checked_options(x, options)
    if extra := overrides.beyond_sdpa(x, options):
        raise ValueError(
            "nested tensors, torch.jit.trace, and DTensors that are not 4-D and sharded by "
            f"batch or heads go to torch's own SDPA, which cannot take {extra[0]}"
        )
    return overrides.as_sdpa(x, options, torch_private.sdpa)


def explain(*arguments: Any, gpu: str | int | Gpu | None = None, **keywords: Any) -> Decision:
    """What `attention()` would choose for the same arguments, and why. No backend is run.

    Meta tensors will do. `gpu` is None for the tensors' own device, or another GPU to imagine:
    "sm86", a card's name, or a `Gpu`.
    """
    given = arguments_of(*arguments, **keywords)
    x, options = _sorted(*parted(given), given["attn_mask"], given["linear"])
    if _is_nested_or_sharded(x):
        raise TypeError("explain takes no nested tensors; of a DTensor, pass its to_local()")
    options = checked_options(x, options)
    frame = frame_of(x, options)
    machine = machine_of(x.query.device) if gpu is None else imagined(gpu)
    with torch.no_grad():
        inputs = arrange(frame, options, x)
    call = describe(inputs, options, wanted_gradients(x), machine.device)
    return Choice(call, machine, forced_by(given["backend"]), options.is_causal).decision
