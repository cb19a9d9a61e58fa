"""Device code: from one tile of q·k to its scores, and which of its weights dropout keeps."""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.launch import View
from ..arguments import WORD, Bits, Problem, Scoring
from .geometry import Step, TileJob, function_indices, with_lines
from .memory import indices, tile_pointers

LOG2_E = tl.constexpr(math.log2(math.e))
NEG_INF = tl.constexpr(-math.inf)
_WORD = tl.constexpr(WORD)


class Positions(NamedTuple):
    """Whose score each element of a tile is. Every field broadcasts over the tile."""

    batch: tl.tensor
    head: tl.tensor
    query: tl.tensor
    key: tl.tensor
    offset: tl.tensor  # query i sits at key i + offset
    arguments: tl.tuple | None = None  # a function's (b, h, p, j)


@triton.jit
def score_step(
    products: tl.tensor,
    bias: tl.tensor,
    at: Positions,
    scoring: Scoring,
    mask: tl.constexpr,
    mask_arguments: tl.tuple,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scale, cap, ALiBi, bias, `score_mod` and mask, for every kernel.

    It also returns what the gradient needs: the soft cap's tanh, which with a `score_mod` is paired
    with the scores that the function was given.

    `mask(scores, mask_arguments, C)` writes -inf where a key is hidden: each kernel has its own
    way to skip that for most tiles. Unless `C.natural`, the scores still lack their `gain`.
    """
    capped = products
    if scoring.softcap is not None:
        capped = _tanh(products * (scoring.scale / scoring.softcap), C.fast_tanh)
    scores = capped * gain(scoring) if C.natural else capped
    if scoring.slopes is not None:
        slope = tl.load(scoring.slopes + at.batch * scoring.slopes_stride + at.head)
        scores -= slope.to(tl.float32) * tl.abs(at.query + at.offset - at.key).to(tl.float32)
    if bias is not None:
        scores += bias.to(tl.float32)
    inner = capped
    if C.score_mod is not None:
        inner = capped, scores
        scores = C.score_mod(scores, at.arguments, scoring.captured)
        if bias is not None:
            scores = tl.where(bias.to(tl.float32) == NEG_INF, NEG_INF, scores)
    return mask(scores, mask_arguments, C), inner


@triton.jit
def gain(scoring: Scoring) -> tl.tensor:
    return scoring.scale if scoring.softcap is None else scoring.softcap


@triton.jit
def score_tile(products: tl.tensor, bias: tl.tensor, step: Step, C: tl.constexpr) -> tl.tuple:
    """`score_step` for an (own, step) tile of a walk. `bias` is its tile, if TMA brought it."""
    problem, at = step.problem, positions(products, step, C)
    if C.bias_by_key:
        pointers = tile_pointers(problem.bias, at.batch, at.head, step.column, 0, at.key)
        bias = tl.load(pointers, mask=at.key < tl.cdiv(problem.kv_len, 8) * 8, other=0.0)
    elif problem.bias is not None and not C.bias_tiles:
        pointers, exists = bias_tile(problem.bias, products, step, C)
        bias = tl.load(pointers, mask=exists, other=0.0)
    return score_step(products, bias, at, problem.scoring, _mask_tile, step, C)


@triton.jit
def bias_tile(tensor: View, scores: tl.tensor, step: Step, C: tl.constexpr) -> tl.tuple:
    """Pointers to this step's tile of a bias or of its gradient, and which of them are valid."""
    job, rows, columns = step.job, indices(scores, 0)[:, None], indices(scores, 1)[None, :]
    if C.owns_keys:
        first, queries, high, keys = step.column, columns, job.column_high, job.start + rows
    else:
        first, queries, high, keys = job.start, rows, job.row_high, step.column + columns
    exists = (queries < high - first) & (keys < tl.cdiv(step.problem.kv_len, 8) * 8)
    return tile_pointers(tensor, job.batch, step.head, first, queries, keys), exists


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
def kept(scores: tl.tensor, step: Step, C: tl.constexpr) -> tl.tensor:
    """What dropout keeps: a hash of seed, head, query and key, so it is the same for any tiles.

    Philox for each weight would cost several times the rest of the step.
    """
    keep = True
    if step.problem.dropout is not None:
        at = positions(scores, step, C)
        draws = _scramble(at.query, step.random[0]) ^ _scramble(at.key, step.random[1])
        draws *= 0x7FEB352D
        draws = (draws ^ (draws >> 15)) * 0x2C1B3C6D
        keep = (draws >> 1).to(tl.int32) >= step.problem.dropout.threshold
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
def positions(scores: tl.tensor, step: Step, C: tl.constexpr) -> Positions:
    rows = step.job.start + indices(scores, 0)[:, None]  # (own, 1)
    columns = step.column + indices(scores, 1)[None, :]  # (1, step)
    queries, keys = columns if C.owns_keys else rows, rows if C.owns_keys else columns
    arguments = 0  # Triton 3.6 returns no None
    if C.mask_mod is not None or C.score_mod is not None:
        arguments = function_indices(step.problem, step.job, step.head, rows, columns, C)
        if C.hopper:
            fixed, by_lane = _column_parts(scores)
            diagonals = (indices(scores, 0)[:, None] - by_lane) + (C.step - 1 - fixed)
            arguments = with_lines(arguments, step.problem, step.job, step.column, diagonals, C)
    return Positions(step.job.batch, step.head, queries, keys, step.job.offset, arguments)


@triton.jit
def _mask_tile(scores: tl.tensor, step: Step, C: tl.constexpr) -> tl.tensor:
    """Most tiles are wholly visible and pay only for a branch."""
    walk, job, column = step.walk, step.job, step.column
    rows = job.start + indices(scores, 0)
    open_low = tl.maximum(job.column_low, job.start + scores.shape[0] - 1 + job.band_low)
    open_high = tl.minimum(job.column_high - 1, job.start + job.band_high)
    if C.adds_queries:  # keys that do not exist must add nothing to dQ
        open_high = tl.where(job.start + scores.shape[0] > job.row_high, -1, open_high)
    if (column < open_low) | (column + C.step - 1 > open_high):
        low = tl.maximum(job.column_low, rows + job.band_low) - column
        high = tl.minimum(job.column_high - 1, rows + job.band_high) - column
        if C.adds_queries:
            high = tl.where(rows < job.row_high, high, -1)
        fixed, by_lane = _column_parts(scores)
        inside = (fixed >= low[:, None] - by_lane) & (fixed <= high[:, None] - by_lane)
        scores = tl.where(inside, scores, NEG_INF)
    if walk.flagged_bits is not None and step.flagged:
        head = step.head if walk.heads_each is None else step.head // walk.heads_each
        scores = tl.where(_read_bits(walk.flagged_bits, head, scores, step, C), scores, NEG_INF)
    if C.mask_mod is not None and step.flagged:
        shown = C.mask_mod(positions(scores, step, C).arguments, step.problem.scoring.captured)
        scores = tl.where(shown, scores, NEG_INF)
    if walk.bits is not None:
        scores = tl.where(_read_bits(walk.bits, step.head, scores, step, C), scores, NEG_INF)
    return scores


@triton.jit
def _read_bits(
    bits: Bits, head: tl.tensor, scores: tl.tensor, step: Step, C: tl.constexpr
) -> tl.tensor:
    job, column = step.job, step.column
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
def _tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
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
