"""Device code: the last kernel of a backward pass, and the shares that it sums."""

from __future__ import annotations

import triton
import triton.language as tl

from .._runtime.launch import View
from .._tiled.device.memory import load_rows
from .arguments import (
    BETA,
    Problem,
    Work,
)
from .chunks import (
    EPSILON,
    LEAST_DECAY,
    Span,
    factor_at,
    find_chunk,
    heads_from,
    load_factor,
    load_gate,
    power_of_two,
    squares,
    store_gate,
    store_tokens,
    term_at,
)

# Each source has three rows of `Work.shares`: what each token gains from less decay before its
# read, and from a larger beta; then, as one number, the chunk from less decay of its state.
# The sources are the two kinds of reader within the chunk, then each step of key features.
READS, WRITES, _KEPT, _ROWS = map(tl.constexpr, range(4))
READERS = tl.constexpr(2)


@triton.jit
def share_at(
    work: Work, chunk: Span, head: tl.tensor, source: tl.tensor, ROW: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return factor_at(work.shares, chunk, head, source * _ROWS + ROW, C)


@triton.jit
def kept_at(work: Work, chunk: Span, head: tl.tensor, source: tl.tensor) -> tl.tensor:
    return term_at(work.shares, chunk, head, source * _ROWS + _KEPT, 0)


@triton.jit
def finish(work: Work, problem: Problem, C: tl.constexpr) -> None:
    """Sum the gates' shares, which came in steps of `C.key_step`, and go back through the norms."""
    chunk, head = find_chunk(problem, tl.program_id(0), C)
    if chunk.start < chunk.end:
        _sum_shares(work, chunk, heads_from(head, C), C)
        if C.l2norm:
            _through_norm(work.x.query, work.grads.query, chunk, head, problem, C)
            _through_norm(work.x.key, work.grads.key, chunk, head, problem, C)


@triton.jit
def _sum_shares(work: Work, chunk: Span, heads: tl.tensor, C: tl.constexpr) -> None:
    sources: tl.constexpr = READERS + (C.key_dim + C.key_step - 1) // C.key_step
    writes = _total(work, chunk, heads, READERS, sources, WRITES, C)  # (heads, chunk)
    if not C.per_feature:
        readers: tl.constexpr = 1 if work.terms.solvers is None else 2
        reads = _total(work, chunk, heads, 0, readers, READS, C)
        reads += _total(work, chunk, heads, READERS, sources, READS, C)
        beta = load_factor(work.terms.factors, chunk, heads, BETA, C)
        at_end = tl.sum(writes * beta, 1)[:, None]
        chunk_decay = tl.load(term_at(work.terms.chunk_decays, chunk, heads, 0, 0))
        for source in tl.static_range(READERS, sources):
            kept = tl.load(kept_at(work, chunk, heads, source))
            at_end += chunk_decay * kept
        writes += _total(work, chunk, heads, 0, readers, WRITES, C)
        ddecay = at_end + tl.cumsum(reads - writes * beta, 1, reverse=True)
        # Below the least decay a gate has no effect, and only the sum's rounding error is left.
        is_shut = load_gate(work.x.decay, chunk, heads, 0.0, C) <= LEAST_DECAY
        store_gate(work.grads.decay, chunk, heads, tl.where(is_shut, 0.0, ddecay), C)
    store_gate(work.grads.beta, chunk, heads, writes, C)


@triton.jit
def _total(
    work: Work,
    chunk: Span,
    heads: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    ROW: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([heads.shape[0], C.chunk], tl.float32)
    for source in tl.static_range(FIRST, END):
        total += tl.load(share_at(work, chunk, heads, source, ROW, C))
    return total


@triton.jit
def _through_norm(
    tensor: View, grad: View, chunk: Span, head: tl.tensor, problem: Problem, C: tl.constexpr
) -> None:
    """Take out of each vector's gradient what lies along the vector."""
    batch, start, end, _ = chunk
    width: tl.constexpr = power_of_two(C.key_dim)
    rows: tl.constexpr = min(C.chunk, 1024 * C.warps // width)
    key_head, part = head // problem.group, head // C.members
    for row in range(start, start + C.chunk, rows):
        x = load_rows(tensor, batch, key_head, row, row, end, 0, rows, C.key_dim, width)
        dx = load_rows(grad, batch, part, row, row, end, 0, rows, C.key_dim, width)
        along = tl.sum(dx.to(tl.float32) * x, 1) / (squares(x) + EPSILON)
        store_tokens(grad, Span(batch, row, end, 0), part, 0, dx - along[:, None] * x, C.key_dim)
