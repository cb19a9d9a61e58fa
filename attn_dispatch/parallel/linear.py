"""Linear attention across ranks: no key travels, only the sums over each chunk."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.api import attend_sorted
from attn_dispatch.contract import registry
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.options.linear import LinearState
from attn_dispatch.parallel.job import ShardedJob
from attn_dispatch.parallel.peers import Peers


def attention(job: ShardedJob, x: Inputs, peers: Peers) -> Outputs:
    assert job.options.linear is not None
    chunks = chunks_of(job, x, peers.rank)
    sums = Gather.apply(torch.stack([_sums(job, chunk) for chunk in chunks]), peers)
    start = None if x.state is None else x.state.joined()
    if job.call.is_causal:
        in_order = by_position(sums)
        seen = [in_order[: peers.rank], in_order[: -1 - peers.rank]]
    else:
        seen = [torch.cat([sums[: peers.rank], sums[peers.rank + 1 :]])]
    outputs = [
        _attend(job, chunk._replace(state=_state(others, start)), job.call.is_causal, False)
        for chunk, others in zip(chunks, seen, strict=True)
    ]
    state = _state(sums, start) if job.options.linear.return_state else None
    return Outputs(torch.cat(outputs, 2), state=state)


def bytes_sent(job: ShardedJob) -> int:
    """What a rank sends to the others in a forward pass."""
    call = job.call
    elements = call.batch * call.kv_heads * call.head_dim * (call.value_dim + 1)
    return (job.ranks - 1) * (1 + call.is_causal) * elements * max(call.dtype.itemsize, 4)


def chunks_of(job: ShardedJob, x: Inputs, rank: int) -> list[Inputs]:
    """A shard's early and late chunk, or all of it when the order does not matter."""
    if x.mask is not None:
        x = x._replace(mask=job.keys.shard(x.mask.expand(-1, -1, -1, job.call.kv_len), 3, rank))
    x = x._replace(state=None)
    if not job.call.is_causal:
        return [x]
    early = len(job.keys.chunks(rank)[0])
    return [
        x.slice(q_len=rows, kv_len=rows) for rows in (range(early), range(early, x.key.shape[2]))
    ]


def by_position(rows: Tensor) -> Tensor:
    """A row for each rank's early and late chunk, put in the order of the sequence."""
    return torch.cat([rows[::2], rows[1::2].flip(0)])


def _sums(job: ShardedJob, chunk: Inputs) -> Tensor:
    # The fast kernels are causal and want as many queries as keys. The output is not used.
    _, state = _attend(job, chunk._replace(query=chunk.key.detach()), True, True)
    return LinearState.joined(state)


def _attend(job: ShardedJob, x: Inputs, causal: bool, return_state: bool) -> Any:
    assert job.options.linear is not None
    linear = job.options.linear._replace(return_state=return_state)
    # An empty chunk is run too, so that its rank takes part in the backward pass.
    backend = job.backend if x.query.shape[2] and x.key.shape[2] else registry.REFERENCE
    return attend_sorted(x, job.options._replace(is_causal=causal, linear=linear), backend)


def _state(sums: Tensor, start: Tensor | None) -> LinearState:
    return LinearState.parted(sums.sum(0) if start is None else sums.sum(0) + start)


class Gather(torch.autograd.Function):
    """Every rank's rows, end to end. Each rank uses them differently, so gradients are summed."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return peers.all_gather(rows, [len(rows)] * peers.size)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        counts = [len(grad) // ctx.peers.size] * ctx.peers.size
        shares = ctx.peers.all_to_all(grad, counts, counts)
        return shares.unflatten(0, (len(counts), -1)).sum(0), None
