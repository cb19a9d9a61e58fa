"""Ranking eligible backends, by stored figures, fresh measurements or estimates."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.attention import current_flash_attention_impl

from attn_dispatch import torch_private
from attn_dispatch.contract import registry
from attn_dispatch.contract.backend import Backend, Inputs
from attn_dispatch.contract.call import DECODE_QUERIES, Call
from attn_dispatch.contract.locks import ForkSafeLock
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.requirements import packages
from attn_dispatch.dispatch import measure, trial
from attn_dispatch.dispatch.check import check
from attn_dispatch.dispatch.ledger import Ledger, Ranking
from attn_dispatch.dispatch.store import identity
from attn_dispatch.errors import reraise_interruption
from attn_dispatch.settings import config

# A candidate is measured when its estimate is within this of the best.
PLAUSIBLE_FACTOR = 4.0
PLAUSIBLE_SLACK = 1e-4
SHORT_STEP = 3e-5  # such a decoding step waits for the host, so a second compile gains nothing
STOPGAP_SECONDS = 0.01  # a longer call would lose more than a compile takes

_trials = ForkSafeLock()


class BackendFailure(Exception):
    """A backend failed its check or its timing. The cause is chained."""

    def __init__(self, backend: Backend, error: Exception) -> None:
        self.backend, self.error = backend, error


class Stopgap(NamedTuple):
    """A backend that serves while likelier ones compile."""

    backend: Backend
    awaited: Sequence[Future[Any]]

    def is_needed(self) -> bool:
        return not all(compiling.done() for compiling in self.awaited)


def _needs_only_torch(backend: Backend) -> bool:
    return registry.is_built_in(type(backend)) and not packages(backend.requires)


@contextlib.contextmanager
def _blaming(backend: Backend) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reraise_interruption(error)
        raise BackendFailure(backend, error) from error


def _one_at_a_time() -> contextlib.AbstractContextManager[object]:
    # Autograd's threads must not wait: the lock's holder may be waiting for them.
    return _trials.current if torch_private.graph_task() == -1 else contextlib.nullcontext()


@dataclass
class Contest:
    """One call on one machine. Without `inputs`, nothing is run."""

    call: Call
    machine: Machine
    ledger: Ledger
    kind: str
    bucket: str
    inputs: Inputs | None

    def verify(self, backend: Backend) -> bool:
        """Check a backend unless it has passed before. Returns whether it now has."""
        if backend.name == registry.REFERENCE or self._has_passed(backend):
            return True
        if self.inputs is None:
            return False
        with _one_at_a_time(), trial.shielded(self.call.training):
            if self._has_passed(backend):
                return True
            with _blaming(backend):
                backend.compile_ahead(self.call, self.inputs)
                check(backend, self.call, self.machine, self.inputs.query.device)
            self.ledger.passed.add((backend, self.kind))
            if entry := self._check_entry(backend):
                self.ledger.store.put(entry, {"passed": 1})
        return True

    def _has_passed(self, backend: Backend) -> bool:
        if (backend, self.kind) in self.ledger.passed:
            return True
        entry = self._check_entry(backend)
        return bool(entry and self.ledger.store.get(entry))

    def _check_entry(self, backend: Backend) -> str | None:
        """None for others' code, which may import any file: each process checks that anew."""
        if not registry.is_built_in(type(backend)) or current_flash_attention_impl():
            return None
        # An entry "check" vouches for no dropout, whatever its kind.
        verb = "check with dropout" if self.call.dropout_p else "check"
        return f"{verb} {identity(backend)}: {self.kind}"

    def ranking(self, candidates: tuple[Backend, ...]) -> Ranking:
        known = self.ledger.rankings.get((self.bucket, candidates))
        if known is not None:
            return known
        estimates = {backend: self._estimate(backend, self.call) for backend in candidates}
        tune = "off" if self.call.deterministic else config.settings().tune
        # The reference is the last resort. Its cost follows the whole grid, so it is never timed.
        rivals = [backend for backend in candidates if backend.name != registry.REFERENCE]
        plausible = plausible_among({b: estimates[b] for b in rivals}, self.call)
        if self.call.dropout_p:
            plausible = [b for b in plausible if b.serves(self._timed_call(), self.machine)]
        timings = {} if tune == "off" else self._stored(rivals)
        wanting = tune == "auto" and len(plausible) > 1 and not timings.keys() >= set(plausible)
        if self.inputs is None:
            return _ranked(estimates, timings)
        ranking = _ranked(estimates, self._measured(plausible, rivals) if wanting else timings)
        return self.ledger.rankings.setdefault((self.bucket, candidates), ranking)

    def stopgap(self, candidates: tuple[Backend, ...]) -> Stopgap | None:
        """Start to compile the plausible backends. If that takes time, one that is ready."""
        assert self.inputs is not None
        if (self.bucket, candidates) in self.ledger.rankings:  # each new length asks
            return None
        rivals = [backend for backend in candidates if backend.name != registry.REFERENCE]
        estimates = {backend: self._estimate(backend, self.call) for backend in rivals}
        ready = (b for b in rivals if _needs_only_torch(b) and not b.plans_per_shape)
        backend = min(ready, key=estimates.__getitem__, default=None)
        if backend is None or estimates[backend] > STOPGAP_SECONDS:
            return None
        awaited: list[Future[Any]] = []
        for rival in plausible_among(estimates, self.call):
            if not self._has_passed(rival):
                with trial.shielded(training=False), _blaming(rival):
                    awaited += rival.compile_ahead(self.call, self.inputs)
        stopgap = Stopgap(backend, awaited)
        return stopgap if stopgap.is_needed() else None

    def _estimate(self, backend: Backend, call: Call) -> float:
        return max(float(backend.estimate(call, self.machine)), 1e-9)

    def _timed_call(self) -> Call:
        """Dropout would draw from the program's random stream, so its share is estimated."""
        return self.call.but(dropout_p=0.0)

    def _dropout_factor(self, backend: Backend) -> float:
        return self._estimate(backend, self.call) / self._estimate(backend, self._timed_call())

    def _stored(self, candidates: Sequence[Backend]) -> dict[Backend, float]:
        entry = self.ledger.store.get(f"time: {self.bucket}")
        return {b: entry[identity(b)] for b in candidates if identity(b) in entry}

    def _measured(
        self, plausible: Sequence[Backend], candidates: Sequence[Backend]
    ) -> dict[Backend, float]:
        assert self.inputs is not None
        device = self.inputs.query.device
        with _one_at_a_time():
            self.ledger.store.refresh()
            stored = self._stored(candidates)
            if stored.keys() >= set(plausible):
                return stored
            # Figures from another shape of the bucket do not compare, so all are timed anew.
            entrants = list(dict.fromkeys([*plausible, *stored]))
            with trial.shielded(self.call.training):
                steps = {b.name: step for b in entrants if (step := self._warm_step(b))}
                seconds = measure.race(steps, device)
            timed = (backend for backend in entrants if backend.name in seconds)
            timings = {b: seconds[b.name] * self._dropout_factor(b) for b in timed}
            if len(timings) == len(entrants):
                entry = {identity(backend): time for backend, time in timings.items()}
                self.ledger.store.put(f"time: {self.bucket}", entry)
        # What ran out of memory goes last for now, and is timed again by the next process.
        return {backend: timings.get(backend, math.inf) for backend in entrants}

    def _warm_step(self, backend: Backend) -> measure.Step | None:
        """None if the backend runs out of memory."""
        assert self.inputs is not None
        try:
            self.verify(backend)
            with _blaming(backend):
                step = measure.step_of(backend, self._timed_call(), self.inputs)
                step()
        except BackendFailure as failure:
            if trial.is_out_of_memory(failure.error):
                return None
            raise
        return _blaming(backend)(step)


def plausible_among(estimates: dict[Backend, float], call: Call) -> list[Backend]:
    """The backends that are worth compiling and timing."""
    best = min(estimates.values(), default=0)
    found = [b for b in estimates if estimates[b] <= PLAUSIBLE_FACTOR * best + PLAUSIBLE_SLACK]
    if call.q_len <= DECODE_QUERIES and best < SHORT_STEP:
        slow_starters = [backend for backend in found if backend.starts_slowly]
        spared = sorted(slow_starters, key=estimates.__getitem__)[1:]
        found = [backend for backend in found if backend not in spared]
    return found


def _ranked(estimates: dict[Backend, float], timings: dict[Backend, float]) -> Ranking:
    measured = {backend: time for backend, time in timings.items() if time < math.inf}
    # Estimates are scaled to the measurements, so that the two compare.
    anchor = min(measured, key=estimates.__getitem__, default=None)
    factor = 1.0 if anchor is None else measured[anchor] / estimates[anchor]
    seconds = {b.name: measured.get(b, guess * factor) for b, guess in estimates.items()}
    if registry.REFERENCE in seconds:
        seconds[registry.REFERENCE] = math.nextafter(max(seconds.values()), math.inf)
    for backend in timings.keys() - measured.keys():
        seconds[backend.name] += max(seconds.values())
    ordered = dict(sorted(seconds.items(), key=lambda item: (item[1], item[0])))
    return Ranking(ordered, frozenset(backend.name for backend in measured))


def can_run_trials(device: torch.device) -> bool:
    """Checks and timings need a device that is really running what it is given."""
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
