"""A mask made of square blocks, and the tables that kernels derive from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from attn_dispatch.options import grids, patterns
from attn_dispatch.options.derived import Derived
from attn_dispatch.options.grids import Grid

Join = Callable[[Sequence[tuple[Grid, int]], tuple[int, ...]], Grid]
T = TypeVar("T")
UNREAD_DENSITY = 0.1  # what estimates take a layout on a GPU to have


class BlockSparse:
    """A mask that lets whole blocks of queries attend to whole blocks of keys.

    It means exactly the dense mask `to_dense(q_len, kv_len)`. One that is built on the CPU follows
    the tensors to their device, and keeps the tables that kernels make from it. One that is built
    on a GPU is not read by the host, so it may be new at every call.

    Args:
        layout: Bool or 0/1, ([[batch,] heads,] ceil(q_len / block), ceil(kv_len / block)). Copied.
        block: The side of a block, in tokens. Any positive integer.
    """

    def __init__(self, layout: Tensor, block: int) -> None:
        block = patterns.checked_int("block", block, minimum=1)
        _check_layout(layout)
        self._hold(lambda: grids.from_dense(layout), block)

    def _hold(self, build: Callable[[], Grid], block: int, spare: tuple[int, int] = (0, 0)) -> None:
        self._block = block
        self._spare = spare  # trailing (rows, columns) that may lie past the sequence
        self._density: float | None = None
        self._derived = Derived()
        self._written: torch.cuda.Event | None = None
        if torch.compiler.is_compiling():
            self._grid = build()
            return
        with torch.inference_mode(False):  # autograd refuses to save what that mode made
            self._grid = build()
        if not self.is_on_gpu:
            self._density = self._live_share()
        elif grids.is_readable(data := self._grid.data):
            self._written = torch.cuda.current_stream(data.device).record_event()

    @classmethod
    def _of(
        cls, build: Callable[[], Grid], block: int, spare: tuple[int, int] = (0, 0)
    ) -> BlockSparse:
        sparse = object.__new__(cls)
        sparse._hold(build, int(block), spare)
        return sparse

    @classmethod
    def local(
        cls, length: int, block: int, radius: int = 1, *, causal: bool = False
    ) -> BlockSparse:
        """Each block sees itself and `radius` blocks on either side.

        In every pattern, `causal` drops the blocks above the diagonal. Those on it stay whole,
        so pass `is_causal=True` to `attention` as well.
        """
        shape = patterns.square(length, block)
        return cls._from_pattern(shape, patterns.local(shape, radius), block, causal)

    @classmethod
    def strided(
        cls, length: int, block: int, stride: int = 4, *, causal: bool = False
    ) -> BlockSparse:
        """Each block sees those within `stride` of it, and every `stride`-th one beyond."""
        shape = patterns.square(length, block)
        return cls._from_pattern(shape, patterns.strided(shape, stride), block, causal)

    @classmethod
    def fixed(
        cls,
        length: int,
        block: int,
        span: int = 4,
        summary: int = 1,
        *,
        global_rows: bool = False,
        heads: int = 1,
        variants: int = 1,
        causal: bool = False,
    ) -> BlockSparse:
        """Each block sees its own run of `span` blocks, and the last `summary` of every run.

        With `global_rows`, the summary blocks see everything too. With `variants`, head `h` takes
        its summaries `h % variants` places earlier in the run.
        """
        shape = patterns.square(length, block, heads)
        parts = patterns.fixed(shape, span, summary, global_rows, variants)
        return cls._from_pattern(shape, parts, block, causal)

    @classmethod
    def longformer(
        cls,
        length: int,
        block: int,
        radius: int = 1,
        global_blocks: int | Iterable[int] = 1,
        *,
        causal: bool = False,
    ) -> BlockSparse:
        """`local`, plus global blocks that see and are seen by all: the first few, or indices."""
        shape = patterns.square(length, block)
        parts = patterns.longformer(shape, radius, global_blocks)
        return cls._from_pattern(shape, parts, block, causal)

    @classmethod
    def bigbird(
        cls,
        length: int,
        block: int,
        radius: int = 1,
        global_blocks: int | Iterable[int] = 1,
        random_blocks: int = 1,
        *,
        heads: int = 1,
        seed: int = 0,
        causal: bool = False,
    ) -> BlockSparse:
        """`longformer`, plus `random_blocks` more in each row, drawn for each head from `seed`."""
        shape = patterns.square(length, block, heads)
        parts = patterns.longformer(shape, radius, global_blocks)
        first_head = [part._replace(heads=part.heads[:1]) for part in parts]
        taken = patterns.grid_of(shape[-2:], first_head, causal)
        parts += patterns.random_blocks(shape, taken, random_blocks, seed, causal)
        return cls._from_pattern(shape, parts, block, causal)

    @classmethod
    def from_mask(cls, mask: Tensor, block: int) -> BlockSparse:
        """The fewest blocks that cover a dense bool mask.

        A block is live if any of it is. To keep a mask that cuts through blocks, pass both to
        `attention`: `attn_mask=(layout, mask)`.
        """
        return cls(patterns.cover(mask, block), block)

    @classmethod
    def from_blocks(cls, data: Tensor, block: int) -> BlockSparse:
        """A copy of the mask whose `blocks.data` that is. Operators take tensors alone."""
        return cls._of(lambda: grids.from_data(data), block)

    @classmethod
    def _from_pattern(
        cls, shape: tuple[int, ...], parts: list[patterns.Part], block: int, causal: bool
    ) -> BlockSparse:
        return cls._of(lambda: patterns.grid_of(shape, parts, causal), block)

    @property
    def blocks(self) -> Grid:
        """The live blocks as they are held, for backends."""
        if (data := self._grid.data).is_cuda and grids.is_readable(data):
            stream = torch.cuda.current_stream(data.device)
            data.record_stream(stream)
            if self._written is not None:  # perhaps on another stream
                stream.wait_event(self._written)
        return self._grid

    @property
    def is_on_gpu(self) -> bool:
        return self._grid.data.is_cuda

    @property
    def layout(self) -> Tensor:
        """The grid of live blocks, as bool: a byte for each block. Do not change it in place."""
        grid = self.blocks
        return grid.data if grid.is_dense else self.grid("cpu").view(grid.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `layout`."""
        return self._grid.shape

    @property
    def block(self) -> int:
        """The side of a block, in tokens."""
        return self._block

    @property
    def density(self) -> float:
        """The share of blocks that are live; 1.0 while they cannot be read (on meta, say)."""
        if self._density is None:
            self._density = self._live_share()
        return 1.0 if self._density is None else self._density

    @property
    def assumed_density(self) -> float:
        """`density`, unless that would wait for a GPU."""
        return UNREAD_DENSITY if self.is_on_gpu else self.density

    def to_dense(self, q_len: int, kv_len: int) -> Tensor:
        """The bool mask ([[batch,] heads,] q_len, kv_len) that this stands for."""
        self._check_fits(q_len, kv_len)
        layout = self.blocks.dense()
        rows = torch.arange(q_len, device=layout.device) // self._block
        columns = torch.arange(kv_len, device=layout.device) // self._block
        return layout.index_select(-1, columns).index_select(-2, rows)

    def fitted(self, q_len: int, kv_len: int) -> BlockSparse:
        """This mask with exactly the grid that those lengths need, or a ValueError."""
        rows, columns = self._check_fits(q_len, kv_len)
        if (rows, columns) == tuple(self.shape[-2:]):
            return self
        shape = (*self.shape[:-2], rows, columns)
        return self._variant(("fitted", rows, columns), lambda: self.blocks.refined(1, shape))

    def members(self, batch: Sequence[int], heads: Sequence[int]) -> BlockSparse:
        """The mask of these batch entries and heads, as tuples or ranges. They may repeat."""
        return self._variant(("members", batch, heads), lambda: self.blocks.members(batch, heads))

    def blocks_on(self, device: torch.device | str) -> Grid:
        """`blocks`, on `device`."""
        if self._grid.data.device == torch.device(device):
            return self.blocks
        return self.derived(("blocks", device), lambda: self.blocks.to(device))

    def grid(self, device: torch.device | str) -> Tensor:
        """The layout as contiguous bool (batch or 1, heads or 1, rows, columns) on `device`."""
        grid = self.blocks_on(device)
        dense = grid.data if grid.is_dense else self.derived(("grid", device), grid.dense)
        return dense.view(grid.sizes)

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, remembered under `key`, and safe to use on the current stream."""
        return build() if torch.compiler.is_compiling() else self._derived.get(key, build)

    def __and__(self, other: BlockSparse) -> BlockSparse:
        return self._combine(other, grids.intersection)

    def __or__(self, other: BlockSparse) -> BlockSparse:
        return self._combine(other, grids.union)

    def __repr__(self) -> str:
        shape = tuple(self.shape)
        return f"BlockSparse(layout={shape}, block={self._block}, density={self.density:.3g})"

    def __str__(self) -> str:
        if not (grids.is_readable(self._grid.data) and all(self.shape)):
            return repr(self)
        return f"{self!r}\n{patterns.picture(self._grid)}"

    def __getstate__(self) -> tuple[Any, ...]:
        return self._grid.data, tuple(self.shape), self._block, self._spare

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        data, shape, block, spare = state
        self._hold(lambda: grids.from_data(data, shape), block, spare)

    def _live_share(self) -> float | None:
        if self._grid.is_dense and not grids.is_readable(self._grid.data):
            return None
        return self.blocks.live() / max(math.prod(self.shape), 1)

    def _variant(self, key: Hashable, build: Callable[[], Grid]) -> BlockSparse:
        return self.derived(key, lambda: BlockSparse._of(build, self._block))

    def _lengths(self, axis: int) -> tuple[int, int]:
        """The shortest and longest sequence that fits along the queries (0) or the keys (1)."""
        blocks = self.shape[axis - 2]
        return max((blocks - self._spare[axis] - 1) * self._block + 1, 0), blocks * self._block

    def _check_fits(self, q_len: int, kv_len: int) -> tuple[int, int]:
        (q_min, q_max), (kv_min, kv_max) = self._lengths(0), self._lengths(1)
        rows, columns = -(-q_len // self._block), -(-kv_len // self._block)
        if not (q_min <= q_len <= q_max and kv_min <= kv_len <= kv_max):
            raise ValueError(
                f"BlockSparse layout of shape {tuple(self.shape)} with block {self._block} "
                f"does not fit {q_len} queries and {kv_len} keys, "
                f"which need a grid of {rows} x {columns} blocks"
            )
        return rows, columns

    def _combine(self, other: BlockSparse, join: Join) -> BlockSparse:
        """Join on the coarsest grid that both share, for every length that both fit."""
        if not isinstance(other, BlockSparse):
            return NotImplemented
        block = math.gcd(self._block, other._block)
        sizes, spare = [], []
        for axis in (0, 1):
            (low, high), (other_low, other_high) = self._lengths(axis), other._lengths(axis)
            shortest, longest = max(low, other_low), min(high, other_high)
            if shortest > longest:
                raise ValueError(f"cannot combine {self!r} and {other!r}: no length fits both")
            sizes.append(longest // block)
            spare.append((longest - shortest) // block)
        leading = list(zip(self._grid.sizes[:2], other._grid.sizes[:2], strict=True))
        if any(mine != theirs and 1 not in (mine, theirs) for mine, theirs in leading):
            raise ValueError(f"cannot combine {self!r} and {other!r}: their batch or heads differ")
        whole = (*(theirs if mine == 1 else mine for mine, theirs in leading), *sizes)
        shape = grids.checked_shape(whole[-max(len(self.shape), len(other.shape)) :])
        pair = [(mask.blocks, mask._block // block) for mask in (self, other)]
        return BlockSparse._of(lambda: join(pair, shape), block, (spare[0], spare[1]))


def _check_layout(layout: Tensor) -> None:
    if not isinstance(layout, Tensor):
        raise TypeError(f"layout must be a bool or 0/1 tensor, got {type(layout).__name__}")
    if layout.layout != torch.strided:
        raise TypeError(f"layout must be a dense tensor, got {layout.layout}")
    if not 2 <= layout.dim() <= 4:
        raise ValueError(
            f"layout must be ([[batch,] heads,] rows, columns), got shape {tuple(layout.shape)}"
        )
    grids.checked_shape(layout.shape)
    if layout.dtype != torch.bool and grids.is_readable(layout):
        stray = layout[(layout != 0) & (layout != 1)]
        if stray.numel():
            raise ValueError(f"layout must hold only 0 and 1, got {stray[0].item()}")
