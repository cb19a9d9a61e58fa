"""Device code: the scans of `scan` for Hopper, whose products run while the arithmetic does.

One warp loads each chunk's terms into a ring of stages. Each warp group carries 64 value features
of the state, and all groups share the terms.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .._runtime.releases import async_load, tma_load, tma_store
from .._tiled.device.memory import Source
from .._tiled.hopper.parts import (
    ROWS,
    added_registers,
    added_warps,
    as_matrix,
    as_operand,
    await_stage,
    begin_product,
    corner_of,
    new_barriers,
    new_buffer,
    product_layout,
    vector_layout,
    zeros,
)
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
    load_state,
    nth_chunk,
    store_state,
    term_at,
)

_FACTORS = tl.constexpr(3)  # those that a scan reads
_WIDEST_IN_REGISTERS = tl.constexpr(128)  # key features of a state beside its rounded copy


class Ring(NamedTuple):
    """Shared memory. A term that the call lacks has the buffer of another."""

    full: Any
    empty: Any
    queries: Any
    readers: Any
    writers: Any
    scores: Any
    solvers: Any
    factors: Any
    chunk_decays: Any
    inlets: Any  # a tile for each warp group, of the value or of the output's gradient
    outlets: Any  # likewise, for a result of that shape
    state_outlets: Any


@gluon.jit
def scan(terms: Terms, value: Source, ends: Forward, problem: Problem, C: tl.constexpr) -> None:
    _run(_ring(terms, value, False, C), terms, (value,), ends, problem, C)


@gluon.jit
def scan_both_ways(
    terms: Terms, value: Source, ends: BothWays, problem: Problem, C: tl.constexpr
) -> None:
    ring = _ring(terms, value, True, C)
    _run(ring, terms, (value, ends.out_grad), ends, problem, C)


@gluon.jit
def _ring(terms: Terms, value: Source, KEEPS_STATES: tl.constexpr, C: tl.constexpr) -> Ring:
    groups: tl.constexpr = C.value_step // ROWS
    plain: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    writers, scores = new_buffer(terms.writers, C.stages), new_buffer(terms.scores, C.stages)
    outlets = new_buffer(value, groups)
    stages_states: tl.constexpr = KEEPS_STATES or C.key_step > _WIDEST_IN_REGISTERS
    ring = Ring(
        new_barriers(C.stages, 1),
        new_barriers(C.stages, groups),
        new_buffer(terms.queries, C.stages),
        writers if terms.readers is None else new_buffer(terms.readers, C.stages),
        writers,
        scores,
        scores if terms.solvers is None else new_buffer(terms.solvers, C.stages),
        gl.allocate_shared_memory(gl.float32, [_FACTORS * C.stages, C.chunk], plain),
        gl.allocate_shared_memory(gl.float32, [C.stages, C.key_step], plain),
        new_buffer(value, C.stages * groups),
        outlets,
        new_buffer(terms.writers, groups) if stages_states else outlets,
    )
    fence_async_shared()
    return ring


@gluon.jit
def _run(
    ring: Ring, terms: Terms, sources: tl.tuple, ends: tl.tuple, problem: Problem, C: tl.constexpr
) -> None:
    """`sources` are the value, and for both ways the output's gradient."""
    groups: tl.constexpr = C.value_step // ROWS
    gl.warp_specialize(
        [
            (_work, (ring, ends, problem, terms.solvers is not None, len(sources), part, C))
            if part < groups
            else (_load_ways, (ring, terms, sources, problem, C))
            for part in (0, 1, 2)[: groups + 1]
        ],
        added_warps(groups),
        added_registers(groups, C.registers, _loader_registers(groups, C.registers)),
    )


@gluon.constexpr_function
def _loader_registers(groups: int, average: int) -> int:
    """At least what the warp groups cannot take, with 256 each."""
    return max(40, (groups + 1) * average - groups * 256)


@gluon.jit
def _leg(problem: Problem, DELTA: tl.constexpr, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first chunk whose output a program writes, the end of those, and the count of all.

    With multiprocessors to spare, a second program takes the last chunks. It runs through those
    before them for the state alone, which is so much quicker that both end together.
    """
    sequence = find_sequence(problem, find_lane(problem, C).sequence, C)
    count = gl.cdiv(sequence.end - sequence.start, C.chunk)
    handover = count * (23 if DELTA else 20) // 32
    is_last = gl.program_id(1) == gl.num_programs(1) - 1
    return handover * gl.program_id(1), gl.where(is_last, count, handover), count


@gluon.jit
def _load_ways(
    ring: Ring, terms: Terms, sources: tl.tuple, problem: Problem, C: tl.constexpr
) -> None:
    first, end, count = _leg(problem, terms.solvers is not None, C)
    if len(sources) == 1:
        _load(ring, terms, sources[0], problem, 0, first, False, False, C)
        _load(ring, terms, sources[0], problem, first, end, True, False, C)
    elif gl.program_id(1) == 0:
        _load(ring, terms, sources[1], problem, 0, count, True, True, C)
    else:
        _load(ring, terms, sources[0], problem, 0, count, False, False, C)


@gluon.jit
def _load(
    ring: Ring,
    terms: Terms,
    values: Source,
    problem: Problem,
    first: tl.tensor,
    end: tl.tensor,
    WITH_QUERIES: tl.constexpr,
    BACKWARDS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    groups: tl.constexpr = C.value_step // ROWS
    key_tiles: tl.constexpr = 1 + WITH_QUERIES + (terms.readers is not None)
    squares: tl.constexpr = groups + WITH_QUERIES + (terms.solvers is not None)
    size: tl.constexpr = 2 * C.chunk * (key_tiles * C.key_step + squares * ROWS)
    lane = find_lane(problem, C)
    sequence, head = find_sequence(problem, lane.sequence, C), lane.head
    key_head = head if C.per_feature else head // problem.group
    tokens, keys = (
        gl.arange(0, C.chunk, vector_layout(1)),
        gl.arange(0, C.key_step, vector_layout(1)),
    )
    for index in range(first, end):
        chunk = nth_chunk(sequence, end - 1 - index if BACKWARDS else index, C)
        stage = await_stage(ring.empty, index, 1)
        full = ring.full.index(stage)
        for row in tl.static_range(_FACTORS):
            factors = term_at(terms.factors, chunk, head, 0, row * C.chunk + tokens)
            async_load(ring.factors.index(stage * _FACTORS + row), factors)
        decays = term_at(terms.chunk_decays, chunk, head, 0, keys)
        async_load(ring.chunk_decays.index(stage), decays, keys < C.key_dim)
        async_copy.mbarrier_arrive(full)

        mbarrier.expect(full, size)
        at_keys, at_slot = (
            corner_of(terms.writers, chunk.batch, key_head, chunk.start, chunk.end, 0),
            (chunk.slot, head, 0, 0),
        )
        tma_load(terms.writers, at_keys, full, ring.writers.index(stage))
        if terms.readers is not None:
            tma_load(terms.readers, at_keys, full, ring.readers.index(stage))
        if terms.solvers is not None:
            tma_load(terms.solvers, at_slot, full, ring.solvers.index(stage))
        if WITH_QUERIES:
            tma_load(terms.queries, at_keys, full, ring.queries.index(stage))
            tma_load(terms.scores, at_slot, full, ring.scores.index(stage))
        for group in tl.static_range(groups):
            corner = corner_of(
                values, chunk.batch, head, chunk.start, chunk.end, lane.first_value + group * ROWS
            )
            tma_load(values, corner, full, ring.inlets.index(stage * groups + group))


@gluon.jit
def _work(
    ring: Ring,
    ends: tl.tuple,
    problem: Problem,
    DELTA: tl.constexpr,
    WAYS: tl.constexpr,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    shared = find_lane(problem, C)
    lane = Lane(shared.sequence, shared.head, shared.first_value + GROUP * ROWS)
    first, end, count = _leg(problem, DELTA, C)
    if WAYS == 1:
        state = load_state(ends.state, lane, zeros(C.key_step), C)  # (values, keys)
        state = _forwards(ring, None, None, False, state, 0, first, lane, problem, DELTA, GROUP, C)
        state = _forwards(
            ring, ends.out, None, False, state, first, end, lane, problem, DELTA, GROUP, C
        )
        if gl.program_id(1) == gl.num_programs(1) - 1:
            store_state(ends.final_state, lane, state, C)
    elif gl.program_id(1) == 0:
        grad = load_state(ends.final_grad, lane, zeros(C.key_step), C)
        grad = _backwards(ring, ends.trail, grad, count, lane, problem, DELTA, GROUP, C)
        store_state(ends.state_grad, lane, grad, C)
    else:
        state = load_state(ends.state, lane, zeros(C.key_step), C)
        _forwards(ring, None, ends.trail, True, state, 0, count, lane, problem, DELTA, GROUP, C)
    tma.store_wait(0)


@gluon.jit
def _forwards(
    ring: Ring,
    out: Source,
    trail: Trail,
    KEEPS_TRAIL: tl.constexpr,
    state: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    lane: Lane,
    problem: Problem,
    DELTA: tl.constexpr,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    sequence = find_sequence(problem, lane.sequence, C)
    for index in range(first, end):
        chunk = nth_chunk(sequence, index, C)
        before = _narrowed(
            ring, state, trail.states if KEEPS_TRAIL else None, chunk, lane, GROUP, C
        )
        stage = await_stage(ring.full, index, 0)
        if DELTA:
            recalled = begin_product(before, as_matrix(ring.readers.index(stage)))
        if out is not None:
            read = begin_product(before, as_matrix(ring.queries.index(stage)))
        state *= _along(ring.chunk_decays.index(stage))
        errors = _values(ring, stage, GROUP, C).load(product_layout(C.chunk))  # (values, chunk)

        if DELTA:
            key_factor = _factor(ring, stage, KEY_FACTOR)
            recalled = warpgroup_mma_wait(1 if out is not None else 0, [recalled, before])[0]
            unsolved = as_operand(errors + recalled * key_factor, gl.bfloat16, C.chunk)
            solving = begin_product(unsolved, as_matrix(ring.solvers.index(stage)))
            if out is not None:
                read = warpgroup_mma_wait(1, [read, before])[0]
                read *= _factor(ring, stage, QUERY_FACTOR)
            errors = warpgroup_mma_wait(0, [solving, unsolved])[0]
        elif out is not None:
            read = warpgroup_mma_wait(0, [read, before])[0] * _factor(ring, stage, QUERY_FACTOR)

        if out is not None:
            weighed = as_operand(errors, gl.bfloat16, C.chunk)
            scores = as_matrix(ring.scores.index(stage)).permute((1, 0))
            read = warpgroup_mma(weighed, scores, read, is_async=True)
        written = as_operand(errors * _factor(ring, stage, WRITE_FACTOR), gl.bfloat16, C.key_step)
        writing = warpgroup_mma(written, as_matrix(ring.writers.index(stage)), state, is_async=True)
        if out is not None:
            _send_values(ring, out, chunk, lane, warpgroup_mma_wait(1, [read, weighed])[0], GROUP)
        elif KEEPS_TRAIL and DELTA:
            _send_values(ring, trail.errors, chunk, lane, errors, GROUP)
        state = warpgroup_mma_wait(0, [writing, written])[0]
        mbarrier.arrive(ring.empty.index(stage))
    return state


@gluon.jit
def _backwards(
    ring: Ring,
    trail: Trail,
    grad: tl.tensor,
    count: tl.tensor,
    lane: Lane,
    problem: Problem,
    DELTA: tl.constexpr,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    sequence = find_sequence(problem, lane.sequence, C)
    for index in range(count):
        chunk = nth_chunk(sequence, count - 1 - index, C)
        after = _narrowed(ring, grad, trail.state_grads, chunk, lane, GROUP, C)
        stage = await_stage(ring.full, index, 0)
        by_write = begin_product(after, as_matrix(ring.writers.index(stage)))
        grad *= _along(ring.chunk_decays.index(stage))
        do = _values(ring, stage, GROUP, C)  # (values, chunk)
        dv = warpgroup_mma_wait(0, [by_write, after])[0] * _factor(ring, stage, WRITE_FACTOR)
        adding = warpgroup_mma(do, as_matrix(ring.scores.index(stage)), dv, is_async=True)
        read_grad = do.load(product_layout(C.chunk)) * _factor(ring, stage, QUERY_FACTOR)
        read_grad = as_operand(read_grad, gl.bfloat16, C.key_step)
        reading = warpgroup_mma(
            read_grad, as_matrix(ring.queries.index(stage)), grad, is_async=True
        )
        dv = warpgroup_mma_wait(1, [adding])
        if DELTA:
            unsolved = as_operand(dv, gl.bfloat16, C.chunk)
            solving = begin_product(unsolved, as_matrix(ring.solvers.index(stage)).permute((1, 0)))
            dv, grad, _, _ = warpgroup_mma_wait(0, [solving, reading, unsolved, read_grad])
            read_grad = as_operand(dv * _factor(ring, stage, KEY_FACTOR), gl.bfloat16, C.key_step)
            readers = as_matrix(ring.readers.index(stage))
            reading = warpgroup_mma(read_grad, readers, grad, is_async=True)
        _send_values(ring, trail.value_grad, chunk, lane, dv, GROUP)
        grad = warpgroup_mma_wait(0, [reading, read_grad])[0]
        mbarrier.arrive(ring.empty.index(stage))
    return grad


@gluon.jit
def _along(vector: Source) -> tl.tensor:
    """A number for each column, shaped to broadcast over a tile."""
    return vector.load(gl.SliceLayout(0, product_layout(vector.shape[0])))[None, :]


@gluon.jit
def _factor(ring: Ring, stage: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    return _along(ring.factors.index(stage * _FACTORS + ROW))


@gluon.jit
def _values(ring: Ring, stage: tl.tensor, GROUP: tl.constexpr, C: tl.constexpr) -> Source:
    return as_matrix(ring.inlets.index(stage * (C.value_step // ROWS) + GROUP)).permute((1, 0))


@gluon.jit
def _send_values(
    ring: Ring, target: Source, chunk: Span, lane: Lane, tile: tl.tensor, GROUP: tl.constexpr
) -> None:
    outlet = ring.outlets.index(GROUP)
    tma.store_wait(0)
    as_matrix(outlet).permute((1, 0)).store(tile.to(gl.bfloat16))
    fence_async_shared()
    tma_store(
        target,
        corner_of(target, chunk.batch, lane.head, chunk.start, chunk.end, lane.first_value),
        outlet,
    )


@gluon.jit
def _narrowed(
    ring: Ring,
    state: tl.tensor,
    target: Source,
    chunk: Span,
    lane: Lane,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> Source:
    """A state as a left operand, sent to `target` too if there is one."""
    narrow, outlet = state.to(gl.bfloat16), ring.state_outlets.index(GROUP)
    if target is not None or C.key_step > _WIDEST_IN_REGISTERS:
        tma.store_wait(0)
        as_matrix(outlet).store(narrow)
        fence_async_shared()
    if target is not None:
        tma_store(
            target, (chunk.slot, lane.head, lane.first_value, 0), outlet.reshape(target.block_shape)
        )
    if C.key_step > _WIDEST_IN_REGISTERS:
        left = as_matrix(outlet)
    else:
        left = as_operand(narrow, gl.bfloat16, C.chunk)
    return left
