"""Normalised causal linear attention: fla's kernels, and chunks under torch.compile."""

import importlib
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.bench.peers.compiling import compiled
from attn_dispatch.bench.peers.sdpa import repeated
from attn_dispatch.bench.problem import Entry, Problem, UnsupportedError, swap_heads
from attn_dispatch.options.linear import Linear


def _require_linear(problem: Problem) -> None:
    if not problem.spec.linear:
        raise UnsupportedError("has no softmax")


def fla(problem: Problem, function: str) -> Entry:
    _require_linear(problem)
    attend = getattr(importlib.import_module("fla.ops.linear_attn"), function)
    query, *cache = inputs = problem.length_major
    group = problem.group_size

    def call() -> Tensor:
        out: Tensor = attend(query, *(repeated(t, group, 2) for t in cache), normalize=True)[0]
        return out

    return Entry(call, inputs, swap_heads)


def compiled_chunks(problem: Problem, chunk: int) -> Entry:
    _require_linear(problem)
    return Entry(partial(compiled(in_chunks), *problem.qkv, chunk), problem.qkv)


def in_chunks(query: Tensor, key: Tensor, value: Tensor, chunk: int) -> Tensor:
    """Quadratic inside a chunk; running float32 sums carry the chunks before it."""
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    tensors = [query, repeated(key, group, 1), repeated(value, group, 1)]
    if length % chunk:
        tensors = [F.pad(tensor, (0, 0, 0, -length % chunk)) for tensor in tensors]
    q, k, v = (torch.unflatten(tensor, 2, (-1, chunk)) for tensor in tensors)

    def before(sums: Tensor) -> Tensor:
        return sums.cumsum(2) - sums

    state = before((k.mT @ v).float()).to(q.dtype)
    key_sum = before(k.sum(-2, keepdim=True, dtype=torch.float32))
    scores = (q @ k.mT).tril()
    total = scores.sum(-1, keepdim=True, dtype=torch.float32) + (q * key_sum).sum(-1, keepdim=True)
    out = (scores @ v + q @ state) / (total + Linear.eps)
    return out.to(q.dtype).flatten(2, 3)[:, :, :length]
