"""Host code: what a call's functions read, as a kernel takes it. Parts of a body."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.program import is_operand

from ..._runtime import launch
from ..arguments import Captured, Table
from ..fill import zeros
from .requirements import MOST_ELEMENTS, programs_of


class _Variant(NamedTuple):
    warps: int = 1
    stages: int = 1
    asserts: bool = True


def operands_of(extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What the functions read. Not part of a body."""
    return {name: _within_reach(x) for name, x in extras.items() if is_operand(name)}


def _within_reach(x: Tensor) -> Tensor:
    """The tensor, or a copy if it is a view that spans more than 32 bits."""
    spans = (max(size - 1, 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x if sum(spans) < MOST_ELEMENTS else x.clone(memory_format=torch.contiguous_format)


def for_forward(call: Call, extras: Mapping[str, Tensor], like: Tensor) -> Captured | None:
    """Follow the kernels that take it with `assert_indices`."""
    steps = (step for program in programs_of(call) for step in program.steps)
    indexes = any(step.operation == "index" for step in steps)
    return _captured(call, extras, {}, zeros(like, (1,), torch.int32) if indexes else None)


def for_backward(
    call: Call, extras: Mapping[str, Tensor], gradients: Mapping[str, Tensor]
) -> Captured | None:
    return _captured(call, extras, gradients, None)


def _captured(
    call: Call, extras: Mapping[str, Tensor], gradients: Mapping[str, Tensor], faults: Tensor | None
) -> Captured | None:
    if not (call.mask_mod or call.score_mod):
        return None
    tables = tuple(
        Table(x, gradients.get(name), tuple(x.shape) or None, x.stride() or None)
        for name, x in extras.items()
        if is_operand(name)
    )
    return Captured(tables or None, faults)


def assert_indices(captured: Captured | None) -> None:
    if captured is not None and captured.faults is not None:
        launch.launch(_assert_indices, (1, 1, 1), _Variant(), captured.faults)


@triton.jit
def _assert_indices(faults: tl.tensor, C: tl.constexpr) -> None:
    tl.device_assert(
        tl.load(faults) == 0, "mask_mod or score_mod indexes a captured tensor out of range"
    )
