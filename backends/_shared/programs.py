"""Runs a program in plain PyTorch, on a 4-D grid of indices."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract.program import Program, Step


def evaluate(
    program: Program, given: Mapping[str, Tensor], operands: Mapping[str, Tensor]
) -> Tensor:
    """The result, which broadcasts over the grid as the function's arguments in `given` do.

    Where `given["seen"]` is False no gradient reaches a captured tensor: the function may be
    infinite at a hidden pair, and 0 times that is NaN.
    """
    used = {name: x for name, x in given.items() if name in ("b", "seen") or program.uses(name)}
    if not program.beyond:
        return _result(program, used | broadcastable(program, operands))

    def on_scalars(*scalars: Tensor) -> Tensor:
        own = {name: operands[name] for name in program.operands}
        return _result(program, own | dict(zip(used, scalars, strict=True)))

    return _over_the_grid(on_scalars, list(used.values()))


def broadcastable(program: Program, operands: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A captured scalar gets dimensions, to promote as an index does. A number has none."""
    return {
        name: x if x.ndim or name.startswith("number") else x.view(1, 1, 1, 1)
        for name, x in ((name, operands[name]) for name in program.operands)
    }


def values_of(steps: Iterable[Step], values: dict[str, Tensor]) -> dict[str, Tensor]:
    """`values`, with the results of these steps of a pointwise program."""
    for step in steps:
        values[step.name] = step.run(values)
    return values


def summable(program: Program, operands: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """16-bit captured tensors in float32, for their gradients' sake. A step rounds its result."""
    exact = {name for step in program.steps if "." in step.operation for name in step.reads}
    return {
        name: x.float() if name.startswith("captured") and x.itemsize < 4 else x
        for name, x in operands.items()
        if name not in exact
    }


def _result(program: Program, values: dict[str, Tensor]) -> Tensor:
    seen = values.pop("seen", None)

    def shielded(x: Tensor) -> Tensor:
        is_scalar = x.ndim == 0 or not program.beyond
        return x if seen is None or not is_scalar else torch.where(seen, x, x.detach())

    tables = {step.reads[0] for step in program.steps if step.operation == "index"}
    for name in program.operands:
        if name.startswith("captured") and name not in tables:
            values[name] = shielded(values[name])
    last_reader = {name: step for step in program.steps for name in step.reads}
    for step in program.steps:
        found, reads = step.run(values), step.reads
        is_read = step.operation == "index" and reads[0].startswith("captured")
        if seen is not None and program.beyond and step.dtype and step.dtype.is_floating_point:
            # To shield a weight would copy it for each pair, so what it meets is kept finite.
            depends = program.depends[step.name]
            is_for_a_pair = "score" in depends or {"p", "j"} <= depends
            found = torch.where(seen, found, 1) if is_for_a_pair else shielded(found)
        elif is_read:
            found = shielded(found)
        values[step.name] = found
        for name in {name for name in reads if last_reader[name] is step}:
            del values[name]
    return values[program.result]


def _over_the_grid(function: Callable[..., Tensor], tensors: list[Tensor]) -> Tensor:
    """`function` of scalars, mapped over four dimensions. The first tensor keeps its sizes of 1."""
    spans = [[size > 1 for size in x.shape] for x in tensors]
    for dim in reversed(range(4)):
        spans[0][dim] = spans[0][dim] or not any(span[dim] for span in spans)
        function = torch.vmap(function, tuple(0 if span[dim] else None for span in spans))
    squeezed = (
        x.squeeze([dim for dim in range(4) if not span[dim]])
        for x, span in zip(tensors, spans, strict=True)
    )
    with torch_private.vmap_restored():
        return function(*squeezed)
