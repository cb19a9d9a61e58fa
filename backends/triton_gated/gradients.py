"""Device code: the gradients of queries, keys and gates, chunk by chunk, from the scans' trail.

A query or a key *reads* the state, and a key *writes* it. After these two kernels come
`feature_gradients` and `finish`. Each is small, so that several programs share a multiprocessor
and fill each other's waits. They reuse the terms' memory. The l2 norms count as constants here.

No product is transposed for another: Triton before 3.7.1 miscompiles that on Hopper.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .._runtime.launch import View
from .._tiled.device.memory import load_rows
from .arguments import (
    BETA,
    KEY_FACTOR,
    KEY_SCALE,
    QUERY_FACTOR,
    QUERY_SCALE,
    TO_END,
    Problem,
    Work,
)
from .chunks import (
    Span,
    decay_between,
    find_chunk,
    load_factor,
    load_keys,
    load_values,
    operand,
    product,
    square_at,
    store_tokens,
    term_at,
)
from .finish import READERS, READS, WRITES, kept_at, share_at


@triton.jit
def within_chunks(work: Work, problem: Problem, C: tl.constexpr) -> None:
    """The gradients of Q @ K.T and K @ K.T, in place of the first head's scores and solver."""
    readers: tl.constexpr = 1 if work.terms.solvers is None else 2
    chunk, head = find_chunk(problem, tl.program_id(0) // readers, C)
    if chunk.start < chunk.end:
        if tl.program_id(0) % readers == 0:
            _within(work, work.out_grad, work.terms.scores, chunk, head, problem, 0, C)
        elif work.terms.solvers is not None:
            _within(work, work.grads.value, work.terms.solvers, chunk, head, problem, 1, C)


@triton.jit
def _within(
    work: Work,
    read_grad: View,
    result: View,
    chunk: Span,
    first_head: tl.tensor,
    problem: Problem,
    SOURCE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    factors, key_head = work.terms.factors, first_head // problem.group
    rows, columns = tl.arange(0, C.chunk)[:, None], tl.arange(0, C.chunk)[None, :]
    scale: tl.constexpr = QUERY_SCALE + SOURCE
    by_row = load_factor(factors, chunk, first_head, scale, C)[:, None]
    by_column = -load_factor(factors, chunk, first_head, KEY_SCALE, C)[None, :]
    total = tl.zeros([C.chunk, C.chunk], tl.float32)  # (reader, writer)
    if C.per_feature:  # symmetric, so that one product serves a level's readers and its writers
        above = total
        for first in range(0, C.value_dim, C.value_step):
            errors = load_values(work.errors, chunk, first_head, first, C)
            grad = load_values(read_grad, chunk, first_head, first, C)
            total = product(grad, tl.trans(errors), total, C)
            above = product(errors, tl.trans(grad), above, C)
        above *= -load_factor(factors, chunk, first_head, KEY_SCALE, C)[:, None]
        above *= load_factor(factors, chunk, first_head, scale, C)[None, :]
        total = tl.where(rows >= columns, total * by_row * by_column, above)
    else:
        similarity = total
        for first in range(0, C.key_dim, C.key_step):
            keys = load_keys(work.x.key, chunk, key_head, first, C)
            readers = keys if SOURCE else load_keys(work.x.query, chunk, key_head, first, C)
            similarity = product(readers, tl.trans(keys), similarity, C)
        similarity = operand(similarity * by_row * by_column, C)
        for head in tl.range(first_head, first_head + C.members, disable_licm=True):
            beta = load_factor(factors, chunk, head, BETA, C)[None, :]
            weights = decay_between(factors, chunk, head, C)
            own = tl.zeros([C.chunk, C.chunk], tl.float32)
            for first in range(0, C.value_dim, C.value_step):
                errors = tl.trans(load_values(work.errors, chunk, head, first, C))
                own = product(load_values(read_grad, chunk, head, first, C), errors, own, C)
            own *= tl.where(rows == columns, 0.0, weights) if SOURCE else weights
            total += own * beta
            own *= similarity
            tl.store(share_at(work, chunk, head, SOURCE, READS, C), tl.sum(own * beta, 1))
            tl.store(share_at(work, chunk, head, SOURCE, WRITES, C), tl.sum(own, 0))
        total *= load_factor(factors, chunk, first_head, scale, C)[:, None]
        total *= -load_factor(factors, chunk, first_head, KEY_SCALE, C)[None, :]
    tl.store(square_at(result, chunk, first_head, C), operand(total, C))


@triton.jit
def across_chunks(work: Work, problem: Problem, C: tl.constexpr) -> None:
    """What passes through the states, for one step of key features."""
    steps: tl.constexpr = (C.key_dim + C.key_step - 1) // C.key_step
    chunk, head = find_chunk(problem, tl.program_id(0) // steps, C)
    index = tl.program_id(0) % steps
    first, terms = index * C.key_step, work.terms
    if chunk.start < chunk.end:
        if C.per_feature:  # `by_feature` goes on from here
            by_query, by_key, by_write, kept = _through_states(work, chunk, head, first, C)
            store_tokens(terms.queries, chunk, head, first, by_query, C.key_dim)
            store_tokens(terms.writers, chunk, head, first, by_write, C.key_dim)
            if terms.readers is not None:
                store_tokens(terms.readers, chunk, head, first, by_key, C.key_dim)
            features = first + tl.arange(0, C.key_step)
            pointers = term_at(terms.chunk_decays, chunk, head, 1, features)
            tl.store(pointers, kept, features < C.key_dim)
        else:
            _by_head(work, chunk, head, index, problem, C)


@triton.jit
def _by_head(
    work: Work,
    chunk: Span,
    first_head: tl.tensor,
    index: tl.tensor,
    problem: Problem,
    C: tl.constexpr,
) -> None:
    terms, first, source = work.terms, index * C.key_step, READERS + index
    q = load_keys(work.x.query, chunk, first_head // problem.group, first, C)  # (chunk, key step)
    k = load_keys(work.x.key, chunk, first_head // problem.group, first, C)
    dqk = tl.load(square_at(terms.scores, chunk, first_head, C))  # (reader, writer)
    dq, dk = product(dqk, k, None, C), product(tl.trans(dqk), q, None, C)
    if terms.solvers is not None:
        dkk = tl.load(square_at(terms.solvers, chunk, first_head, C))
        dk = product(dkk, k, product(tl.trans(dkk), k, dk, C), C)
    for head in tl.range(first_head, first_head + C.members, disable_licm=True):
        query_factor = load_factor(terms.factors, chunk, head, QUERY_FACTOR, C)
        key_factor = load_factor(terms.factors, chunk, head, KEY_FACTOR, C)
        to_end = load_factor(terms.factors, chunk, head, TO_END, C)
        beta = load_factor(terms.factors, chunk, head, BETA, C)
        by_query, by_key, by_write, kept = _through_states(work, chunk, head, first, C)
        dq += by_query * query_factor[:, None]
        reads = tl.sum(by_query * q, 1) * query_factor
        if terms.solvers is not None:
            dk += by_key * key_factor[:, None]
            reads += tl.sum(by_key * k, 1) * key_factor
        dk += by_write * (to_end * beta)[:, None]
        tl.store(share_at(work, chunk, head, source, READS, C), reads)
        tl.store(share_at(work, chunk, head, source, WRITES, C), tl.sum(by_write * k, 1) * to_end)
        tl.store(kept_at(work, chunk, head, source), tl.sum(kept))
    store_tokens(work.grads.query, chunk, first_head // C.members, first, dq, C.key_dim)
    store_tokens(work.grads.key, chunk, first_head // C.members, first, dk, C.key_dim)


@triton.jit
def _through_states(
    work: Work, chunk: Span, head: tl.tensor, first_key: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of queries, readers and writers, without factors, and of the chunk's decay."""
    by_query = tl.zeros([C.chunk, C.key_step], tl.float32)
    by_key, by_write = by_query, by_query
    kept = tl.zeros([C.key_step if C.per_feature else C.value_step], tl.float32)
    for first in range(0, C.value_dim, C.value_step):
        state = _load_states(work.states, chunk, head, first, first_key, C)  # (values, keys)
        state_grad = _load_states(work.state_grads, chunk, head, first, first_key, C)
        do = load_values(work.out_grad, chunk, head, first, C)  # (chunk, values)
        errors = load_values(work.errors, chunk, head, first, C)
        if work.terms.solvers is not None:
            by_key = product(load_values(work.grads.value, chunk, head, first, C), state, by_key, C)
        by_query = product(do, state, by_query, C)
        by_write = product(errors, state_grad, by_write, C)
        kept += tl.sum(state.to(tl.float32) * state_grad.to(tl.float32), 0 if C.per_feature else 1)
    return by_query, by_key, by_write, kept


@triton.jit
def _load_states(
    states: View,
    chunk: Span,
    head: tl.tensor,
    first_value: tl.tensor,
    first_key: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    return load_rows(
        states, chunk.slot, head, first_value, first_value, C.value_dim, first_key,
        C.value_step, C.key_dim, C.key_step,
    )  # fmt: skip
