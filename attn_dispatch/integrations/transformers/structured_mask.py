"""A model's attention mask, kept as its structure until something asks for its elements.

Dynamo traces this module, so it keeps to plain Python.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract.call import Window
from attn_dispatch.contract.flat import map_seqlens
from attn_dispatch.contract.geometry import sequence_of
from attn_dispatch.options.seqlens import KVLengths, Packed


class Structure(NamedTuple):
    """Which keys each query sees, in `attention()`'s terms."""

    is_causal: bool = False
    window: Window | None = None
    align: Literal["top_left", "bottom_right"] = "top_left"
    seqlens: KVLengths | Packed | None = None  # Packed counts tokens through the whole batch
    allowed: Tensor | None = None  # bool: key padding, or whatever has no other form

    def visible(self, batch: int, q_len: int, kv_len: int, device: torch.device) -> Tensor:
        """The same as one bool mask, (batch, 1 or heads, q_len, kv_len)."""
        queries = torch.arange(q_len, device=device)[:, None]
        keys = torch.arange(kv_len, device=device)
        seen = torch.ones(batch, 1, q_len, kv_len, dtype=torch.bool, device=device)
        seqlens, from_the_end = self.seqlens, self.align == "bottom_right"
        if isinstance(seqlens, Packed):
            entries = torch.arange(batch, device=device)[:, None, None, None]
            queries, keys = queries + entries * q_len, keys + entries * kv_len
            index, belongs = sequence_of(queries, seqlens.cu_q)
            seen = belongs & (keys >= seqlens.cu_k[index]) & (keys < seqlens.cu_k[index + 1])
            anchor = index + 1 if from_the_end else index
            queries = queries - seqlens.cu_q[anchor] + seqlens.cu_k[anchor]
        elif from_the_end:
            end = kv_len if seqlens is None else seqlens.lengths[:, None, None, None]
            seen, queries = seen & (keys < end), queries + end - q_len
        left, right = (None, None) if self.window is None else self.window
        right = 0 if self.is_causal else right
        if left is not None:
            seen = seen & (keys >= queries - left)
        if right is not None:
            seen = seen & (keys <= queries + right)
        return seen if self.allowed is None else seen & self.allowed

    def restricted(self, allowed: Tensor) -> "Structure":
        allowed = allowed if self.allowed is None else allowed & self.allowed
        return Structure(self.is_causal, self.window, self.align, self.seqlens, allowed)

    def hides_nothing(self) -> bool:
        limits = (self.window, self.seqlens, self.allowed)
        return not self.is_causal and all(limit is None for limit in limits)

    def moved(self, device: torch.device) -> "Structure":
        seqlens: Any = map_seqlens(self.seqlens, lambda x: x.to(device))
        allowed = None if self.allowed is None else self.allowed.to(device)
        return Structure(self.is_causal, self.window, self.align, seqlens, allowed)


def _on_elements(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.additive(), name)(*arguments)


class StructuredMask:
    """Stands for eager attention's additive mask, and becomes it when used as a tensor.

    Some models slice their mask, add a bias to it, or apply it themselves. They get the elements,
    and from then on so does the attention function, since those may have been changed in place.
    """

    ndim = 4
    requires_grad = False

    def __init__(
        self,
        structure: Structure,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        has_documents: bool = False,
        keyless: Tensor | None = None,
    ) -> None:
        self.structure, self.shape, self.dtype, self.device = structure, shape, dtype, device
        self.has_documents = has_documents  # whether it keeps a batch's documents apart already
        self.keyless = keyless  # (batch, q_len): queries with no key, if their output is used
        self.elements: Tensor | None = None

    def additive(self) -> Tensor:
        if self.elements is None:
            batch, _, q_len, kv_len = self.shape
            visible = self.structure.visible(batch, q_len, kv_len, self.device)
            zeros = torch.zeros_like(visible, dtype=self.dtype)
            self.elements = zeros.masked_fill(~visible, torch.finfo(self.dtype).min)
        return self.elements

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> tuple[int, ...] | int:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "StructuredMask":
        return self

    def to(self, *arguments: Any, **keywords: Any) -> "StructuredMask | Tensor":
        """A model that is spread over devices moves its mask to each layer's."""
        if self.elements is not None:
            return self.elements.to(*arguments, **keywords)
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if not like.is_floating_point():
            return self.additive().to(like)
        keyless = None if self.keyless is None else self.keyless.to(like.device)
        moved = self.structure.moved(like.device)
        return StructuredMask(
            moved, self.shape, like.dtype, like.device, self.has_documents, keyless
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"an attention mask has no attribute {name!r}")
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = {name: _as_tensors(value) for name, value in (keywords or {}).items()}
        return function(*_as_tensors(arguments), **keywords)

    # Python looks operators up on the class, where `__getattr__` cannot answer.
    __getitem__, __setitem__ = _on_elements("__getitem__"), _on_elements("__setitem__")
    __add__, __radd__ = _on_elements("__add__"), _on_elements("__radd__")
    __sub__, __rsub__ = _on_elements("__sub__"), _on_elements("__rsub__")
    __mul__, __rmul__ = _on_elements("__mul__"), _on_elements("__rmul__")
    __truediv__, __neg__ = _on_elements("__truediv__"), _on_elements("__neg__")
    __eq__, __ne__ = _on_elements("__eq__"), _on_elements("__ne__")
    __lt__, __le__ = _on_elements("__lt__"), _on_elements("__le__")
    __gt__, __ge__ = _on_elements("__gt__"), _on_elements("__ge__")
    __hash__ = object.__hash__


def _as_tensors(value: Any) -> Any:
    if isinstance(value, StructuredMask):
        return value.additive()
    if type(value) in (list, tuple):
        return type(value)([_as_tensors(item) for item in value])
    return value
