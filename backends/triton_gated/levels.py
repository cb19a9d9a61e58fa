"""Device code: a decay for each feature, in factors of which none exceeds 1.

Two tokens of a chunk *part at* the level where they lie in the two halves of one block. The decay
between them is the product of each one's decay to the middle of that block. So each level takes
one matrix product, however strong the gates, and no sum of gates is subtracted from another.

`segments` holds a square for each level, which chooses the gates between each token and its
middle. Two more follow: those from the chunk's start, and those to its end.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .._runtime.launch import View
from .chunks import levels_of, operand, product

FROM_START, TO_CHUNK_END = tl.constexpr(0), tl.constexpr(1)
_MILD = tl.constexpr(2.0**-60)


@triton.jit
def write_segments(segments: View, spreads: View, C: tl.constexpr) -> None:
    """`spreads` holds the same squares transposed, in the dtype of gradients."""
    rows, columns = tl.arange(0, C.chunk)[:, None], tl.arange(0, C.chunk)[None, :]
    level = tl.program_id(0)
    tl.store(_square(segments, level, C), _is_chosen(rows, columns, level, C).to(tl.float32))
    tl.store(_square(spreads, level, C), _is_chosen(columns, rows, level, C).to(tl.float32))


@triton.jit
def _is_chosen(token: tl.tensor, gate: tl.tensor, level: tl.tensor, C: tl.constexpr) -> tl.tensor:
    looks_back = is_in_second_half(token, level) | (token * 0 + level == levels_of(C.chunk))
    return ((token ^ gate) >> level == 0) & (looks_back == (gate <= token))


@triton.jit
def is_mild(chunk_decays: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether a whole chunk needs no levels: the decay from its start can be divided by.

    The quotient's exponent is a difference of sums, which costs float32 its last bits.
    """
    return tl.min(chunk_decays) > (_MILD if C.precision == "bf16" or C.precision == "tf32" else 1.0)


@triton.jit
def is_in_second_half(tokens: tl.tensor, level: tl.tensor) -> tl.tensor:
    return (tokens >> level & 1) == 1


@triton.jit
def to_middle(segments: View, level: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(_square(segments, level, C))


@triton.jit
def to_edge(segments: View, EDGE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return to_middle(segments, levels_of(C.chunk) + EDGE, C)


@triton.jit
def _square(segments: View, index: tl.tensor, C: tl.constexpr) -> tl.tensor:
    tokens = tl.arange(0, C.chunk)
    return segments.pointer + ((index * C.chunk + tokens[:, None]) * C.chunk + tokens[None, :])


@triton.jit
def decay_over(chosen: tl.tensor, gates: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """(chunk, features): the decay by the gates that each token's row has chosen."""
    return tl.exp2(product(chosen, gates, None, C))


@triton.jit
def spread_over(
    spread: tl.tensor, shares: tl.tensor, total: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Add each token's share to those same gates."""
    return product(spread, operand(shares, C), total, C)
