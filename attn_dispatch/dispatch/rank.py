"""Ranking eligible backends, by stored figures, fresh measurements or estimates."""

import contextlib
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from attn_dispatch import config, registry, torch_private
from attn_dispatch.backend import Backend, Inputs
from attn_dispatch.call import Call
from attn_dispatch.dispatch import measure, trial
from attn_dispatch.dispatch.check import check
from attn_dispatch.dispatch.ledger import Ledger, Ranking
from attn_dispatch.dispatch.store import identity
from attn_dispatch.machine import Machine

# A candidate is measured when its estimate is within this of the best.
PLAUSIBLE_FACTOR = 4.0
PLAUSIBLE_SLACK = 1e-4

_trials = threading.RLock()


class BackendFailure(Exception):
    """A backend failed its check or its timing. The cause is chained."""

    def __init__(self, backend: Backend, error: Exception) -> None:
        self.backend, self.error = backend, error


def _one_at_a_time() -> contextlib.AbstractContextManager[object]:
    # Autograd's threads must not wait: the lock's holder may be waiting for them.
    return _trials if torch_private.graph_task() == -1 else contextlib.nullcontext()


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
        store, entry = self.ledger.store, f"check {identity(backend)}: {self.kind}"
        if backend.name == registry.REFERENCE or store.get(entry):
            return True
        if self.inputs is None:
            return False
        device = self.inputs.query.device
        with _one_at_a_time(), trial.aside(device, self.call.training):
            if not store.get(entry):
                try:
                    check(backend, self.call, self.machine, device)
                except Exception as error:
                    raise BackendFailure(backend, error) from error
                store.put(entry, {"passed": 1})
        return True

    def ranking(self, candidates: tuple[Backend, ...], may_measure: bool) -> Ranking:
        known = self.ledger.rankings.get((self.bucket, candidates))
        if known is not None:
            return known
        estimates = {backend: self._estimate(backend) for backend in candidates}
        tune = "off" if self.call.deterministic else config.settings().tune
        cutoff = PLAUSIBLE_FACTOR * min(estimates.values(), default=0) + PLAUSIBLE_SLACK
        plausible = [backend for backend in candidates if estimates[backend] <= cutoff]
        timings = {} if tune == "off" else self._stored(candidates)
        wanting = tune == "auto" and len(plausible) > 1 and not timings.keys() >= set(plausible)
        if wanting and not (may_measure and self.inputs is not None):
            return _ranked(estimates, timings)
        if wanting:
            timings = self._measured(plausible, candidates)
        ranking = _ranked(estimates, timings)
        if self.inputs is None or not may_measure:
            return ranking
        return self.ledger.rankings.setdefault((self.bucket, candidates), ranking)

    def _estimate(self, backend: Backend) -> float:
        return max(float(backend.estimate(self.call, self.machine)), 1e-9)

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
            with trial.aside(device, self.call.training):
                steps = {b.name: step for b in entrants if (step := self._warm_step(b))}
                seconds = measure.race(steps, device)
            timings = {b: seconds[b.name] for b in entrants if b.name in seconds}
            if len(timings) == len(entrants):
                entry = {identity(backend): time for backend, time in timings.items()}
                self.ledger.store.put(f"time: {self.bucket}", entry)
        # What ran out of memory goes last for now, and is timed again by the next process.
        return {backend: timings.get(backend, math.inf) for backend in entrants}

    def _warm_step(self, backend: Backend) -> measure.Step | None:
        """None if the backend runs out of memory."""
        assert self.inputs is not None
        call, inputs = self.call, self.inputs
        step: measure.Step | None = None

        def guarded() -> None:
            nonlocal step
            try:
                step = step or measure.step_of(backend, call, inputs)
                step()
            except Exception as error:
                raise BackendFailure(backend, error) from error

        try:
            self.verify(backend)
            guarded()
        except BackendFailure as failure:
            if trial.is_out_of_memory(failure.error):
                return None
            raise
        return guarded


def _ranked(estimates: dict[Backend, float], timings: dict[Backend, float]) -> Ranking:
    measured = {backend: time for backend, time in timings.items() if time < math.inf}
    # Estimates are scaled to the measurements, so that the two compare.
    anchor = min(measured, key=estimates.__getitem__, default=None)
    factor = 1.0 if anchor is None else measured[anchor] / estimates[anchor]
    seconds = {b.name: measured.get(b, guess * factor) for b, guess in estimates.items()}
    for backend in timings.keys() - measured.keys():
        seconds[backend.name] += max(seconds.values())
    ordered = dict(sorted(seconds.items(), key=lambda item: (item[1], item[0])))
    return Ranking(ordered, frozenset(backend.name for backend in measured))


def can_run_trials(device: torch.device) -> bool:
    """Checks and timings need a device that is really running what it is given."""
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
