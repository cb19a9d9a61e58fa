"""For code that multiplies unpicked keys by a weight of 0, which does not stop a NaN."""

from torch import Tensor

from attn_dispatch.contract.backend import Inputs


def finite_keys(x: Inputs) -> Tensor:
    """Whether a key and its value are finite throughout: (batch, kv_heads, keys, 1)."""
    return x.key.isfinite().all(3, keepdim=True) & x.value.isfinite().all(3, keepdim=True)
