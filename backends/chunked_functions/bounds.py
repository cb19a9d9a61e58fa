"""What a pointwise `mask_mod` may return on a tile, found without evaluating it there.

Whatever depends on the queries alone, or on the keys alone, is evaluated exactly, and its least and
greatest values in each strip or tile are kept. Only the steps that join the two are bounded, by
interval arithmetic on the host.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from attn_dispatch.contract.program import Program

from .._shared import programs
from .._shared.intervals import Interval, Intervals, are_points, bound, fitted


class Bounds:
    def __init__(self, program: Program, operands: Mapping[str, Tensor]) -> None:
        self._program, self._operands = program, programs.broadcastable(program, operands)
        self._joining = program.steps_on("p", "j")
        self._dtypes = program.dtypes({name: x.dtype for name, x in self._operands.items()})

    def extremes(self, indices: dict[str, Tensor]) -> Intervals:
        """For each of the first dimension of `indices`, which lack either `p` or `j`."""
        depends, of_keys = self._program.depends, "j" in indices
        steps = (x for x in self._program.steps if depends[x.name] <= indices.keys())
        values = programs.values_of(steps, self._operands | indices)
        found = {}
        for name in self._program.inputs_of(self._joining):
            if ("j" in depends[name]) == of_keys:
                x = values[name] if values[name].ndim else values[name].view(1, 1, 1, 1)
                ends = (end.cpu().double() for end in (x.amin((1, 2, 3)), x.amax((1, 2, 3))))
                interval = Interval(*(end.expand(len(indices["b"])) for end in ends))
                found[name] = fitted(interval, x.dtype)
        return found

    def result(self, known: Intervals) -> tuple[Tensor, Tensor]:
        """Given both sides' extremes: where the mask is surely True throughout, and may be True."""
        bound(self._joining, known, self._dtypes, self._entries)
        low, high = known[self._program.result]
        return low > 0, high > 0

    def _entries(self, table: str, indices: list[Interval]) -> Interval:
        exact = are_points(indices)
        found = torch.full_like(indices[0].low, math.nan)
        entries = self._operands[table][tuple(x.low[exact].long() for x in indices)]
        found[exact] = entries.cpu().double()
        return Interval(found, found)


def picked(intervals: Intervals, index: Tensor) -> Intervals:
    return {name: Interval(low[index], high[index]) for name, (low, high) in intervals.items()}
