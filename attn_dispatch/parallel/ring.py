"""Ring attention: queries stay, keys and values go round, and partial results merge by LSE.

At each hop a rank gets keys straight from their owner, not through the ranks between. So only the
rows that it sees have to travel, and a hop that sees none is skipped. In the backward pass the
keys go round again, and their gradients go straight back.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attn_dispatch import torch_private
from attn_dispatch.api import attend_sorted
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.parts import part_of
from attn_dispatch.frontend.arguments import Options
from attn_dispatch.parallel.job import ShardedJob
from attn_dispatch.parallel.partials import Merged, fold
from attn_dispatch.parallel.peers import Message, Peers, Steps, Transfer
from attn_dispatch.parallel.schedule import Piece, Visit, schedule_of
from attn_dispatch.parallel.whole import at_full_length

KEYS, GRADIENTS = 0, 1  # message tags


def attention(job: ShardedJob, x: Inputs, peers: Peers) -> Outputs:
    x = ring_inputs(job, x, peers.rank)
    return Outputs(*_Ring.apply(job, peers, tuple(x.optional()), *x.operands().values()))


def bytes_sent(job: ShardedJob) -> int:
    """The most that a rank sends to the others in a forward pass."""
    call, schedule = job.call, schedule_of(job.call, job.ranks)
    rows = max(
        sum(schedule.visit(rank + hop, rank).rows for hop in schedule.hops[1:])
        for rank in range(job.ranks)
    )
    width = call.batch * call.kv_heads * (call.head_dim + call.value_dim)
    return rows * width * call.dtype.itemsize


def ring_inputs(job: ShardedJob, x: Inputs, rank: int) -> Inputs:
    """Cut the masks down to this rank's queries, with their keys in the order of the ranks."""

    def own(mask: Tensor) -> Tensor:
        mask = mask if mask.shape[2] == 1 else job.queries.shard(mask, 2, rank)
        return mask if mask.shape[3] == 1 else job.keys.by_rank(mask, 3)

    bias = None if x.bias is None else own(x.bias)
    if bias is not None:
        # A piece may see nothing but padding in a row, and its LSE there must still be right.
        bias = bias.masked_fill(bias == torch.finfo(bias.dtype).min, -math.inf)
    return x._replace(mask=None if x.mask is None else own(x.mask), bias=bias)


class _Held(NamedTuple):
    """Keys beside their values, or the gradients of those: (rows, batch, heads, both dims)."""

    tensor: Tensor
    visit: Visit
    peer: int  # the other rank

    def messages(self, tag: int) -> list[Message]:
        return [Message(self.tensor, self.peer, tag)] if self.visit.rows else []


class Rank:
    """One rank's passes round the ring, as steps. Autograd does not watch them."""

    def __init__(self, job: ShardedJob, x: Inputs, rank: int) -> None:
        self._job, self._rank = job, rank
        # Its keys stand for those of all the ranks, end to end, as in its masks.
        self._x = at_full_length(x, [0, job.call.kv_len, job.call.kv_len], 2)._replace(
            query=x.query
        )
        self._schedule = schedule_of(job.call, job.ranks)
        self._wide = torch.promote_types(x.query.dtype, torch.float32)
        self._own = _paired(x.key, x.value)

    def forward(self) -> Steps[tuple[Tensor, Tensor]]:
        x, hops = self._x, self._schedule.hops
        rows = x.query.shape[:3]
        output = x.query.new_zeros(*rows, x.value.shape[3], dtype=self._wide)
        lse = output.new_full(rows, -math.inf)
        if x.sinks is not None:
            lse.copy_(x.sinks[:, None])
        arriving = self._kept()
        for following in [*hops[1:], None]:
            held = arriving
            arriving, transfer = (held, Transfer()) if following is None else self._hop(following)
            yield transfer
            for piece in held.visit.pieces:
                so_far = part_of(output, 2, piece.queries), part_of(lse, 2, piece.queries)
                fold(*so_far, *attend_sorted(*self._call_of(piece, held), self._job.backend))
        del held, arriving
        return output.to(x.query.dtype), lse

    def backward(self, merged: Merged) -> Steps[Gradients]:
        x, hops = self._x, self._schedule.hops
        query = torch.zeros_like(x.query, dtype=self._wide)
        own = torch.zeros_like(self._own, dtype=self._wide)
        bias = None
        if self._job.call.bias_grad and x.bias is not None:
            bias = torch.zeros_like(x.bias, dtype=torch.promote_types(x.bias.dtype, self._wide))
        sums = x._replace(query=query, bias=bias)
        arriving = self._kept()
        leaving: list[Message] = []  # the gradients that were found at the hop before
        due: list[_Held] = []  # ours, which another rank found at that hop
        returning: list[_Held] = []
        for hop, following in zip(hops, [*hops[1:], None], strict=True):
            held = arriving
            arriving, transfer = (held, Transfer()) if following is None else self._hop(following)
            yield _with_gradients(transfer, leaving, due)
            _add_to_owner(own, returning)
            returning, leaving = due, []
            if hop == 0:
                _add_to_owner(own, [self._differentiate(held, merged, sums)])
            else:
                leaving = self._differentiate(held, merged, sums).messages(GRADIENTS)
                due = [self._blank(self._schedule.visit(self._rank + hop, self._rank), hop)]
        del held, arriving
        yield _with_gradients(Transfer(), leaving, due)
        _add_to_owner(own, returning)
        yield Transfer()
        _add_to_owner(own, due)
        key, value = (grad.to(x.key.dtype) for grad in self._parted(own))
        sinks = None if x.sinks is None else merged.sinks_gradient(x.sinks)
        return Gradients(query.to(x.query.dtype), key, value, bias, sinks)

    def _differentiate(self, held: _Held, merged: Merged, sums: Inputs) -> _Held:
        """Add to the gradients of query and bias, and return that of what is held."""
        total = None
        for piece in held.visit.pieces:
            x, options = self._call_of(piece, held)
            share = merged.rows(piece.queries)
            found = share.gradients(x, options, self._job.backend, sums.bias is not None)
            own = self._part(sums, piece, held.peer)
            own.query.add_(found["query"])
            if own.bias is not None:
                own.bias.add_(found["bias"])
            both = _paired(found["key"], found["value"])
            if len(held.visit.pieces) == 1:
                return held._replace(tensor=both)
            total = torch.zeros_like(held.tensor, dtype=self._wide) if total is None else total
            part_of(total, 0, held.visit.place_of(piece.keys)).add_(both)
        return held if total is None else held._replace(tensor=total.to(held.tensor.dtype))

    def _kept(self) -> _Held:
        visit = self._schedule.visit(self._rank, self._rank)
        return _Held(self._rows(visit), visit, self._rank)

    def _hop(self, hop: int) -> tuple[_Held, Transfer]:
        """The buffer that a hop fills, and its transfer."""
        arriving = self._blank(self._schedule.visit(self._rank, self._rank - hop), -hop)
        wanted = self._schedule.visit(self._rank + hop, self._rank)
        leaving = _Held(self._rows(wanted), wanted, (self._rank + hop) % self._job.ranks)
        return arriving, Transfer(leaving.messages(KEYS), arriving.messages(KEYS))

    def _blank(self, visit: Visit, distance: int) -> _Held:
        buffer = self._own.new_empty(visit.rows, *self._own.shape[1:])
        return _Held(buffer, visit, (self._rank + distance) % self._job.ranks)

    def _rows(self, visit: Visit) -> Tensor:
        parts = [part_of(self._own, 0, span) for span in visit.spans or [range(0)]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _parted(self, both: Tensor) -> tuple[Tensor, ...]:
        call = self._job.call
        return both.permute(1, 2, 0, 3).split_with_sizes([call.head_dim, call.value_dim], 3)

    def _call_of(self, piece: Piece, held: _Held) -> tuple[Inputs, Options]:
        key, value = self._parted(part_of(held.tensor, 0, held.visit.place_of(piece.keys)))
        options = self._job.options._replace(
            is_causal=piece.window is not None and piece.window[1] == 0,
            window=piece.window,
            align=piece.align,
            return_lse=True,
        )
        x = self._part(self._x, piece, held.peer)
        return x._replace(key=key, value=value, sinks=None), options

    def _part(self, x: Inputs, piece: Piece, owner: int) -> Inputs:
        start = sum(self._schedule.keys.sizes[:owner]) + piece.keys.start
        return x.slice(q_len=piece.queries, kv_len=range(start, start + len(piece.keys)))


def _paired(key: Tensor, value: Tensor) -> Tensor:
    # With the length outermost, any run of rows can be sent as it lies.
    return torch.cat([key.permute(2, 0, 1, 3), value.permute(2, 0, 1, 3)], 3).contiguous()


def _with_gradients(keys: Transfer, leaving: list[Message], due: list[_Held]) -> Transfer:
    # NCCL ignores tags and pairs messages by their order, so keys come first on both sides.
    receives = [message for held in due for message in held.messages(GRADIENTS)]
    return Transfer([*keys.sends, *leaving], [*keys.receives, *receives])


def _add_to_owner(own: Tensor, arrived: Sequence[_Held]) -> None:
    for gradient, visit, _ in arrived:
        for span in visit.spans:
            part_of(own, 0, span).add_(part_of(gradient, 0, visit.place_of(span)))


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: ShardedJob, peers: Peers, names: Sequence[str], *tensors: Any
    ) -> tuple[Tensor, Tensor]:
        x = Inputs(*tensors[:3]).with_optional(dict(zip(names, tensors[3:], strict=True)))
        with torch_private.no_autocast():
            output, lse = peers.run(Rank(job, x, peers.rank).forward(), x.query.device)
        ctx.save_for_backward(*tensors, output, lse)
        ctx.job, ctx.peers, ctx.names = job, peers, names
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> Any:
        query, key, value, *optional, output, lse = ctx.saved_tensors
        x = Inputs(query, key, value).with_optional(dict(zip(ctx.names, optional, strict=True)))
        merged = Merged(output, lse, torch.zeros_like(output) if grad is None else grad, lse_grad)
        with torch_private.no_autocast():
            steps = Rank(ctx.job, x, ctx.peers.rank).backward(merged)
            found = ctx.peers.run(steps, output.device)
        return None, None, None, *map(found.by_name().get, x.operands())
