"""The grids behind BlockSparse's constructors, and their picture.

Grids are made on the CPU whatever the default device, so a model built on meta gets real ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

MAX_GRID_BLOCKS = 2**31
PICTURE_SIDE = 40
_DRAW_BLOCKS = 2**22


def local(length: int, block: int, radius: int) -> Tensor:
    row, column = _axes(length, block)
    radius = min(checked_int("radius", radius, minimum=0), len(column))
    return (column >= row - radius) & (column <= row + radius)


def strided(length: int, block: int, stride: int) -> Tensor:
    row, column = _axes(length, block)
    stride = checked_int("stride", stride, minimum=1)
    return local(length, block, stride) | (row % stride == column % stride)


def fixed(
    length: int, block: int, span: int, summary: int, global_rows: bool, heads: int, variants: int
) -> Tensor:
    row, column = _axes(length, block, heads)
    span = checked_int("span", span, minimum=1)
    summary = checked_int("summary", summary, minimum=1)
    variants = checked_int("variants", variants, minimum=1)
    if summary * variants > span:
        raise ValueError(
            f"summary * variants must not exceed span={span}, got {summary * variants}"
        )
    if variants > heads:
        raise ValueError(f"variants={variants} needs at least as many heads, got heads={heads}")
    variant = torch.arange(heads, device="cpu")[:, None] % variants
    first = column // span * span + span - (variant + 1) * summary
    # A short last span keeps its summary by moving it back.
    first = first.clamp(max=len(column) - summary)
    is_summary = (column >= first) & (column < first + summary)
    if len(column) % span:
        is_summary |= (column >= first[:, -1:]) & (column < first[:, -1:] + summary)
    grid = (row // span == column // span) | is_summary[:, None, :]
    if global_rows:
        grid |= is_summary[:, :, None]
    return grid.squeeze(0)


def longformer(length: int, block: int, radius: int, global_blocks: int | Iterable[int]) -> Tensor:
    grid = local(length, block, radius)
    if not isinstance(global_blocks, Iterable):
        global_blocks = range(
            min(checked_int("global_blocks", global_blocks, minimum=0), len(grid))
        )
    for given in global_blocks:
        index = checked_int("an index in global_blocks", given, minimum=-len(grid))
        if index >= len(grid):
            raise ValueError(f"global_blocks names block {index}, but there are only {len(grid)}")
        grid[index] = grid[:, index] = True
    return grid


def with_random_blocks(grid: Tensor, count: int, heads: int, seed: int, causal: bool) -> Tensor:
    """Give each row of each head `count` more live blocks, as far as it has room."""
    side = len(grid)
    count = min(checked_int("random_blocks", count, minimum=0), side)
    generator = torch.Generator().manual_seed(checked_int("seed", seed, minimum=0))
    rows = grid.repeat(heads, 1)
    closed = (grid | torch.ones_like(grid).triu_(1)) if causal else grid
    step = max(_DRAW_BLOCKS // side, 1)
    for head in rows.split(side):
        for part, taken in zip(head.split(step), closed.split(step), strict=True):
            lots = torch.rand(part.shape, generator=generator, dtype=torch.float32, device="cpu")
            part.scatter_(1, lots.masked_fill_(taken, -1).topk(count).indices, True)
    return rows.view(heads, side, side).squeeze(0)


def cover(mask: Tensor, block: int) -> Tensor:
    """The blocks in which a dense mask lets anything through."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a bool tensor (True = attend), got {got}")
    if not 2 <= mask.dim() <= 4:
        raise ValueError(
            f"mask must be ([[batch,] heads,] q_len, kv_len), got shape {tuple(mask.shape)}"
        )
    return _pool(mask, checked_int("block", block, minimum=1))


def picture(layout: Tensor) -> str:
    """The first head's grid, one character a block, or a square of blocks when it is large."""
    grid = layout[(0,) * (layout.dim() - 2)].cpu()
    step = math.ceil(max(grid.shape) / PICTURE_SIDE)
    shades = _pool(grid, step).int() + (~_pool(~grid, step)).int()
    lines = [" ".join(".+#"[shade] for shade in row) for row in shades.tolist()]
    if (count := math.prod(layout.shape[:-2])) > 1:
        lines.append(f"(the first of {count} grids)")
    if step > 1:
        lines.append(f"(a character is {step} x {step} blocks: # all live, + some, . none)")
    return "\n".join(lines)


def checked_int(name: str, value: int, *, minimum: int) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def checked_side(length: int, block: int, heads: int) -> int:
    """The blocks along one side of the square grid."""
    side = -(-checked_int("length", length, minimum=1) // checked_int("block", block, minimum=1))
    if checked_int("heads", heads, minimum=1) * side * side > MAX_GRID_BLOCKS:
        raise ValueError(
            f"a layout of {heads} x {side} x {side} blocks is over the limit of "
            f"{MAX_GRID_BLOCKS:,}: use a larger block"
        )
    return side


def _axes(length: int, block: int, heads: int = 1) -> tuple[Tensor, Tensor]:
    """Row and column indices that broadcast to the square grid."""
    column = torch.arange(checked_side(length, block, heads), device="cpu")
    return column[:, None], column


def _pool(mask: Tensor, step: int) -> Tensor:
    """Whether each `step` x `step` square holds a True. The last ones may be short."""
    for _ in range(2):
        whole = mask.shape[-1] // step
        parts = [mask[..., : whole * step].unflatten(-1, (whole, step)).any(-1)]
        if whole * step < mask.shape[-1]:
            parts.append(mask[..., whole * step :].any(-1, keepdim=True))
        mask = torch.cat(parts, -1).mT
    return mask
