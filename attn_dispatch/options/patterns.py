"""The grids behind BlockSparse's constructors, and their picture.

Grids are made on the CPU whatever the default device, so a model built on meta gets real ones.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.options import grids
from attn_dispatch.options.grids import Grid

PICTURE_SIDE = 40
_CHUNK_BLOCKS = 2**20


class Part(NamedTuple):
    """In each of `heads`, row `rows[i]` sees the columns `starts[i] + offsets` that exist."""

    heads: Tensor
    rows: Tensor
    starts: Tensor
    offsets: Tensor


def square(length: int, block: int, heads: int = 1) -> tuple[int, ...]:
    """The shape of a pattern's grid."""
    side = -(-checked_int("length", length, minimum=1) // checked_int("block", block, minimum=1))
    heads = checked_int("heads", heads, minimum=1)
    return grids.checked_shape((side, side) if heads == 1 else (heads, side, side))


def grid_of(shape: tuple[int, ...], parts: list[Part], causal: bool) -> Grid:
    most = None
    if grids.can_list(parts[0].rows):
        most = sum(len(x.heads) * len(x.rows) * len(x.offsets) for x in parts)
    return grids.from_chunks(shape, _cells(shape[-1], parts, causal, most is not None), most)


def local(shape: tuple[int, ...], radius: int) -> list[Part]:
    radius, rows = min(checked_int("radius", radius, minimum=0), shape[-1] - 1), _range(shape[-1])
    return [Part(_heads(shape), rows, rows, _range(-radius, radius + 1))]


def strided(shape: tuple[int, ...], stride: int) -> list[Part]:
    stride, rows = min(checked_int("stride", stride, minimum=1), shape[-1]), _range(shape[-1])
    beyond = Part(_heads(shape), rows, rows % stride, _range(0, shape[-1], stride))
    return [*local(shape, stride), beyond]


def fixed(
    shape: tuple[int, ...], span: int, summary: int, global_rows: bool, variants: int
) -> list[Part]:
    side, heads, rows = shape[-1], _heads(shape), _range(shape[-1])
    span = checked_int("span", span, minimum=1)
    summary = checked_int("summary", summary, minimum=1)
    variants = checked_int("variants", variants, minimum=1)
    if summary * variants > span:
        raise ValueError(
            f"summary * variants must not exceed span={span}, got {summary * variants}"
        )
    if variants > len(heads):
        raise ValueError(
            f"variants={variants} needs at least as many heads, got heads={len(heads)}"
        )
    parts = [Part(heads, rows, rows // span * span, _range(min(span, side)))]
    for variant in range(variants):
        first = _range(0, side, span) + span - (variant + 1) * summary
        # A short last span keeps its summary by moving it back.
        first = first.clamp_max(side - summary).clamp_min(0)
        summaries = (first[:, None] + _range(min(summary, side))).flatten()
        parts.append(_crossing(heads[variant::variants], rows, summaries))
        if global_rows:
            parts.append(_crossing(heads[variant::variants], summaries, rows))
    return parts


def longformer(
    shape: tuple[int, ...], radius: int, global_blocks: int | Iterable[int]
) -> list[Part]:
    side, heads, rows = shape[-1], _heads(shape), _range(shape[-1])
    if isinstance(global_blocks, Iterable):
        indices = [_checked_index(given, side) for given in global_blocks]
        chosen = torch.tensor(indices, dtype=torch.int64, device="cpu")
    else:
        chosen = _range(min(checked_int("global_blocks", global_blocks, minimum=0), side))
    return [*local(shape, radius), _crossing(heads, rows, chosen), _crossing(heads, chosen, rows)]


def random_blocks(
    shape: tuple[int, ...], taken: Grid, count: int, seed: int, causal: bool
) -> list[Part]:
    """`count` blocks in each row of each head that are not `taken`, as far as it has room.

    Trained models depend on what a seed draws, which is a lot for every block of the grid.
    """
    side, columns = shape[-1], _range(shape[-1])
    count = min(checked_int("random_blocks", count, minimum=0), side)
    generator = torch.Generator().manual_seed(checked_int("seed", seed, minimum=0))
    step, parts = max(_CHUNK_BLOCKS // side, 1), []
    for head in _heads(shape).split(1) if count else ():
        for start in range(0, side, step):
            rows = columns[start : start + step]
            lots = torch.rand(
                len(rows), side, generator=generator, dtype=torch.float32, device="cpu"
            )
            lots.masked_fill_(taken.rows(start, start + len(rows)).dense(), -1)
            if causal:
                lots.masked_fill_(columns > rows[:, None], -1)
            drawn = lots.topk(count).indices.flatten()
            parts.append(Part(head, rows.repeat_interleave(count), drawn, _range(1)))
    return parts


def cover(mask: Tensor, block: int) -> Tensor:
    """The blocks in which a dense mask lets anything through."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a bool tensor (True = attend), got {got}")
    if not 2 <= mask.dim() <= 4:
        raise ValueError(
            f"mask must be ([[batch,] heads,] q_len, kv_len), got shape {tuple(mask.shape)}"
        )
    block = checked_int("block", block, minimum=1)
    grids.checked_shape((*mask.shape[:-2], *(-(-size // block) for size in mask.shape[-2:])))
    return _pool(mask, block)


def picture(layout: Grid) -> str:
    """The first head's grid, one character a block, or a square of blocks when it is large."""
    rows, columns = layout.shape[-2:]
    step = math.ceil(max(rows, columns) / PICTURE_SIDE)
    heights, widths = ((n - _range(0, n, step)).clamp_max(step) for n in (rows, columns))
    cells = layout.rows(0, rows).to("cpu").cells()
    squares = cells // columns // step * len(widths) + cells % columns // step
    live = squares.bincount(minlength=len(heights) * len(widths)).view(len(heights), -1)
    shades = (live > 0).int() + (live == heights[:, None] * widths).int()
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


def _checked_index(given: int, side: int) -> int:
    index = checked_int("an index in global_blocks", given, minimum=-side)
    if index >= side:
        raise ValueError(f"global_blocks names block {index}, but there are only {side}")
    return index % side


def _range(*bounds: int) -> Tensor:
    return torch.arange(*bounds, device="cpu")


def _heads(shape: tuple[int, ...]) -> Tensor:
    return _range(math.prod(shape[:-2]))


def _crossing(heads: Tensor, rows: Tensor, columns: Tensor) -> Part:
    return Part(heads, rows, torch.zeros_like(rows), columns)


def _cells(side: int, parts: list[Part], causal: bool, in_chunks: bool) -> Iterator[Tensor]:
    """The parts' cells, with -1 for a block that is outside the grid or above its diagonal."""
    for heads, all_rows, all_starts, offsets in parts:
        chunks = [(all_rows[:, None], all_starts[:, None])]
        if in_chunks:
            step = max(_CHUNK_BLOCKS // max(len(heads) * len(offsets), 1), 1)
            chunks = list(zip(*(x.split(step) for x in chunks[0]), strict=True))
        for rows, starts in chunks:
            columns = starts + offsets
            outside = (columns < 0) | (columns > (rows if causal else side - 1))
            cells = (heads[:, None, None] * side + rows) * side + columns
            yield cells.masked_fill_(outside, -1).flatten()


def _pool(mask: Tensor, step: int) -> Tensor:
    """Whether each `step` x `step` square holds a True. The last ones may be short."""
    for _ in range(2):
        whole = mask.shape[-1] // step
        parts = [mask[..., : whole * step].unflatten(-1, (whole, step)).any(-1)]
        if whole * step < mask.shape[-1]:
            parts.append(mask[..., whole * step :].any(-1, keepdim=True))
        mask = torch.cat(parts, -1).mT
    return mask
