"""Device code: the terms of each chunk, which need no state. See `arguments`."""

from __future__ import annotations

import triton
import triton.language as tl

from .._runtime.launch import View
from .arguments import (
    BETA,
    COARSE,
    FINE,
    KEY_FACTOR,
    KEY_SCALE,
    QUERY_FACTOR,
    QUERY_SCALE,
    TO_END,
    WRITE_FACTOR,
    Problem,
    Terms,
    Tokens,
)
from .chunks import (
    Span,
    assert_no_fault,
    bounded_operand,
    decay_between,
    factor_at,
    faults_of,
    find_chunk,
    finite_decay,
    heads_from,
    inverse_norm,
    levels_of,
    load_chunk_decay,
    load_factor,
    load_gate,
    load_keys,
    operand,
    parted_at,
    power_of_two,
    product,
    similarities,
    square_at,
    squares,
    store_tokens,
    term_at,
    to_tf32,
)
from .levels import FROM_START, TO_CHUNK_END, decay_over, is_mild, to_edge, to_middle


@triton.jit
def prepare(x: Tokens, terms: Terms, faults: tl.tensor, problem: Problem, C: tl.constexpr) -> None:
    chunk, head = find_chunk(problem, tl.program_id(0), C)
    fault = 0
    if chunk.start < chunk.end:
        if C.per_feature:
            fault = _with_feature_decay(x, terms, chunk, head, problem, C)
        else:
            fault = _with_head_decay(x, terms, chunk, head, problem, C)
    tl.store(faults + tl.program_id(0), fault)


@triton.jit
def assert_gates(faults: tl.tensor, count: tl.tensor, C: tl.constexpr) -> None:
    """A kernel of its own: in one that can assert, ptxas waits for every product at once."""
    index = tl.program_id(0) * C.chunk + tl.arange(0, C.chunk)
    assert_no_fault(tl.load(faults + index, index < count, 0))


@triton.jit
def _with_head_decay(
    x: Tokens, terms: Terms, chunk: Span, first_head: tl.tensor, problem: Problem, C: tl.constexpr
) -> tl.tensor:
    heads = heads_from(first_head, C)
    decay = load_gate(x.decay, chunk, heads, 0.0, C)  # (heads, chunk)
    beta = load_gate(x.beta, chunk, heads, 1.0, C)
    qk, kk, q_scale, k_scale = similarities(x, chunk, first_head // problem.group, problem, C)
    fault, decay = tl.max(faults_of(decay, beta)), finite_decay(decay)

    # Multiples of 2**-8 add up exactly, so a strong gate costs its neighbours no precision.
    rounded = tl.ceil(decay * 2.0**8) * 2.0**-8
    coarse, fine = tl.cumsum(rounded, 1), tl.cumsum(decay - rounded, 1)
    all_coarse, all_fine = tl.sum(rounded, 1)[:, None], tl.sum(decay - rounded, 1)[:, None]
    from_start = tl.exp2(coarse + fine)
    to_end = tl.exp2((all_coarse - coarse) + (all_fine - fine))
    _store_factors(terms.factors, chunk, heads, q_scale, k_scale, from_start, to_end, beta, C)
    tl.store(factor_at(terms.factors, chunk, heads, COARSE, C), coarse)
    tl.store(factor_at(terms.factors, chunk, heads, FINE, C), fine)
    features = tl.arange(0, power_of_two(C.key_dim))[None, :]
    pointers = term_at(terms.chunk_decays, chunk, heads, 0, features)
    tl.store(pointers, tl.exp2(all_coarse + all_fine), features < C.key_dim)

    qk, kk = qk * q_scale[:, None] * k_scale[None, :], kk * -k_scale[:, None] * k_scale[None, :]
    tl.debug_barrier()
    # Hoisted out of the loop, its masks would take more registers than there are.
    for head in tl.range(first_head, first_head + C.members, disable_licm=True):
        weights = decay_between(terms.factors, chunk, head, C)  # (reader, writer)
        if terms.solvers is not None:
            weights *= load_factor(terms.factors, chunk, head, BETA, C)[None, :]
        _store_squares(terms, chunk, head, qk * weights, kk * weights, C)
    return fault


@triton.jit
def _with_feature_decay(
    x: Tokens, terms: Terms, chunk: Span, head: tl.tensor, problem: Problem, C: tl.constexpr
) -> tl.tensor:
    """All but the two squares, which `square_features` adds."""
    beta, largest = load_gate(x.beta, chunk, head, 1.0, C), tl.zeros([C.chunk], tl.float32)
    q_squares, k_squares = tl.zeros([C.chunk], tl.float32), tl.zeros([C.chunk], tl.float32)
    for first in tl.range(0, C.key_dim, C.key_step, disable_licm=True):
        q = load_keys(x.query, chunk, head // problem.group, first, C)  # (chunk, key step)
        k = load_keys(x.key, chunk, head // problem.group, first, C)
        decay = load_keys(x.decay, chunk, head, first, C).to(tl.float32)
        q_squares += squares(q)
        k_squares += squares(k)
        largest, decay = tl.maximum(largest, tl.max(decay, 1)), finite_decay(decay)
        features = first + tl.arange(0, C.key_step)
        pointers = term_at(terms.chunk_decays, chunk, head, 0, features)
        tl.store(pointers, tl.exp2(tl.sum(decay, 0)), features < C.key_dim)

        gates = bounded_operand(decay, C)
        to_end = decay_over(to_edge(terms.segments, TO_CHUNK_END, C), gates, C)
        store_tokens(terms.writers, chunk, head, first, operand(k * to_end, C), C.key_dim)
        from_start = decay_over(to_edge(terms.segments, FROM_START, C), gates, C)
        store_tokens(terms.queries, chunk, head, first, operand(q * from_start, C), C.key_dim)
        if terms.readers is not None:
            store_tokens(terms.readers, chunk, head, first, operand(k * from_start, C), C.key_dim)
    q_scale, k_scale = problem.scale * inverse_norm(q_squares, C), inverse_norm(k_squares, C)
    _store_factors(terms.factors, chunk, head, q_scale, k_scale, 1.0, 1.0, beta, C)
    return tl.max(faults_of(largest, beta))


@triton.jit
def square_features(x: Tokens, terms: Terms, problem: Problem, C: tl.constexpr) -> None:
    chunk, head = find_chunk(problem, tl.program_id(0), C)
    if chunk.start < chunk.end:
        features = tl.arange(0, power_of_two(C.key_dim))
        if is_mild(load_chunk_decay(terms, chunk, head, features, C), C):
            qk, kk = _mild_similarities(terms, chunk, head, C)
        else:
            qk, kk = _similarities_by_level(x, terms, chunk, head, problem, C)
        tokens = tl.arange(0, C.chunk)
        weights = load_factor(terms.factors, chunk, head, WRITE_FACTOR, C)[None, :]
        weights = tl.where(tokens[:, None] >= tokens[None, :], weights, 0.0)
        qk *= weights * load_factor(terms.factors, chunk, head, QUERY_SCALE, C)[:, None]
        kk *= weights * load_factor(terms.factors, chunk, head, KEY_SCALE, C)[:, None]
        _store_squares(terms, chunk, head, qk, kk, C)


@triton.jit
def _mild_similarities(
    terms: Terms, chunk: Span, head: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    qk, kk = tl.zeros([C.chunk, C.chunk], tl.float32), tl.zeros([C.chunk, C.chunk], tl.float32)
    for first in tl.static_range(0, C.key_dim, C.key_step):
        back = 1 / load_chunk_decay(terms, chunk, head, first + tl.arange(0, C.key_step), C)
        writers = load_keys(terms.writers, chunk, head, first, C)
        at_start = tl.trans(operand(writers * back[None, :], C))
        qk = product(load_keys(terms.queries, chunk, head, first, C), at_start, qk, C)
        if terms.readers is not None:
            kk = product(load_keys(terms.readers, chunk, head, first, C), at_start, kk, C)
    return qk, kk


@triton.jit
def _similarities_by_level(
    x: Tokens, terms: Terms, chunk: Span, head: tl.tensor, problem: Problem, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    tokens = tl.arange(0, C.chunk)
    qk, kk = tl.zeros([C.chunk, C.chunk], tl.float32), tl.zeros([C.chunk, C.chunk], tl.float32)
    diagonal = tl.zeros([C.chunk], tl.float32)
    for first in tl.range(0, C.key_dim, C.key_step, num_stages=1, disable_licm=True):
        q = load_keys(x.query, chunk, head // problem.group, first, C)  # (chunk, key step)
        k = load_keys(x.key, chunk, head // problem.group, first, C)
        decay = load_keys(x.decay, chunk, head, first, C).to(tl.float32)
        gates = bounded_operand(finite_decay(decay), C)
        diagonal += tl.sum(q.to(tl.float32) * k, 1)
        for level in tl.range(levels_of(C.chunk), num_stages=C.stages):
            left = decay_over(to_middle(terms.segments, level, C), gates, C)
            if C.precision == "bf16":
                q_there, k_there = q * left.to(q.dtype), k * left.to(k.dtype)
            else:
                q_there, k_there = operand(q * left, C), operand(k * left, C)
            pairs = parted_at(level, C)
            qk += tl.where(pairs, product(q_there, tl.trans(k_there), None, C), 0.0)
            kk += tl.where(pairs, product(k_there, tl.trans(k_there), None, C), 0.0)
    return tl.where(tokens[:, None] == tokens[None, :], diagonal[:, None], qk), kk


@triton.jit
def _store_factors(
    factors: View,
    chunk: Span,
    head: tl.tensor,
    q_scale: tl.tensor,
    k_scale: tl.tensor,
    from_start: tl.tensor,
    to_end: tl.tensor,
    beta: tl.tensor,
    C: tl.constexpr,
) -> None:
    tl.store(factor_at(factors, chunk, head, QUERY_FACTOR, C), q_scale * from_start)
    tl.store(factor_at(factors, chunk, head, KEY_FACTOR, C), -k_scale * from_start)
    tl.store(factor_at(factors, chunk, head, WRITE_FACTOR, C), k_scale * to_end * beta)
    tl.store(factor_at(factors, chunk, head, BETA, C), beta)
    tl.store(factor_at(factors, chunk, head, TO_END, C), k_scale * to_end)
    tl.store(factor_at(factors, chunk, head, QUERY_SCALE, C), q_scale)
    tl.store(factor_at(factors, chunk, head, KEY_SCALE, C), -k_scale)


@triton.jit
def _store_squares(
    terms: Terms, chunk: Span, head: tl.tensor, qk: tl.tensor, kk: tl.tensor, C: tl.constexpr
) -> None:
    tl.store(square_at(terms.scores, chunk, head, C), operand(qk, C))
    if terms.solvers is not None:
        tl.store(square_at(terms.solvers, chunk, head, C), operand(_inverse(kk, C), C))


@triton.jit
def _inverse(lower: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Of the identity minus what lies under this tile's diagonal, from blocks that double.

    Unlike a series of powers, every step holds true entries of the inverse, which stay small.
    """
    tokens = tl.arange(0, C.chunk)
    inverse = tl.where(parted_at(0, C), lower, (tokens[:, None] == tokens[None, :]).to(tl.float32))
    lower = _finer_operand(lower, C)
    for level in tl.static_range(1, levels_of(C.chunk)):
        blocks = _finer_operand(inverse, C)
        corners = tl.where(parted_at(level, C), product(blocks, lower, None, C), 0.0)
        inverse = product(_finer_operand(corners, C), blocks, inverse, C)
    return inverse


@triton.jit
def _finer_operand(tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Only keys of length 1 are sure to keep the inverse within float16's range."""
    return bounded_operand(tile, C) if C.l2norm or C.precision != "bf16" else to_tf32(tile)
