"""The kernels before and after one that adds up dQ in float32."""

from __future__ import annotations

import triton
import triton.language as tl

from ..._runtime.launch import View
from ..arguments import Problem, Walk
from .backward import Statistics, prepare_rows
from .geometry import find_job
from .memory import load_own, store_own


@triton.jit
def begin_query_sums(
    out: View,
    out_grad: View,
    statistics: Statistics,
    sums: View,
    problem: Problem,
    walk: Walk,
    C: tl.constexpr,
) -> None:
    job = find_job(problem, walk, C)
    do = load_own(out_grad, job, C.value_dim, C.value_width, C)  # (own, value_width)
    o = load_own(out, job, C.value_dim, C.value_width, C)
    prepare_rows(tl.sum(o.to(tl.float32) * do.to(tl.float32), 1), statistics, problem, job, C)
    store_own(sums, None, job, 0, tl.zeros([C.own, C.head_width], tl.float32), C.head_dim, C)


@triton.jit
def end_query_sums(
    sums: View, query_grad: View, problem: Problem, walk: Walk, C: tl.constexpr
) -> None:
    job = find_job(problem, walk, C)
    dq = load_own(sums, job, C.head_dim, C.head_width, C) * problem.scoring.scale
    store_own(query_grad, None, job, 0, dq, C.head_dim, C)
