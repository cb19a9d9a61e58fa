"""Merges a partial result into a running one in a single pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ELEMENTS = 4096


def fused_fold(output: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    batch, heads, rows, dim = output.shape
    width = triton.next_power_of_2(dim)
    height = max(TILE_ELEMENTS // width, 1)
    with torch.cuda.device_of(output):
        _fold[(batch * heads * triton.cdiv(rows, height),)](
            output, output.stride(), lse, lse.stride(), part, part.stride(),
            part_lse, part_lse.stride(), heads, rows, dim, height, width,
        )  # fmt: skip


@triton.jit  # type: ignore[untyped-decorator]
def _rows_of(
    tensor: tl.tensor, strides: tl.tuple, entry: tl.tensor, head: tl.tensor, row: tl.tensor
) -> tl.tensor:
    return tensor + entry * strides[0] + head * strides[1] + row * strides[2]


@triton.jit(do_not_specialize=["heads", "rows"])  # type: ignore[untyped-decorator]
def _fold(
    output: tl.tensor, output_strides: tl.tuple, lse: tl.tensor, lse_strides: tl.tuple,
    part: tl.tensor, part_strides: tl.tuple, part_lse: tl.tensor, part_lse_strides: tl.tuple,
    heads: tl.tensor, rows: tl.tensor, DIM: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    tile, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(rows, HEIGHT)
    entry, head = tile // tiles // heads, tile // tiles % heads
    row, column = tile % tiles * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, WIDTH).to(tl.int64)
    live = row < rows
    inside = live[:, None] & (column < DIM)[None, :]
    lse = _rows_of(lse, lse_strides, entry, head, row)
    output = _rows_of(output, output_strides, entry, head, row)[:, None]
    output += column[None, :] * output_strides[3]
    part = _rows_of(part, part_strides, entry, head, row)[:, None]
    part += column[None, :] * part_strides[3]

    old_lse = tl.load(lse, live, other=0.0)
    new_lse = tl.load(_rows_of(part_lse, part_lse_strides, entry, head, row), live, other=0.0)
    peak = tl.maximum(old_lse, new_lse)
    peak = tl.where(peak == float("-inf"), 0.0, peak)
    old, new = tl.exp(old_lse - peak), tl.exp(new_lse - peak)
    total = old + new
    divisor = tl.where(total == 0, 1.0, total)
    merged = tl.load(output, inside) * (old / divisor)[:, None]
    merged += tl.load(part, inside).to(tl.float32) * (new / divisor)[:, None]
    tl.store(output, merged, inside)
    tl.debug_barrier()  # several warps read each LSE, and one overwrites it
    tl.store(lse, peak + tl.log(total), live)
