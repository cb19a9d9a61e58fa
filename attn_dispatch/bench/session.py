"""A whole run. Workers compile side by side, then each times its own cases while the rest idle."""

import platform
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby
from queue import SimpleQueue
from typing import TypeVar

import torch

from attn_dispatch.bench.calls import BenchJob, compile_call, time_call
from attn_dispatch.bench.contenders import OPTIONAL_PACKAGES, Lineup
from attn_dispatch.bench.first_call import time_first_call
from attn_dispatch.bench.floor import measure_ceilings
from attn_dispatch.bench.model import config_of, time_model
from attn_dispatch.bench.results import Ceilings, Record, Result, Setup, Timing
from attn_dispatch.bench.timing import Track
from attn_dispatch.bench.worker import TaskError, Worker
from attn_dispatch.bench.workloads import (
    FIRST_CALL,
    FIRST_GENERATE,
    CallSpec,
    Case,
    ModelSpec,
    UsageError,
)
from attn_dispatch.contract.machine import installed, machine_of, version_text

Value = TypeVar("Value")


@dataclass(frozen=True)
class BenchPlan:
    cases: Sequence[Case]
    modes: Sequence[str]
    lineup: Lineup
    device: torch.device
    seconds: float = 0.25  # for the wall times of one case in one mode
    patience: float = 300.0  # seconds without progress after which a worker counts as hung

    def modes_of(self, case: Case) -> list[str]:
        return [mode for mode in case.spec.modes if mode in self.modes]

    @property
    def calls(self) -> list[Case]:
        return [c for c in self.cases if isinstance(c.spec, CallSpec) and self.modes_of(c)]

    @property
    def first_calls(self) -> list[Case]:
        """Those with a function, and with peers to compare it with."""
        specs = ((c, c.spec) for c in self.cases if FIRST_CALL in self.modes)
        return [c for c, spec in specs if isinstance(spec, CallSpec) and spec.mod and spec.peers]

    @property
    def results(self) -> int:
        return len(self.first_calls) + sum(len(self.modes_of(case)) for case in self.cases)

    @property
    def models(self) -> list[Case]:
        return [c for c in self.cases if not isinstance(c.spec, CallSpec) and self.modes_of(c)]


class Session(AbstractContextManager["Session"]):
    def __init__(self, plan: BenchPlan, workers: int) -> None:
        self.plan = plan
        for case in plan.models:  # they run last, which is too late to learn of a misspelling
            if isinstance(case.spec, ModelSpec) and installed("transformers"):
                config_of(case.spec)
        self._workers = [self._new_worker() for _ in range(min(workers, len(plan.calls)))]
        self._owners: dict[str, Worker] = {}
        self._failed: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)

    def _new_worker(self) -> Worker:
        return Worker(self.plan.device, self.plan.patience)

    def __exit__(self, *exception: object) -> None:
        self._close_workers()

    def _close_workers(self) -> None:
        for worker in self._workers:
            worker.close()

    def compile(self) -> Iterator[tuple[Case, list[str]]]:
        """Yields each case as it is done, with what failed in it."""
        idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            idle.put(worker)

        def compile_case(case: Case) -> tuple[Case, list[str]]:
            worker = self._owners[case.name] = idle.get()
            try:
                modes = self.plan.modes_of(case)
                return case, [note for mode in modes for note in self._compile(worker, case, mode)]
            finally:
                idle.put(worker)

        pool = ThreadPoolExecutor(len(self._workers) or 1)
        try:
            for done in as_completed([pool.submit(compile_case, case) for case in self.plan.calls]):
                yield done.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _compile(self, worker: Worker, case: Case, mode: str) -> list[str]:
        try:
            faults: list[Timing] = self._survive(case, mode, lambda j: worker.run(compile_call, j))
        except TaskError as error:
            return [f"{mode}: {error}"]
        failed = self._failed[case.name, mode]
        # With the card to itself, whoever ran out of memory here may not.
        failed |= {t.contender: t.note or "" for t in faults if _would_fail_again(t)}
        causes = {t.contender: t.note for t in faults} | failed
        return [f"{mode}, {contender}: {cause}" for contender, cause in causes.items()]

    def time(self) -> Iterator[Record]:
        """Yields the setup, then each result as it comes."""
        dtypes = sorted({case.spec.dtype for case in (*self.plan.calls, *self.plan.first_calls)})
        self._workers = self._workers or [self._new_worker()]
        try:
            setup = self._workers[0].run(describe_setup, dtypes)
        except TaskError as error:
            raise UsageError(f"cannot measure on {self.plan.device}: {error}") from None
        yield setup
        # Host cases go first: once used, the profiler adds a little to every launch.
        for case in sorted(self.plan.calls, key=lambda case: not getattr(case.spec, "host", False)):
            worker = self._owners.get(case.name, self._workers[0])
            for mode in self.plan.modes_of(case):
                yield self._time(case, mode, worker, time_call, setup.ceilings)
        yield from self._time_first_calls(setup.ceilings)
        for case in self.plan.models:
            yield from self._time_model(case)

    def _start_afresh(self) -> Worker:
        self._close_workers()
        self._workers = [self._new_worker()]
        return self._workers[0]

    def _time_first_calls(self, ceilings: Ceilings) -> Iterator[Result]:
        """Cases share a process and its caches, as long as their functions differ."""
        rounds: defaultdict[int, list[Case]] = defaultdict(list)
        met: Counter[str] = Counter()
        for case in self.plan.first_calls:
            mod = getattr(case.spec, "mod", "")
            rounds[met[mod]].append(case)
            met[mod] += 1
        for cases in rounds.values():
            with tempfile.TemporaryDirectory() as caches:
                worker = self._start_afresh()
                for case in cases:
                    yield self._time(case, FIRST_CALL, worker, time_first_call, ceilings, caches)

    def _time_model(self, case: Case) -> Iterator[Result]:
        """A model needs the whole card, and a process that has seen no length."""
        for _, modes in groupby(self.plan.modes_of(case), lambda mode: mode == FIRST_GENERATE):
            worker = self._start_afresh()
            for mode in modes:
                yield self._time(case, mode, worker, time_model)

    def _time(
        self, case: Case, mode: str, worker: Worker, task: Callable[..., Result], *args: object
    ) -> Result:
        try:
            return self._survive(case, mode, lambda job: worker.run(task, job, *args))
        except TaskError as error:
            return Result.of(case, mode, failed=True, note=str(error))

    def _survive(self, case: Case, mode: str, attempt: Callable[[BenchJob], Value]) -> Value:
        """Try a job again without each contender that takes its worker down."""
        failed = self._failed[case.name, mode]
        while True:
            try:
                return attempt(
                    BenchJob(case, mode, self.plan.lineup, self.plan.seconds, dict(failed))
                )
            except TaskError as error:
                if error.contender is None or error.contender in failed:
                    raise
                failed[error.contender] = str(error)


def _would_fail_again(timing: Timing) -> bool:
    return timing.status == "failed" and not (timing.note or "").startswith("OutOfMemoryError")


def describe_setup(track: Track, dtypes: Sequence[str]) -> Setup:
    machine = machine_of(track.device)
    packages = ("attn-dispatch", "triton", "transformers", *OPTIONAL_PACKAGES)
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": machine.sm and torch.version.cuda,
        "cudnn": machine.cudnn and version_text(machine.cudnn),
        **{package: installed(package) for package in packages},
    }
    return Setup(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        device=machine.name,
        versions={name: str(version) for name, version in versions.items() if version},
        ceilings=measure_ceilings(track.device, dtypes),
    )
