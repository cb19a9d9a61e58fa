"""Device code: the recurrence itself, for a few tokens. Its time is that of moving the state."""

from __future__ import annotations

import triton
import triton.language as tl

from .._runtime.launch import View
from .._tiled.device.memory import tile_pointers
from .arguments import Problem, Tokens
from .chunks import assert_no_fault, faults_of, find_lane, find_sequence, inverse_norm, strided_at


@triton.jit
def step(
    x: Tokens, out: View, initial: View, final: View, problem: Problem, C: tl.constexpr
) -> None:
    lane = find_lane(problem, C)
    batch, start, end, _ = find_sequence(problem, lane.sequence, C)
    head, key_head = lane.head, lane.head // problem.group
    key_axis: tl.constexpr = 1 if C.flipped else 0
    value_axis: tl.constexpr = 1 - key_axis
    keys, values = tl.arange(0, C.key_step), lane.first_value + tl.arange(0, C.value_step)
    is_key, is_value = keys < C.key_dim, values < C.value_dim
    rows, columns = (values, keys) if C.flipped else (keys, values)
    rows, columns = rows[:, None], columns[None, :]
    exists = tl.expand_dims(is_key, value_axis) & tl.expand_dims(is_value, key_axis)

    state = tl.zeros(exists.shape, tl.float32)
    if initial is not None:
        pointers = tile_pointers(initial, lane.sequence, head, 0, rows, columns)
        state = tl.load(pointers, exists, 0.0).to(tl.float32)
    for token in range(start, end):
        q = _features(x.query, batch, key_head, token, keys, is_key)
        k = _features(x.key, batch, key_head, token, keys, is_key)
        written = _features(x.value, batch, head, token, values, is_value)
        q = tl.expand_dims(q * problem.scale * inverse_norm(tl.sum(q * q), C), value_axis)
        k = tl.expand_dims(k * inverse_norm(tl.sum(k * k), C), value_axis)
        decay, beta = tl.full([], 0.0, tl.float32), tl.full([], 1.0, tl.float32)
        if C.per_feature:
            decay = _features(x.decay, batch, head, token, keys, is_key)
            state *= tl.expand_dims(tl.exp(decay), value_axis)
        elif x.decay is not None:
            decay = tl.load(strided_at(x.decay, batch, head, token, 0)).to(tl.float32)
            state *= tl.exp(decay)
        if x.beta is not None:
            beta = tl.load(strided_at(x.beta, batch, head, token, 0)).to(tl.float32)
            written = beta * (written - tl.sum(k * state, key_axis))
        assert_no_fault(faults_of(decay, beta))
        state += k * tl.expand_dims(written, key_axis)
        read = tl.sum(q * state, key_axis)
        tl.store(tile_pointers(out, batch, head, token, 0, values), read, is_value)
    if final is not None:
        tl.store(tile_pointers(final, lane.sequence, head, 0, rows, columns), state, exists)


@triton.jit
def _features(
    tensor: View,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    features: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    pointers = tile_pointers(tensor, batch, head, token, 0, features)
    return tl.load(pointers, exists, 0.0).to(tl.float32)
