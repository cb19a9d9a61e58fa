"""Writes the body of a Triton function, with torch's meaning for each pointwise operation.

A float of 16 bits is held in float32, and rounded after each step. An int64 is held in int32 while
its size is known to allow that, which halves its cost, and spares a division its subroutine.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from attn_dispatch.contract.call import dtype_name

_NARROW = 2**31 - 1
_ANY = 2**63
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "~{}"}
_TESTS = {
    "isnan": "{0} != {0}",
    "isinf": "tl.abs({}) == pointwise.INF",
    "isfinite": "tl.abs({}) < pointwise.INF",
}
_COMMON = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "square": "{0} * {0}",
    "neg": "-{}",
    "abs": "tl.abs({})",
    "clamp_min": "pointwise.maximum({}, {})",
    "clamp_max": "pointwise.minimum({}, {})",
    **{name: f"pointwise.{name}({{}})" for name in ("sign", "relu")},
    **{
        name: f"pointwise.{name}({{}}, {{}})"
        for name in ("minimum", "maximum", "floor_divide", "remainder")
    },
}
_OF_INTEGERS = {
    **_COMMON,
    **{f"bitwise_{name}": text for name, text in _LOGIC.items()},
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), "{}"),
    "fmod": "{} % {}",
    "pow": "pointwise.power({}, {})",
    "bitwise_left_shift": "pointwise.left_shift({}, {})",
    "bitwise_right_shift": "pointwise.right_shift({}, {})",
}
_LIBDEVICE = (
    "rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf "
    "floor ceil trunc"
)
_OF_FLOATS = {
    **_COMMON,
    **{name: f"libdevice.{name}({{}})" for name in _LIBDEVICE.split()},
    **{name: f"libdevice.{name}({{}}, {{}})" for name in ("pow", "atan2", "fmod")},
    "div": "{} / {}",
    "reciprocal": "1 / {}",
    "sigmoid": "1 / (1 + libdevice.exp(-{}))",
    "sqrt": "libdevice.sqrt_rn({})",
    "round": "libdevice.rint({})",
}
# With torch's very bits. Triton fuses a product with a sum, and approximates a quotient.
_ROUNDED_ALONE = {
    "mul": "libdevice.mul_rn({}, {})",
    "square": "libdevice.mul_rn({0}, {0})",
    "div": "libdevice.div_rn({}, {})",
    "reciprocal": "pointwise.reciprocal({})",
    "sigmoid": "pointwise.reciprocal(1 + libdevice.exp(-{}))",
}
_KEEP_THE_SIZE = (
    "neg abs sign relu floor ceil round trunc minimum maximum clamp_min clamp_max where"
)
# The most that an integer result can be in size, from the same of its operands.
_REACH: dict[str, Callable[..., int]] = {
    **dict.fromkeys(_KEEP_THE_SIZE.split(), lambda *reaches: max(reaches)),
    **dict.fromkeys(("add", "sub"), lambda a, b: a + b),
    **dict.fromkeys(("floor_divide", "fmod", "bitwise_right_shift"), lambda a, b: a),
    **{f"bitwise_{name}": lambda *reaches: 1 << max(reaches).bit_length() for name in _LOGIC},
    "remainder": lambda a, b: b,
    "mul": lambda a, b: a * b,
    "square": lambda a: a * a,
}


def _method(operation: str, reflected: bool = False) -> Callable[..., Any]:
    def method(own: Value, *others: Value | float) -> Value:
        return own.code.on_floats(operation, *((*others, own) if reflected else (own, *others)))

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A variable of the generated code. On floats and bools it has a tensor's methods."""

    code: Code
    name: str
    dtype: torch.dtype
    reach: int = 0  # the most that an integer can be in size

    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("mul")
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __truediv__, __neg__ = _method("div"), _method("neg")
    __floordiv__, __mod__ = _method("floor_divide"), _method("remainder")
    __and__, __or__, __invert__ = (_method(f"logical_{name}") for name in ("and", "or", "not"))
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_method, COMPARISONS)

    def __getattr__(self, operation: str) -> Callable[..., Value]:
        return functools.partial(self.code.on_floats, operation, self)

    def where(self, condition: Value, other: Value | float) -> Value:
        return self.code.on_floats("where", condition, self, other)

    def to(self, dtype: torch.dtype) -> Value:
        return self.code.cast(self, dtype)

    def double(self) -> Value:
        return self.to(torch.float64)

    @property
    def is_wide(self) -> bool:
        return self.dtype == torch.int64 and self.reach > _NARROW


class Code:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # of expressions, in order
        self._statements: list[str] = []
        self.is_exact = False  # whether the next floats are rounded as torch rounds them

    def source(self, name: str, parameters: str, *results: Value | str) -> str:
        """The function, less what neither a result nor a statement needs."""
        returned = ", ".join(x if isinstance(x, str) else x.name for x in results)
        lines = [f"return {returned}", *reversed(self._statements)]
        needed = set(re.findall(r"\w+", " ".join(lines)))
        for text, variable in reversed(self._names.items()):
            if variable in needed:
                lines.append(f"{variable} = {text}")
                needed.update(re.findall(r"\w+", text))
        return "\n    ".join([f"def {name}({parameters}):", *reversed(lines)]) + "\n"

    def state(self, statement: str) -> None:
        """Something to do after all variables are set."""
        self._statements.append(statement)

    def let(self, text: str, dtype: torch.dtype, reach: int = 0) -> Value:
        name = self._names.setdefault(text, f"x{len(self._names)}")
        return Value(self, name, dtype, reach)

    def loaded(self, pointers: str, dtype: torch.dtype, reach: int = _ANY) -> Value:
        reach = min(reach, _limit(dtype))
        text = f"tl.load({pointers}).to({_holder(dtype, reach)})"
        return self.let(text, dtype, reach)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        if dtype == torch.bool:
            return self.let(f"{x.name} != 0", dtype)
        if dtype.is_floating_point:
            return self._float(f"{x.name}.to({_holder(dtype)})", dtype)
        if x.dtype.is_floating_point:
            return self._integer(f"{x.name}.to(tl.int64)", dtype, _ANY)
        return self._integer(x.name, dtype, max(x.reach, 1))

    def apply(self, operation: str, dtype: torch.dtype, *given: Value) -> Value:
        """`dtype` is that of the result, or that in which a comparison is made."""
        if operation.startswith("logical") or (
            dtype == torch.bool and operation.removeprefix("bitwise_") in _LOGIC
        ):
            names = [x.to(torch.bool).name for x in given]
            return self.let(_LOGIC[operation[8:]].format(*names), torch.bool)
        if operation in _TESTS:
            (x,) = given
            x = x if x.dtype.is_floating_point else x.to(torch.float32)
            return self.let(_TESTS[operation].format(x.name), torch.bool)
        first = operation == "where"
        operands = [x.to(dtype) for x in given[first:]]
        if operation == "to":
            return operands[0]
        if dtype == torch.bool:
            numbers = (x.to(torch.int32) for x in operands)
            return self.apply(operation, torch.int32, *given[:first], *numbers).to(dtype)
        names = [x.name for x in operands]
        if operation in COMPARISONS:
            return self.let(f" {COMPARISONS[operation]} ".join(names), torch.bool)
        table = _OF_FLOATS if dtype.is_floating_point else _OF_INTEGERS
        template = f"tl.where({given[0].name}, {{}}, {{}})" if first else table[operation]
        if dtype.is_floating_point:
            if self.is_exact:
                template = _ROUNDED_ALONE.get(operation, template)
            return self._float(template.format(*names), dtype)
        reaches = [x.reach for x in operands]
        reach = _REACH[operation](*reaches) if operation in _REACH else _ANY
        if dtype == torch.int64 and max(reach, *reaches) > _NARROW:
            names = [x.name if x.is_wide else f"{x.name}.to(tl.int64)" for x in operands]
        return self._integer(f"({template.format(*names)})", dtype, reach)

    def on_floats(self, operation: str, *given: Value | float) -> Value:
        """In float32, or in float64 if an operand is."""
        is_double = any(isinstance(x, Value) and x.dtype == torch.float64 for x in given)
        dtype = torch.float64 if is_double else torch.float32
        values = (x if isinstance(x, Value) else self.constant(x, dtype) for x in given)
        return self.apply(operation, dtype, *values)

    def constant(self, number: float, dtype: torch.dtype) -> Value:
        text = repr(float(number)) if math.isfinite(number) else f"float('{number}')"
        # By itself a literal is float32, and Gluon has no `full` without a layout.
        return self.let(f"tl.cast(0.0, {_holder(dtype)}) + {text}", dtype)

    def _float(self, text: str, dtype: torch.dtype) -> Value:
        if dtype.itemsize == 2:
            text = f"({text}).to(tl.{dtype_name(dtype)}).to(tl.float32)"
        return self.let(text, dtype)

    def _integer(self, text: str, dtype: torch.dtype, reach: int) -> Value:
        if reach >= _limit(dtype) or not dtype.is_signed:  # it may wrap around
            text, reach = f"{text}.to(tl.{dtype_name(dtype)})", _limit(dtype)
        return self.let(f"{text}.to({_holder(dtype, reach)})", dtype, reach)


def _limit(dtype: torch.dtype) -> int:
    return 0 if dtype.is_floating_point or dtype == torch.bool else torch.iinfo(dtype).max + 1


def _holder(dtype: torch.dtype, reach: int = 0) -> str:
    if dtype.is_floating_point:
        return "tl.float64" if dtype == torch.float64 else "tl.float32"
    if dtype == torch.bool:
        return "tl.int1"
    return "tl.int64" if dtype == torch.int64 and reach > _NARROW else "tl.int32"
