"""`shard()` and `unshard()`."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.frontend.arguments import check_tensor
from attn_dispatch.parallel.agreement import agree, fact, length_of
from attn_dispatch.parallel.peers import Group, Peers
from attn_dispatch.parallel.zigzag import Zigzag, zigzag_of


def shard(x: Tensor, *, group: Group = None, dim: int = -2) -> Tensor:
    """This rank's part of a sequence that every rank holds whole. Nothing is sent.

    The part is an early and a late chunk of the sequence, so shard the positions and the labels
    too. `dim` is the sequence's dimension: -3 for layout "bshd", and 1 for (batch, length) ids.
    """
    _check(x, dim)
    peers = Peers(group)
    return Zigzag(x.shape[dim], peers.size).shard(x, dim, peers.rank)


def unshard(x: Tensor, *, group: Group = None, dim: int = -2) -> Tensor:
    """The whole sequence, on every rank, from each rank's shard.

    Its gradient takes every rank to compute the same loss from the whole, and so sends nothing.
    """
    peers = Peers(group)
    facts = {
        "the function": "unshard",
        "x": fact(x, getattr(x, "device", None), dim),
        "dim": fact(dim, None),
    }
    (sizes,) = agree(peers, facts, [length_of(x, dim)])
    _check(x, dim)
    return _Unshard.apply(x, dim, zigzag_of("x", sizes), peers)  # type: ignore[no-any-return]


def _check(x: Tensor, dim: int) -> None:
    check_tensor("x", x)
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim must be a dimension of x, of shape {tuple(x.shape)}, got {dim!r}")


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, zigzag: Zigzag, peers: Peers) -> Tensor:
        ctx.place = zigzag, dim, peers.rank
        shards = peers.all_gather(x.movedim(dim, 0), zigzag.sizes)
        return zigzag.by_position(shards.movedim(0, dim), dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        zigzag, dim, rank = ctx.place
        return zigzag.shard(grad, dim, rank), None, None, None
