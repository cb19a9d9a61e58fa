"""From a `Call` to a backend: eligibility, then overrides, then the ranking."""

import functools
import logging
from typing import NamedTuple

from attn_dispatch.contract import registry
from attn_dispatch.contract.backend import Backend, Inputs
from attn_dispatch.contract.call import Call, Feature, operand
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.requirements import Rejection
from attn_dispatch.dispatch import trial
from attn_dispatch.dispatch.buckets import bucket_of, kind_of
from attn_dispatch.dispatch.decision import Because, Decision
from attn_dispatch.dispatch.ledger import PLANNED_SHAPES, Ledger, Ranking
from attn_dispatch.dispatch.rank import BackendFailure, Contest, Stopgap
from attn_dispatch.dispatch.store import Store
from attn_dispatch.errors import logger
from attn_dispatch.settings import config

_REPLANNING = Rejection(
    "setup",
    f"at most {PLANNED_SHAPES} shapes of similar size, since it plans each for tens of ms",
    "lengths that keep changing",
    "pad to a few fixed lengths",
)


class Forced(NamedTuple):
    names: tuple[str, ...]
    source: str
    beats_disable: bool = True


@functools.cache
def ledger_of(machine: Machine) -> Ledger:
    return Ledger(Store(config.settings().cache_dir, machine), machine)


config.on_change.append(ledger_of.cache_clear)


class Choice:
    """Chooses a backend for a call. Given `inputs`, it may check and time backends on the way.

    `causal` is what the caller wrote, for rules: the `Call` drops a mask that hides nothing.
    """

    def __init__(
        self,
        call: Call,
        machine: Machine,
        forced: Forced | None,
        causal: bool,
        inputs: Inputs | None = None,
        passed_over: frozenset[Backend] = frozenset(),
        claim: bool = False,
        hurried: bool = False,
    ) -> None:
        self._settings = settings = config.settings()
        if forced is None and settings.backend:
            outranks = settings.backend_outranks_disable
            forced = Forced(settings.backend, settings.source("backend"), outranks)
        self.forced, self.machine, self.ledger = forced, machine, ledger_of(machine)
        self._causal, self._passed_over, self._claim = causal, passed_over, claim
        may_differ = settings.tune == "auto" and not (call.deterministic or call.dropout_p)
        self._hurried = hurried and may_differ and inputs is not None and not call.training
        self.backend: Backend | None = None
        self.verified = False
        self._decision: Decision | None = None
        for self.call, self._judged in _readings(call):
            self.kind = kind_of(self._judged)
            bucket = bucket_of(self._judged, self.kind)
            self._contest = Contest(self.call, machine, self.ledger, self.kind, bucket, inputs)
            self._choose_past_failures()
            if self.backend is not None:
                break
        self._contest.inputs = None  # a kept choice must not keep the tensors

    def _choose_past_failures(self) -> None:
        while True:
            try:
                self._choose()
                self.verified = self.backend is not None and self._contest.verify(self.backend)
                return
            except BackendFailure as failure:
                backend, error = failure.backend, failure.error
            if not self.may_fall_back(error):
                raise error
            self.ledger.set_aside(backend, self.kind, error)

    def may_fall_back(self, error: Exception) -> bool:
        return not (self.forced or self._settings.strict or trial.is_out_of_memory(error))

    def _choose(self) -> None:
        self._ranking: Ranking | None = None
        self._note: str | None = None
        self._because: Because
        self.stopgap: Stopgap | None = None
        if self.forced:
            self._because, self._note = "forced", f"by {self.forced.source}"
            self.backend = self._first_eligible(self.forced.names)
            return
        for index, rule in enumerate(self._settings.rules):
            if rule.when.holds(self.call, self.machine, self._causal):
                self._because, self._note = "rule", f"rules[{index}] matched"
                self.backend = self._first_eligible(rule.prefer)
                if self.backend is not None:
                    return
                self._note += f", but none of {', '.join(rule.prefer)} is eligible"
                break
        candidates = self._candidates()
        if self._hurried and (stopgap := self._contest.stopgap(candidates)):
            self.backend, self.stopgap, self._because = stopgap.backend, stopgap, "ready"
            self._note = "faster kernels are compiling"
            self.ledger.stop_planning(self.kind, self._contest.bucket)
            return
        ranking = self._ranking = self._contest.ranking(candidates)
        best = next(iter(ranking.seconds), "")
        self._because = "measured" if best in ranking.measured else "estimated"
        self.backend = registry.backends().get(best)

    def _is_eligible(self, backend: Backend) -> bool:
        return backend.serves(self._judged, self.machine) and not any(self._bars(backend))

    def _bars(self, backend: Backend) -> list[Rejection]:
        """The reasons against a backend that are not its own requirements."""
        bars = []
        forced = self.forced
        excused = forced and forced.beats_disable and backend.name in forced.names
        if backend.name in self._settings.disable and not excused:
            source = self._settings.source("disable")
            bars.append(Rejection("disabled", "to be enabled", f"disabled by {source}"))
        if failure := self.ledger.failure(backend, self.kind):
            bars.append(failure)
        elif backend in self._passed_over:
            bars.append(Rejection("failed", "a clean run", "an error in this call"))
        return bars

    def _first_eligible(self, names: tuple[str, ...]) -> Backend | None:
        known = registry.backends()
        return next((known[n] for n in names if n in known and self._is_eligible(known[n])), None)

    def _candidates(self) -> tuple[Backend, ...]:
        eligible = self.ledger.shortlists.serving(self._judged)
        if self._settings.disable or self._passed_over or self.ledger.has_failures:
            eligible = [backend for backend in eligible if not self._bars(backend)]
        planners = [backend for backend in eligible if backend.plans_per_shape]
        if 0 < len(planners) < len(eligible) and not self.ledger.may_plan(
            self._judged, self.kind, self._contest.bucket, self._claim
        ):
            return tuple(backend for backend in eligible if not backend.plans_per_shape)
        return tuple(eligible)

    @property
    def decision(self) -> Decision:
        """Built on demand: most choices are never looked at."""
        # In Python 3.11, `cached_property` holds a lock that a forked child would inherit.
        if self._decision is None:
            self._decision = self._decide()
        return self._decision

    def _decide(self) -> Decision:
        known = registry.backends()
        eligible = tuple(filter(self._is_eligible, known.values()))
        ranking = self._ranking or self._contest.ranking(eligible)
        rejected = {
            name: (*backend.rejections(self._judged, self.machine), *self._bars(backend))
            or (_REPLANNING,)
            for name, backend in known.items()
            if name not in ranking.seconds
        }
        rejected |= {name: (reason,) for name, reason in registry.unloaded.items()}
        return Decision(
            chosen=self.backend.name if self.backend else None,
            because=self._because,
            eligible=dict(ranking.seconds),
            rejected=rejected,
            measured=ranking.measured,
            call=self.call,
            machine=self.machine,
            note=self._note,
        )

    def log(self) -> None:
        """A line, unless a call of this bucket has had the same; the whole table at DEBUG."""
        news = self._contest.bucket, self.backend, self._because
        if logger.isEnabledFor(logging.INFO) and news not in self.ledger.logged:
            self.ledger.logged.add(news)
            logger.info("%s", self.decision.summary())
            logger.debug("%s", self.decision)

    def refusal(self) -> str:
        """Why nothing was chosen."""
        decision = self.decision
        names = self.forced.names if self.forced else tuple(decision.rejected)
        scope = f"forced by {self.forced.source}" if self.forced else "that is enabled"
        lines = [f"no backend {scope} can serve {self.call} on {self.machine.name}:"]
        lines += (f"  {name}: {why}" for name in names for why in decision.rejected.get(name, ()))
        lines.append(f"These would work: {', '.join(decision.eligible) or 'none'}")
        return "\n".join(lines)


def _readings(call: Call) -> list[tuple[Call, Call]]:
    """Pairs of the call to run and the call to judge backends by, best first.

    A reentrant checkpoint's first pass wants no gradients and its second does. Both must draw
    the same dropout mask, so both are judged as if they wanted every gradient, but that
    of ALiBi's slopes, which seldom learn.
    """
    if not call.dropout_p:
        return [(call, call)]
    training = call.but(training=True)
    grads = {call.bias_shape and Feature.BIAS_GRAD, *(operand(n).grad for n, _ in call.operands)}
    judged = training.but(
        gradients=call.gradients.union(filter(None, grads - {Feature.ALIBI_GRAD}))
    )
    return [(training, judged), (call, call)]
