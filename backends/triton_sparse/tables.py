"""From a grid of blocks to the lists of tiles that programs walk. Plain PyTorch, run once."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..triton_common.arguments import WIDEST_STEP, WORD, Bits, Lists, Route, Splits, Walk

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


def cheapest_side(grid: Tensor, block: int) -> int:
    """The tile side that covers the live blocks in the least time."""
    if block % max(PAIR_COST) == 0:
        return max(PAIR_COST)

    def cost(side: int) -> float:
        counts = (-(-blocks * block // side) for blocks in grid.shape[2:])
        live, whole = (int(x.count_nonzero()) for x in _cover(grid, block, side, side, *counts))
        return (live + FLAGGED_COST * (live - whole)) * side**2 * PAIR_COST[side]

    return min((side for side in PAIR_COST if block % (2 * side)), key=cost)


def route(grid: Tensor, block: int, tiling: Tiling) -> Route:
    """The route through a bool (batch, heads, query blocks, key blocks) grid."""
    grid = grid.mT if tiling.owns_keys else grid
    live, whole = _cover(grid, block, *tiling[:4])
    live = live & _in_band(tiling, grid.device)
    batch, head, row, column = live.nonzero(as_tuple=True)
    flagged = ~whole[batch, head, row, column]
    # One more entry, so that a layout with no live block still has an address.
    entries = torch.cat([2 * column + flagged, column.new_zeros(1)]).int()
    bits = _bits(grid, block, tiling.column_tiles * tiling.step) if flagged.any() else None

    flat_row = (batch * grid.shape[1] + head) * tiling.row_tiles + row
    counts = flat_row.bincount(minlength=live.shape[:3].numel()).view(live.shape[:3])
    items, splits = _share_out(counts, tiling.group if grid.shape[1] > 1 else 1)
    lists = Lists(items, *_member_strides(items), entries)
    return Route(Walk(items.shape[2], 1, lists, bits), splits)


def _cover(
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


def _in_band(tiling: Tiling, device: torch.device) -> Tensor:
    rows = torch.arange(tiling.row_tiles, device=device)[:, None] * tiling.own
    columns = torch.arange(tiling.column_tiles, device=device) * tiling.step
    inside = torch.ones((), dtype=torch.bool, device=device)
    if tiling.band_low is not None:
        inside = inside & (columns + tiling.step > rows + tiling.band_low)
    if tiling.band_high is not None:
        inside = inside & (columns < rows + tiling.own + tiling.band_high)
    return inside


def _bits(grid: Tensor, block: int, columns: int) -> Bits:
    """One bit for each column of each row of blocks."""
    starts = torch.arange(0, -(-columns // WIDEST_STEP) * WIDEST_STEP, WORD, device=grid.device)
    words = grid.new_zeros((*grid.shape[:2], len(starts), grid.shape[2]), dtype=torch.int32)
    for bit in range(WORD):
        blocks = ((starts + bit) // block).clamp_max(grid.shape[3] - 1)
        words |= grid.mT.index_select(2, blocks).int() << bit
    batch, heads = (words.stride(axis) * (words.shape[axis] > 1) for axis in (0, 1))
    return Bits(words, batch, heads, words.stride(2), min(block, 2**30))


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
