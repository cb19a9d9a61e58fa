"""Reads transformers' float8 cache as it lies. Its own layer widens all of it at every step.

Dynamo traces this module, so it keeps to plain Python.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from attn_dispatch.integrations.transformers.stand_in import StandIn, real
from attn_dispatch.options.scaled import Scaled


class _Running(threading.local):
    def __init__(self) -> None:
        self.is_ours = False


_running = _Running()


class Widened(StandIn):
    """Stands for the keys or the values that the cache would return."""

    def __init__(self, data: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        super().__init__(data.shape, dtype, data.device)
        self.scaled = Scaled(data, scale)

    def make(self) -> Tensor:
        return (self.scaled.data.float() * self.scaled.scale).to(self.dtype)


def as_cached(x: Tensor | StandIn) -> Tensor | Scaled:
    if isinstance(x, Widened) and x.elements is None:
        return x.scaled
    tensor: Tensor = real(x)
    return tensor


def call_on_fp8(run: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """A cache does not know whose it is, so it is told for the length of a model's call."""
    outer, _running.is_ours = _running.is_ours, True
    try:
        return run(*arguments, **keywords)
    finally:
        _running.is_ours = outer


@functools.cache
def hook_fp8_cache() -> None:
    layer: Any = getattr(cache_utils, "Fp8QuantizedLayer", None)
    if layer is None:  # 5.17 has only integers in groups, which `Scaled` cannot describe
        return
    own = layer._dequantize

    def dequantize(self: Any, stored: tuple[Tensor, Tensor]) -> Any:
        data, scale = stored
        if not _running.is_ours or data.requires_grad or scale.requires_grad:
            return own(self, stored)
        return Widened(data, scale, self.keys.dtype)

    layer._dequantize = dequantize
