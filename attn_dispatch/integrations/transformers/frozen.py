"""Fixes what a mask function means at the moment its mask is built.

transformers evaluates the function there and then. Ours is evaluated by each layer, and again by a
checkpoint, when the variables and tensors that it reads may have changed.

Dynamo traces this module, so it keeps to plain Python.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result

from attn_dispatch.contract.program import INDICES, parse
from attn_dispatch.frontend.tracing import Trace
from attn_dispatch.integrations.transformers.structure import MaskFunction

_Steps = tuple[tuple[str, Any, str, tuple[str, ...]], ...]  # name, dtype, operation, what it reads


def frozen(function: MaskFunction, device: torch.device) -> MaskFunction | None:
    """Its steps, on copies of what it reads. None if no kernel could evaluate them."""
    operands: dict[str, Tensor] = {}
    trace = Trace("mask_mod", torch.empty(0, device=device), operands)
    try:
        steps = _steps_of(trace.program_of(function))
    except (TypeError, ValueError, IndexError, RuntimeError):  # transformers may yet evaluate it
        return None
    if not steps:
        return None
    return functools.partial(_replay, steps, {name: x.clone() for name, x in operands.items()})


@assume_constant_result  # type: ignore[untyped-decorator]
def _steps_of(text: str) -> _Steps:
    program = parse(text)
    # Its numbers have become tensors, beside which 16-bit floats would be compared more finely.
    if program.beyond or any(x.dtype in (torch.float16, torch.bfloat16) for x in program.steps):
        return ()
    return tuple((x.name, x.dtype, x.operation, tuple(x.reads)) for x in program.steps)


def _replay(steps: _Steps, operands: dict[str, Tensor], *indices: Tensor) -> Tensor:
    values = {**operands, **dict(zip(INDICES, indices, strict=True))}
    for name, dtype, operation, reads in steps:
        found, *others = [values[x] for x in reads]
        if operation == "index":
            found = found[tuple(others)]
        elif operation != "to":
            found = getattr(torch, operation)(found, *others)
        values[name] = found if found.dtype == dtype else found.to(dtype)
    return values[steps[-1][0]]
