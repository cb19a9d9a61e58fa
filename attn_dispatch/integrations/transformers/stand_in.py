"""Stands for a tensor that our attention does not need, and makes it if anything else does.

Dynamo traces this module, so it keeps to plain Python.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _on_elements(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.tensor(), name)(*real(arguments))


class StandIn:
    """Once `elements` exist they are the truth, since they may have been changed in place."""

    ndim = 4

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.elements: Tensor | None = None

    def make(self) -> Tensor:
        raise NotImplementedError

    def tensor(self) -> Tensor:
        if self.elements is None:
            self.elements = self.make()
        return self.elements

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> tuple[int, ...] | int:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = {name: real(value) for name, value in (keywords or {}).items()}
        return function(*real(arguments), **keywords)

    # Python looks operators up on the class, where `__getattr__` cannot answer.
    __getitem__, __setitem__ = _on_elements("__getitem__"), _on_elements("__setitem__")
    __add__, __radd__ = _on_elements("__add__"), _on_elements("__radd__")
    __sub__, __rsub__ = _on_elements("__sub__"), _on_elements("__rsub__")
    __mul__, __rmul__ = _on_elements("__mul__"), _on_elements("__rmul__")
    __matmul__, __pow__ = _on_elements("__matmul__"), _on_elements("__pow__")
    __truediv__, __neg__ = _on_elements("__truediv__"), _on_elements("__neg__")
    __eq__, __ne__ = _on_elements("__eq__"), _on_elements("__ne__")
    __lt__, __le__ = _on_elements("__lt__"), _on_elements("__le__")
    __gt__, __ge__ = _on_elements("__gt__"), _on_elements("__ge__")
    __hash__ = object.__hash__


def real(value: Any) -> Any:
    """With each stand-in replaced by its tensor."""
    if isinstance(value, StandIn):
        return value.tensor()
    if type(value) in (list, tuple):
        return type(value)([real(item) for item in value])
    return value
