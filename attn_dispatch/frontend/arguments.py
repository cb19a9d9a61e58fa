"""`attention()`'s arguments, sorted into tensors and options, and checked one by one.

Dynamo traces this module, so it keeps to plain Python.
"""

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import SCALES, Window, operand
from attn_dispatch.frontend.block_masks import as_mask_mod, is_block_mask
from attn_dispatch.frontend.retracing import trace_for
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.linear import Gated, Linear, LinearState
from attn_dispatch.options.scaled import FLOAT8, Scaled
from attn_dispatch.options.top_k import TopK
from attn_dispatch.torch_private import surely

if TYPE_CHECKING:  # slow to import
    from torch.nn.attention.flex_attention import BlockMask
else:
    BlockMask = Any

Mask = Tensor | BlockSparse | TopK | BlockMask
Masks = Mask | tuple[Mask | None, ...] | None
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class LinearOptions(NamedTuple):
    feature_map: Literal["elu", "relu"] | None
    normalize: bool
    eps: float
    return_state: bool


class GatedOptions(NamedTuple):
    l2norm: bool
    return_state: bool  # once checked, it is set with `in_place` too
    in_place: bool


class Options(NamedTuple):
    """The arguments that are not tensors."""

    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    layout: str = "bhsd"
    align: str = "top_left"
    window: Window | None = None
    softcap: float | None = None
    return_lse: bool = False
    mask_mod: Any = None  # a function, until `with_functions` makes it a program's text
    score_mod: Any = None
    linear: LinearOptions | GatedOptions | None = None  # stays last

    def returned(self) -> tuple[str, ...]:
        """The operands whose new values come out beside the output."""
        if self.linear is None or not self.linear.return_state:
            return ()
        return ("state",) if isinstance(self.linear, GatedOptions) else ("kv", "k_sum")


# Names for `unlisted`. Both lists are closed: a route that takes a new argument lists it by itself.
SDPA_ARGUMENTS = ("mask", "bias", "dropout_p", "is_causal", "scale", "enable_gqa", "layout")
SOFTMAX_ARGUMENTS: tuple[str, ...] = (
    *SDPA_ARGUMENTS,
    "align",
    "window",
    "seqlens",
    "softcap",
    "return_lse",
)
SOFTMAX_ARGUMENTS += ("alibi_slopes", "sinks")
FUNCTIONS = ("mask_mod", "score_mod")
_GATED_ARGUMENTS = (
    *("linear", "decay", "beta", "state", "mask", "seqlens"),
    *("is_causal", "scale", "align", "enable_gqa", "layout"),
)
_DEFAULTS = tuple(Options._field_defaults.items())


def unlisted(x: Inputs, options: Options, listed: Sequence[str]) -> list[str]:
    """What a call with checked options has beyond `listed`, in the caller's words."""
    found = [
        name
        for (name, default), value in zip(_DEFAULTS, options, strict=True)
        if name not in listed and value is not None and (default is None or value != default)
    ]
    if x.sparse is not None and "sparse" not in listed:
        found.append("a BlockSparse attn_mask")
    if x.seqlens is not None and "seqlens" not in listed:
        found.append("seqlens")
    others = [name for name in x.optional() if name.partition(":")[0] not in listed]
    return found + [operand(name).argument or name for name in others]


def refuse_unlisted(x: Inputs, options: Options, listed: Sequence[str], route: str) -> None:
    for name in unlisted(x, options, listed):
        is_shown = name in Options._fields and name not in FUNCTIONS
        got = f", got {getattr(options, name)}" if is_shown else ""
        raise ValueError(f"{route} cannot take {name}{got}")


def with_masks(x: Inputs, options: Options, masks: Masks) -> tuple[Inputs, Options]:
    """Merge `attn_mask` into at most one bool mask, one bias, one BlockSparse and one TopK."""
    mask = bias = sparse = None
    block_masks: tuple[Any, ...] = ()
    parts: Sequence[Any] = masks if isinstance(masks, (tuple, list)) else (masks,)
    for part in parts:
        if part is None:
            continue
        if isinstance(part, BlockSparse):
            sparse = part if sparse is None else _intersection(sparse, part)
            continue
        if type(part) is not Tensor:
            if isinstance(part, TopK):
                x = _with_picks(x, part)
                continue
            if is_block_mask(part):
                block_masks += (part,)
                continue
            if torch_private.is_instance(part, "torch.nn.attention.bias", "CausalBias"):
                options, part = _from_causal_bias(x, options, part)
                if part is None:
                    continue
            check_tensor("attn_mask", part, "a tensor, a BlockSparse, a TopK or a tuple of these")
        if part.dtype == torch.bool:
            mask = part if mask is None else _combinable(mask, part) & part
        elif part.dtype in FLOATS:
            bias = part if bias is None else _combinable(bias, part) + part
        else:
            raise TypeError(f"attn_mask must be bool (True attends) or float, got {part.dtype}")
    for part in block_masks:  # last, since a CausalBias may change the alignment
        check_tensor("query", x.query)
        check_tensor("key", x.key)
        function = as_mask_mod(part, x, options.layout, options.align)
        x, text = _traced("mask_mod", function, x, options.mask_mod)
        options = Options(*options._replace(mask_mod=text))
    return Inputs(x.query, x.key, x.value, mask, bias, sparse, *x[6:]), options


def with_functions(x: Inputs, options: Options) -> tuple[Inputs, Options]:
    """Turn `mask_mod` and `score_mod` into programs, and what they capture into operands."""
    if options.mask_mod is None and options.score_mod is None:
        return x, options
    x, mask_mod = _traced("mask_mod", options.mask_mod, x)
    x, score_mod = _traced("score_mod", options.score_mod, x)
    return x, Options(*options._replace(mask_mod=mask_mod, score_mod=score_mod))


def _traced(
    name: str, function: Any, x: Inputs, earlier: str | None = None
) -> tuple[Inputs, str | None]:
    if function is None:
        return x, None
    if not callable(function):
        hint = (
            ": pass it as attn_mask"
            if isinstance(function, Tensor) or is_block_mask(function)
            else ""
        )
        raise TypeError(f"{name} must be a function or None, got {type(function).__name__}{hint}")
    check_tensor("query", x.query)
    extras = dict(x.extras)
    text = trace_for(name, x.query, extras, earlier).program_of(function)
    return Inputs(*x[:10], extras), text


def _with_picks(x: Inputs, top: TopK) -> Inputs:
    if (earlier := x.extras.get("picks")) is not None:
        top = TopK(earlier[..., 0], earlier.shape[-1]) & top
    picks = top.indices.unsqueeze(-1).expand(*top.indices.shape, top.block)
    return Inputs(*x[:10], {**x.extras, "picks": picks})


def with_scales(x: Inputs) -> Inputs:
    """Split a `Scaled` key or value into its data and its scale."""
    cache: list[Any] = [x.key, x.value]
    extras = dict(x.extras)
    for place, name in enumerate(("key", "value")):
        if isinstance(given := cache[place], Scaled):
            cache[place], extras[SCALES[place]] = given.data, _scale(f"a Scaled {name}", given)
    return Inputs(x.query, cache[0], cache[1], *x[3:10], extras)


def _scale(name: str, given: Scaled) -> Tensor:
    data, scale = given.data, given.scale
    check_tensor(f"{name}'s data", data)
    if data.dtype not in FLOAT8:
        raise TypeError(f"{name}'s data must be {FLOAT8[0]} or {FLOAT8[1]}, got {data.dtype}")
    if data.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} takes no gradient: detach it")
    if not isinstance(scale, Tensor):
        one = torch.ones((), dtype=torch.float32, device=data.device)
        return one * _number(f"{name}'s scale", scale)  # `torch.full` would compile the number in
    if scale.dtype != torch.float32:
        raise TypeError(
            f"{name}'s scale must be a number, or a float32 tensor shaped (), (key heads,) or "
            f"(batch, key heads), got {scale.dtype}"
        )
    return scale


def _intersection(first: BlockSparse, second: BlockSparse) -> BlockSparse:
    return first.derived(("and", second), lambda: first & second)


def clash(first: int, second: int) -> bool:
    """Whether two sizes do not broadcast. Those that depend on data are checked at run time."""
    return surely(first != second) and surely(first != 1) and surely(second != 1)


def _combinable(first: Tensor, second: Tensor) -> Tensor:
    pairs = zip(first.shape[::-1], second.shape[::-1], strict=False)
    if any(clash(a, b) for a, b in pairs) or first.device != second.device:
        raise ValueError(
            f"the parts of attn_mask do not combine: {tuple(first.shape)} on {first.device} "
            f"and {tuple(second.shape)} on {second.device}"
        )
    return first


def _from_causal_bias(x: Inputs, options: Options, bias: Any) -> tuple[Options, Tensor | None]:
    check_tensor("query", x.query)
    check_tensor("key", x.key)
    align = "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"
    lengths = (bias.seq_len_q, bias.seq_len_kv)
    axis = -3 if options.layout == "bshd" else -2
    fits = (x.query.shape[axis:][0], x.key.shape[axis:][0]) == lengths
    positional = options.is_causal or options.window or x.alibi_slopes is not None
    positional = positional or options.mask_mod or options.score_mod
    if align == "top_left" and options.align == align:
        return options._replace(is_causal=True), None
    if fits and x.seqlens is None and not positional:
        return options._replace(is_causal=True, align=align), None
    dense = torch.ones(lengths, dtype=torch.bool, device=x.query.device)
    return options, dense.tril(lengths[1] - lengths[0] if align == "bottom_right" else 0)


def with_linear(x: Inputs, options: Options, linear: Linear | Gated) -> tuple[Inputs, Options]:
    """Split `linear` into its state and its options, and apply a callable feature map."""
    if isinstance(linear, Gated):
        return _with_gates(x, options, linear)
    if not isinstance(linear, Linear):
        raise TypeError(f"linear must be a Linear, a Gated or None, got {linear!r}")
    query, key, name, state = x.query, x.key, linear.feature_map, linear.state
    if callable(name):
        check_tensor("query", query)
        check_tensor("key", key)
        query, key, name = name(query), name(key), None
    if state is not None and not isinstance(state, LinearState):
        if not isinstance(state, (tuple, list)) or len(state) != 2:
            raise TypeError(f"linear.state must be (kv, k_sum), got {type(state).__name__}")
        state = LinearState(*state)
    settings = LinearOptions(name, linear.normalize, linear.eps, linear.return_state)
    # This runs on every linear call, and `_replace` takes twice as long.
    return Inputs(query, key, *x[2:9], state, x.extras), Options(*options[:-1], settings)


def _with_gates(x: Inputs, options: Options, gated: Gated) -> tuple[Inputs, Options]:
    """A gate for each head gains a last dimension of 1."""
    check_tensor("value", x.value)
    extras = dict(x.extras)
    for name, gate in (("decay", gated.decay), ("beta", gated.beta)):
        if gate is not None:
            check_tensor(f"linear.{name}", gate)
            extras[name] = gate.unsqueeze(-1) if gate.ndim < x.value.ndim else gate
    if gated.state is not None:
        check_tensor("linear.state", gated.state)
        extras["state"] = gated.state
    settings = GatedOptions(gated.l2norm, gated.return_state, gated.in_place)
    return Inputs(*x[:10], extras), Options(*options[:-1], settings)


def compact_copy(x: Tensor) -> Tensor:
    """A copy in which what was broadcast stays broadcast."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())].clone().expand(x.shape)


def savable(x: Inputs) -> Inputs:
    """For training, copy what was made under `inference_mode`: autograd refuses to save it."""
    if not any(getattr(t, "requires_grad", False) for t in x.operands().values()):
        return x
    copies: dict[int, Tensor] = {}  # a tensor that is passed twice stays one tensor

    def own(t: Any) -> Any:
        if not (isinstance(t, Tensor) and t.is_inference()):
            return t
        if id(t) not in copies:
            copies[id(t)] = compact_copy(t)
        return copies[id(t)]

    if isinstance(x.seqlens, flat.SEQLENS):
        x = x._replace(seqlens=flat.map_seqlens(x.seqlens, own))
    return x.map(lambda _, tensor: own(tensor))


def check_tensor(name: str, x: object, expected: str = "a tensor") -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be {expected}, got {type(x).__name__}")


def checked_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be a Python int, got {value!r}")
    if surely(value < 0):
        raise ValueError(f"{name} must not be negative, got {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad:
        value = value.item()
    if not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not -math.inf < value < math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} must be finite, got {value}")
    return value if isinstance(value, (float, torch.SymFloat)) else float(value)  # type: ignore[return-value]


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, Tensor) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _one_of(name: str, value: Any, *allowed: str | None) -> Any:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, got {value!r}")
    return value


def _window(window: Any) -> Window | None:
    if window is None:
        return None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be (left, right), with None for no bound, got {window!r}")
    left, right = window
    return (
        None if left is None else checked_count("window's left side (None is unbounded)", left),
        None if right is None else checked_count("window's right side (None is unbounded)", right),
    )


def checked_options(x: Inputs, given: Options) -> Options:
    """The same options as plain Python values, or an error that names the wrong one."""
    options = Options(
        dropout_p=_number("dropout_p", given.dropout_p),
        is_causal=_flag("is_causal", given.is_causal),
        scale=None if given.scale is None else _number("scale", given.scale),
        enable_gqa=_flag("enable_gqa", given.enable_gqa),
        layout=_one_of("layout", given.layout, "bhsd", "bshd"),
        align=_one_of("align", given.align, "top_left", "bottom_right"),
        window=_window(given.window),
        softcap=None if given.softcap is None else _number("softcap", given.softcap),
        return_lse=_flag("return_lse", given.return_lse),
        mask_mod=given.mask_mod,
        score_mod=given.score_mod,
        linear=None if given.linear is None else _linear(given.linear),
    )
    if isinstance(options.linear, GatedOptions):
        refuse_unlisted(x, options, _GATED_ARGUMENTS, "gated attention")
        if not options.is_causal:
            raise ValueError("gated attention is a recurrence: pass is_causal=True")
    elif options.linear is not None:
        listed = ("linear", "kv", "k_sum", "mask", "is_causal", "align", "enable_gqa", "layout")
        refuse_unlisted(x, options, (*listed, "seqlens"), "linear attention")
    if not 0 <= options.dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {options.dropout_p}")
    if options.softcap is not None and options.softcap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {options.softcap}")
    return options


def _linear(linear: LinearOptions | GatedOptions) -> LinearOptions | GatedOptions:
    if isinstance(linear, GatedOptions):
        in_place = _flag("linear.in_place", linear.in_place)
        return_state = _flag("linear.return_state", linear.return_state) or in_place
        return GatedOptions(_flag("linear.l2norm", linear.l2norm), return_state, in_place)
    eps = _number("linear.eps", linear.eps)
    if eps < 0:
        raise ValueError(f"linear.eps must not be negative, got {eps}")
    return LinearOptions(
        _one_of("linear.feature_map, unless callable,", linear.feature_map, "elu", "relu", None),
        _flag("linear.normalize", linear.normalize),
        eps,
        _flag("linear.return_state", linear.return_state),
    )
