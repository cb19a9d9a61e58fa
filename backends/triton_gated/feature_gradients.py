"""Device code: from the results of `gradients`, those of a decay for each feature. See `levels`."""

from __future__ import annotations

import triton
import triton.language as tl

from .arguments import (
    BETA,
    KEY_SCALE,
    QUERY_SCALE,
    Problem,
    Work,
)
from .chunks import (
    Span,
    bounded_operand,
    find_chunk,
    finite_decay,
    levels_of,
    load_chunk_decay,
    load_factor,
    load_keys,
    operand,
    parted_at,
    product,
    square_at,
    store_tokens,
    term_at,
)
from .finish import READERS, WRITES, share_at
from .levels import (
    FROM_START,
    TO_CHUNK_END,
    decay_over,
    is_in_second_half,
    is_mild,
    spread_over,
    to_edge,
    to_middle,
)


@triton.jit
def by_feature(work: Work, problem: Problem, C: tl.constexpr) -> None:
    """With a decay for each feature: the three gradients of one step of key features."""
    steps: tl.constexpr = (C.key_dim + C.key_step - 1) // C.key_step
    chunk, head = find_chunk(problem, tl.program_id(0) // steps, C)
    if chunk.start < chunk.end:
        _by_feature(work, chunk, head, tl.program_id(0) % steps, problem, C)


@triton.jit
def _by_feature(
    work: Work, chunk: Span, head: tl.tensor, index: tl.tensor, problem: Problem, C: tl.constexpr
) -> None:
    terms, first = work.terms, index * C.key_step
    features = first + tl.arange(0, C.key_step)
    chunk_decay = load_chunk_decay(terms, chunk, head, features, C)
    kept = tl.load(term_at(terms.chunk_decays, chunk, head, 1, features), features < C.key_dim, 0.0)
    beta = load_factor(terms.factors, chunk, head, BETA, C)[:, None]
    q_scale = load_factor(terms.factors, chunk, head, QUERY_SCALE, C)[:, None]
    k_scale = load_factor(terms.factors, chunk, head, KEY_SCALE, C)[:, None]
    q = load_keys(work.x.query, chunk, head // problem.group, first, C)  # (chunk, key step)
    k = load_keys(work.x.key, chunk, head // problem.group, first, C)
    gates = load_keys(work.x.decay, chunk, head, first, C).to(tl.float32)
    gates = bounded_operand(finite_decay(gates), C)
    by_query = load_keys(terms.queries, chunk, head, first, C)
    by_write = load_keys(terms.writers, chunk, head, first, C)
    dqk = tl.load(square_at(terms.scores, chunk, head, C))
    dkk, by_key = dqk, by_query
    if terms.solvers is not None:
        dkk = tl.load(square_at(terms.solvers, chunk, head, C))
        by_key = load_keys(terms.readers, chunk, head, first, C)

    dw = by_write * -k_scale * decay_over(to_edge(terms.segments, TO_CHUNK_END, C), gates, C)
    ddecay = spread_over(to_edge(terms.spreads, TO_CHUNK_END, C), dw * k * beta, None, C)
    from_start = decay_over(to_edge(terms.segments, FROM_START, C), gates, C)
    dq = by_query * q_scale * from_start
    dk = tl.zeros_like(dq) if terms.solvers is None else by_key * k_scale * from_start
    rows, columns = tl.arange(0, C.chunk)[:, None], tl.arange(0, C.chunk)[None, :]
    if is_mild(chunk_decay, C):
        back = 1 / from_start
        at_start = operand(k * beta * back, C)
        dq += from_start * product(tl.where(rows >= columns, dqk, 0.0), at_start, None, C)
        own = product(tl.where(rows <= columns, dqk, 0.0), operand(q * from_start, C), None, C)
        if terms.solvers is not None:
            dk += from_start * product(tl.where(rows > columns, dkk, 0.0), at_start, None, C)
            own = product(tl.where(rows < columns, dkk, 0.0), operand(k * from_start, C), own, C)
        own *= back
        shares = dq * q + (dk - own * beta) * k
        ddecay = spread_over(to_edge(terms.spreads, FROM_START, C), shares, ddecay, C)
        dw += own
        dk, writes = dk + dw * beta, tl.sum(dw * k, 1)
    else:
        ddecay = spread_over(to_edge(terms.spreads, FROM_START, C), dq * q + dk * k, ddecay, C)
        diagonal = tl.sum(tl.where(rows == columns, dqk, 0.0).to(tl.float32), 1)[:, None]
        dq += diagonal * beta * k
        dw += diagonal * q
        dk, writes = dk + dw * beta, tl.sum(dw * k, 1)
        for level in tl.range(levels_of(C.chunk), num_stages=C.stages):
            left = decay_over(to_middle(terms.segments, level, C), gates, C)
            reads, pairs = is_in_second_half(rows, level), parted_at(level, C)
            strength = tl.where(reads, 1.0, beta)
            k_there = k * left * strength
            mixed = operand(tl.where(reads, q * left, k_there), C)
            for_query = product(tl.where(pairs, dqk, 0.0), mixed, None, C)
            for_key = tl.where(reads, 0.0, for_query)
            if terms.solvers is not None:
                for_key = product(tl.where(pairs, dkk, 0.0), operand(k_there, C), for_key, C)
            for_query, for_key = tl.where(reads, for_query * left, 0.0), for_key * left
            dq += for_query
            dk += for_key * strength
            writes += tl.sum(tl.where(reads, 0.0, for_key * k), 1)
            shares = for_query * q + for_key * k * strength
            ddecay = spread_over(to_middle(terms.spreads, level, C), shares, ddecay, C)
    ddecay += (kept * chunk_decay)[None, :]
    store_tokens(work.grads.query, chunk, head, first, dq, C.key_dim)
    store_tokens(work.grads.key, chunk, head, first, dk, C.key_dim)
    store_tokens(work.grads.decay, chunk, head, first, ddecay, C.key_dim)
    tl.store(share_at(work, chunk, head, READERS + index, WRITES, C), writes)
