"""Zeros for the rows of a result that lie in no packed sequence."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._runtime import launch
from .._runtime.launch import Strided
from .arguments import Problem
from .chunks import strided_at

_SHARES = 8  # programs for each head


class _Variant(NamedTuple):
    rows: int = 16
    columns: int = 256
    warps: int = 4
    stages: int = 1


def clear_spare_rows(result: Tensor, problem: Problem) -> None:
    _, heads, _, dim = result.shape
    launch.launch(_clear, (heads, _SHARES, 1), _Variant(), launch.strided(result), dim, problem)


@triton.jit
def _clear(result: Strided, dim: tl.tensor, problem: Problem, C: tl.constexpr) -> None:
    first, end = tl.load(problem.offsets), tl.load(problem.offsets + problem.sequences)
    count = problem.length - (end - first)
    for start in range(tl.program_id(1) * C.rows, count, tl.num_programs(1) * C.rows):
        spare, columns = start + tl.arange(0, C.rows)[:, None], tl.arange(0, C.columns)[None, :]
        rows = tl.where(spare < first, spare, spare + (end - first))
        pointers = strided_at(result, 0, tl.program_id(0), rows, columns)
        tl.store(pointers, 0.0, (spare < count) & (columns < dim))
