"""xformers' commonest masks, for machines without xformers. Its own objects work as well."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor


class LowerTriangularMask:
    """Causal, with the first query at the first key."""


class LowerTriangularFromBottomRightMask:
    """Causal, with the last query at the last key."""


class _Sequences(NamedTuple):
    seqstart: Tensor
    max_seqlen: int
    seqstart_py: list[int]


@dataclass
class BlockDiagonalMask:
    """Sequences end to end in a batch of one."""

    q_seqinfo: _Sequences
    k_seqinfo: _Sequences

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int] | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> Self:
        """Give `device`, or the offsets are copied to the tensors' device at every call."""
        queries = _sequences("q_seqlen", q_seqlen, device)
        if kv_seqlen is None or list(kv_seqlen) == list(q_seqlen):
            return cls(queries, queries)
        if len(kv_seqlen) != len(q_seqlen):
            raise ValueError(
                f"q_seqlen has {len(q_seqlen)} lengths, but kv_seqlen {len(kv_seqlen)}"
            )
        return cls(queries, _sequences("kv_seqlen", kv_seqlen, device))

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Each sequence is causal, with its first query at its first key."""


def _sequences(name: str, lengths: Sequence[int], device: torch.device | str | None) -> _Sequences:
    if any(length < 0 for length in lengths):
        raise ValueError(f"{name} must not be negative, got {min(lengths)}")
    offsets = [0, *itertools.accumulate(map(int, lengths))]
    longest = int(max(lengths, default=0))
    return _Sequences(torch.tensor(offsets, dtype=torch.int32, device=device), longest, offsets)
