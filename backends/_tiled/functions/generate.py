"""The Triton functions of a program. Each ends with `at`, which is (b, h, p, j), and a `Captured`.

They are compiled for the program's text and its operands' dtypes, and for no value or size. With
`walked`, which is the index that counts a tile's columns, `at` ends with a `spread.Lines`.
"""

import functools
import hashlib
import inspect
import linecache
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from attn_dispatch.contract.program import (
    INDICES,
    SMALL_NUMBER,
    Step,
    compared_as,
    is_operand,
    parse,
)

from ..._shared.intervals import Interval, Intervals, are_points, bound, fitted
from . import pointwise, spread
from .code import COMPARISONS, Code, Value
from .derivatives import DERIVATIVES
from .lines import Line, lines_of
from .requirements import LONGEST

_ARGUMENTS = "at, captured"
# A step whose result is no float, or one of these, can turn on the last bit of what it reads.
_SENSITIVE = "floor ceil round trunc sign floor_divide remainder fmod sin cos tan"
_kept = functools.lru_cache(maxsize=256)


class Typed(NamedTuple):
    """A program's text, and the dtypes of a call's operands in the order of its `Captured`."""

    text: str
    operands: tuple[tuple[str, torch.dtype], ...]


def typed(text: str, extras: Mapping[str, Tensor]) -> Typed:
    return Typed(text, tuple((name, x.dtype) for name, x in extras.items() if is_operand(name)))


@_kept
def mask(program: Typed, walked: str | None = None) -> Any:
    """Gives a bool that broadcasts as the indices do."""
    body = _Body(program, walked)
    return body.compiled(_ARGUMENTS, body.result.to(torch.bool))


@_kept
def score(program: Typed, walked: str | None = None) -> Any:
    """From a tile of scores to the new ones."""
    body = _Body(program, walked)
    return body.compiled(f"score, {_ARGUMENTS}", body.as_tile(body.result))


@_kept
def score_gradient(
    program: Typed, owns_keys: bool, learned: tuple[str, ...], walked: str | None = None
) -> Any:
    """From `gradient, seen, score` to the gradient of the scores before the function.

    It adds to the gradients of the `learned` operands too. Those that only keys index are
    left to the kernel that owns keys, so that every sum runs along the rows of a tile.
    """
    body = _Body(program, walked)
    depends, given = body.program.depends, Value(body.code, "gradient", torch.float32)
    gradients = {body.program.result: given}
    for step in reversed(body.program.steps):
        if step.name in gradients and step.operation in DERIVATIVES:
            operands = (body.value(name) for name in step.reads)
            parts = DERIVATIVES[step.operation](
                gradients[step.name], body.value(step.name), *operands
            )
            for name, part in zip(step.reads, parts, strict=True):
                if body.dtypes[name].is_floating_point:
                    gradients[name] = gradients[name] + part if name in gradients else part
    for name, part in gradients.items():
        is_of_keys = depends[name] & {"p", "j", "score"} == {"j"}
        if is_of_keys == owns_keys:
            body.add_gradient(name, part, learned)
    found = gradients.get("score", body.code.constant(0, torch.float32))
    if found is not given:  # the function may be infinite where a key is hidden
        found = found.where(Value(body.code, "seen", torch.bool), 0)
    return body.compiled(f"gradient, seen, score, {_ARGUMENTS}", body.as_tile(found))


@_kept
def tile_bounds(program: Typed) -> Any:
    """Gives whether the mask is surely True throughout each tile, and may be True.

    `p` and `j` are (1 or tiles, side). What depends on one of them alone is evaluated.
    """
    body = _Body(program)
    return body.compiled(_ARGUMENTS, *body.bounded(body.program.steps_on("p", "j"), {}))


@_kept
def run_bounds(program: Typed, walked: str) -> Any:
    """Likewise for runs of tiles. `walked`, which is "p" or "j", is each run's first and last."""
    body = _Body(program)
    pair = body.value(walked).name
    ends = (body.code.let(f"{pair}[{end}].to(tl.float64)", torch.float64) for end in (0, 1))
    bounds = body.bounded(body.program.steps_on(walked), {walked: Interval(*ends)})
    return body.compiled(_ARGUMENTS, *bounds)


class _Body:
    """A program's values, in code that keeps only those which the results need."""

    def __init__(self, program: Typed, walked: str | None = None) -> None:
        self.program, self.code = parse(program.text), Code()
        self.dtypes = self.program.dtypes(dict(program.operands))
        self._tables = {x: f"captured.tables[{n}]" for n, (x, _) in enumerate(program.operands)}
        self._steps = {step.name: step for step in self.program.steps}
        self._values = {
            name: Value(self.code, f"at[{place}]", torch.int64, reach=LONGEST)
            for place, name in enumerate(INDICES)
        }
        self._values["score"] = Value(self.code, "score", torch.float32)
        self._lines = lines_of(self.program, walked) if walked else {}
        index = functools.partial(Value, self.code, dtype=torch.int64, reach=2 * LONGEST)
        # Any query and key on a diagonal give its values.
        self._by_line: dict[Line, dict[str, Value]] = {
            "rows": dict.fromkeys("pj", index("at[4].rows", reach=LONGEST)),
            "columns": dict.fromkeys("pj", index("at[4].columns", reach=LONGEST)),
            "diagonals": {"p": index("at[4].differences"), "j": index("(at[0] * 0)", reach=0)},
        }
        self._exact = self._exact_values()
        for step in self.program.steps:
            self._values[step.name] = self._spread(step) or self._written(step, self.value)
        self.result = self._values[self.program.result]

    def _spread(self, step: Step) -> Value | None:
        if not (line := self._lines.get(step.name)):
            return None
        vector = self._on_line(line, step.name)
        return self.code.let(f"spread.{line}({vector.name}, at[4])", vector.dtype, vector.reach)

    def _on_line(self, line: Line, name: str) -> Value:
        known = self._by_line[line]
        if not self.program.depends[name] & {"p", "j"}:
            return self.value(name)
        if name not in known:
            known[name] = self._written(self._steps[name], functools.partial(self._on_line, line))
        return known[name]

    def value(self, name: str) -> Value:
        if not is_operand(name):
            return self._values[name]
        known = {"reach": SMALL_NUMBER} if name.startswith("number_small") else {}
        return self.code.loaded(f"{self._tables[name]}.pointer", self.dtypes[name], **known)

    def _exact_values(self) -> set[str]:
        exact: set[str] = set()
        for step in reversed(self.program.steps):
            is_smooth = self.dtypes[step.name].is_floating_point and step.name not in exact
            if not is_smooth or step.operation in _SENSITIVE.split():
                exact.update(step.reads)
        return exact

    def _written(self, step: Step, value: Callable[[str], Value]) -> Value:
        operands = [value(name) for name in step.reads[step.operation == "index" :]]
        self.code.is_exact = step.name in self._exact
        if step.operation == "index":
            return self._entry(step.reads[0], operands)
        is_comparison = step.operation in COMPARISONS
        dtype = compared_as(step, self.dtypes) if is_comparison else self.dtypes[step.name]
        return self.code.apply(step.operation, dtype, *operands)

    def _places(self, name: str, indices: Iterable[Value]) -> list[Value]:
        size = f"{self._tables[name]}.sizes[{{}}]".format
        return [
            self.code.let(f"pointwise.place({x.name}, {size(dim)}, captured.faults)", x.dtype)
            for dim, x in enumerate(indices)
        ]

    def _entry(self, name: str, indices: Iterable[Value]) -> Value:
        table, places = self._tables[name], self._places(name, indices)
        offset = " + ".join(f"{x.name} * {table}.strides[{dim}]" for dim, x in enumerate(places))
        return self.code.loaded(f"{table}.pointer + ({offset})", self.dtypes[name])

    def add_gradient(self, name: str, part: Value, learned: tuple[str, ...]) -> None:
        """Sum a value's gradient, if it was read from a tensor that takes one."""
        step = self._steps.get(name)
        source, *indices = step.reads if step and step.operation == "index" else [name]
        if source not in learned:
            return
        by_diagonal = self._lines.get(name) == "diagonals"
        value = functools.partial(self._on_line, "diagonals") if by_diagonal else self.value
        table, offset = self._tables[source], "0"
        for dim, x in enumerate(self._places(source, map(value, indices))):
            offset = f"({offset} * {table}.sizes[{dim}] + {x.name})"
        add = "spread.add_diagonals" if by_diagonal else "pointwise.add_gradient"
        self.code.state(f"{add}({table}.gradient, {offset}, {part.name}, seen)")

    def bounded(self, steps: list[Step], known: Intervals) -> tuple[Value, Value]:
        self.code.is_exact = True
        for name in self.program.inputs_of(steps):
            if name not in known:
                known[name] = fitted(self._extremes(self.value(name)), self.dtypes[name])
        bound(steps, known, self.dtypes, self._entries)
        low, high = known[self.program.result]
        return low > 0, high > 0

    def _extremes(self, x: Value) -> Interval:
        x = x.to(torch.int32) if x.dtype == torch.bool else x
        ends = (f"pointwise.{end}({x.name})" for end in ("least", "greatest"))
        return Interval(*(self.code.let(end, torch.float64) for end in ends))

    def _entries(self, name: str, indices: list[Interval]) -> Interval:
        exact = are_points(indices)
        entry = self._entry(name, (x.low.where(exact, 0).to(torch.int64) for x in indices))
        return Interval(*[entry.double().where(exact, math.nan)] * 2)

    def as_tile(self, x: Value) -> str:
        return f"tl.broadcast({x.to(torch.float32).name}, score)[0]"

    def compiled(self, parameters: str, *results: Value | str) -> Any:
        return jitted(self.code.source("NAME", parameters, *results))


@functools.cache
def jitted(source: str) -> Any:
    """Triton's cache knows a function inside a variant by its name alone, so that is a digest."""
    helpers = inspect.getsource(pointwise) + inspect.getsource(spread)
    digest = hashlib.sha256((source + helpers).encode()).hexdigest()
    name = f"generated_{digest[:24]}"
    source, file = source.replace("NAME", name), f"<{name}>"
    # Triton reads a function's source, as a traceback does.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {**vars(pointwise), "pointwise": pointwise, "spread": spread}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])
