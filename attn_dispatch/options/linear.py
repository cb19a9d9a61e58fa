"""The values that `attention()` takes for `linear`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor


class LinearState(NamedTuple):
    """The running sums of linear attention, in float32 (float64 for float64 inputs)."""

    kv: Tensor  # (batch, kv heads, features, value dim)
    k_sum: Tensor  # (batch, kv heads, features)


@dataclass(frozen=True, eq=False)
class Linear:
    """Linear attention in place of softmax."""

    feature_map: Literal["elu", "relu"] | Callable[[Tensor], Tensor] | None = "elu"
    normalize: bool = True
    eps: float = 1e-6
    state: LinearState | None = None
    return_state: bool = False
