"""The tensors of a pass, and copies of those that the kernels cannot read where they lie."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._runtime.launch import Strided, is_viewable, strided, viewable
from ..arguments import Captured


class Operands(NamedTuple):
    """Each is a tensor, or None where the call has none. `out` to `lse_grad` are for backward."""

    query: Any
    key: Any
    value: Any
    mask: Any
    bias: Any
    slopes: Any
    sinks: Any
    first_seqlens: Any  # cu_q and cu_k, or lengths and starts
    second_seqlens: Any
    seed: Any
    out: Any = None
    lse: Any = None
    out_grad: Any = None
    lse_grad: Any = None
    extras: Mapping[str, Tensor] = {}  # what `TiledPlan.extras` gives
    captured: Captured | None = None


_Tensors = TypeVar("_Tensors", bound=NamedTuple)


def readable(x: _Tensors, viewed: Callable[[Tensor], Tensor | None] = viewable) -> _Tensors:
    """Rows are as `viewed` leaves them, and statistics contiguous. Fields are as in `Operands`."""
    ways = dict.fromkeys(("query", "key", "value", "out", "out_grad"), viewed)
    ways |= dict.fromkeys(("lse", "lse_grad"), Tensor.contiguous)
    given = x._asdict()
    return x._replace(
        **{name: way(given[name]) for name, way in ways.items() if given[name] is not None}
    )


def with_plain_rows(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if a `View` could not read it. Unlike TMA, one reads expanded rows."""
    return tensor if is_viewable(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def by_sequence_and_head(scale: Tensor | None) -> Strided | None:
    return None if scale is None else strided(scale[:, :, None, None])


def unexpanded(tensor: Tensor) -> Tensor:
    """The tensor with 1 in each dimension along which it was expanded."""
    if 0 not in (strides := tensor.stride()):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]
