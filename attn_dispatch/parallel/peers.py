"""The ranks of a process group, and the two ways in which they exchange tensors."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Group: TypeAlias = "dist.ProcessGroup | dist.device_mesh.DeviceMesh | None"
T = TypeVar("T")

_connected: weakref.WeakSet[Any] = weakref.WeakSet()


class Message(NamedTuple):
    """A contiguous tensor to send to a rank, or to fill from one."""

    tensor: Tensor
    peer: int
    tag: int


class Transfer(NamedTuple):
    sends: Sequence[Message] = ()
    receives: Sequence[Message] = ()


# One rank's work. Each `yield` finishes the transfer before it and starts another, which then
# overlaps with whatever is computed up to the next `yield`. The last transfer must be empty.
Steps = Generator[Transfer, None, T]


class Peers:
    """A group as one of its ranks sees it. Ranks are numbered within the group."""

    def __init__(self, group: Group) -> None:
        self.group = _process_group(group)
        self.rank, self.size = self.group.rank(), self.group.size()

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[r]` consecutive rows to rank `r`, and get `received[r]` from it."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=self.group)
        return result

    def all_gather(self, rows: Tensor, received: list[int]) -> Tensor:
        """Every rank's rows, end to end. Unlike gloo's own, this takes unequal counts."""
        return self.all_to_all(torch.cat([rows] * self.size), [len(rows)] * self.size, received)

    def run(self, steps: Steps[T], device: torch.device) -> T:
        """Carry out a rank's steps."""
        if self.group not in _connected:
            # NCCL needs every rank in a group's first operation, and a transfer may leave some out.
            dist.all_reduce(torch.zeros(1, device=device), group=self.group)
            _connected.add(self.group)
        pending: list[Any] = []
        while True:
            try:
                transfer = next(steps)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]
            for work in pending:
                work.wait()  # with NCCL the stream waits, and the host goes on
            operations = [
                dist.P2POp(verb, tensor, group=self.group, tag=tag, group_peer=peer)
                for verb, messages in zip((dist.isend, dist.irecv), transfer, strict=True)
                for tensor, peer, tag in messages
            ]
            pending = dist.batch_isend_irecv(operations) if operations else []


def _process_group(group: Group) -> dist.ProcessGroup:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "attn_dispatch.parallel needs a process group: start the script with torchrun, "
            "and call torch.distributed.init_process_group()"
        )
    given: Any = dist.group.WORLD if group is None else group
    if isinstance(given, dist.device_mesh.DeviceMesh):
        if given.ndim != 1:
            names = given.mesh_dim_names or ("name",)
            raise ValueError(
                f"group must be one dimension of a mesh, such as mesh[{names[-1]!r}], "
                f"got a mesh of shape {tuple(given.shape)}"
            )
        given = given.get_group()
    if isinstance(given, dist.ProcessGroup):
        return given
    if isinstance(given, int) and given == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of group")
    raise TypeError(f"group must be a ProcessGroup, a 1-D DeviceMesh or None, got {given!r}")
