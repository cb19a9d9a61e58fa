"""`TopK`: the keys that each query has picked."""

from dataclasses import dataclass

import torch
from torch import Tensor

INDEX_DTYPES = (torch.int32, torch.int64)
SHAPE = "(batch, 1 or key heads, Lq, picks)"
MAX_BLOCK = 2**31 - 1


@dataclass(frozen=True, eq=False)
class TopK:
    """An `attn_mask` under which query `i` sees key `j` when `j // block` is among its picks.

    `indices` is int32 or int64, (batch, 1 or key heads, Lq, picks), in any order. A repeated pick
    counts once, and one that is negative or past the keys is padding. Under `Packed` and `Paged`,
    picks count from the start of the query's own sequence.
    """

    indices: Tensor
    block: int = 1

    def __post_init__(self) -> None:
        indices, block = self.indices, self.block
        if not isinstance(indices, torch.fx.Proxy) and (
            not isinstance(indices, Tensor) or indices.dtype not in INDEX_DTYPES
        ):
            got = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
            raise TypeError(f"TopK's indices must be an int32 or int64 tensor {SHAPE}, got {got}")
        if isinstance(block, bool) or not isinstance(block, (int, torch.SymInt)):
            raise TypeError(f"TopK's block must be a Python int, got {block!r}")
        if not 1 <= block <= MAX_BLOCK:
            raise ValueError(f"TopK's block must be from 1 to 2^31 - 1, got {block}")

    def to_dense(self, kv_len: int) -> Tensor:
        """The bool mask that it means, (batch, 1 or key heads, Lq, kv_len)."""
        if isinstance(kv_len, bool) or not isinstance(kv_len, (int, torch.SymInt)):
            raise TypeError(f"kv_len must be a Python int, got {kv_len!r}")
        if kv_len < 0:
            raise ValueError(f"kv_len must not be negative, got {kv_len}")
        picks, blocks = self.indices.long(), (kv_len + self.block - 1) // self.block
        picks = picks.where((picks >= 0) & (picks < blocks), blocks)  # a column for the padding
        live = picks.new_zeros(*picks.shape[:-1], blocks + 1, dtype=torch.bool)
        keys = torch.arange(kv_len, device=picks.device)
        return live.scatter(-1, picks, True)[..., keys // self.block]

    def __and__(self, other: "TopK") -> "TopK":
        """The keys that both have picked."""
        mine, theirs = self.indices.shape[:-1], other.indices.shape[:-1]
        pairs = zip(mine[:-1], theirs[:-1], strict=False)
        fits = len(mine) == len(theirs) and mine[-1:] == theirs[-1:]
        if not (fits and all(a == b or a == 1 or b == 1 for a, b in pairs)):
            raise ValueError(
                f"two TopK of shapes {tuple(self.indices.shape)} and "
                f"{tuple(other.indices.shape)} do not combine: each must be {SHAPE}"
            )
        block, rest = self.block, other.block
        while rest != 0:  # `math.gcd`, which Dynamo cannot trace
            block, rest = rest, block % rest
        rows = torch.broadcast_shapes(mine, theirs)
        parts = torch.arange(self.block // block, device=self.indices.device)
        picks = self.indices.long().clamp(-1, 2**62 // self.block)
        picks = (picks[..., None] * parts.shape[0] + parts).flatten(-2).expand(*rows, -1)
        wanted = (picks // (other.block // block)).contiguous()
        listed = other.indices.long().expand(*rows, -1).sort().values.contiguous()
        first, end = (torch.searchsorted(listed, wanted, right=side) for side in (False, True))
        return TopK(picks.where(end > first, -1), block)
