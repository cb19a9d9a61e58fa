"""The keys that each query of a `topk` case picks, and the mask that they mean."""

import torch
from torch import Tensor

from attn_dispatch.bench.functions import Rule
from attn_dispatch.bench.workloads import CallSpec

DRAWN_AT_ONCE = 2**26


class Picks:
    """`indices` is (batch, 1 or key heads, queries, picks): a query's own block, then others."""

    def __init__(self, spec: CallSpec, generator: torch.Generator, device: torch.device) -> None:
        batch, heads, _, q_len, kv_len, _ = spec.shape
        assert spec.topk is not None
        self.spec, self.block = spec, spec.block or 1
        self.blocks = -(-kv_len // self.block)
        self.group = heads // spec.pick_heads
        is_top_left = spec.causal and spec.align == "top_left"
        position = torch.arange(q_len, device=device) + (0 if is_top_left else kv_len - q_len)
        self.ends = position + 1 if spec.causal else torch.full_like(position, kv_len)
        own = (position // self.block).repeat(batch * spec.pick_heads)[:, None]
        parts = own.split(max(DRAWN_AT_ONCE // self.blocks, 1))
        drawn = torch.cat([self._draw(part, spec.topk, generator) for part in parts])
        self.indices = drawn.view(batch, spec.pick_heads, q_len, spec.topk)

    def _draw(self, own: Tensor, count: int, generator: torch.Generator) -> Tensor:
        blocks = torch.arange(max(self.blocks, count), device=own.device)
        lots = torch.rand((len(own), len(blocks)), generator=generator, device=own.device)
        best = lots.masked_fill_(blocks == own, 2).masked_fill_(blocks > own, -1).topk(count)
        return best.indices.where(best.values >= 0, -1).int()

    def table(self) -> Tensor:
        """Whether a query picks a block. A last column takes the padding."""
        table = self.indices.new_zeros(*self.indices.shape[:3], self.blocks + 1, dtype=torch.bool)
        return table.scatter_(3, self.indices.long() % (self.blocks + 1), True)

    def rule(self) -> Rule:
        """Built anew at each call."""
        table, group, block = self.table(), self.group, self.block
        return lambda b, h, i, j: table[b, h // group, i, j // block]

    def dense(self) -> Tensor:
        """(batch, 1 or query heads, queries, keys)."""
        seen = self.table()
        seen = seen if self.block == 1 else seen.repeat_interleave(self.block, 3)
        seen = seen[..., : self.spec.shape.kv_len]
        return seen if self.spec.pick_heads == 1 else seen.repeat_interleave(self.group, 1)

    def live_pairs(self) -> int:
        keys = (self.ends[:, None] - self.indices * self.block).clamp(0, self.block)
        return int((keys * (self.indices >= 0)).sum()) * self.group

    def live_keys(self) -> float:
        """Over the whole batch, for the mean key head."""
        starts = torch.arange(self.blocks, device=self.ends.device) * self.block
        sizes = (self.ends[-1] - starts).clamp(0, self.block)
        return int((self.table().any(2)[..., :-1] * sizes).sum()) / self.spec.pick_heads
