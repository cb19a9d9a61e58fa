"""Device code: a warp group's products, and stages of shared memory that a loader warp fills."""

from __future__ import annotations

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..arguments import GROUP_ROWS
from ..device.memory import Source

ROWS = tl.constexpr(GROUP_ROWS)
_LOADER_REGISTERS = 24


@gluon.constexpr_function
def product_layout(width: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(width, 256), 16])


@gluon.constexpr_function
def operand_layout(width: int) -> Any:
    """Of the left operand of a product that is this wide."""
    return gl.DotOperandLayout(0, product_layout(width), 2)


@gluon.jit
def zeros(WIDTH: tl.constexpr) -> tl.tensor:
    return gl.zeros([ROWS, WIDTH], gl.float32, product_layout(WIDTH))


@gluon.jit
def begin_product(own: Source, walked: Source) -> Source:
    """Start own @ walked.T."""
    unused = zeros(walked.shape[0])
    return hopper.warpgroup_mma(own, walked.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def as_operand(tile: tl.tensor, dtype: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(tile.to(dtype), operand_layout(WIDTH))


@gluon.jit
def along_rows(vector: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """One number for each row, shaped to broadcast over a tile."""
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def stage_of(barriers: Source, count: tl.tensor) -> tl.tensor:
    return (count.to(gl.uint32) % barriers.shape[0]).to(gl.int32)


@gluon.jit
def await_stage(barriers: Source, count: tl.tensor, AHEAD: tl.constexpr) -> tl.tensor:
    """Wait for a step's stage. With `AHEAD`, the first phase passes at once."""
    stage, phase = (
        stage_of(barriers, count),
        (count.to(gl.uint32) // barriers.shape[0]).to(gl.int32),
    )
    mbarrier.wait(barriers.index(stage), (phase & 1) ^ AHEAD)
    return stage


@gluon.jit
def new_barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> Source:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in tl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def new_buffer(tensor: Source, STAGES: tl.constexpr) -> Source:
    shape: tl.constexpr = _stacked(STAGES, tensor.block_type)
    return gl.allocate_shared_memory(tensor.dtype, shape, tensor.layout)


@gluon.jit
def as_matrix(tile: Source) -> Source:
    return tile.reshape([tile.shape[tile.rank - 2], tile.shape[tile.rank - 1]])


@gluon.constexpr_function
def added_warps(groups: int) -> list[int]:
    """Of each warp group but the first, which the launch brings, and of the loader."""
    return [4] * (groups - 1) + [1]


@gluon.constexpr_function
def added_registers(groups: int, average: int, loader: int = _LOADER_REGISTERS) -> list[int]:
    """Likewise. The loader counts as a whole group, and gives up all that it can."""
    share = ((groups + 1) * average - loader) // (8 * groups) * 8
    return [share] * (groups - 1) + [loader]


@gluon.constexpr_function
def _stacked(stages: int, block: Any) -> list[int]:
    return [stages, *block.shape]


@gluon.constexpr_function
def vector_layout(warps: int) -> Any:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def corner_of(
    tensor: Source,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
) -> tl.tuple:
    """Where a tile starts in a tensor from `launch.tiles_of`, whose rows stop at `end`."""
    if len(tensor.block_shape) == 5:
        corner = (end, batch, head, tensor.shape[3] - end + row, column)
    else:
        corner = (batch, head, row, column)  # type: ignore[assignment]
    return corner
