"""Device code: carry a state along its chunks, on chip. See `arguments`.

Tiles are transposed, with a row for each value feature. So the state and all that follows from it
is the left operand of every product, and never leaves the registers.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .._runtime.launch import Strided, View
from .._tiled.device.memory import store_rows
from .arguments import (
    KEY_FACTOR,
    QUERY_FACTOR,
    WRITE_FACTOR,
    BothWays,
    Forward,
    Problem,
    Terms,
    Trail,
)
from .chunks import (
    Lane,
    Span,
    find_lane,
    find_sequence,
    load_chunk_decay,
    load_factor,
    load_keys,
    load_state,
    load_values,
    nth_chunk,
    operand,
    product,
    square_at,
    store_state,
    store_tokens,
)


@triton.jit
def scan(terms: Terms, value: View, ends: Forward, problem: Problem, C: tl.constexpr) -> None:
    lane = find_lane(problem, C)
    state = _forwards(terms, value, ends.out, None, ends.state, lane, problem, C)
    store_state(ends.final_state, lane, state, C)


@triton.jit
def scan_both_ways(
    terms: Terms, value: View, ends: BothWays, problem: Problem, C: tl.constexpr
) -> None:
    """The states are made again while their gradients are. Neither needs the other."""
    lane = find_lane(problem, C)
    if tl.program_id(1) == 0:
        grad = _backwards(terms, ends.out_grad, ends.trail, ends.final_grad, lane, problem, C)
        store_state(ends.state_grad, lane, grad, C)
    else:
        _forwards(terms, value, None, ends.trail, ends.state, lane, problem, C)


@triton.jit
def _forwards(
    terms: Terms,
    value: View,
    out: View,
    trail: Trail,
    initial: Strided,
    lane: Lane,
    problem: Problem,
    C: tl.constexpr,
) -> tl.tensor:
    """Write `out` or `trail`, and return the last state."""
    sequence, head = find_sequence(problem, lane.sequence, C), lane.head
    key_head = head if C.per_feature else head // problem.group
    state = load_state(initial, lane, tl.zeros([C.value_step, C.key_step], tl.float32), C)
    for index in tl.range(tl.cdiv(sequence.end - sequence.start, C.chunk), num_stages=C.stages):
        chunk = nth_chunk(sequence, index, C)
        writers = load_keys(terms.writers, chunk, key_head, 0, C)  # (chunk, keys)
        errors = tl.trans(load_values(value, chunk, head, lane.first_value, C))  # (values, chunk)
        before = operand(state, C)  # (values, keys)
        if terms.solvers is not None:
            readers = _readers(terms, writers, chunk, key_head, C)
            recalled = product(before, tl.trans(readers), None, C)
            errors += recalled * _factor(terms, chunk, head, KEY_FACTOR, C)
            solver = tl.load(square_at(terms.solvers, chunk, head, C))
            errors = product(operand(errors, C), tl.trans(solver), None, C)
        written = operand(errors * _factor(terms, chunk, head, WRITE_FACTOR, C), C)
        state = product(written, writers, state * _chunk_decay(terms, chunk, head, C), C)

        errors = operand(errors.to(tl.float32), C)
        if out is not None:
            queries = load_keys(terms.queries, chunk, key_head, 0, C)
            scores = tl.load(square_at(terms.scores, chunk, head, C))
            read = product(before, tl.trans(queries), None, C)
            read *= _factor(terms, chunk, head, QUERY_FACTOR, C)
            _store_values(out, chunk, lane, product(errors, tl.trans(scores), read, C), C)
        else:
            _store_on_trail(trail.states, chunk, lane, before, C)
            if trail.errors is not None:
                _store_values(trail.errors, chunk, lane, errors, C)
    return state


@triton.jit
def _backwards(
    terms: Terms,
    out_grad: View,
    trail: Trail,
    final_grad: Strided,
    lane: Lane,
    problem: Problem,
    C: tl.constexpr,
) -> tl.tensor:
    """The transpose of each step of `_forwards`. Returns the first state's gradient."""
    sequence, head = find_sequence(problem, lane.sequence, C), lane.head
    key_head = head if C.per_feature else head // problem.group
    grad = load_state(final_grad, lane, tl.zeros([C.value_step, C.key_step], tl.float32), C)
    count = tl.cdiv(sequence.end - sequence.start, C.chunk)
    for index in tl.range(count, num_stages=C.stages):
        chunk = nth_chunk(sequence, count - 1 - index, C)
        writers = load_keys(terms.writers, chunk, key_head, 0, C)  # (chunk, keys)
        queries = load_keys(terms.queries, chunk, key_head, 0, C)
        do = tl.trans(load_values(out_grad, chunk, head, lane.first_value, C))  # (values, chunk)
        after = operand(grad, C)  # (values, keys)
        _store_on_trail(trail.state_grads, chunk, lane, after, C)

        dv = product(after, tl.trans(writers), None, C)
        dv *= _factor(terms, chunk, head, WRITE_FACTOR, C)
        dv = product(do, tl.load(square_at(terms.scores, chunk, head, C)), dv, C)
        read_grad = operand(do * _factor(terms, chunk, head, QUERY_FACTOR, C), C)
        grad = product(read_grad, queries, grad * _chunk_decay(terms, chunk, head, C), C)
        if terms.solvers is not None:
            dv = product(operand(dv, C), tl.load(square_at(terms.solvers, chunk, head, C)), None, C)
            recalled_grad = operand(dv * _factor(terms, chunk, head, KEY_FACTOR, C), C)
            grad = product(recalled_grad, _readers(terms, writers, chunk, key_head, C), grad, C)
        _store_values(trail.value_grad, chunk, lane, dv, C)
    return grad


@triton.jit
def _readers(
    terms: Terms, writers: tl.tensor, chunk: Span, head: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    return writers if terms.readers is None else load_keys(terms.readers, chunk, head, 0, C)


@triton.jit
def _factor(
    terms: Terms, chunk: Span, head: tl.tensor, ROW: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return load_factor(terms.factors, chunk, head, ROW, C)[None, :]


@triton.jit
def _chunk_decay(terms: Terms, chunk: Span, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return load_chunk_decay(terms, chunk, head, tl.arange(0, C.key_step), C)[None, :]


@triton.jit
def _store_values(tensor: View, chunk: Span, lane: Lane, tile: tl.tensor, C: tl.constexpr) -> None:
    narrow = tile.to(tensor.pointer.dtype.element_ty)
    store_tokens(tensor, chunk, lane.head, lane.first_value, tl.trans(narrow), C.value_dim)


@triton.jit
def _store_on_trail(
    states: View, chunk: Span, lane: Lane, tile: tl.tensor, C: tl.constexpr
) -> None:
    store_rows(states, chunk.slot, lane.head, lane.first_value, C.value_dim, 0, tile, C.key_dim)
