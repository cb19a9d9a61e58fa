"""Ulysses: each rank trades its part of the sequence for all of it in a few heads."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.api import attend_sorted
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.parts import kv_heads_of, part_of, regrouped
from attn_dispatch.parallel.job import ShardedJob
from attn_dispatch.parallel.peers import Peers
from attn_dispatch.parallel.zigzag import Zigzag, even_parts


def attention(job: ShardedJob, x: Inputs, peers: Peers) -> Outputs:
    call = job.call
    heads = even_parts(call.heads, peers.size)
    own = heads[peers.rank]
    queries = _Trade(peers, job.queries, heads)
    keys = _Trade(peers, job.keys, [kv_heads_of(part, call.group) for part in heads])
    query = queries.differentiably(x.query, to_heads=True)
    key, value = (regrouped(keys.differentiably(t, True), 1, own, call.group) for t in x.qkv[1:])
    piece = x.slice(heads=own).with_qkv(query, key, value)
    result = attend_sorted(piece, job.options, job.backend)
    if not job.options.return_lse:
        return Outputs(queries.differentiably(result, to_heads=False))
    output = queries.differentiably(result[0], to_heads=False)
    return Outputs(output, queries.differentiably(result[1][..., None], to_heads=False)[..., 0])


def bytes_sent(job: ShardedJob) -> int:
    """The most that a rank sends to the others in a forward pass."""
    call, heads = job.call, even_parts(job.call.heads, job.ranks)
    kv_heads = [len(kv_heads_of(part, call.group)) for part in heads]
    elements = max(
        queries * (call.heads - len(own)) * call.head_dim
        + keys * (sum(kv_heads) - kept) * (call.head_dim + call.value_dim)
        + (call.q_len - queries) * len(own) * call.value_dim
        for own, kept, queries, keys in zip(
            heads, kv_heads, job.queries.sizes, job.keys.sizes, strict=True
        )
    )
    return elements * call.batch * call.dtype.itemsize


class _Trade(NamedTuple):
    """Tensors are (batch, heads, length, dim). They travel with the length outermost."""

    peers: Peers
    zigzag: Zigzag
    heads: list[range]  # of each rank; several ranks may share a key head

    def differentiably(self, x: Tensor, to_heads: bool) -> Tensor:
        return _Traded.apply(x, self, to_heads)  # type: ignore[no-any-return]

    def to_heads(self, shard: Tensor) -> Tensor:
        batch, _, _, dim = shard.shape
        own = len(self.heads[self.peers.rank])
        by_heads, by_rows = self._counts(batch * dim)
        packed = shard.new_empty(sum(by_heads))
        for heads, slot in zip(self.heads, self._slots(packed, batch, dim), strict=True):
            slot.copy_(part_of(shard, 1, heads))
        rows = self.peers.all_to_all(packed, by_heads, by_rows)
        rows = rows.view(self.zigzag.length, batch, own, dim)
        return self.zigzag.by_position(rows, 0).permute(1, 2, 0, 3)

    def to_sequence(self, whole: Tensor) -> Tensor:
        """The transpose of `to_heads`: the copies of a shared head are summed."""
        batch, _, _, dim = whole.shape
        by_heads, by_rows = self._counts(batch * dim)
        rows = self.zigzag.by_rank(whole.permute(2, 0, 1, 3), 0)
        slots = self._slots(self.peers.all_to_all(rows.flatten(), by_rows, by_heads), batch, dim)
        count = self.heads[-1].stop
        if sum(map(len, self.heads)) == count:
            return torch.cat(slots, 1)
        wide = torch.promote_types(whole.dtype, torch.float32)
        total = whole.new_zeros(batch, count, slots[0].shape[2], dim, dtype=wide)
        for heads, slot in zip(self.heads, slots, strict=True):
            part_of(total, 1, heads).add_(slot)
        return total.to(whole.dtype)

    def _counts(self, width: int) -> tuple[list[int], list[int]]:
        """For each rank, the elements of our rows in its heads, and of its rows in our heads."""
        rank, sizes = self.peers.rank, self.zigzag.sizes
        by_heads = [sizes[rank] * len(heads) * width for heads in self.heads]
        return by_heads, [size * len(self.heads[rank]) * width for size in sizes]

    def _slots(self, packed: Tensor, batch: int, dim: int) -> list[Tensor]:
        """Views of our rows in each rank's heads."""
        rows = self.zigzag.sizes[self.peers.rank]
        parts = packed.split_with_sizes(self._counts(batch * dim)[0])
        return [
            part.view(rows, batch, len(heads), dim).permute(1, 2, 0, 3)
            for part, heads in zip(parts, self.heads, strict=True)
        ]


class _Traded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, trade: _Trade, to_heads: bool) -> Tensor:
        ctx.trade, ctx.to_heads = trade, to_heads
        return trade.to_heads(x) if to_heads else trade.to_sequence(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.trade.differentiably(grad, not ctx.to_heads), None, None
