"""A mask made of square blocks, and the tables that kernels derive from it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from . import patterns

MAX_DERIVED = 32

T = TypeVar("T")


class BlockSparse:
    """A mask that lets whole blocks of queries attend to whole blocks of keys.

    It means exactly the dense mask `to_dense(q_len, kv_len)`. Build it once and reuse it: it
    follows the tensors to their device and keeps the tables that kernels make from it.

    Args:
        layout: Bool or 0/1, ([[batch,] heads,] ceil(q_len / block), ceil(kv_len / block)). Copied.
        block: The side of a block, in tokens. Any positive integer.
    """

    def __init__(self, layout: Tensor, block: int) -> None:
        self._block = patterns.checked_int("block", block, minimum=1)
        _check_layout(layout)
        self._density: float | None = None
        self._derived: dict[Hashable, Any] = {}
        self._captured: dict[int, Any] = {}
        # Trailing (rows, columns) that may lie past the sequence: see `_combine`.
        self._spare = (0, 0)
        if torch.compiler.is_compiling():
            self._layout = (layout != 0).contiguous()
            return
        with torch.inference_mode(False):
            self._layout = (layout != 0).contiguous()
        if _is_readable(self._layout):
            _check_values(layout)
            self._density = _live_share(self._layout)

    @classmethod
    def local(
        cls, length: int, block: int, radius: int = 1, *, causal: bool = False
    ) -> BlockSparse:
        """Each block sees itself and `radius` blocks on either side.

        In every pattern, `causal` drops the blocks above the diagonal. Those on it stay whole,
        so pass `is_causal=True` to `attention` as well.
        """
        return cls._from_pattern(patterns.local(length, block, radius), block, causal)

    @classmethod
    def strided(
        cls, length: int, block: int, stride: int = 4, *, causal: bool = False
    ) -> BlockSparse:
        """Each block sees those within `stride` of it, and every `stride`-th one beyond."""
        return cls._from_pattern(patterns.strided(length, block, stride), block, causal)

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
        grid = patterns.fixed(length, block, span, summary, global_rows, heads, variants)
        return cls._from_pattern(grid, block, causal)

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
        grid = patterns.longformer(length, block, radius, global_blocks)
        return cls._from_pattern(grid, block, causal)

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
        patterns.checked_side(length, block, heads)
        grid = patterns.longformer(length, block, radius, global_blocks)
        grid = patterns.with_random_blocks(grid, random_blocks, heads, seed, causal)
        return cls._from_pattern(grid, block, causal)

    @classmethod
    def from_mask(cls, mask: Tensor, block: int) -> BlockSparse:
        """The fewest blocks that cover a dense bool mask.

        A block is live if any of it is. To keep a mask that cuts through blocks, pass both to
        `attention`: `attn_mask=(layout, mask)`.
        """
        return cls(patterns.cover(mask, block), block)

    @classmethod
    def _from_pattern(cls, grid: Tensor, block: int, causal: bool) -> BlockSparse:
        return cls(grid.tril() if causal else grid, block)

    @property
    def layout(self) -> Tensor:
        """The grid of live blocks, as bool. Do not change it in place."""
        return self._layout

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `layout`."""
        return self._layout.shape

    @property
    def block(self) -> int:
        """The side of a block, in tokens."""
        return self._block

    @property
    def density(self) -> float:
        """The share of blocks that are live; 1.0 while they cannot be read (on meta, say)."""
        if self._density is None:
            if not _is_readable(self._layout):
                return 1.0
            self._density = _live_share(self._layout)
        return self._density

    def to_dense(self, q_len: int, kv_len: int) -> Tensor:
        """The bool mask ([[batch,] heads,] q_len, kv_len) that this stands for."""
        self._check_fits(q_len, kv_len)
        rows = torch.arange(q_len, device=self._layout.device) // self._block
        columns = torch.arange(kv_len, device=self._layout.device) // self._block
        return self._layout.index_select(-1, columns).index_select(-2, rows)

    def fitted(self, q_len: int, kv_len: int) -> BlockSparse:
        """This mask with exactly the grid that those lengths need, or a ValueError."""
        rows, columns = self._check_fits(q_len, kv_len)
        if (rows, columns) == tuple(self._layout.shape[-2:]):
            return self
        return self.derived(
            ("fitted", rows, columns),
            lambda: BlockSparse(self._layout[..., :rows, :columns], self._block),
        )

    def grid(self, device: torch.device | str) -> Tensor:
        """The layout as contiguous bool (batch or 1, heads or 1, rows, columns) on `device`."""
        shape = (1,) * (4 - self._layout.dim()) + tuple(self._layout.shape)
        return self.derived(("grid", device), lambda: self._layout.to(device).view(shape))

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, remembered under `key`. The newest `MAX_DERIVED` results are kept."""
        if torch.compiler.is_compiling():
            return build()
        if key not in (known := self._derived):
            # Autograd refuses to save a tensor that was made in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                value = build()
            if not _is_capturing():  # captured work has not run yet
                self._derived = dict([*known.items(), (key, value)][-MAX_DERIVED:])
            return value
        value = known[key]
        if _is_capturing():  # the graph holds its address for good
            self._captured[id(value)] = value
        return cast(T, value)

    def __and__(self, other: BlockSparse) -> BlockSparse:
        if not isinstance(other, BlockSparse):
            return NotImplemented
        return self._combine(other, operator.and_)

    def __or__(self, other: BlockSparse) -> BlockSparse:
        if not isinstance(other, BlockSparse):
            return NotImplemented
        return self._combine(other, operator.or_)

    def __repr__(self) -> str:
        shape = tuple(self._layout.shape)
        return f"BlockSparse(layout={shape}, block={self._block}, density={self.density:.3g})"

    def __str__(self) -> str:
        if not (_is_readable(self._layout) and self._layout.numel()):
            return repr(self)
        return f"{self!r}\n{patterns.picture(self._layout)}"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_derived": {}, "_captured": {}}

    def _lengths(self, axis: int) -> tuple[int, int]:
        """The shortest and longest sequence that fits along the queries (0) or the keys (1)."""
        blocks = self._layout.shape[axis - 2]
        return max((blocks - self._spare[axis] - 1) * self._block + 1, 0), blocks * self._block

    def _check_fits(self, q_len: int, kv_len: int) -> tuple[int, int]:
        (q_min, q_max), (kv_min, kv_max) = self._lengths(0), self._lengths(1)
        rows, columns = -(-q_len // self._block), -(-kv_len // self._block)
        if not (q_min <= q_len <= q_max and kv_min <= kv_len <= kv_max):
            raise ValueError(
                f"BlockSparse layout of shape {tuple(self._layout.shape)} with block {self._block} "
                f"does not fit {q_len} queries and {kv_len} keys, "
                f"which need a grid of {rows} x {columns} blocks"
            )
        return rows, columns

    def _combine(self, other: BlockSparse, join: Callable[[Tensor, Tensor], Tensor]) -> BlockSparse:
        """Join on the coarsest grid that both share, for every length that both fit."""
        block = math.gcd(self._block, other._block)
        sizes, spare = [], []
        for axis in (0, 1):
            (low, high), (other_low, other_high) = self._lengths(axis), other._lengths(axis)
            shortest, longest = max(low, other_low), min(high, other_high)
            if shortest > longest:
                raise ValueError(f"cannot combine {self!r} and {other!r}: no length fits both")
            sizes.append(longest // block)
            spare.append((longest - shortest) // block)
        leading = zip(self._layout.shape[-3::-1], other._layout.shape[-3::-1], strict=False)
        if any(mine != theirs and 1 not in (mine, theirs) for mine, theirs in leading):
            raise ValueError(f"cannot combine {self!r} and {other!r}: their batch or heads differ")
        device = other._layout.device if self._layout.is_cpu else self._layout.device
        left, right = (mask._refined(block, *sizes).to(device) for mask in (self, other))
        combined = BlockSparse(join(left, right), block)
        combined._spare = (spare[0], spare[1])
        return combined

    def _refined(self, block: int, rows: int, columns: int) -> Tensor:
        factor = self._block // block
        finer = self._layout.repeat_interleave(factor, -2).repeat_interleave(factor, -1)
        return finer[..., :rows, :columns]


def _check_layout(layout: Tensor) -> None:
    if not isinstance(layout, Tensor):
        raise TypeError(f"layout must be a bool or 0/1 tensor, got {type(layout).__name__}")
    if layout.layout != torch.strided:
        raise TypeError(f"layout must be a dense tensor, got {layout.layout}")
    if not 2 <= layout.dim() <= 4:
        raise ValueError(
            f"layout must be ([[batch,] heads,] rows, columns), got shape {tuple(layout.shape)}"
        )


def _check_values(layout: Tensor) -> None:
    if layout.dtype != torch.bool and (stray := layout[(layout != 0) & (layout != 1)]).numel():
        raise ValueError(f"layout must hold only 0 and 1, got {stray[0].item()}")


def _live_share(layout: Tensor) -> float:
    return int(layout.count_nonzero()) / max(layout.numel(), 1)


def _is_readable(layout: Tensor) -> bool:
    """Whether the host may look at the values now. Fake tensors are a subclass."""
    if torch.compiler.is_compiling() or layout.is_meta or type(layout) is not Tensor:
        return False
    return not (layout.is_cuda and _is_capturing())


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
