"""Device code: 64 wide rows in shared memory, which a warp group gathers for two others."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma

from ..._runtime.releases import async_load, group_barrier
from ..device.memory import Source
from ..hopper.parts import ROWS, begin_product, new_barriers
from . import plan

STEP, TAIL = tl.constexpr(plan.STEP), tl.constexpr(plan.TAIL)
_THREADS = tl.constexpr(128)


class Stage(NamedTuple):
    """So few stages fit that each is loaded, and released, in halves."""

    halves: tl.tuple
    tail: Source
    full: Source  # a barrier for each half. The tail comes with the second
    empty: Source  # one for each warp group, which sums that half


@gluon.jit
def new_tile(dtype: tl.constexpr, WIDTH: tl.constexpr) -> Source:
    return gl.allocate_shared_memory(dtype, [1, ROWS, WIDTH], gl.NVMMASharedLayout(128, 16, 2))


@gluon.jit
def new_stage(dtype: tl.constexpr, C: tl.constexpr) -> Stage:
    halves = (new_tile(dtype, C.half), new_tile(dtype, C.half))
    return Stage(halves, new_tile(dtype, TAIL), new_barriers(2, _THREADS), new_barriers(2, 1))


@gluon.jit
def opened(stage: Stage, count: tl.tensor) -> Stage:
    """Its tiles as matrices. `count` is not negative, which the compiler does not know.

    If it knew a tile's address, it would keep a register for each matrix instruction.
    """
    zero = count >> 31
    halves = (stage.halves[0].index(zero), stage.halves[1].index(zero))
    return Stage(halves, stage.tail.index(zero), stage.full, stage.empty)


@gluon.constexpr_function
def by_lines() -> Any:
    """A layout in which eight threads move 128 bytes of a row."""
    return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def fill(
    stage: Stage, count: tl.tensor, rows: tl.tensor, exists: tl.tensor, DIM: tl.constexpr
) -> None:
    """For the `count`th time. What does not exist is not read, and becomes zeros."""
    stage = opened(stage, count * 0)
    half: tl.constexpr = stage.halves[0].shape[1]
    for side in tl.static_range(2):
        mbarrier.wait(stage.empty.index(side), (count & 1) ^ 1)
        _copy(stage.halves[side], rows, exists, side * half, DIM)
        if side == 1 and 2 * half < DIM:
            _copy(stage.tail, rows, exists, 2 * half, DIM)
        async_copy.mbarrier_arrive(stage.full.index(side), increment_count=False)


@gluon.jit
def begin_products(own: Stage, keys: Stage, count: tl.tensor, DIM: tl.constexpr) -> Source:
    """Start own @ keys.T, as each half of the keys arrives."""
    mbarrier.wait(keys.full.index(0), count & 1)
    pending = begin_product(own.halves[0], keys.halves[0])
    mbarrier.wait(keys.full.index(1), count & 1)
    pending = warpgroup_mma(own.halves[1], keys.halves[1].permute((1, 0)), pending, is_async=True)
    if 2 * own.halves[0].shape[1] < DIM:
        pending = warpgroup_mma(own.tail, keys.tail.permute((1, 0)), pending, is_async=True)
    return pending


@gluon.jit
def release(stage: Stage, wanted: tl.tensor, SIDE: tl.constexpr) -> None:
    group_barrier()
    mbarrier.arrive(stage.empty.index(SIDE), pred=wanted)


@gluon.jit
def _copy(
    tile: Source, rows: tl.tensor, exists: tl.tensor, FIRST: tl.constexpr, DIM: tl.constexpr
) -> None:
    columns = FIRST + gl.arange(0, tile.shape[1], gl.SliceLayout(0, by_lines()))[None, :]
    wanted = exists[:, None]
    if FIRST + tile.shape[1] > DIM:
        wanted &= columns < DIM
    async_load(tile, rows[:, None] + columns, wanted)
