"""What a pointwise `mask_mod` may return on a tile, found without evaluating it there.

Whatever depends on the queries alone, or on the keys alone, is evaluated exactly, and its least and
greatest values in each strip or tile are kept. Only the steps that join the two are bounded, by
interval arithmetic in float64 on the host.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract.program import INDICES, Program, Step

from .._shared import programs

EXACT = 2**53 - 1  # float64 holds every integer up to this


class Interval(NamedTuple):
    """Bools are 0 and 1. Infinite ends mean that nothing is known, not even that it is no NaN."""

    low: Tensor
    high: Tensor

    def at(self, index: Tensor) -> "Interval":
        return Interval(self.low[index], self.high[index])


Intervals = dict[str, Interval]


class Bounds:
    def __init__(self, program: Program, operands: Mapping[str, Tensor]) -> None:
        self._program, self._operands = program, programs.broadcastable(program, operands)
        self._joining = [x for x in program.steps if {"p", "j"} <= program.depends[x.name]]
        self._dtypes = dict.fromkeys(INDICES, torch.int64)
        self._dtypes |= {name: x.dtype for name, x in self._operands.items()}
        self._dtypes |= {x.name: x.dtype for x in program.steps if x.dtype}

    def extremes(self, indices: dict[str, Tensor]) -> Intervals:
        """For each of the first dimension of `indices`, which lack either `p` or `j`."""
        depends, of_keys = self._program.depends, "j" in indices
        steps = (x for x in self._program.steps if depends[x.name] <= indices.keys())
        values = programs.values_of(steps, self._operands | indices)
        wanted = {self._program.result}
        for step in self._joining:
            wanted.update(step.reads[step.operation == "index" :])
        found = {}
        for name in wanted & values.keys():
            if ("j" in depends[name]) == of_keys:
                x = values[name] if values[name].ndim else values[name].view(1, 1, 1, 1)
                ends = (end.cpu().double() for end in (x.amin((1, 2, 3)), x.amax((1, 2, 3))))
                interval = Interval(*(end.expand(len(indices["b"])) for end in ends))
                found[name] = _fitted(interval, x.dtype)
        return found

    def result(self, known: Intervals) -> tuple[Tensor, Tensor]:
        """Given both sides' extremes: where the mask is surely True throughout, and may be True."""
        nothing = torch.full_like(next(iter(known.values())).low, math.nan)
        for step in self._joining:
            assert step.dtype
            found = self._bounded(step, step.dtype, known) or Interval(nothing, nothing)
            known[step.name] = _fitted(found, step.dtype)
        low, high = known[self._program.result]
        return low > 0, high > 0

    def _bounded(self, step: Step, dtype: torch.dtype, known: Intervals) -> Interval | None:
        name, reads = step.operation, step.reads
        if name == "index":
            return _entries(self._operands[reads[0]], [known[index] for index in reads[1:]])
        given = [known[read] for read in reads]
        if name.startswith("bitwise") and dtype == torch.bool:
            name = name.replace("bitwise", "logical")
        if name in _LOGIC and dtype == torch.bool:
            return _LOGIC[name](*map(_truth, given))
        if name == "where":
            return _either(given[0], *(_fitted(x, dtype) for x in given[1:]))
        if name == "to":
            is_whole = not dtype.is_floating_point
            return Interval(*(end.trunc() if is_whole else end for end in given[0]))
        if name in _COMPARISONS:
            return _COMPARISONS[name](*(_fitted(x, self._compared_as(reads)) for x in given))
        if name not in _ARITHMETIC or (name in _OF_INTEGERS and dtype.is_floating_point):
            return None
        return _ARITHMETIC[name](*(_fitted(x, dtype) for x in given))

    def _compared_as(self, reads: list[str]) -> torch.dtype:
        """As torch promotes: a number counts only if it is of a higher kind."""
        shapes = [() if name.startswith("number") else (1,) for name in reads]
        pairs = zip(shapes, map(self._dtypes.get, reads), strict=True)
        return torch.result_type(*(torch.empty(size, dtype=x, device="cpu") for size, x in pairs))


def _fitted(x: Interval, dtype: torch.dtype) -> Interval:
    """As a tensor of this dtype holds it. Rounding keeps the order, and an overflow does not."""
    low, high = x
    if dtype == torch.bool:
        return Interval(low.nan_to_num(0).clamp(0, 1), high.nan_to_num(1).clamp(0, 1))
    if dtype in (torch.float32, torch.float64):
        low, high = low.to(dtype).double(), high.to(dtype).double()
        holds = low.isfinite() & high.isfinite()
    elif dtype.is_floating_point or dtype.is_complex:  # whose rounding depends on the device
        holds = torch.zeros_like(low, dtype=torch.bool)
    else:
        limits = torch.iinfo(dtype)
        holds = (low >= max(limits.min, -EXACT)) & (high <= min(limits.max, EXACT))
    return Interval(low.where(holds, -math.inf), high.where(holds, math.inf))


def _flags(always: Tensor, ever: Tensor) -> Interval:
    return Interval(always.double(), ever.double())


def _truth(x: Interval) -> Interval:
    return _flags((x.low > 0) | (x.high < 0), (x.low != 0) | (x.high != 0))


def _not(x: Interval) -> Interval:
    return Interval(1 - x.high, 1 - x.low)


def _equal(a: Interval, b: Interval) -> Interval:
    return _flags((a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high))


def _rising(function: Callable[[Tensor, Tensor], Tensor], a: Interval, b: Interval) -> Interval:
    return Interval(function(a.low, b.low), function(a.high, b.high))


def _corners(function: Callable[[Tensor, Tensor], Tensor], a: Interval, b: Interval) -> Interval:
    return Interval(*torch.stack([function(x, y) for x in a for y in b]).aminmax(dim=0))


def _quotient(function: Callable[[Tensor, Tensor], Tensor], a: Interval, b: Interval) -> Interval:
    safe = ((b.low > 0) | (b.high < 0)) & a.low.isfinite()
    return Interval(*(end.where(safe, math.nan) for end in _corners(function, a, b)))


def _remainder(a: Interval, b: Interval) -> Interval:
    one_lap = (b.low == b.high) & (a.low // b.low == a.high // b.low) & a.low.isfinite()
    ends = (a.low % b.low).where(one_lap, 0), (a.high % b.low).where(one_lap, b.high - 1)
    return Interval(*(end.where(b.low > 0, math.nan) for end in ends))


def _size(x: Interval) -> Interval:
    return Interval(x.low.maximum(-x.high).clamp_min(0), x.high.maximum(-x.low))


def _either(condition: Interval, a: Interval, b: Interval) -> Interval:
    hull = a.low.minimum(b.low), a.high.maximum(b.high)
    ends = zip(a, b, hull, strict=True)
    return Interval(
        *(x.where(condition.low > 0, z.where(condition.high > 0, y)) for x, y, z in ends)
    )


def _entries(table: Tensor, indices: list[Interval]) -> Interval:
    """Known where each index has one value, as in a table of blocks."""
    exact = functools.reduce(torch.logical_and, (x.low == x.high for x in indices))
    found = torch.full_like(indices[0].low, math.nan)
    found[exact] = table[tuple(x.low[exact].long() for x in indices)].cpu().double()
    return Interval(found, found)


_least = functools.partial(_rising, torch.minimum)
_greatest = functools.partial(_rising, torch.maximum)
Rules = dict[str, Callable[..., Interval]]
_LOGIC: Rules = {
    "logical_and": _least,
    "logical_or": _greatest,
    "logical_xor": lambda a, b: _not(_equal(a, b)),
    "logical_not": _not,
    "to": lambda x: x,
}
_COMPARISONS: Rules = {
    "lt": lambda a, b: _flags(a.high < b.low, a.low < b.high),
    "le": lambda a, b: _flags(a.high <= b.low, a.low <= b.high),
    "gt": lambda a, b: _COMPARISONS["lt"](b, a),
    "ge": lambda a, b: _COMPARISONS["le"](b, a),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
}
_ARITHMETIC: Rules = {
    "add": functools.partial(_rising, torch.add),
    "sub": lambda a, b: Interval(a.low - b.high, a.high - b.low),
    "mul": functools.partial(_corners, torch.mul),
    "div": functools.partial(_quotient, torch.div),
    "floor_divide": functools.partial(_quotient, torch.floor_divide),
    "remainder": _remainder,
    "neg": lambda x: Interval(-x.high, -x.low),
    "abs": _size,
    "square": lambda x: Interval(*(end.square() for end in _size(x))),
    "minimum": _least,
    "maximum": _greatest,
    "clamp_max": _least,
    "clamp_min": _greatest,
}
_OF_INTEGERS = ("floor_divide", "remainder")
