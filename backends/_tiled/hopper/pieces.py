"""Device code: products over the columns that a head dim has, and not over its padding.

A tensor's sides are powers of two. So 80 columns are two *pieces* of 64 and 16, which are views of
one tile in shared memory. A sum over them is a tuple, with a tensor for each piece.
"""

from __future__ import annotations

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..._runtime.releases import builtin
from ..device.memory import Source
from .parts import along_rows, as_operand, begin_product, operand_layout, zeros


@gluon.constexpr_function
def first_width(columns: int) -> int:
    return 1 << (columns.bit_length() - 1)


@gluon.constexpr_function
def pieces(columns: int) -> int:
    """How many there are, and so how many products a wait must count."""
    return columns.bit_count()


@gluon.jit
def pieces_of(tile: Source, COLUMNS: tl.constexpr) -> tl.tuple:
    FIRST: tl.constexpr = first_width(COLUMNS)
    found = (tile if tile.shape[1] == FIRST else tile.slice(0, FIRST, dim=1),)
    if COLUMNS > FIRST:
        found += (tile.slice(FIRST, COLUMNS - FIRST, dim=1),)  # type: ignore[assignment]
    return found


@gluon.jit
def begin_scores(own: Source, walked: Source, COLUMNS: tl.constexpr) -> Source:
    """Start own @ walked.T."""
    left, right = pieces_of(own, COLUMNS), pieces_of(walked, COLUMNS)
    pending = begin_product(left[0], right[0])
    if len(left) > 1:
        pending = warpgroup_mma(left[1], right[1].permute((1, 0)), pending, is_async=True)
    return pending


@gluon.jit
def new_sums(COLUMNS: tl.constexpr) -> tl.tuple:
    FIRST: tl.constexpr = first_width(COLUMNS)
    sums = (zeros(FIRST),)
    if COLUMNS > FIRST:
        sums += (zeros(COLUMNS - FIRST),)  # type: ignore[assignment]
    return sums


@gluon.jit
def as_weights(tile: tl.tensor, dtype: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """A float32 tile as `begin_sums` takes it."""
    return as_operand(tile, dtype, first_width(COLUMNS))


@gluon.jit
def begin_sums(
    weights: tl.tensor, walked: Source, sums: tl.tuple, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Start sums + weights @ walked."""
    right = pieces_of(walked, COLUMNS)
    summing = ()
    for index in tl.static_range(len(sums)):
        left = gl.convert_layout(weights, operand_layout(right[index].shape[1]))
        summing += (warpgroup_mma(left, right[index], sums[index], is_async=True),)  # type: ignore[assignment]
    return summing


@builtin
def await_all(unfinished: tl.constexpr, *kept: Any, _semantic: Any = None) -> tl.tuple:
    """`warpgroup_mma_wait`, for two or more tensors and sums."""
    flat = [piece for each in kept for piece in (each if isinstance(each, tl.tuple) else [each])]
    done = iter(warpgroup_mma_wait(unfinished, flat, _semantic=_semantic))
    return tl.tuple(
        [tl.tuple([next(done) for _ in x]) if isinstance(x, tl.tuple) else next(done) for x in kept]
    )


@gluon.jit
def times_rows(sums: tl.tuple, factors: tl.tensor) -> tl.tuple:
    return [piece * along_rows(factors, piece) for piece in sums]


@gluon.jit
def rescaled(sums: tl.tuple, alpha: tl.tensor) -> tl.tuple:
    """`times_rows`, which a warp skips if all its factors are 1."""
    return [_rescaled(piece, along_rows(alpha, piece)) for piece in sums]


@gluon.jit
def _rescaled(piece: tl.tensor, factors: tl.tensor) -> tl.tensor:
    held: tl.constexpr = piece.shape[1] // 2  # by each thread
    return gl.inline_asm_elementwise(
        _multiplying(held), _registers(held), [piece, factors], gl.float32, True, held
    )


@gluon.constexpr_function
def _multiplying(held: int) -> str:
    """Gluon has no branch for one warp. A thread's first and third numbers lie in its two rows."""
    factors = 2 * held
    lines = [
        *("{ .reg .pred moved", *(f"mov.f32 ${i}, ${held + i}" for i in range(held))),
        f"setp.neu.f32 moved, ${factors}, 1.0",
        f"setp.neu.or.f32 moved, ${factors + 2}, 1.0, moved",
        *("vote.sync.any.pred moved, moved, -1", "@!moved bra.uni DONE"),
        *(f"mul.f32 ${i}, ${i}, ${factors + i}" for i in range(held)),
    ]
    return "; ".join([*lines, "DONE: }"])


@gluon.constexpr_function
def _registers(held: int) -> str:
    return ",".join(["=f"] * held + ["f"] * 2 * held)
