"""A `mask_mod` or `score_mod` as a program: a list of steps, whose last gives the result.

A program is held as text, so that it can be hashed, pickled and passed to an operator:

    v0: int64 = sub(p, j); v1: bool = lt(v0, number0); v2: bool = index(fixed0, j); ...

`captured0`, `fixed0` and `number0` are the operands "captured:0" and so on: a tensor that may take
a gradient, a tensor that takes none, and a Python number as a 0-D tensor. The text holds none of
their values or sizes, but a whole number up to `SMALL_NUMBER` is named `number_small0`.
"""

import ast
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

INDICES = ("b", "h", "p", "j")
ROWS = ("captured", "fixed", "number", "number_small")
SMALL_NUMBER = 2**24  # kernels work on such numbers and on indices in 32 bits
SEPARATOR = "; "

_UNARY = (
    "abs neg sign reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan "
    "asin acos atan sinh cosh tanh erf sigmoid relu floor ceil round trunc isnan isinf isfinite "
    "logical_not bitwise_not"
)
_BINARY = (
    "add sub mul div floor_divide remainder fmod pow atan2 minimum maximum clamp_min clamp_max "
    "eq ne lt le gt ge logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor "
    "bitwise_left_shift bitwise_right_shift"
)
# Functions of torch's, with how many scalars each takes. With `index` and `to` they are the
# pointwise set. Any other step is named by its path, as "torch.Tensor.sum".
POINTWISE = {**dict.fromkeys(_UNARY.split(), 1), **dict.fromkeys(_BINARY.split(), 2), "where": 3}


@dataclass(frozen=True)
class Ref:
    """An argument of the function, an operand, or an earlier step."""

    name: str


class Step(NamedTuple):
    name: str
    dtype: torch.dtype | None  # None for an operation with several results
    operation: str
    arguments: tuple[Any, ...]  # in the pointwise set all are `Ref`s, but for the dtype of `to`
    keywords: dict[str, Any]

    @property
    def reads(self) -> list[str]:
        return list(_names((self.arguments, tuple(self.keywords.values()))))

    def run(self, values: Mapping[str, Any]) -> Any:
        keywords = {name: _filled(x, values) for name, x in self.keywords.items()}
        found = _function(self.operation)(*_filled(self.arguments, values), **keywords)
        # A number is a tensor here, and must not widen the result as one may.
        return found if self.dtype is None or found.dtype == self.dtype else found.to(self.dtype)


class Program(NamedTuple):
    steps: tuple[Step, ...]  # only those that the result needs
    depends: dict[str, frozenset[str]]  # for each name, the function's arguments that reach it
    operands: tuple[str, ...]
    beyond: tuple[str, ...]  # its operations outside the pointwise set

    @property
    def result(self) -> str:
        return self.steps[-1].name

    def uses(self, argument: str) -> bool:
        return argument in self.depends[self.result]

    def steps_on(self, *arguments: str) -> list[Step]:
        """Those that depend on all of these arguments."""
        return [step for step in self.steps if self.depends[step.name].issuperset(arguments)]

    def inputs_of(self, steps: list[Step]) -> list[str]:
        """The scalars that these steps read and do not make; and the result, if they lack it."""
        reads = [name for step in steps for name in step.reads[step.operation == "index" :]]
        return sorted({self.result, *reads} - {step.name for step in steps})

    def dtypes(self, operands: Mapping[str, torch.dtype]) -> dict[str, torch.dtype]:
        steps = {step.name: step.dtype for step in self.steps if step.dtype}
        return {"score": torch.float32, **dict.fromkeys(INDICES, torch.int64), **operands, **steps}


def compared_as(step: Step, dtypes: Mapping[str, torch.dtype]) -> torch.dtype:
    """As torch promotes a comparison's operands: a number counts only if it is of a higher kind."""
    a, b = (
        torch.empty(() if name.startswith("number") else (1,), dtype=dtypes[name], device="cpu")
        for name in step.reads
    )
    return torch.result_type(a, b)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    *earlier, last = map(parse_step, text.split(SEPARATOR))
    steps, needed = [last], set(last.reads)
    for step in reversed(earlier):
        if step.name in needed:
            steps.append(step)
            needed.update(step.reads)
    steps.reverse()
    operands = tuple(sorted(filter(is_operand, needed)))
    depends = {name: frozenset([name]) for name in ("score", *INDICES)}
    depends |= {name: frozenset() for name in operands}
    for step in steps:
        depends[step.name] = frozenset().union(*(depends[name] for name in step.reads))
    beyond = dict.fromkeys(step.operation for step in steps if "." in step.operation)
    return Program(tuple(steps), depends, operands, tuple(beyond))


def parse_step(text: str) -> Step:
    line: Any = ast.parse(text).body[0]
    call, dtype = line.value, getattr(torch, line.annotation.id, None)
    keywords = {word.arg: _value(word.value) for word in call.keywords}
    arguments = tuple(map(_value, call.args))
    return Step(line.target.id, dtype, ast.unparse(call.func), arguments, keywords)


def is_operand(name: str) -> bool:
    return name.partition(":")[0] in ROWS


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Name(name):
            row = name.rstrip("0123456789")
            return Ref(f"{row}:{name.removeprefix(row)}" if row in ROWS else name)
        case ast.Attribute(_, dtype):
            return getattr(torch, dtype)
        case ast.Tuple(parts):
            return tuple(map(_value, parts))
        case ast.List(parts):
            return list(map(_value, parts))
        case ast.Call(ast.Name(kind), parts):
            return {"slice": slice, "float": float}[kind](*map(_value, parts))
    return ast.literal_eval(node)


def _names(value: Any) -> Iterator[str]:
    if isinstance(value, Ref):
        yield value.name
    elif isinstance(value, (tuple, list)):
        for part in value:
            yield from _names(part)


def _filled(value: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(value, (tuple, list)):
        return type(value)(_filled(part, values) for part in value)
    return values[value.name] if isinstance(value, Ref) else value


def _index(table: Tensor, *indices: Tensor) -> Any:
    return torch.ops.aten.index(table, indices)  # `table[i]` reads a 0-D index on the host


def _getitem(x: Any, key: Any) -> Any:
    """`x[key]`, where a 0-D index is not read on the host."""
    if not isinstance(x, Tensor):  # one of an operation's several results
        return x[key]
    parts = list(key) if isinstance(key, tuple) else [key]
    spanned = x.ndim - sum(part is not None and part is not ... for part in parts)
    dim, rest = 0, []
    for part in parts:
        if isinstance(part, Tensor) and part.ndim == 0 and part.dtype != torch.bool:
            x = _index(x.movedim(dim, 0), part)
        else:
            rest.append(part)
            dim += spanned if part is ... else part is not None
    return x[tuple(rest)]


@functools.cache
def _function(operation: str) -> Callable[..., Any]:
    own = {"index": _index, "to": Tensor.to, "torch.Tensor.__getitem__": _getitem}
    path = operation.removeprefix("torch.").split(".")
    found: Any = own.get(operation) or functools.reduce(getattr, path, torch)
    return found  # type: ignore[no-any-return]
