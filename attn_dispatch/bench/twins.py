"""attention() on the same case with one thing taken away, which shows what that thing costs."""

from collections.abc import Callable
from typing import Any

from attn_dispatch.bench.problem import Entry, Problem, UnsupportedError
from attn_dispatch.bench.workloads import CallSpec


def _kept(spec: CallSpec) -> dict[str, Any] | None:
    return {"fresh": False} if spec.fresh and spec.layout_block else None


def _built_in(spec: CallSpec) -> dict[str, Any] | None:
    window = None if spec.reach is None else (spec.reach, 0)
    keys = {"mod": None, "reach": None, "causal": True, "window": window}
    return keys if spec.mod in ("causal", "window") else None


def _widened(spec: CallSpec) -> dict[str, Any] | None:
    return {"cache": None} if spec.cache else None


# The keys that each twin changes, or None in a case that has no such twin.
TWINS: dict[str, Callable[[CallSpec], dict[str, Any] | None]] = {
    "attention_kept": _kept,
    "attention_built_in": _built_in,
    "attention_widened": _widened,
}


def twin(problem: Problem, name: str) -> Entry:
    if (keys := TWINS[name](problem.spec)) is None:
        raise UnsupportedError("would make the same call as attention")
    return problem.but(**keys).dispatched()
