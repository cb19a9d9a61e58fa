"""Interval arithmetic on a program's steps, in float64.

An end is a tensor, or a value of generated code, which has the same methods.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from attn_dispatch.contract.program import Step, compared_as

EXACT = 2**53 - 1  # float64 holds every integer up to this


class Interval(NamedTuple):
    """Bools are 0 and 1. Infinite ends mean that nothing is known, not even that it is no NaN."""

    low: Any
    high: Any


Intervals = dict[str, Interval]
Entries = Callable[[str, list[Interval]], Interval]  # of the named table, at these indices


def bound(
    steps: Iterable[Step], known: Intervals, dtypes: Mapping[str, torch.dtype], entries: Entries
) -> None:
    """Add these steps to `known`, which has all else that they read."""
    for step in steps:
        dtype, reads = dtypes[step.name], step.reads
        if step.operation == "index":
            found = entries(reads[0], [known[index] for index in reads[1:]])
        else:
            found = _bounded(step, [known[read] for read in reads], dtypes)
        known[step.name] = fitted(found, dtype)


def _bounded(step: Step, given: list[Interval], dtypes: Mapping[str, torch.dtype]) -> Interval:
    name, dtype = step.operation, dtypes[step.name]
    if name.startswith("bitwise") and dtype == torch.bool:
        name = name.replace("bitwise", "logical")
    if name in _LOGIC and dtype == torch.bool:
        return _LOGIC[name](*map(_truth, given))
    if name == "where":
        return _either(given[0], *(fitted(x, dtype) for x in given[1:]))
    if name == "to":
        is_whole = not dtype.is_floating_point
        return Interval(*(end.trunc() if is_whole else end for end in given[0]))
    if name in _COMPARISONS:
        return _COMPARISONS[name](*(fitted(x, compared_as(step, dtypes)) for x in given))
    if name not in _ARITHMETIC or (name in _OF_INTEGERS and dtype.is_floating_point):
        return Interval(*[given[0].low + math.nan] * 2)
    return _ARITHMETIC[name](*(fitted(x, dtype) for x in given))


def fitted(x: Interval, dtype: torch.dtype) -> Interval:
    """As a tensor of this dtype holds it. Rounding keeps the order, and an overflow does not."""
    low, high = x
    if dtype == torch.bool:
        return _flags(low >= 1, ~(high <= 0))
    if dtype in (torch.float32, torch.float64):
        low, high = low.to(dtype).double(), high.to(dtype).double()
        holds = low.isfinite() & high.isfinite()
    elif dtype.is_floating_point or dtype.is_complex:  # whose rounding depends on the device
        holds = low < -math.inf
    else:
        limits = torch.iinfo(dtype)
        holds = (low >= max(limits.min, -EXACT)) & (high <= min(limits.max, EXACT))
    return Interval(low.where(holds, -math.inf), high.where(holds, math.inf))


def are_points(intervals: Iterable[Interval]) -> Any:
    """Where each has one value, as the indices of a table of blocks do."""
    return functools.reduce(operator.and_, (x.low == x.high for x in intervals))


def _flags(always: Any, ever: Any) -> Interval:
    return Interval(always.double(), ever.double())


def _truth(x: Interval) -> Interval:
    return _flags((x.low > 0) | (x.high < 0), (x.low != 0) | (x.high != 0))


def _not(x: Interval) -> Interval:
    return Interval(1 - x.high, 1 - x.low)


def _equal(a: Interval, b: Interval) -> Interval:
    return _flags((a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high))


def _least(a: Interval, b: Interval) -> Interval:
    return Interval(a.low.minimum(b.low), a.high.minimum(b.high))


def _greatest(a: Interval, b: Interval) -> Interval:
    return Interval(a.low.maximum(b.low), a.high.maximum(b.high))


def _corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    low, *others = (function(x, y) for x in a for y in b)
    high = low
    for corner in others:
        low, high = low.minimum(corner), high.maximum(corner)
    return Interval(low, high)


def _quotient(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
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
    "add": lambda a, b: Interval(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: Interval(a.low - b.high, a.high - b.low),
    "mul": functools.partial(_corners, operator.mul),
    "div": functools.partial(_quotient, operator.truediv),
    "floor_divide": functools.partial(_quotient, operator.floordiv),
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
