"""Every rank of a ring in one process, in turns. Only the transfers differ: they are copies."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.api import arguments_of
from attn_dispatch.contract.backend import Gradients, Inputs
from attn_dispatch.contract.machine import machine_of
from attn_dispatch.parallel.partials import Merged
from attn_dispatch.parallel.peers import Steps, T, Transfer
from attn_dispatch.parallel.ring import Rank, ring_inputs
from attn_dispatch.parallel.strategy import decide_to_run
from attn_dispatch.parallel.whole import checked, checked_lengths

Watch = Callable[[int], AbstractContextManager[object]]  # entered around each turn of a rank


class LocalRing:
    """Takes `attention()`'s arguments for the whole sequence. Results come rank by rank, 4-D."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, ranks: int, **options: Any
    ) -> None:
        given = arguments_of(query, key, value, **options)
        job, x, *_ = checked(given, checked_lengths(given), ranks)
        decide_to_run(job, "ring", machine_of(query.device))

        def shards_of(rank: int) -> Inputs:
            keys = (job.keys.shard(t, 2, rank) for t in (x.key, x.value))
            own = x.with_qkv(job.queries.shard(x.query, 2, rank), *keys)
            return ring_inputs(job, own, rank)

        self.job = job
        with torch.no_grad():
            self.shards = [shards_of(rank) for rank in range(ranks)]

    def rank(self, index: int) -> Rank:
        return Rank(self.job, self.shards[index], index)

    @torch.no_grad()
    def forward(self, watch: Watch = nullcontext) -> list[tuple[Tensor, Tensor]]:
        return _in_turns([self.rank(r).forward() for r in range(self.job.ranks)], watch)

    @torch.no_grad()
    def backward(self, merged: Sequence[Merged], watch: Watch = nullcontext) -> list[Gradients]:
        return _in_turns([self.rank(r).backward(own) for r, own in enumerate(merged)], watch)


def _in_turns(ranks: Sequence[Steps[T]], watch: Watch) -> list[T]:
    results: list[T] = []
    in_flight: list[Transfer] = []
    while not results:
        started = []
        for rank, steps in enumerate(ranks):
            with watch(rank):
                try:
                    started.append(next(steps))
                except StopIteration as finished:
                    results.append(finished.value)
        # A transfer lands as late as it may, so that a buffer that is read too soon shows.
        _deliver(in_flight)
        in_flight = started
    return results


def _deliver(transfers: Sequence[Transfer]) -> None:
    """Messages between two ranks pair up in order, as with NCCL."""
    for reader, transfer in enumerate(transfers):
        for owner, theirs in enumerate(transfers):
            sent = [message for message in theirs.sends if message.peer == reader]
            awaited = [message for message in transfer.receives if message.peer == owner]
            for source, target in zip(sent, awaited, strict=True):
                assert (source.tag, source.tensor.shape) == (target.tag, target.tensor.shape)
                target.tensor.copy_(source.tensor)
