"""What this process has learnt about the backends on one machine."""

from typing import NamedTuple

from attn_dispatch.contract.backend import Backend
from attn_dispatch.contract.call import DECODE_QUERIES, Call
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.requirements import Rejection
from attn_dispatch.dispatch import remedies
from attn_dispatch.dispatch.shortlist import Shortlists
from attn_dispatch.dispatch.store import Store
from attn_dispatch.errors import logger

PLANNED_SHAPES = 2  # for each bucket
EVERY_KIND = ""


class Ranking(NamedTuple):
    seconds: dict[str, float]  # fastest first
    measured: frozenset[str]


class Ledger:
    """Failures live here and not in the store, so that a mended install needs no cache cleared."""

    def __init__(self, store: Store, machine: Machine) -> None:
        self.store = store
        self.shortlists = Shortlists(machine)
        self.rankings: dict[tuple[str, tuple[Backend, ...]], Ranking] = {}
        self.passed: set[tuple[Backend, str]] = set()  # checks that are not stored
        self.logged: set[tuple[str, Backend | None, str]] = set()  # bucket, choice and why
        self._failures: dict[tuple[Backend, str], Rejection] = {}
        self._warned: set[tuple[str, str]] = set()
        self._planned: dict[str, set[Call]] = {}
        self._growing: set[str] = set()

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def failure(self, backend: Backend, kind: str) -> Rejection | None:
        failures = self._failures
        return failures.get((backend, kind)) or failures.get((backend, EVERY_KIND))

    def set_aside(self, backend: Backend, kind: str, error: Exception) -> None:
        """Keep a backend from calls of this kind; from all, if it cannot even be imported."""
        cause = f"{type(error).__name__}: {error}".strip()
        broken = isinstance(error, ImportError)
        why, fix = remedies.remedy(cause, backend.name, remedies.package_of(backend))
        reason = Rejection("failed", "a clean run", " ".join(cause.split())[:400], fix)
        self._failures[backend, EVERY_KIND if broken else kind] = reason
        # One cause is one warning, whatever figures its message holds.
        gist = (backend.name, "".join(filter(str.isalpha, cause))[:60])
        if gist not in self._warned:
            self._warned.add(gist)
            message = "%s failed on [%s] and is set aside. %s Cause: %s. Fix: %s"
            logger.warning(message, backend.name, kind, cause, why, fix)

    def stop_planning(self, kind: str, bucket: str) -> None:
        """For calls whose lengths are known to keep changing."""
        self._growing.add(kind)
        self._planned.pop(bucket, None)

    def may_plan(self, call: Call, kind: str, bucket: str, claim: bool) -> bool:
        """Whether this exact shape may go to a backend that plans each one."""
        shapes = self._planned.get(bucket, set())
        if call in shapes:
            return True
        if len(shapes) >= PLANNED_SHAPES or kind in self._growing:
            # A cache that has grown through one bucket will grow through the next.
            if claim and call.q_len <= DECODE_QUERIES:
                self._growing.add(kind)
            return False
        if claim:
            self._planned.setdefault(bucket, shapes).add(call)
        return True
