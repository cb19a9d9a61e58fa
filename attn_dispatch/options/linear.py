"""The values that `attention()` takes for `linear`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor


class LinearState(NamedTuple):
    """The running sums of linear attention, in float32 (float64 for float64 inputs)."""

    kv: Tensor  # (batch, kv heads, features, value dim)
    k_sum: Tensor  # (batch, kv heads, features)

    def joined(self) -> Tensor:
        """One tensor, whose last column is `k_sum`."""
        return torch.cat([self.kv, self.k_sum[..., None]], -1)

    @staticmethod
    def parted(joined: Tensor) -> "LinearState":
        return LinearState(joined[..., :-1].contiguous(), joined[..., -1].contiguous())


@dataclass(frozen=True, eq=False)
class Linear:
    """Linear attention in place of softmax."""

    feature_map: Literal["elu", "relu"] | Callable[[Tensor], Tensor] | None = "elu"
    normalize: bool = True
    eps: float = 1e-6
    state: LinearState | None = None
    return_state: bool = False


@dataclass(frozen=True, eq=False)
class Gated:
    """Gated linear attention: Gated DeltaNet, KDA and Mamba-2. For each value head and token:

        S = exp(decay) * S
        S = S + outer(k, v if beta is None else beta * (v - k @ S))
        out = scale * q @ S

    `decay` and `beta` are shaped as `value` without its last dimension; `decay` may have the key
    dim in its place. With `in_place`, the final state is written into `state`, and returned.
    """

    decay: Tensor | None  # a natural log, at most 0
    beta: Tensor | None = None  # from 0 to 2
    _: KW_ONLY
    l2norm: bool = False  # queries and keys become x * rsqrt(sum(x * x) + 1e-6)
    state: Tensor | None = None  # (sequences, value heads, key dim, value dim)
    return_state: bool = False
    in_place: bool = False
