"""Gated linear attention across ranks, which work side by side.

The state after a chunk is `carried @ before + written`. Each rank finds those two for its own
chunks and sends them to all. Then it knows the states that its chunks start from, and runs them.
"""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.api import attend_sorted
from attn_dispatch.contract import registry
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.frontend.arguments import GatedOptions
from attn_dispatch.parallel.job import ShardedJob
from attn_dispatch.parallel.linear import Gather, by_position, chunks_of
from attn_dispatch.parallel.peers import Peers


def attention(job: ShardedJob, x: Inputs, peers: Peers) -> Outputs:
    call, given = job.call, x.extras.get("state")
    gates = {name: gate for name, gate in x.extras.items() if name != "state"}
    chunks = chunks_of(job, x._replace(extras=gates), peers.rank)
    effects = Gather.apply(torch.stack([_effect(job, chunk) for chunk in chunks]), peers)
    states = _states(call, by_position(effects), given)
    starts = states[peers.rank], states[-2 - peers.rank]
    outputs = [_attend(job, *pair, False) for pair in zip(chunks, starts, strict=True)]
    final = states[-1] if call.returns_state else None
    if given is not None and Feature.IN_PLACE in call.features:
        final = given.copy_(states[-1])
    return Outputs(torch.cat(outputs, 2), state=final)


def bytes_sent(job: ShardedJob) -> int:
    """What a rank sends to the others in a forward pass."""
    call = job.call
    columns = call.value_dim + (call.head_dim if Feature.BETA in call.features else 1)
    elements = call.batch * call.value_heads * call.head_dim * columns
    return (job.ranks - 1) * 2 * elements * max(call.dtype.itemsize, 4)


def _effect(job: ShardedJob, chunk: Inputs) -> Tensor:
    """`written`, and beside it `carried`: only its diagonal, without the delta rule."""
    chunk = chunk._replace(query=chunk.query.detach())
    _, written = _attend(job, chunk, None, True)
    rows, head_dim = written.shape[:3], job.call.head_dim
    if "beta" in chunk.extras:  # what is left of the identity, when nothing is written
        identity = torch.eye(head_dim, dtype=written.dtype, device=written.device)
        silent = chunk._replace(value=chunk.value.new_zeros(*chunk.value.shape[:3], head_dim))
        _, carried = _attend(job, silent, identity.expand(*rows, head_dim), True)
    elif (decay := chunk.extras.get("decay")) is not None:
        decay = decay if chunk.mask is None else decay.where(chunk.mask.mT, 0)
        carried = decay.to(written.dtype).sum(2).exp().expand(rows)[..., None]
    else:
        carried = written.new_ones(*rows, 1)
    return torch.cat([written, carried], 3)


def _states(call: Call, effects: Tensor, start: Tensor | None) -> list[Tensor]:
    """The state before each chunk of the sequence, and after the last."""
    written, carried = effects[..., : call.value_dim], effects[..., call.value_dim :]
    states = [torch.zeros_like(written[0]) if start is None else start.to(effects.dtype)]
    carry = torch.matmul if Feature.BETA in call.features else torch.mul
    with torch_private.no_autocast():
        for factor, term in zip(carried.unbind(), written.unbind(), strict=True):
            states.append(carry(factor, states[-1]) + term)
    return states


def _attend(job: ShardedJob, x: Inputs, state: Tensor | None, return_state: bool) -> Any:
    linear = GatedOptions(Feature.L2NORM in job.call.features, return_state, in_place=False)
    x = x if state is None else x._replace(extras={**x.extras, "state": state})
    # An empty chunk is run too, so that its rank takes part in the backward pass.
    backend = job.backend if x.query.shape[2] else registry.REFERENCE
    return attend_sorted(x, job.options._replace(linear=linear), backend)
