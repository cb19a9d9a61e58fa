"""Device code: the kernel for dK and dV adds its keys' share of dQ too, which saves two products.

Each warp group hands the others its tile of dS, and multiplies all of them by some columns of the
keys. It does that a step late, so that it seldom waits. TMA adds the result to float32 sums.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

from ..._runtime.releases import group_barrier, tma_add
from ..device.geometry import TileJob
from ..device.memory import Source
from .parts import ROWS, as_matrix, await_stage, zeros
from .pipeline import Pipeline, own_operand


class Rows(NamedTuple):
    """The queries of a step."""

    head: tl.tensor
    start: tl.tensor


@gluon.jit
def begin_share(
    pipeline: Pipeline, turn: tl.tensor, count: tl.tensor, GROUP: tl.constexpr, C: tl.constexpr
) -> Source:
    """Start this group's columns of dS @ K, for the step before `count`.

    A group that has got this far has read the step before that, whose stage is therefore free.
    """
    groups: tl.constexpr = C.own // ROWS
    width: tl.constexpr = C.head_width // groups
    stage = await_stage(pipeline.handed.full, count + 1, 1)
    summing = zeros(width)
    for group in tl.static_range(groups):
        ds = pipeline.handed.tiles.index(stage * groups + group).permute((1, 0))  # (step, ROWS)
        k = own_operand(pipeline, 0, turn, count, group, C).slice(GROUP * width, width, dim=1)
        summing = warpgroup_mma(ds, k, summing, use_acc=group > 0, is_async=True)
    return summing


@gluon.jit
def hand_over(
    pipeline: Pipeline, count: tl.tensor, ds: tl.tensor, GROUP: tl.constexpr, C: tl.constexpr
) -> None:
    """`add_share` tells the others. TMA must have read the last share before that writes."""
    pipeline.handed.tiles.index((count & 1) * (C.own // ROWS) + GROUP).store(ds)
    tma.store_wait(0)


@gluon.jit
def add_share(
    pipeline: Pipeline,
    share: tl.tensor,
    job: TileJob,
    rows: Rows,
    exists: tl.tensor,
    handed: tl.tensor,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`handed` is the count of the step whose dS has just been written, or None."""
    target, staged = pipeline.outlet[0], pipeline.outlet[1].index(GROUP)
    if handed is None:
        tma.store_wait(0)
    as_matrix(staged).store(share)
    fence_async_shared()
    group_barrier()
    if handed is not None:
        mbarrier.arrive(pipeline.handed.full.index(handed & 1))
    if exists:
        tma_add(target, (job.batch, rows.head, rows.start, GROUP * share.shape[1]), staged)
