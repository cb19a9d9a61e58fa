"""A grid of live blocks, held dense or, where a large one would be mostly empty, as a list."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private

MAX_GRID_BLOCKS = 2**31
# A grid is dense while it is this small, or has at most this many blocks for each live one.
SMALL_GRID, BLOCKS_FOR_EACH_LIVE = 2**22, 16
_HEADER = 4


class Grid(NamedTuple):
    """Which blocks are live. A block's *cell* is its place in the flattened grid.

    `data` is the bool grid, or int64: the four `sizes`, then the live cells in order. Lists need
    the values, so what is made from a GPU's, a traced or a meta tensor is dense.
    """

    shape: tuple[int, ...]
    data: Tensor

    @property
    def is_dense(self) -> bool:
        return self.data.dtype == torch.bool

    @property
    def sizes(self) -> tuple[int, ...]:
        """(batch or 1, heads or 1, rows, columns)."""
        return _four(self.shape)

    def live(self) -> int:
        return int(self.data.count_nonzero()) if self.is_dense else len(self.data) - _HEADER

    def cells(self) -> Tensor:
        return self.data.flatten().nonzero()[:, 0] if self.is_dense else self.data[_HEADER:]

    def dense(self) -> Tensor:
        if self.is_dense:
            return self.data
        return _marked(self.shape, [self.cells()], self.data.device)

    def to(self, device: torch.device | str) -> Grid:
        return Grid(self.shape, self.data.to(device))

    def transposed(self) -> Grid:
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        if self.is_dense:
            return Grid(shape, self.data.mT)
        batch, head, row, column = coordinates(self.cells(), self.sizes)
        return from_cells(shape, cells_at((batch, head, column, row), _four(shape)).sort().values)

    def rows(self, start: int, stop: int) -> Grid:
        """Some rows, counted through all the heads, as a 2-D grid."""
        columns = self.shape[-1]
        shape = (stop - start, columns)
        if self.is_dense:
            return Grid(shape, self.data.flatten(0, -2)[start:stop])
        cells = self.cells()
        low, high = (int(torch.searchsorted(cells, row * columns)) for row in (start, stop))
        return from_cells(shape, cells[low:high] - start * columns)

    def members(self, batch: Sequence[int], heads: Sequence[int]) -> Grid:
        """The 4-D grid of these batch entries and heads. They may repeat."""
        shape = checked_shape((len(batch), len(heads), *self.shape[-2:]))
        if self.is_dense or not can_list(self.data):
            return _held(self.dense().view(self.sizes)[list(batch)][:, list(heads)])
        down, across = (self.data.new_tensor(list(x)) for x in (batch, heads))
        area, cells = shape[2] * shape[3], self.cells()
        starts = (down[:, None] * self.sizes[1] + across).flatten() * area
        member, place = spread(*(torch.searchsorted(cells, x) for x in (starts, starts + area)))
        return from_cells(shape, member * area + cells[place] % area)

    def refined(self, factor: int, shape: tuple[int, ...]) -> Grid:
        """With each block cut into `factor` x `factor`, then cropped and broadcast to `shape`."""
        if can_list(self.data) and not suits_dense(shape, self._most_live(factor, shape)):
            return from_cells(shape, self._refined_cells(factor, shape))
        finer = self.dense()
        for axis in (-2, -1):
            if factor == 1:
                finer = finer.narrow(axis, 0, shape[axis])
            else:
                index = torch.arange(shape[axis], device=finer.device) // factor
                finer = finer.index_select(axis, index)
        return _held(finer.expand(shape))

    def _most_live(self, factor: int, shape: tuple[int, ...]) -> int:
        copies = math.prod(shape[:-2]) // max(math.prod(self.shape[:-2]), 1)
        return self.live() * factor**2 * copies

    def _refined_cells(self, factor: int, shape: tuple[int, ...]) -> Tensor:
        places = list(coordinates(self.cells(), self.sizes))
        for axis, size in enumerate(_four(shape)):
            scale = factor if axis >= 2 else size if self.sizes[axis] == 1 else 1
            low = places[axis] * scale
            source, finer = spread(low, (low + scale).clamp_max(size))
            places = [finer if i == axis else x[source] for i, x in enumerate(places)]
        return cells_at(places, _four(shape)).sort().values

    def _holds(self, places: Sequence[Tensor]) -> Tensor:
        """Whether the blocks at these 4-D coordinates are live. The batch and heads broadcast."""
        wrapped = [x % size for x, size in zip(places, self.sizes, strict=True)]
        cells = cells_at(wrapped, self.sizes)
        return self.data.flatten()[cells] if self.is_dense else torch.isin(cells, self.cells())


def from_dense(layout: Tensor) -> Grid:
    """A copy of a bool or 0/1 tensor. Listing it would slow a layout that is new at each call."""
    return _held(layout.to(torch.bool, memory_format=torch.contiguous_format, copy=True))


def from_cells(shape: tuple[int, ...], cells: Tensor) -> Grid:
    """`cells` are in order, with no repeats."""
    if suits_dense(shape, len(cells)):
        return _held(_marked(shape, [cells], cells.device))
    return Grid(torch.Size(shape), torch.cat([cells.new_tensor(_four(shape)), cells]))


def from_data(data: Tensor, shape: tuple[int, ...] | None = None) -> Grid:
    """A copy of the grid whose `data` that is, wherever it has been moved since."""
    if data.dtype == torch.bool:
        return from_dense(data)
    if shape is not None and data.is_meta:
        return _held(data.new_empty(shape, dtype=torch.bool))
    return Grid(torch.Size(shape or data[:_HEADER].tolist()), data.to("cpu", copy=True))


def from_chunks(shape: tuple[int, ...], chunks: Iterable[Tensor], most: int | None) -> Grid:
    """From CPU cells in any order, `most` at most if they can be listed. -1 is no cell."""
    if most is None or suits_dense(shape, most):
        return _held(_marked(shape, chunks, torch.device("cpu")))
    return from_cells(shape, torch.cat([cells[cells >= 0] for cells in chunks]).unique())


def union(pair: Sequence[tuple[Grid, int]], shape: tuple[int, ...]) -> Grid:
    """Of two grids, each with the factor that refines it to `shape`."""
    first, second = (grid.refined(factor, shape) for grid, factor in pair)
    if first.is_dense or second.is_dense:
        return _held(torch.logical_or(*_side_by_side(first, second)))
    return from_cells(shape, torch.cat([first.cells(), second.cells()]).unique())


def intersection(pair: Sequence[tuple[Grid, int]], shape: tuple[int, ...]) -> Grid:
    """Likewise. Only the sparser is refined, if it makes a list: the other is looked up."""
    if can_list(pair[0][0].data) and can_list(pair[1][0].data):
        pair = sorted(pair, key=lambda x: x[0]._most_live(x[1], shape))
    first, (other, factor) = pair[0][0].refined(pair[0][1], shape), pair[1]
    if first.is_dense or not can_list(other.data):
        return _held(torch.logical_and(*_side_by_side(first, other.refined(factor, shape))))
    batch, head, row, column = coordinates(first.cells(), first.sizes)
    kept = other._holds((batch, head, row // factor, column // factor))
    return from_cells(shape, first.cells()[kept])


def coordinates(cells: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The batch entry, head, row and column of each cell."""
    rows = cells // sizes[3]
    members = rows // sizes[2]
    return members // sizes[1], members % sizes[1], rows % sizes[2], cells % sizes[3]


def cells_at(places: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Undo `coordinates`."""
    batch, head, row, column = places
    return ((batch * sizes[1] + head) * sizes[2] + row) * sizes[3] + column


def spread(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """For each number of each range `low[i]:high[i]`: `i`, and the number."""
    counts = (high - low).clamp_min(0)
    source = torch.repeat_interleave(counts)
    shift = low + counts - counts.cumsum(0)
    return source, torch.arange(len(source), device=low.device) + shift[source]


def checked_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > MAX_GRID_BLOCKS:
        raise ValueError(
            f"a layout of {' x '.join(map(str, shape))} blocks is over the limit of "
            f"{MAX_GRID_BLOCKS:,}: use a larger block"
        )
    return shape


def suits_dense(shape: tuple[int, ...], live: int) -> bool:
    return math.prod(shape) <= max(SMALL_GRID, BLOCKS_FOR_EACH_LIVE * live)


def is_readable(x: Tensor) -> bool:
    """Whether the host may look at the values now. Fake tensors are a subclass."""
    if torch.compiler.is_compiling() or x.is_meta or type(x) is not Tensor:
        return False
    return not (torch_private.tracing(x) or (x.is_cuda and is_capturing()))


def can_list(x: Tensor) -> bool:
    return x.is_cpu and is_readable(x)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _held(dense: Tensor) -> Grid:
    """Of a bool tensor that nobody will change."""
    return Grid(dense.shape, dense.contiguous())


def _marked(shape: tuple[int, ...], chunks: Iterable[Tensor], device: torch.device) -> Tensor:
    flat = torch.zeros(math.prod(shape) + 1, dtype=torch.bool, device=device)  # the last takes -1
    for cells in chunks:
        flat[cells] = True
    return flat[:-1].view(shape)


def _side_by_side(first: Grid, second: Grid) -> tuple[Tensor, Tensor]:
    device = second.data.device if first.data.is_cpu else first.data.device
    return first.to(device).dense(), second.to(device).dense()


def _four(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + tuple(shape)
