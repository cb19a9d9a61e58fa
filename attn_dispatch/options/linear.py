"""The values that `attention()` takes for `linear`."""

from collections.abc import Callable
from dataclasses import dataclass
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
