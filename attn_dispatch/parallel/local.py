"""One rank's piece of a call: picking it out, and handing it to the dispatcher."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import api
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call
from attn_dispatch.frontend.arguments import Options
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.linear import Linear
from attn_dispatch.parallel.zigzag import Zigzag, part_of

Names = str | Sequence[str] | None


class ShardedJob(NamedTuple):
    """What is the same on every rank."""

    call: Call  # as one process would see it
    options: Options  # for 4-D tensors in layout "bhsd"
    ranks: int
    backend: Names = None

    @property
    def queries(self) -> Zigzag:
        return Zigzag(self.call.q_len, self.ranks)

    @property
    def keys(self) -> Zigzag:
        return Zigzag(self.call.kv_len, self.ranks)


def attend(x: Inputs, options: Options, backend: Names) -> Any:
    """`attention()`, for arguments that have been sorted already."""
    masks = tuple(mask for mask in (x.mask, x.bias, x.sparse) if mask is not None)
    linear = None
    if options.linear is not None:
        feature_map, normalize, eps, return_state = options.linear
        linear = Linear(feature_map, normalize, eps, x.state, return_state)
    layout: Any = options.layout
    align: Any = options.align
    return api.attention(
        x.query, x.key, x.value, masks or None, options.dropout_p, options.is_causal,
        scale=options.scale, enable_gqa=options.enable_gqa, layout=layout, align=align,
        window=options.window, seqlens=x.seqlens, softcap=options.softcap,
        alibi_slopes=x.alibi_slopes, sinks=x.sinks, linear=linear, return_lse=options.return_lse,
        backend=backend,
    )  # fmt: skip


def part_unless_broadcast(x: Tensor | None, dim: int, rows: range) -> Tensor | None:
    return x if x is None or x.shape[dim] == 1 else part_of(x, dim, rows)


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
