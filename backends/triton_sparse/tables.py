"""From a grid of blocks to the lists of tiles that programs walk. Plain PyTorch, run once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.options.grids import Grid, cells_at, coordinates, spread, suits_dense

from .._tiled.arguments import WIDEST_STEP, WORD, Bits, Lists, Route, Splits, Walk

# The time of a square tile for each of its pairs. Small tiles reread keys more often.
PAIR_COST = {16: 3.5, 32: 1.9, 64: 1.15, 128: 1.0}
FLAGGED_COST = 0.3  # the share more that a tile takes when blocks cut through it
# A list is shared among programs when it is this many times the mean, and longer than this.
SKEW, SHORTEST_SPLIT = 4, 16


class Tiling(NamedTuple):
    """How one kernel cuts up a call. Rows are keys if `owns_keys`."""

    own: int
    step: int
    row_tiles: int
    column_tiles: int
    band_low: int | None  # row r sees columns r + band_low to r + band_high
    band_high: int | None
    owns_keys: bool
    group: int  # consecutive heads that one program walks in turn


def cheapest_side(grid: Grid, block: int) -> int:
    """The tile side that covers the live blocks in the least time."""
    if block % max(PAIR_COST) == 0:
        return max(PAIR_COST)

    def cost(side: int) -> float:
        counts = (-(-blocks * block // side) for blocks in grid.shape[-2:])
        tiles, flagged = _cover(grid, block, side, side, *counts)
        return (len(tiles) + FLAGGED_COST * int(flagged.sum())) * side**2 * PAIR_COST[side]

    return min((side for side in PAIR_COST if block % (2 * side)), key=cost)


def route(grid: Grid, block: int, tiling: Tiling) -> Route:
    """The route through a grid of query blocks by key blocks, on the grid's device."""
    grid = grid.transposed() if tiling.owns_keys else grid
    sizes = (*grid.sizes[:2], tiling.row_tiles, tiling.column_tiles)
    tiles, flagged = _cover(grid, block, *tiling[:4])
    if (tiling.band_low, tiling.band_high) != (None, None):
        inside = _in_band(tiling, tiles).nonzero()[:, 0]
        tiles, flagged = tiles[inside], flagged[inside]
    column = tiles % tiling.column_tiles
    # One more entry, so that a layout with no live block still has an address.
    entries = torch.cat([2 * column + flagged, column.new_zeros(1)]).int()
    bits = _bits(grid, block, tiling.column_tiles * tiling.step) if flagged.any() else None

    counts = (tiles // tiling.column_tiles).bincount(minlength=math.prod(sizes[:3]))
    items, splits = _share_out(counts.view(sizes[:3]), tiling.group if sizes[1] > 1 else 1)
    lists = Lists(items, *_member_strides(items), entries)
    return Route(Walk(items.shape[2], 1, lists, bits), splits)


def _cover(
    grid: Grid, block: int, own: int, step: int, row_tiles: int, column_tiles: int
) -> tuple[Tensor, Tensor]:
    """The cells of the tiles that touch a live block, and whether each touches a dead one too."""
    sizes = (*grid.sizes[:2], row_tiles, column_tiles)
    if grid.is_dense and suits_dense(sizes, grid.data.numel()):
        live, whole = _dense_cover(grid.data.view(grid.sizes), block, own, step, *sizes[2:])
        tiles = live.flatten().nonzero()[:, 0]
        return tiles, ~whole.flatten()[tiles]
    places = list(coordinates(grid.cells(), grid.sizes))
    for axis, side in ((2, own), (3, step)):
        starts = places[axis] * block
        source, tile = spread(starts // side, (-(-(starts + block) // side)).clamp_max(sizes[axis]))
        places = [tile if i == axis else x[source] for i, x in enumerate(places)]
    tiles, live = cells_at(places, sizes).unique(return_counts=True)
    down, across = (
        (-(-(tile + 1) * side // block)).clamp_max(blocks) - tile * side // block
        for tile, side, blocks in zip(
            coordinates(tiles, sizes)[2:], (own, step), grid.shape[-2:], strict=True
        )
    )
    return tiles, live < down * across


def _dense_cover(
    grid: Tensor, block: int, own: int, step: int, row_tiles: int, column_tiles: int
) -> tuple[Tensor, Tensor]:
    """For each tile: whether any of the blocks that it touches is live, and whether all are."""
    live = whole = grid
    for axis, side, count in ((2, own, row_tiles), (3, step, column_tiles)):
        starts = torch.arange(count, device=grid.device) * side
        first = starts // block
        last = ((starts + side - 1) // block).clamp_max(grid.shape[axis] - 1)
        some, every = live.index_select(axis, first), whole.index_select(axis, first)
        for further in range(1, 1 if block % side == 0 else -(-side // block) + 1):
            index = torch.minimum(first + further, last)
            some |= live.index_select(axis, index)
            every &= whole.index_select(axis, index)
        live, whole = some, every
    return live, whole


def _in_band(tiling: Tiling, tiles: Tensor) -> Tensor:
    row, column = tiles // tiling.column_tiles % tiling.row_tiles, tiles % tiling.column_tiles
    ahead = (column * tiling.step).sub_(row, alpha=tiling.own)
    least = None if tiling.band_low is None else tiling.band_low - tiling.step + 1
    most = None if tiling.band_high is None else tiling.band_high + tiling.own - 1
    return ahead.clamp(least, most) == ahead


def _bits(grid: Grid, block: int, columns: int) -> Bits:
    """One bit for each column of each row of blocks. The last block reaches to the end."""
    count, last = -(-columns // WIDEST_STEP) * WIDEST_STEP // WORD, grid.shape[-1] - 1
    words = grid.data.new_zeros((*grid.sizes[:2], count, grid.shape[-2]), dtype=torch.int32)
    if grid.is_dense:
        starts = torch.arange(count, device=words.device) * WORD
        for bit in range(WORD):
            blocks = ((starts + bit) // block).clamp_max(last)
            words |= grid.data.view(grid.sizes).mT.index_select(2, blocks).int() << bit
    else:
        batch, head, row, column = coordinates(grid.cells(), grid.sizes)
        low = column * block
        high = (low + block).masked_fill(column == last, count * WORD).clamp_max(count * WORD)
        source, word = spread(low // WORD, -(-high // WORD))
        first, end = ((x[source] - word * WORD).clamp(0, WORD) for x in (low, high))
        cells = cells_at((batch[source], head[source], word, row[source]), words.shape)
        words.view(-1).index_add_(0, cells, ((1 << end) - (1 << first)).int())  # no bit is shared
    batch_stride, head_stride = (words.stride(axis) * (words.shape[axis] > 1) for axis in (0, 1))
    return Bits(words, batch_stride, head_stride, words.stride(2), min(block, 2**30))


def _share_out(counts: Tensor, group: int) -> tuple[Tensor, Splits | None]:
    """Give each row tile one program, or several if its list is long; the longest come first.

    The heads of a group get the same programs in the same order, since one program walks them all.
    """
    batch, heads, rows = counts.shape
    firsts = counts.flatten().cumsum(0).view_as(counts) - counts
    longest = counts.view(batch, heads // group, group, rows).amax(2).repeat_interleave(group, 1)
    limit = max(SHORTEST_SPLIT, round(SKEW * longest.float().mean().item()))
    pieces = (-(-longest // limit)).clamp_min(1)
    slots = pieces * (pieces > 1)
    first_slots = slots.cumsum(2) - slots

    # Heads differ in how many programs they need. Spare ones get a row past the end.
    ends = pieces.cumsum(2)
    programs = torch.arange(int(ends.max()), device=counts.device).expand(batch, heads, -1)
    tile = torch.searchsorted(ends, programs.contiguous(), right=True)
    is_real, row = tile < rows, tile.clamp_max(rows - 1)
    count, parts = counts.gather(2, row) * is_real, pieces.gather(2, row)
    part = (programs - (ends - pieces).gather(2, row)) * is_real
    begin, end = count * part // parts, count * (part + 1) // parts
    slot = (first_slots.gather(2, row) + part).where(is_real & (parts > 1), -1)
    items = torch.stack([tile, firsts.gather(2, row) + begin, end - begin, slot], 3)
    order = (longest.gather(2, row) // parts * is_real).argsort(dim=2, descending=True, stable=True)
    items = items.take_along_dim(order[..., None], 2).int()
    return items, _splits(slots[:, ::group], first_slots[:, ::group])


def _splits(slots: Tensor, first_slots: Tensor) -> Splits | None:
    count = int(slots.count_nonzero(2).max())
    if count == 0:
        return None
    most, row = slots.topk(count, dim=2)
    tile = row.where(most > 0, slots.shape[2])
    table = torch.stack([tile, first_slots.gather(2, row), most], 3).int()
    return Splits(table, *_member_strides(table), count, int(slots.sum(2).max()))


def _member_strides(table: Tensor) -> tuple[int, int]:
    batch, heads, rows, _ = table.shape
    return heads * rows * (batch > 1), rows * (heads > 1)
