"""`merge()`: attention over all the keys, from attention over disjoint parts of them."""

import functools
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from attn_dispatch.contract.merging import Merged
from attn_dispatch.frontend.arguments import FLOATS, check_tensor


def merge(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    layout: Literal["bhsd", "bshd"] = "bhsd",
) -> tuple[Tensor, Tensor]:
    """Join what `attention(..., return_lse=True)` gave for the same queries and disjoint keys.

    It is differentiable in both arguments, and sums in float32 or wider. A part whose LSE is
    `-inf` has no say in that row, whatever its output holds. Pass `sinks` to one part only.

    Args:
        outs: The outputs, in a sequence or stacked along a first dimension.
        lses: Their LSEs, (..., heads, Lq), likewise.
        layout: The layout of the outputs.

    Returns:
        `(output, lse)`, as one call over all the keys would give.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    _check_fit(outs, lses, layout)
    wide = functools.reduce(torch.promote_types, (outs[0].dtype, lses[0].dtype, torch.float32))
    lses = [(lse.mT if layout == "bshd" else lse).to(wide) for lse in lses]
    merged = Merged(lses[0])
    for out, lse in zip(outs, lses, strict=True):
        merged.add(out, lse)
    output, lse = merged.result()
    return output.to(outs[0].dtype), (lse.mT if layout == "bshd" else lse).contiguous()


def _parts(name: str, given: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if isinstance(given, Tensor) and given.ndim:
        given = given.unbind()
    if not isinstance(given, (list, tuple)):
        raise TypeError(f"{name} must be a list of tensors or a stack, got {type(given).__name__}")
    if not given:
        raise ValueError(f"{name} must hold at least one part, got none")
    for index, part in enumerate(given):
        check_tensor(f"{name}[{index}]", part)
        if part.dtype not in FLOATS:
            raise TypeError(f"{name}[{index}] must be a float tensor, got {part.dtype}")
        first = given[0]
        if (part.shape, part.dtype, part.device) != (first.shape, first.dtype, first.device):
            raise ValueError(
                f"{name}[{index}] is {_summary(part)}, but {name}[0] is {_summary(first)}"
            )
    return list(given)


def _summary(x: Tensor) -> str:
    return f"{x.dtype} {tuple(x.shape)} on {x.device}"


def _check_fit(outs: list[Tensor], lses: list[Tensor], layout: str) -> None:
    if layout not in ("bhsd", "bshd"):
        raise ValueError(f"layout must be 'bhsd' or 'bshd', got {layout!r}")
    if len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts, but lses has {len(lses)}")
    out, lse = outs[0], lses[0]
    rows = tuple(out.shape[:-1])
    if layout == "bshd":
        rows = (*rows[:-2], *rows[-2:][::-1])
    if len(rows) < 1 + (layout == "bshd") or tuple(lse.shape) != rows or lse.device != out.device:
        raise ValueError(
            f"lses must be (..., heads, Lq) beside outs in layout {layout!r}: "
            f"an output is {_summary(out)}, and its LSE {_summary(lse)}"
        )
