"""The values that `attention()` takes for `seqlens`."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Packed:
    """Sequences end to end in a batch of one.

    Sequence `s` holds queries `cu_q[s]:cu_q[s + 1]` and keys `cu_k[s]:cu_k[s + 1]`.
    `max_q` and `max_k` are at least the longest of each.
    """

    cu_q: Tensor
    cu_k: Tensor
    max_q: int
    max_k: int


@dataclass(frozen=True, eq=False)
class KVLengths:
    """Only keys `starts[b] <= j < lengths[b]` exist."""

    lengths: Tensor
    starts: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Paged:
    """Key and value are page pools, with pages in the batch position.

    Key `j` of sequence `s` lies in page `block_table[s, j // page_size]`. With `cu_q`, the
    queries are packed in a batch of one, and `max_q` is at least the longest run of them.
    """

    block_table: Tensor
    lengths: Tensor
    cu_q: Tensor | None = None
    max_q: int | None = None


SeqLens = Packed | KVLengths | Paged
