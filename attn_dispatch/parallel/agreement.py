"""Checks that every rank makes the same call, before any tensor moves.

The hosts compare a digest without the device, so the check never waits for it. No connection is
opened: a group that cannot carry CPU tensors has the store through which its ranks first met.
It runs at every call: a rank that skipped it for a call seen before would hang when only another
rank's call had changed. It also tells each rank the lengths of the others' shards.
"""

import dataclasses
import hashlib
import itertools
import json
import numbers
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.parallel.peers import Peers

MOST_LENGTHS = 5  # every kind of call sends as many, so that unlike calls still compare


class _Board:
    """One rank's place in its group's store."""

    def __init__(self, peers: Peers) -> None:
        self._store: Any = peers.group.get_group_store()
        self._rank, self._size = peers.rank, peers.size
        # A store may outlive a group, with that group's last rows in it.
        self._session = self._store.add(f"attn_dispatch/sessions/{peers.rank}", 1)
        self._turns = itertools.count()

    def _key(self, turn: int, rank: int) -> str:
        return f"attn_dispatch/{self._session}/{turn}/{rank}"

    def gather(self, row: Tensor) -> Tensor:
        turn = next(self._turns)
        self._store.set(self._key(turn, self._rank), json.dumps(row.tolist()))
        rows = self._store.multi_get([self._key(turn, rank) for rank in range(self._size)])
        if turn:  # every rank has begun this turn, so it has read the last
            self._store.delete_key(self._key(turn - 1, self._rank))
        return row.new_tensor([json.loads(theirs) for theirs in rows])


_boards: weakref.WeakKeyDictionary[Any, _Board] = weakref.WeakKeyDictionary()


def agree(peers: Peers, facts: Mapping[str, str], lengths: Sequence[int]) -> list[list[int]]:
    """Each of `lengths` as every rank has it; or, if `facts` differ, an error on every rank."""
    text = json.dumps(facts).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
    row = [digest, len(text), *lengths, *[0] * (MOST_LENGTHS - len(lengths))]
    digests, sizes, *columns = _gather(peers, torch.tensor(row, device="cpu")).T.tolist()
    if len(set(digests)) > 1:
        padded = torch.tensor(list(text.ljust(max(sizes))), dtype=torch.uint8, device="cpu")
        everyone = [json.loads(bytes(theirs)) for theirs in _gather(peers, padded).tolist()]
        raise ValueError(_differences(everyone))
    return list(columns[: len(lengths)])


def _gather(peers: Peers, row: Tensor) -> Tensor:
    if "cpu:" in dist.get_backend_config(peers.group):
        return peers.all_gather(row[None], [1] * peers.size)
    if peers.group not in _boards:
        _boards[peers.group] = _Board(peers)
    return _boards[peers.group].gather(row)


def _differences(everyone: list[dict[str, str]]) -> str:
    lines = ["the ranks disagree:"]
    for name in everyone[0]:
        holders: dict[str, list[int]] = {}
        for rank, facts in enumerate(everyone):
            if name in facts:
                holders.setdefault(facts[name], []).append(rank)
        if len(holders) > 1:
            views = (f"{value} on ranks {ranks}" for value, ranks in holders.items())
            lines.append(f"  {name} is {', but '.join(views)}")
    return "\n".join(lines)


def length_of(x: object, dim: object) -> int:
    """A shard's length, or 0 if the arguments make no sense: that is reported later."""
    valid = isinstance(x, Tensor) and isinstance(dim, int) and -x.ndim <= dim < x.ndim
    return x.shape[dim] if valid else 0  # type: ignore[attr-defined]


def fact(value: Any, home: torch.device | None, sharded_dim: object = None) -> str:
    """What the ranks must agree on about an argument, however wrong it is. No tensor is read."""
    if isinstance(value, Tensor):
        shape = [str(size) for size in value.shape]
        if isinstance(sharded_dim, int) and -value.ndim <= sharded_dim < value.ndim:
            shape[sharded_dim] = "length"
        kind = getattr(value, "variant", value.dtype)  # a CausalBias has a variant
        place = value.device.type if value.device == home else f"another {value.device.type}"
        trains = " with a gradient" if value.requires_grad and torch.is_grad_enabled() else ""
        return f"{kind} ({', '.join(shape)}) on {place}{trains}"
    if value is None or isinstance(value, (str, bool, BlockSparse)):
        return repr(value)
    if isinstance(value, numbers.Real):
        return str(value).removesuffix(".0")
    if isinstance(value, (tuple, list)):
        return f"({', '.join(fact(part, home) for part in value)})"
    if isinstance(value, torch.nn.Module):
        weights = [*value.parameters(), *value.buffers()]
        return f"{type(value).__name__}{fact(weights, home)}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return f"{type(value).__name__}{fact(parts, home)}"
    return str(getattr(value, "__name__", type(value).__name__))
