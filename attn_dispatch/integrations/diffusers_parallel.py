"""diffusers' context parallelism, on `parallel.attention`.

diffusers gives each rank one run of the sequence, where ours holds an early and a late chunk.
Without causality the order of tokens matters only to a mask, so only the mask is rearranged.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch import parallel
from attn_dispatch.parallel.peers import Peers
from attn_dispatch.parallel.zigzag import Zigzag


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_across_ranks(
    config: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Any
) -> Any:
    """`config` is a `ContextParallelConfig`. Returns this rank's part of the result."""
    if options["is_causal"]:
        raise ValueError("diffusers' context parallelism cannot be combined with is_causal=True")
    peers, q_len = Peers(config._flattened_mesh), query.shape[1]
    q_sizes, k_sizes = _sizes(config, peers, query, key)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
        mask = _whole(_whole(mask, 2, q_sizes, peers), 3, k_sizes, peers)
    if min(k_sizes) < max(k_sizes):
        exists = torch.ones(1, 1, 1, sum(k_sizes), dtype=torch.bool, device=key.device)
        exists = _in_our_order(exists, 3, k_sizes)
        if mask is None or mask.dtype == torch.bool:
            mask = exists if mask is None else mask & exists
        else:
            mask = mask.where(exists, -torch.inf)
    longest_q, longest_k = max(q_sizes), max(k_sizes)
    result = parallel.attention(
        _padded(query, 1, longest_q), _padded(key, 1, longest_k), _padded(value, 1, longest_k),
        mask, group=peers.group, strategy=_strategy(config, query.shape[2]),
        unchecked_length=longest_q * peers.size if longest_q == longest_k else None, **options,
    )  # fmt: skip
    if options["return_lse"]:
        return result[0][:, :q_len], result[1][..., :q_len]
    return result[:, :q_len]


def _strategy(config: Any, heads: int) -> Any:
    if config.ulysses_degree == 1:
        return "ring"
    return "all_to_all" if config.ring_degree == 1 and heads >= config.ulysses_degree else "auto"


def _sizes(config: Any, peers: Peers, query: Tensor, key: Tensor) -> list[list[int]]:
    """How many queries and keys each rank holds."""
    own = query.shape[1], key.shape[1]
    if not (config.ulysses_anything or getattr(config, "ring_anything", False)):
        return [[size] * peers.size for size in own]
    return peers.all_gather(torch.tensor([own], device=query.device), [1] * peers.size).T.tolist()


def _whole(mask: Tensor, dim: int, sizes: Sequence[int], peers: Peers) -> Tensor:
    """Along `dim`, a mask may cover this rank's tokens, or those of all ranks end to end."""
    size = mask.shape[dim]
    if size == 1 < max(sizes):
        return mask
    if size == sizes[peers.rank]:
        if mask.requires_grad and torch.is_grad_enabled():
            raise ValueError("an attn_mask that takes a gradient must cover the whole sequence")
        mask = peers.all_gather(mask.movedim(dim, 0), list(sizes)).movedim(0, dim)
    elif size != sum(sizes):
        raise ValueError(
            f"attn_mask has {size} {'queries' if dim == 2 else 'keys'}, but this rank holds "
            f"{sizes[peers.rank]} and the whole sequence {sum(sizes)}"
        )
    return _in_our_order(mask, dim, sizes)


def _in_our_order(whole: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    parts = [_padded(part, dim, max(sizes)) for part in whole.split(list(sizes), dim)]
    return Zigzag(max(sizes) * len(sizes), len(sizes)).by_position(torch.cat(parts, dim), dim)


def _padded(x: Tensor, dim: int, size: int) -> Tensor:
    missing = size - x.shape[dim]
    return pad(x, (0, 0) * (3 - dim) + (0, missing)) if missing else x
