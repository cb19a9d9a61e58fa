"""Which rows of a sequence each rank holds.

The sequence is cut into two chunks for each rank. Rank `r` holds the `r`-th from the start and the
`r`-th from the end, so every rank has as much causal work as any other.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attn_dispatch.contract.parts import part_of


def even_parts(total: int, count: int) -> list[range]:
    """`range(total)` in consecutive parts. The first ones take what is left over."""
    size, extra = divmod(total, count)
    edges = [index * size + min(index, extra) for index in range(count + 1)]
    return [range(edges[index], edges[index + 1]) for index in range(count)]


@dataclass(frozen=True)
class Zigzag:
    length: int
    ranks: int

    @functools.cached_property
    def _chunks(self) -> list[range]:
        return even_parts(self.length, 2 * self.ranks)

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The length of each rank's shard."""
        return [sum(map(len, self.chunks(rank))) for rank in range(self.ranks)]

    def chunks(self, rank: int) -> tuple[range, range]:
        """The positions of a rank's early and late chunk."""
        return self._chunks[rank], self._chunks[-1 - rank]

    def shard(self, whole: Tensor, dim: int, rank: int) -> Tensor:
        return torch.cat([part_of(whole, dim, chunk) for chunk in self.chunks(rank)], dim)

    def by_rank(self, whole: Tensor, dim: int) -> Tensor:
        """Every rank's shard, end to end."""
        parts = whole.split_with_sizes([len(chunk) for chunk in self._chunks], dim)
        return torch.cat([parts[i] for rank in range(self.ranks) for i in (rank, -1 - rank)], dim)

    def by_position(self, shards: Tensor, dim: int) -> Tensor:
        """Undo `by_rank`."""
        sizes = [len(chunk) for rank in range(self.ranks) for chunk in self.chunks(rank)]
        parts = shards.split_with_sizes(sizes, dim)
        return torch.cat([*parts[::2], *parts[::-2]], dim)


def zigzag_of(name: str, sizes: Sequence[int]) -> Zigzag:
    """The sequence whose shards have these lengths."""
    zigzag = Zigzag(sum(sizes), len(sizes))
    if list(sizes) != zigzag.sizes:
        raise ValueError(
            f"the ranks disagree on the length of {name}: their shards have {list(sizes)} rows, "
            f"but shard() cuts {zigzag.length} rows into {zigzag.sizes}"
        )
    return zigzag
