"""Which backends serve a call, without asking at each new length what no length can change.

A requirement is a pure function. One that answers without reading a size gives that answer to
every call that differs in its sizes alone.
"""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from attn_dispatch.contract import registry
from attn_dispatch.contract.backend import Backend
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.requirements import Requirement, Rule

MOST_FAMILIES = 256

_SIZES = (
    *("batch", "q_len", "kv_len", "sequences", "max_q", "max_k"),
    *("mask_shape", "bias_shape", "strides", "density", "picks"),
)
_sizes_of = operator.attrgetter(*_SIZES)
_rest_of = operator.attrgetter(*(x.name for x in dataclasses.fields(Call) if x.name not in _SIZES))

Objection = Callable[[Call, Machine], object]


class _Entry(NamedTuple):
    backend: Backend
    open_questions: tuple[Objection, ...]


class Shortlists:
    """For each family of calls on one machine, the backends that some size may suit."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._families: dict[Hashable, tuple[object, list[_Entry]]] = {}

    def serving(self, call: Call) -> list[Backend]:
        """Those whose `serves` holds, in the registry's order."""
        machine, known = self._machine, registry.backends()
        family = _rest_of(call), *map(bool, _sizes_of(call))
        made_from, entries = self._families.get(family, (None, []))
        if made_from is not known:
            entries = _shortlist(known.values(), call, machine)
            if len(self._families) >= MOST_FAMILIES:
                self._families = {}
            self._families[family] = known, entries
        found = []
        for backend, objections in entries:
            for objection in objections:
                if objection(call, machine):
                    break
            else:
                found.append(backend)
        return found


def _shortlist(backends: Iterable[Backend], call: Call, machine: Machine) -> list[_Entry]:
    found = ((backend, _open_questions(backend, call, machine)) for backend in backends)
    return [_Entry(backend, questions) for backend, questions in found if questions is not None]


def _open_questions(backend: Backend, call: Call, machine: Machine) -> tuple[Objection, ...] | None:
    """None if no size would do."""
    if not registry.is_built_in(type(backend)):  # others' code may not be pure
        return (lambda call, machine: not backend.serves(call, machine),)
    if not call.features <= backend.features:
        return None
    sizes_read: list[str] = []
    watched = _watched(call, sizes_read)
    checks = [_objection(need) for need in backend.requires]
    questions: list[Objection] = []
    for index, check in enumerate(checks):
        sizes_read.clear()
        if check(watched, machine):  # later ones may take it for granted, so they are not asked
            return (*questions, *checks[index:]) if sizes_read else None
        if sizes_read:
            questions.append(check)
    return tuple(questions)


def _objection(need: Requirement) -> Objection:
    """Without the cost of wording a rejection, where that can be had."""
    return need.offence if type(need) is Rule else need.check


class _Watched(Call):
    """Notes the sizes that are read of it. That a size is absent is part of the family."""

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if name in ("__dict__", "__class__") or (name in _SIZES and value):  # copied, or compared
            object.__getattribute__(self, "_sizes_read").append(name)
        return value


def _watched(call: Call, sizes_read: list[str]) -> Call:
    watched = object.__new__(_Watched)
    object.__getattribute__(watched, "__dict__").update(vars(call), _sizes_read=sizes_read)
    return watched
