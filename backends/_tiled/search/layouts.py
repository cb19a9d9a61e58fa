"""A block layout as the search and the kernels read it, with no host sync. Parts of a body."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime import launch
from ..._runtime.launch import Strided
from ..arguments import WORD, Bits
from ..host.masks import CELL, Cells, as_bits, pack, shape_of_words, word_pointers
from .lists import Squares

_CELL, _WORD = tl.constexpr(CELL), tl.constexpr(WORD)
_WIDEST_BLOCK = 2**30  # wider than any call


class _Variant(NamedTuple):
    warps: int = 2
    stages: int = 1


def squares_of(layout: Tensor, block: int) -> Squares:
    flags = layout.view(torch.int8)
    cells = Cells(flags, *launch.broadcast_strides(flags))
    return Squares(cells, min(block, _WIDEST_BLOCK), is_layout=1)


def bits_of(layout: Tensor, block: int, columns: int, owns_keys: bool) -> Bits:
    """One bit for each column of each row of blocks."""
    grid, block = (layout.mT if owns_keys else layout).view(torch.int8), min(block, _WIDEST_BLOCK)
    batch, heads, rows, blocks = grid.shape
    words = grid.new_empty(shape_of_words((batch, heads), rows, columns), dtype=torch.int32)
    bits, counts = as_bits(words, block), (words.shape[2], words.shape[3] // CELL)
    launch.launch(
        *(_spread_blocks, (words.numel() // CELL, 1, 1), _Variant()),
        *(launch.strided(grid), bits, heads, *counts, rows, blocks),
    )
    return bits


@triton.jit
def _spread_blocks(
    grid: Strided,
    bits: Bits,
    heads: tl.tensor,
    words: tl.tensor,
    row_cells: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    C: tl.constexpr,
) -> None:
    line, top = tl.program_id(0) // row_cells, tl.program_id(0) % row_cells * _CELL
    member, column = line // words, line % words * _WORD
    batch, head = member // heads, member % heads
    down = tl.minimum(top + tl.arange(0, _CELL), rows - 1)[:, None]
    across = tl.minimum((column + tl.arange(0, _WORD)) // bits.rows_each, blocks - 1)[None, :]
    corner = grid.pointer + batch * grid.batch_stride + head * grid.head_stride
    live = tl.load(corner + down * grid.row_stride + across * grid.column_stride) != 0
    tl.store(word_pointers(bits, batch, head, top, column, _CELL, 1), pack(live))
