"""Which of a program's values are the same along each row of a tile, column or diagonal.

Those that are costly are worked out once for each line, and then spread over the tile.
"""

from typing import Literal

import torch

from attn_dispatch.contract.program import Program, Step

Line = Literal["rows", "columns", "diagonals"]
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
_CHEAP = (
    "add sub neg mul abs sign square relu minimum maximum clamp_min clamp_max where to "
    "eq ne lt le gt ge isnan isinf isfinite logical bitwise"
)


def lines_of(program: Program, walked: str) -> dict[str, Line]:
    """For each value that is worth spreading. `walked`, which is "p" or "j", counts the columns."""
    varying = {name: reads & {"p", "j", "score"} for name, reads in program.depends.items()}
    # Of the sums of indices: how often they hold p, and j.
    terms = {name: (0, 0) for name, reads in varying.items() if not reads}
    terms |= {"p": (1, 0), "j": (0, 1)}
    lines: dict[str, Line] = {}
    costly: set[str] = set()
    for step in program.steps:
        reads = [name for name in step.reads if varying[name]]
        if counted := _terms_of(step, terms):
            terms[step.name] = counted
        if varying[step.name] in ({"p"}, {"j"}):
            lines[step.name] = "columns" if walked in varying[step.name] else "rows"
        elif reads and (
            (counted and sum(counted) == 0) or {lines.get(x) for x in reads} == {"diagonals"}
        ):
            lines[step.name] = "diagonals"
        if not _is_cheap(step) or costly.intersection(reads):
            costly.add(step.name)
    # Past a tile's edge, an element borrows a row, a column and a diagonal that do not meet.
    # An index made of several could leave its tensor.
    in_index: set[str] = set()
    for step in reversed(program.steps):
        if step.name in in_index or (step.operation == "index" and step.name not in lines):
            in_index.update(step.reads)
    costly -= {name for name in in_index if lines.get(name) == "diagonals"}
    return {name: line for name, line in lines.items() if name in costly}


def is_light(program: Program) -> bool:
    """Whether no element of a tile has a load or a division to itself, which take registers."""
    lines = lines_of(program, "j")
    return not any(
        step.operation in ("index", "floor_divide", "remainder", "fmod", "pow")
        and program.depends[step.name] & {"p", "j", "score"}
        and step.name not in lines
        for step in program.steps
    )


def _terms_of(step: Step, terms: dict[str, tuple[int, int]]) -> tuple[int, int] | None:
    signs = _SIGNS.get(step.operation)
    if not signs or step.dtype != torch.int64 or not terms.keys() >= set(step.reads):
        return None
    signed = [(sign, terms[name]) for sign, name in zip(signs, step.reads, strict=True)]
    return sum(sign * p for sign, (p, _) in signed), sum(sign * j for sign, (_, j) in signed)


def _is_cheap(step: Step) -> bool:
    return step.operation in _CHEAP.split() or step.operation.split("_")[0] in _CHEAP.split()
