"""Device code: where a program's tokens lie, and their tiles, gates and products."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .._runtime.launch import Strided, View
from .._tiled.device.memory import indices, load_rows, store_rows, tile_pointers
from .._tiled.device.scores import LOG2_E
from .arguments import COARSE, FINE, Problem, Terms, Tokens

EPSILON = tl.constexpr(1e-6)  # of `l2norm`
# In float32 its exponential is 0, as that of -inf is, but its sums and differences are finite.
LEAST_DECAY = tl.constexpr(-128.0)


class Span(NamedTuple):
    """Tokens of one sequence, from the start of a chunk to the sequence's end."""

    batch: tl.tensor
    start: tl.tensor
    end: tl.tensor
    slot: tl.tensor


class Lane(NamedTuple):
    """The columns of one state that a program carries along its sequence."""

    sequence: tl.tensor
    head: tl.tensor
    first_value: tl.tensor


@triton.constexpr_function
def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.constexpr_function
def levels_of(chunk: int) -> int:
    return chunk.bit_length() - 1


@triton.jit
def find_lane(problem: Problem, C: tl.constexpr) -> Lane:
    lanes: tl.constexpr = (C.value_dim + C.value_step - 1) // C.value_step
    state = tl.program_id(0) // lanes
    first_value = tl.program_id(0) % lanes * C.value_step
    return Lane(state // problem.heads, state % problem.heads, first_value)


@triton.jit
def find_sequence(problem: Problem, sequence: tl.tensor, C: tl.constexpr) -> Span:
    """Each packed sequence has one slot to spare, so its first needs no sum over the others."""
    if problem.offsets is None:
        batch, start, end = sequence, sequence * 0, problem.length
        slot = sequence * tl.cdiv(end, C.chunk)
    else:
        batch, start = sequence * 0, tl.load(problem.offsets + sequence).to(tl.int32)
        end = tl.load(problem.offsets + sequence + 1).to(tl.int32)
        slot = start // C.chunk + sequence
    return Span(batch, start, end, slot)


@triton.jit
def find_chunk(problem: Problem, program: tl.tensor, C: tl.constexpr) -> tuple[Span, tl.tensor]:
    """A program's chunk, which is empty in a spare slot, and the first of its value heads."""
    parts = problem.heads // C.members
    slot = program // parts
    if problem.offsets is None:
        sequence = slot // tl.cdiv(problem.length, C.chunk)
    else:
        sequence, after = slot * 0, problem.sequences
        while after - sequence > 1:
            middle = (sequence + after) // 2
            if find_sequence(problem, middle, C).slot <= slot:
                sequence = middle
            else:
                after = middle
    whole = find_sequence(problem, sequence, C)
    index = tl.where(slot < whole.slot, tl.cdiv(problem.length, C.chunk), slot - whole.slot)
    chunk = nth_chunk(whole, index, C)
    return chunk, program % parts * C.members


@triton.jit
def nth_chunk(sequence: Span, index: tl.tensor, C: tl.constexpr) -> Span:
    start = sequence.start + index * C.chunk
    return Span(sequence.batch, start, sequence.end, sequence.slot + index)


@triton.jit
def load_keys(
    tensor: View, chunk: Span, head: tl.tensor, first: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """(chunk, key step) of a tensor with the key's dim. What does not exist reads as zero."""
    batch, start, end, _ = chunk
    return load_rows(tensor, batch, head, start, start, end, first, C.chunk, C.key_dim, C.key_step)


@triton.jit
def load_values(
    tensor: View, chunk: Span, head: tl.tensor, first: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """(chunk, value step), likewise."""
    batch, start, end, _ = chunk
    return load_rows(
        tensor, batch, head, start, start, end, first, C.chunk, C.value_dim, C.value_step
    )


@triton.jit
def store_tokens(
    tensor: View, chunk: Span, head: tl.tensor, first: tl.tensor, tile: tl.tensor, DIM: tl.constexpr
) -> None:
    store_rows(tensor, chunk.batch, head, chunk.start, chunk.end, first, tile, DIM)


@triton.jit
def term_at(
    term: View, chunk: Span, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Pointers into a (slots, heads, rows, columns) tensor."""
    return tile_pointers(term, chunk.slot, head, 0, rows, columns)


@triton.jit
def square_at(term: View, chunk: Span, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    tokens = tl.arange(0, C.chunk)
    return term_at(term, chunk, head, 0, tokens[:, None] * C.chunk + tokens[None, :])


@triton.jit
def factor_at(
    factors: View, chunk: Span, head: tl.tensor, row: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    return term_at(factors, chunk, head, 0, row * C.chunk + tl.arange(0, C.chunk))


@triton.jit
def load_factor(
    factors: View, chunk: Span, head: tl.tensor, ROW: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return tl.load(factor_at(factors, chunk, head, ROW, C))


@triton.jit
def load_chunk_decay(
    terms: Terms, chunk: Span, head: tl.tensor, features: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    return tl.load(term_at(terms.chunk_decays, chunk, head, 0, features), features < C.key_dim, 1.0)


@triton.jit
def strided_at(
    tensor: Strided, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    corner = tensor.pointer + batch * tensor.batch_stride + head * tensor.head_stride
    return corner + rows * tensor.row_stride + columns * tensor.column_stride


@triton.jit
def load_state(state: Strided, lane: Lane, zeros: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A lane's state, transposed: (values, keys), as `zeros` is."""
    if state is not None:
        pointers, exists = _state_at(state, lane, zeros, C)
        zeros = tl.load(pointers, exists, zeros).to(tl.float32)
    return zeros


@triton.jit
def store_state(state: Strided, lane: Lane, tile: tl.tensor, C: tl.constexpr) -> None:
    if state is not None:
        pointers, exists = _state_at(state, lane, tile, C)
        tl.store(pointers, tile, exists)


@triton.jit
def _state_at(
    state: Strided, lane: Lane, tile: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    values, keys = lane.first_value + indices(tile, 0)[:, None], indices(tile, 1)[None, :]
    exists = (values < C.value_dim) & (keys < C.key_dim)
    return strided_at(state, lane.sequence, lane.head, keys, values), exists


@triton.jit
def heads_from(first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A column of a program's value heads. The last fills it up to a power of two."""
    return first + tl.minimum(tl.arange(0, power_of_two(C.members)), C.members - 1)[:, None]


@triton.jit
def gate_at(
    gate: Strided, chunk: Span, head: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to beta or to a decay for each head, for one head or a column, and their mask."""
    tokens = chunk.start + tl.arange(0, C.chunk)
    return strided_at(gate, chunk.batch, head, tokens, 0), tokens < chunk.end


@triton.jit
def load_gate(
    gate: Strided, chunk: Span, head: tl.tensor, ABSENT: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    if gate is None:
        values = (0 * (head + tl.arange(0, C.chunk)) + ABSENT).to(tl.float32)
    else:
        pointers, exists = gate_at(gate, chunk, head, C)
        values = tl.load(pointers, exists, 0.0).to(tl.float32)
    return values


@triton.jit
def store_gate(
    gate: Strided, chunk: Span, head: tl.tensor, values: tl.tensor, C: tl.constexpr
) -> None:
    if gate is not None:
        pointers, exists = gate_at(gate, chunk, head, C)
        tl.store(pointers, values, exists)


@triton.jit
def finite_decay(decay: tl.tensor) -> tl.tensor:
    """In powers of two. The product is not last, or some sums would fuse it and others round it."""
    return tl.maximum(decay * LOG2_E, LEAST_DECAY * LOG2_E, tl.PropagateNan.ALL)


@triton.jit
def faults_of(decay: tl.tensor, beta: tl.tensor) -> tl.tensor:
    """0, or which gate is out of range. NaN passes, as in any input, and spoils its sequence."""
    return tl.where(decay > 0, 2, ((beta < 0) | (beta > 2)).to(tl.int32))


@triton.jit
def assert_no_fault(faults: tl.tensor) -> None:
    tl.device_assert(faults != 2, "linear.decay is a logarithm, and must be at most 0")
    tl.device_assert(faults != 1, "linear.beta must be from 0 to 2")


@triton.jit
def squares(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile.to(tl.float32) * tile.to(tl.float32), 1)


@triton.jit
def inverse_norm(sum_of_squares: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.l2norm:
        factor = tl.rsqrt(sum_of_squares + EPSILON)
    else:
        factor = tl.full(sum_of_squares.shape, 1.0, tl.float32)
    return factor


@triton.jit
def similarities(
    x: Tokens, chunk: Span, key_head: tl.tensor, problem: Problem, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Q @ K.T and K @ K.T as they are stored, and what scales each query and each key."""
    qk, kk = tl.zeros([C.chunk, C.chunk], tl.float32), tl.zeros([C.chunk, C.chunk], tl.float32)
    q_squares, k_squares = tl.zeros([C.chunk], tl.float32), tl.zeros([C.chunk], tl.float32)
    for first in range(0, C.key_dim, C.key_step):
        q = load_keys(x.query, chunk, key_head, first, C)
        k = load_keys(x.key, chunk, key_head, first, C)
        qk, kk = product(q, tl.trans(k), qk, C), product(k, tl.trans(k), kk, C)
        q_squares += squares(q)
        k_squares += squares(k)
    return qk, kk, problem.scale * inverse_norm(q_squares, C), inverse_norm(k_squares, C)


@triton.jit
def decay_between(factors: View, chunk: Span, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """(reader, writer): what is left of a token's write at a later token, and 0 at an earlier."""
    coarse = load_factor(factors, chunk, head, COARSE, C)
    fine = load_factor(factors, chunk, head, FINE, C)
    tokens = tl.arange(0, C.chunk)
    exponent = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    return tl.where(tokens[:, None] >= tokens[None, :], tl.exp2(exponent), 0.0)


@triton.jit
def parted_at(level: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """(chunk, chunk): the pairs that lie in the two halves of a block of `2 << level` tokens."""
    halves = tl.arange(0, C.chunk) >> level
    return (halves ^ 1)[:, None] == halves[None, :]


@triton.jit
def operand(tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A float32 tile, rounded for a product. Float16 lacks the range that a state needs."""
    if C.precision == "bf16":
        tile = tile.to(tl.bfloat16)
    elif C.precision == "tf32":
        tile = to_tf32(tile)
    return tile


@triton.jit
def bounded_operand(tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`operand` for numbers that float16 can hold, whose three further bits matter."""
    return tile.to(tl.float16) if C.precision == "bf16" else operand(tile, C)


@triton.jit
def to_tf32(tile: tl.tensor) -> tl.tensor:
    """Tensor cores would cut the low bits off, which shrinks every product a little."""
    leading_bit = (tile.to(tl.int32, bitcast=True) & -(2**23)).to(tl.float32, bitcast=True)
    bits = (tile + leading_bit * 2.0**-11).to(tl.int32, bitcast=True)
    return (bits & -(2**13)).to(tl.float32, bitcast=True)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """total + left @ right. `total` may be None."""
    if left.dtype != right.dtype:
        left, right = left.to(tl.float32), right.to(tl.float32)
    precision: tl.constexpr = "tf32" if C.precision == "bf16" else C.precision
    return tl.dot(left, right, total, input_precision=precision)
