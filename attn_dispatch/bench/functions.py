"""The functions that a case names under `mod`. Every contender and the reference get these."""

import math
from collections.abc import Callable

from torch import Tensor

from attn_dispatch.bench.workloads import CallSpec

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of (batch, head, query, key) indices
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def window(reach: int) -> Rule:
    return lambda b, h, i, j: (j <= i) & (i - j <= reach)


def prefix_lm(prefix: Tensor) -> Rule:
    return lambda b, h, i, j: (j <= i) | (j < prefix[b])


def documents(document: Tensor) -> Rule:
    return lambda b, h, i, j: (j <= i) & (document[i] == document[j])


def neighbourhood(length: int, reach: int) -> Rule:
    side = math.isqrt(length)

    def is_near(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ((i // side - j // side).abs() <= reach) & ((i % side - j % side).abs() <= reach)

    return is_near


def block_diffusion(length: int, span: int) -> Rule:
    half = length // 2

    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        own, other = i % half // span, j % half // span
        return ((own == other) & ((i < half) == (j < half))) | ((other < own) & (j >= half))

    return sees


def score_mod(spec: CallSpec, learned: Tensor, again: Tensor | None = None) -> ScoreMod:
    """Both only add to the score. `again` is a copy of `learned`, for a second look-up."""
    if spec.mod == "relative_bias":
        middle = spec.shape.q_len - 1
        return lambda score, b, h, i, j: score + learned[h, i - j + middle]
    of_keys = learned if again is None else again
    # The sums grow with the length: added to the score one by one, they would round it away.
    return lambda score, b, h, i, j: score + (learned[b, h, i] - of_keys[b, h, j])
