"""Device code: from one tile of q·k to its softmax weights. All three kernels share it."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from ..._runtime.launch import View
from ..arguments import WORD, Bits, Problem, Walk
from .geometry import TileJob
from .memory import indices, tile_pointers

LOG2_E = tl.constexpr(math.log2(math.e))
NEVER = tl.constexpr(-math.inf)
_WORD = tl.constexpr(WORD)
_COARSE = tl.constexpr(2.0**24)  # from here a float32 has no fraction
_MANTISSA = tl.constexpr(2**23 - 1)


@triton.jit
def score_tile(
    products: tl.tensor,
    bias: tl.tensor,
    problem: Problem,
    walk: Walk,
    job: TileJob,
    head: tl.tensor,
    column: tl.tensor,
    flagged: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scores for `weights`, with -inf where hidden; and the soft cap's tanh, if there is one.

    `bias` is the bias's tile, if the caller has read it already.
    """
    capped = products
    if problem.softcap is not None:
        capped = tanh(products * (problem.scale / problem.softcap), C.fast_tanh)
    scores = capped
    if C.natural:
        scores *= _gain(problem)
    if problem.slopes is not None:
        slope = tl.load(problem.slopes.pointer + job.batch * problem.slopes.batch_stride + head)
        queries, keys = _positions(scores, job, column, C)
        scores -= slope.to(tl.float32) * tl.abs(queries + job.offset - keys).to(tl.float32)
    if C.bias_tiles:
        scores += bias.to(tl.float32)
    elif C.bias_by_key:
        keys = _positions(scores, job, column, C)[1]
        pointers = tile_pointers(problem.bias, job.batch, head, column, 0, keys)
        exists = keys < tl.cdiv(problem.kv_len, 8) * 8
        scores += tl.load(pointers, mask=exists, other=0.0).to(tl.float32)
    elif problem.bias is not None:
        pointers, exists = bias_tile(problem.bias, scores, problem, job, head, column, C)
        scores += tl.load(pointers, mask=exists, other=0.0).to(tl.float32)
    return _hide(scores, walk, job, head, column, flagged, C), capped


@triton.jit
def as_shift(scores: tl.tensor, problem: Problem, C: tl.constexpr) -> tl.tensor:
    """Each row's top score in the units of the shift that `shifted_weights` subtracts."""
    if not C.natural:
        usual, exact = _gains_for_exp2(problem)
        scores = tl.where(tl.abs(scores * usual) < _COARSE, scores * usual, scores * exact)
    return scores


@triton.jit
def from_shift(shift: tl.tensor, problem: Problem, C: tl.constexpr) -> tl.tensor:
    """Undo `as_shift`, to natural units."""
    if not C.natural:
        exact = _gains_for_exp2(problem)[1]
        shift *= tl.where(tl.abs(shift) < _COARSE, 1 / LOG2_E, _gain(problem) / exact)
    return shift


@triton.jit
def shifted_weights(
    scores: tl.tensor, shift: tl.tensor, problem: Problem, C: tl.constexpr
) -> tl.tensor:
    """exp(score - shift), with a shift for each row.

    Without a bias this is one multiply-add and an exp2. With one, scores may be so large that
    scaling them before the subtraction would round the difference away.
    """
    if not C.natural:
        usual, exact = _gains_for_exp2(problem)
        scores *= tl.where(tl.abs(shift) < _COARSE, usual, exact)[:, None]
    return exp_of_shift(scores - shift[:, None], C)


@triton.jit
def _gains_for_exp2(problem: Problem) -> tuple[tl.tensor, tl.tensor]:
    """The factor from a score to an exponent, and the next power of two.

    A multiply-add leaves the shift's rounding error in the exponent, where past `_COARSE` it
    could overflow a weight. The power of two leaves none, and serves as well there: the rounding
    of a score already changes its weight by as much.
    """
    usual = _gain(problem) * LOG2_E
    return usual, ((usual.to(tl.int32, bitcast=True) | _MANTISSA) + 1).to(tl.float32, bitcast=True)


@triton.jit
def exp_of_shift(shift: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.exp2(shift * LOG2_E if C.natural else shift)


@triton.jit
def shift_of_lse(lse: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The shift that `weights` takes. An empty row's is +inf, which makes each weight zero.

    A large LSE is too coarse to give its row's top weight back. So it is lowered by more than its
    rounding error, and `weights` stops at 1.
    """
    shift = lse if C.natural else lse * LOG2_E
    shift = tl.where(tl.abs(shift) < 2.0**15, shift, shift - tl.abs(shift) * 2.0**-21)
    return tl.where(lse == NEVER, -NEVER, shift)


@triton.jit
def weights(scores: tl.tensor, shift: tl.tensor, problem: Problem, C: tl.constexpr) -> tl.tensor:
    """exp(score - LSE), in the backward pass."""
    exponent = (scores if C.natural else scores * (_gain(problem) * LOG2_E)) - shift
    return exp_of_shift(tl.minimum(exponent, 0.0, tl.PropagateNan.ALL), C)


@triton.jit
def bias_tile(
    tensor: View,
    scores: tl.tensor,
    problem: Problem,
    job: TileJob,
    head: tl.tensor,
    column: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to this step's tile of a bias or of its gradient, and which of them are valid."""
    rows, columns = indices(scores, 0)[:, None], indices(scores, 1)[None, :]
    if C.owns_keys:
        first, queries, high, keys = column, columns, job.column_high, job.start + rows
    else:
        first, queries, high, keys = job.start, rows, job.row_high, column + columns
    exists = (queries < high - first) & (keys < tl.cdiv(problem.kv_len, 8) * 8)
    return tile_pointers(tensor, job.batch, head, first, queries, keys), exists


@triton.jit
def dropout_keys(problem: Problem, job: TileJob, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two random words for this head, from Philox."""
    if problem.dropout is not None:
        counter = job.batch * problem.heads + head
        for_queries, for_keys, _, _ = tl.randint4x(tl.load(problem.dropout.seed), counter)
    else:
        for_queries, for_keys = 0, 0
    return for_queries, for_keys


@triton.jit
def kept(
    scores: tl.tensor,
    problem: Problem,
    job: TileJob,
    random: tl.tuple,
    column: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """What dropout keeps: a hash of seed, head, query and key, so it is the same for any tiles.

    Philox for each weight would cost several times the rest of the step.
    """
    keep = True
    if problem.dropout is not None:
        queries, keys = _positions(scores, job, column, C)
        draws = _scramble(queries, random[0]) ^ _scramble(keys, random[1])
        draws *= 0x7FEB352D
        draws = (draws ^ (draws >> 15)) * 0x2C1B3C6D
        keep = (draws >> 1).to(tl.int32) >= problem.dropout.threshold
    return keep


@triton.jit
def drop(tile: tl.tensor, keep: tl.tensor, problem: Problem) -> tl.tensor:
    return tile if problem.dropout is None else tl.where(keep, tile, 0.0)


@triton.jit
def _scramble(positions: tl.tensor, key: tl.tensor) -> tl.tensor:
    word = (positions.to(tl.uint32) ^ key.to(tl.uint32)) * 0x297A2D39
    word = ((word ^ (word >> 16)) + key.to(tl.uint32)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)


@triton.jit
def _positions(
    scores: tl.tensor, job: TileJob, column: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's queries and keys, shaped to broadcast over it."""
    rows = job.start + indices(scores, 0)[:, None]
    columns = column + indices(scores, 1)[None, :]
    return columns if C.owns_keys else rows, rows if C.owns_keys else columns


@triton.jit
def _gain(problem: Problem) -> tl.tensor:
    return problem.scale if problem.softcap is None else problem.softcap


@triton.jit
def _hide(
    scores: tl.tensor,
    walk: Walk,
    job: TileJob,
    head: tl.tensor,
    column: tl.tensor,
    flagged: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Most tiles are wholly visible and pay only for a branch."""
    rows = job.start + indices(scores, 0)
    open_low = tl.maximum(job.column_low, job.start + scores.shape[0] - 1 + job.band_low)
    open_high = tl.minimum(job.column_high - 1, job.start + job.band_high)
    if (column < open_low) | (column + C.step - 1 > open_high):
        low = tl.maximum(job.column_low, rows + job.band_low) - column
        high = tl.minimum(job.column_high - 1, rows + job.band_high) - column
        fixed, by_lane = _column_parts(scores)
        inside = (fixed >= low[:, None] - by_lane) & (fixed <= high[:, None] - by_lane)
        scores = tl.where(inside, scores, NEVER)
    if walk.flagged_bits is not None and flagged:
        scores = tl.where(
            _read_bits(walk.flagged_bits, scores, job, head, column, C), scores, NEVER
        )
    if walk.bits is not None:
        scores = tl.where(_read_bits(walk.bits, scores, job, head, column, C), scores, NEVER)
    return scores


@triton.jit
def _read_bits(
    bits: Bits, scores: tl.tensor, job: TileJob, head: tl.tensor, column: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    rows = job.start + indices(scores, 0)
    corner = job.batch.to(tl.int64) * bits.batch_stride + head.to(tl.int64) * bits.head_stride
    corner += (column // _WORD).to(tl.int64) * bits.word_stride
    pointers = bits.words + corner + rows // bits.rows_each
    fixed, by_lane = _column_parts(scores)
    words = tl.load(pointers, mask=rows < job.row_high, other=0)[:, None]
    if C.step < _WORD:
        words >>= column % _WORD
    for index in tl.static_range(1, C.step // _WORD):
        later = tl.load(pointers + index * bits.word_stride, mask=rows < job.row_high, other=0)
        words = tl.where(fixed // _WORD == index, later[:, None], words)
    return (words >> by_lane >> (fixed % _WORD)) & 1 != 0


@triton.jit
def _column_parts(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two parts that add up to a tile's columns.

    In a matrix instruction's result only bits 1 and 2 of a column depend on the thread. The rest
    then compile to constants, where whole columns would each hold a register through the loop.
    """
    columns = indices(scores, 1)[None, :]
    return columns & ~6, columns & 6


@triton.jit
def tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:  # good to 11 bits, as a 16-bit score is at best
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        # The exponential form cancels near zero, where Lambert's continued fraction is exact.
        small = tl.where(tl.abs(x) < 1, x, 0.0)
        square = small * small
        above = 135135 + square * (17325 + square * (378 + square))
        below = 135135 + square * (62370 + square * (3150 + square * 28))
        decay = tl.exp(-2 * tl.abs(x))
        far = (1 - decay) / (1 + decay)
        y = tl.where(tl.abs(x) < 1, small * (above / below), tl.where(x < 0, -far, far))
    return y
