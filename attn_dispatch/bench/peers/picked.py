"""Picked keys: flash-linear-attention's NSA kernels, and a gather in PyTorch."""

import importlib
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attn_dispatch.bench.picks import Picks
from attn_dispatch.bench.problem import Entry, Problem, UnsupportedError, swap_heads

GATHERED_AT_ONCE = 2**29  # elements
MOST_KEPT = 2**32  # gathered elements; past this, the backward pass gathers them again


def _picks(problem: Problem) -> Picks:
    if not problem.spec.topk:
        raise UnsupportedError("takes part in cases with topk only")
    return problem.pattern.picks


def nsa(problem: Problem) -> Entry:
    """With no gates and no window, `parallel_nsa` is attention on the picked blocks alone."""
    picks, spec = _picks(problem), problem.spec
    _, _, kv_heads, q_len, kv_len, head_dim = spec.shape
    count = picks.indices.shape[3]
    if any(size < 16 or size.bit_count() > 1 for size in (picks.block, problem.group_size)):
        raise UnsupportedError("needs blocks and groups of heads that are powers of two from 16")
    if max(head_dim, spec.value_dim) > 256:
        raise UnsupportedError("takes head dims up to 256")
    is_last = spec.align == "bottom_right" or q_len == kv_len
    if not (is_last if spec.causal else q_len == 1):
        raise UnsupportedError("is causal, and aligns bottom-right")
    if problem.training and (q_len != kv_len or count.bit_count() > 1):
        raise UnsupportedError("trains on equal lengths, with a power of two of picks")
    call = partial(
        importlib.import_module("fla.ops.nsa").parallel_nsa,
        *problem.length_major,
        block_indices=swap_heads(picks.indices.expand(-1, kv_heads, -1, -1)).contiguous(),
        block_counts=count,
        block_size=picks.block,
    )
    return Entry(call, problem.length_major, swap_heads)


def gather(problem: Problem) -> Entry:
    picks, spec = _picks(problem), problem.spec
    batch, _, kv_heads, q_len, _, head_dim = spec.shape
    query, key, value = problem.qkv
    width = head_dim if spec.latent else head_dim + spec.value_dim
    for_a_query = batch * kv_heads * picks.indices.shape[3] * picks.block * width
    step = max(GATHERED_AT_ONCE // for_a_query, 1)
    attend = partial(_attend, key, None if spec.latent else value, spec.value_dim, picks.block)
    if problem.training and q_len * for_a_query > MOST_KEPT:
        attend = partial(checkpoint, attend, use_reentrant=False)

    def call() -> Tensor:
        parts = query.split(step, 2), picks.indices.split(step, 2), picks.ends.split(step)
        outputs = [attend(*part) for part in zip(*parts, strict=True)]
        return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]

    return Entry(call, problem.qkv)


def _attend(
    key: Tensor,
    value: Tensor | None,
    value_dim: int,
    block: int,
    query: Tensor,
    picks: Tensor,
    ends: Tensor,
) -> Tensor:
    """Without `value`, the cache is latent and one gather serves both products."""
    batch, kv_heads, kv_len, head_dim = key.shape
    arange = partial(torch.arange, device=key.device)
    columns = picks if block == 1 else (picks[..., None] * block + arange(block)).flatten(3)
    hidden = (columns < 0) | (columns >= ends[:, None])
    starts = arange(0, batch * kv_heads * kv_len, kv_len).view(batch, kv_heads, 1, 1)
    rows = starts + columns.clamp(0, kv_len - 1)
    keys = F.embedding(rows, key.flatten(0, 2))  # (batch, key heads, queries, picked keys, dim)
    values = keys[..., :value_dim] if value is None else F.embedding(rows, value.flatten(0, 2))
    by_group = torch.unflatten(query * head_dim**-0.5, 1, (kv_heads, -1)).transpose(2, 3)
    weights = (by_group @ keys.mT).masked_fill(hidden[:, :, :, None], -torch.inf).softmax(-1)
    return (weights @ values).transpose(2, 3).flatten(1, 2)
