"""The part of a call's tensors that belongs to some rows, heads or batch entries."""

import torch
from torch import Tensor

from attn_dispatch.options.block_sparse import BlockSparse


def part_of(x: Tensor, dim: int, rows: range) -> Tensor:
    return x.narrow(dim, rows.start, len(rows))


def kv_heads_of(heads: range, group: int) -> range:
    """The key heads that these query heads read, when `group` of them share each."""
    return range(heads.start // group, -(-heads.stop // group))


def regrouped(keys: Tensor, dim: int, heads: range, group: int) -> Tensor:
    """The key heads `kv_heads_of(heads)`, repeated if `heads` does not share them out evenly."""
    own = kv_heads_of(heads, group)
    readers = [min(heads.stop, (h + 1) * group) - max(heads.start, h * group) for h in own]
    if len(set(readers)) <= 1:
        return keys
    return torch.cat([keys.narrow(dim, head // group - own.start, 1) for head in heads], dim)


def sparse_part(sparse: BlockSparse, batch: range, heads: range) -> BlockSparse:
    """The layout for some batch entries and heads. It is kept, and its tables with it."""
    entries, grids = sparse.blocks.sizes[:2]
    if entries == grids == 1:
        return sparse
    return sparse.members(range(1) if entries == 1 else batch, range(1) if grids == 1 else heads)
