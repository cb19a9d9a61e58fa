"""Device code: the online softmax, the merge of its parts, and its weights again from the LSE.

A *shift* is what a row's scores lose before the exponential, in exp2's units unless `C.natural`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import Scoring
from .scores import LOG2_E, NEG_INF, gain

_COARSE = tl.constexpr(2.0**24)  # from here a float32 has no fraction
_SLACK = tl.constexpr(4.0)  # of a lazy row max: a weight is then at most 16
_MANTISSA = tl.constexpr(2**23 - 1)


@triton.jit
def online_softmax(
    scores: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    scoring: Scoring,
    C: tl.constexpr,
    LAZY: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's weights, the factor `alpha` for what came before, and the new row max and sum.

    Without a bias a weight is one multiply-add and an exp2. With one, scores may be so large that
    scaling them before the subtraction would round the difference away.

    With `LAZY` the row max moves only when it is well behind, so `alpha` is nearly always 1. The
    largest weights are then rounded too, which a sum of a bias's gradients would show.
    """
    tile_max = tl.max(scores, 1)  # (rows,)
    if not C.natural:
        usual, exact = _gains_for_exp2(scoring)
        tile_max = tl.where(tl.abs(tile_max * usual) < _COARSE, tile_max * usual, tile_max * exact)
    new_max = tl.maximum(row_max, tile_max)
    if LAZY and not C.natural:
        new_max = tl.where(new_max > row_max + _SLACK, new_max, row_max)
    shift = _finite(new_max)
    if not C.natural:
        scores *= tl.where(tl.abs(shift) < _COARSE, usual, exact)[:, None]
    p = _exp(scores - shift[:, None], C)  # (rows, keys)
    alpha = _exp(row_max - shift, C)  # (rows,)
    return p, alpha, new_max, row_sum * alpha + tl.sum(p, 1)


@triton.jit
def in_natural_units(row_max: tl.tensor, scoring: Scoring, C: tl.constexpr) -> tl.tensor:
    if not C.natural:
        exact = _gains_for_exp2(scoring)[1]
        row_max *= tl.where(tl.abs(row_max) < _COARSE, 1 / LOG2_E, gain(scoring) / exact)
    return row_max


@triton.jit
def merge_parts(maxes: tl.tuple, sums: tl.tuple) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """One softmax from several: the factor for each part's output, the row max and the row sum.

    A part that is already normalised has its LSE for a row max, and a row sum of 1.
    """
    row_max = maxes[0]
    for index in tl.static_range(1, len(maxes)):
        row_max = tl.maximum(row_max, maxes[index])
    shares = (tl.exp(maxes[0] - _finite(row_max)),)
    row_sum = sums[0] * shares[0]
    for index in tl.static_range(1, len(maxes)):
        share = tl.exp(maxes[index] - _finite(row_max))
        shares += (share,)  # type: ignore[assignment]
        row_sum += sums[index] * share
    return shares, row_max, row_sum


@triton.jit
def normalize(
    row_max: tl.tensor, row_sum: tl.tensor, sinks: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that finishes the output, and the LSE. For an empty row they are 0 and -inf."""
    share = 1.0
    if sinks is not None:  # one more part, whose output is zero
        sink = tl.load(sinks + head).to(tl.float32)
        shares, row_max, row_sum = merge_parts((row_max, sink), (row_sum, 1.0))
        share = shares[0]
    is_empty = row_sum == 0
    row_sum = tl.where(is_empty, 1.0, row_sum)
    lse = tl.where(is_empty, NEG_INF, row_max + tl.log(row_sum))
    return tl.where(is_empty, 0.0, share / row_sum), lse


@triton.jit
def shift_of_lse(lse: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The shift that `weights` takes. An empty row's is +inf, which makes each weight zero.

    A large LSE is too coarse to give its row's top weight back. So it is lowered by more than its
    rounding error, and `weights` stops at 1.
    """
    shift = lse if C.natural else lse * LOG2_E
    shift = tl.where(tl.abs(shift) < 2.0**15, shift, shift - tl.abs(shift) * 2.0**-21)
    return tl.where(lse == NEG_INF, -NEG_INF, shift)


@triton.jit
def weights(scores: tl.tensor, shift: tl.tensor, scoring: Scoring, C: tl.constexpr) -> tl.tensor:
    """exp(score - LSE), in the backward pass."""
    exponent = (scores if C.natural else scores * (gain(scoring) * LOG2_E)) - shift
    return _exp(tl.minimum(exponent, 0.0, tl.PropagateNan.ALL), C)


@triton.jit
def _gains_for_exp2(scoring: Scoring) -> tuple[tl.tensor, tl.tensor]:
    """The factor from a score to an exponent, and the next power of two.

    A multiply-add leaves the shift's rounding error in the exponent, where past `_COARSE` it
    could overflow a weight. The power of two leaves none, and serves as well there: the rounding
    of a score already changes its weight by as much.
    """
    usual = gain(scoring) * LOG2_E
    return usual, ((usual.to(tl.int32, bitcast=True) | _MANTISSA) + 1).to(tl.float32, bitcast=True)


@triton.jit
def _exp(shift: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.exp2(shift * LOG2_E if C.natural else shift)


@triton.jit
def _finite(row_max: tl.tensor) -> tl.tensor:
    """A shift that gives a row with no key yet weights of zero, and not NaN."""
    return tl.where(row_max == NEG_INF, 0.0, row_max)
