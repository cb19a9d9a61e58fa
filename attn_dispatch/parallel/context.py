"""`attention()` under PyTorch's `context_parallel`, where plain tensors are shards.

When it balances the load, each rank holds an early and a late chunk, as from `shard()`. Else it
holds one run of the sequence, and rows are traded on the way in and out.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.api import Arguments
from attn_dispatch.options.scaled import Scaled
from attn_dispatch.options.top_k import TopK
from attn_dispatch.parallel import api
from attn_dispatch.parallel.agreement import agree, length_of
from attn_dispatch.parallel.peers import Peers
from attn_dispatch.parallel.whole import length_dim
from attn_dispatch.parallel.zigzag import Zigzag, zigzag_of

_REFUSALS = (
    "seqlens, which would describe one shard",
    "linear attention: the convolutions beside it in a model would each see one shard",
    "a dense attn_mask for this rank's queries and keys alone",
    "is_causal, a window or ALiBi with more or fewer keys than queries, as after a KV cache",
    "a TopK attn_mask, or a Scaled key or value",
)


def attention(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Any:
    """This rank's rows of the whole sequence's result."""
    mesh, is_balanced = torch_private.context_parallel_layout()
    peers, dim, mask = Peers(mesh), length_dim(given), given["attn_mask"]
    lengths = length_of(query, dim), length_of(key, dim)
    is_padding = _is_padding(mask, lengths[1])
    # A model drops the padding mask, or finds documents, on some ranks only. All must act alike.
    refusal = peers.size > 1 and _refusal(given, (key, value), *lengths)
    own = (*lengths, is_padding, mask is None, refusal)
    q_sizes, kv_sizes, padded, unmasked, refusals = agree(
        peers, {"the function": "attention under context_parallel"}, own
    )
    if refused := max(refusals):
        fix = ". Use ad.parallel.shard and ad.parallel.attention in its place"
        raise RuntimeError(
            f"under PyTorch's context_parallel, attention() cannot take {_REFUSALS[refused - 1]}"
            + fix * (refused < len(_REFUSALS))
        )
    if any(padded) and all(a or b for a, b in zip(padded, unmasked, strict=True)):
        real = mask[:, 0, 0] if is_padding else key.new_ones(1, lengths[1], dtype=torch.bool)
        given["attn_mask"] = whole(real.expand(key.shape[0], -1))[:, None, None]
    if is_balanced:
        return api.attention(query, key, value, group=mesh, **given)
    queries, keys = _Trade(peers, q_sizes), _Trade(peers, kv_sizes)
    shards = queries.moved(query, dim), keys.moved(key, dim), keys.moved(value, dim)
    result = api.attention(*shards, group=mesh, **given)
    output, lse = result if given["return_lse"] else (result, None)
    output = queries.moved(output, dim, back=True)
    output = output.contiguous() if given["layout"] == "bshd" else output
    return output if lse is None else (output, queries.moved(lse, -1, back=True))


def whole(shard: Tensor) -> Tensor:
    """All of a (batch, length) tensor that `context_parallel` has sharded. It has no gradient."""
    mesh, is_balanced = torch_private.context_parallel_layout()
    peers, facts = Peers(mesh), {"the function": "whole", "the batch": str(shard.shape[0])}
    (sizes,) = agree(peers, facts, [shard.shape[1]])
    rows = peers.all_gather(shard.T.long(), sizes).T.to(shard.dtype)
    return (zigzag_of("a buffer", sizes).by_position(rows, 1) if is_balanced else rows).contiguous()


def _is_padding(mask: object, kv_len: int) -> bool:
    """Whether it is a bool mask of this rank's keys."""
    return isinstance(mask, Tensor) and (mask.dtype, mask.shape[1:]) == (torch.bool, (1, 1, kv_len))


def _refusal(given: Arguments, cache: Sequence[object], q_len: int, kv_len: int) -> int:
    """A place in `_REFUSALS`, counted from 1; or 0."""
    masks = given["attn_mask"]
    parts = masks if isinstance(masks, (tuple, list)) else [masks]
    if any(isinstance(part, (TopK, Scaled)) for part in (*parts, *cache)):
        return len(_REFUSALS)
    is_local = any(
        type(part) is Tensor and kv_len > 1 and part.shape[-2:] == (q_len, kv_len) for part in parts
    )
    positional = given["is_causal"] or given["window"] or "alibi_slopes" in given
    faults = (
        given["seqlens"] is not None,
        given["linear"] is not None,
        is_local and not _is_padding(masks, kv_len),
        positional and q_len != kv_len,
    )
    return next((place for place, fault in enumerate(faults, 1) if fault), 0)


class _Trade(NamedTuple):
    """Moves rows from runs of these sizes to a zigzag, and back. Either way they stay in order."""

    peers: Peers
    sizes: Sequence[int]

    def moved(self, x: Tensor, dim: int, back: bool = False) -> Tensor:
        rows: Tensor = _Moved.apply(x.movedim(dim, 0), self, back)
        return rows.movedim(0, dim)

    def exchange(self, rows: Tensor, back: bool) -> Tensor:
        ranks, rank = range(self.peers.size), self.peers.rank
        outgoing = [part for other in ranks for part in self._shared(rank, other)]
        sent = [sum(map(len, self._shared(rank, other))) for other in ranks]
        received = [sum(map(len, self._shared(other, rank))) for other in ranks]
        if not back:
            packed = torch.cat([rows[part.start : part.stop] for part in outgoing])
            return self.peers.all_to_all(packed, sent, received)
        parts = self.peers.all_to_all(rows, received, sent).split([len(x) for x in outgoing])
        order = sorted(range(len(parts)), key=lambda index: outgoing[index].start)
        return torch.cat([parts[index] for index in order])

    def _shared(self, holder: int, taker: int) -> list[range]:
        """The rows of one rank's run that lie in each chunk of another's zigzag."""
        start = [0, *itertools.accumulate(self.sizes)][holder]
        chunks = Zigzag(sum(self.sizes), len(self.sizes)).chunks(taker)
        edges = ((chunk.start - start, chunk.stop - start) for chunk in chunks)
        return [range(*(min(max(x, 0), self.sizes[holder]) for x in pair)) for pair in edges]


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, trade: _Trade, back: bool) -> Tensor:
        ctx.trade, ctx.back = trade, back
        return trade.exchange(rows, back)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Moved.apply(grad, ctx.trade, not ctx.back), None, None
