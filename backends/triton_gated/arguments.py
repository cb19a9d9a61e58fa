"""What the kernels are given, at compile time and at run time.

Within a chunk, the state `S` of its start gives, with a row for each token:

    errors = solver @ (value + key_factor * readers @ S)         # just `value` without beta
    out    = scores @ errors + query_factor * queries @ S
    S      = chunk_decay * S + writers.T @ (write_factor * errors)

`prepare` works out the terms of every chunk side by side, and `scan` then walks along them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton.language as tl

# The rows of `Terms.factors`, each with a number for each token. A scan reads the first three.
QUERY_FACTOR, KEY_FACTOR, WRITE_FACTOR = map(tl.constexpr, range(3))
# The write factor without beta, the first two without the decay, and the cumulated decay's parts.
BETA, TO_END, QUERY_SCALE, KEY_SCALE, COARSE, FINE = map(tl.constexpr, range(3, 9))
FACTORS = 9


class Variant(NamedTuple):
    key_dim: int
    value_dim: int
    l2norm: bool
    per_feature: bool  # of the decay
    members: int  # value heads of one key head that a program of a chunk takes in turn
    precision: str  # of products: "bf16", or how float32 is multiplied
    chunk: int
    key_step: int  # features in a tile
    value_step: int
    warps: int
    stages: int
    registers: int | None = None
    asserts: bool = False
    flipped: bool = False  # the step kernel's state has its key dim last


class Problem(NamedTuple):
    offsets: Any  # of packed sequences, or None
    sequences: int
    length: int
    heads: int  # of the value
    group: int  # value heads for each key head
    scale: float


class Tokens(NamedTuple):
    """(batch, heads, length, dim) tensors: a call's, or their gradients."""

    query: Any
    key: Any
    value: Any
    decay: Any  # None, a View for each feature, or Strided with a last dim of 1
    beta: Any  # None, or Strided likewise


class Terms(NamedTuple):
    """With a decay for each feature the first three are decayed copies, for each value head.

    Otherwise they are the query, None and the key, and the factors hold the decay. A *slot*
    numbers a chunk among those of all sequences.
    """

    queries: Any
    readers: Any  # None where `writers` serve, and without beta
    writers: Any
    scores: Any  # (slots, heads, chunk, chunk)
    solvers: Any  # likewise; None without beta
    factors: Any  # (slots, heads, FACTORS, chunk)
    chunk_decays: Any  # (slots, heads, 2, key dim); the second row is for their gradients
    segments: Any  # of `levels`; None without a decay for each feature
    spreads: Any


class Trail(NamedTuple):
    """What the two scans of a backward pass leave for the gradients."""

    states: Any  # (slots, heads, value dim, key dim), at each chunk's start
    state_grads: Any  # likewise, at its end
    errors: Any  # shaped as the value; None without beta
    value_grad: Any


class Forward(NamedTuple):
    """What the forward scan starts from and leaves. Either state may be None."""

    out: Any
    state: Any
    final_state: Any


class BothWays(NamedTuple):
    """Likewise, for the two scans of a backward pass."""

    out_grad: Any
    trail: Trail
    state: Any
    final_grad: Any
    state_grad: Any


class Work(NamedTuple):
    """What the kernels of `gradients` share."""

    x: Tokens
    terms: Terms
    out_grad: Any
    errors: Any  # the value, without beta
    states: Any
    state_grads: Any
    grads: Tokens  # the query's and the key's have a head for each `Variant.members` value heads
    shares: Any  # (slots, heads, 3 * sources, chunk): parts of the gates' gradients
