"""A whole run. Workers compile side by side, then each times its own cases while the rest idle."""

import platform
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Self, TypeVar

import torch

from attn_dispatch.bench.calls import Job, compile_call, time_call
from attn_dispatch.bench.contenders import PEERS, Lineup
from attn_dispatch.bench.floor import measure_ceilings
from attn_dispatch.bench.model import time_model
from attn_dispatch.bench.results import Record, Result, Setup, Timing
from attn_dispatch.bench.timing import Track
from attn_dispatch.bench.worker import TaskError, Worker
from attn_dispatch.bench.workloads import CallSpec, Case, UsageError
from attn_dispatch.machine import installed, machine_of, version_text

Value = TypeVar("Value")


@dataclass(frozen=True)
class Plan:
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


class Session:
    def __init__(self, plan: Plan, workers: int) -> None:
        self.plan = plan
        count = max(1, min(workers, len(plan.calls)))
        self._workers = [Worker(plan.device, plan.patience) for _ in range(count)]
        self._owners: dict[str, Worker] = {}
        self._crashed: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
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

        pool = ThreadPoolExecutor(len(self._workers))
        try:
            for done in as_completed([pool.submit(compile_case, case) for case in self.plan.calls]):
                yield done.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _compile(self, worker: Worker, case: Case, mode: str) -> list[str]:
        try:
            failed: list[Timing] = self._survive(case, mode, lambda j: worker.run(compile_call, j))
        except TaskError as error:
            return [f"{mode}: {error}"]
        causes = {t.contender: t.note for t in failed} | self._crashed[case.name, mode]
        return [f"{mode}, {contender}: {cause}" for contender, cause in causes.items()]

    def time(self) -> Iterator[Record]:
        """Yields the setup, then each result as it comes."""
        dtypes = sorted({case.spec.dtype for case in self.plan.calls})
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
        for case in self.plan.cases:
            if not isinstance(case.spec, CallSpec) and self.plan.modes_of(case):
                yield from self._time_model(case)

    def _time_model(self, case: Case) -> Iterator[Result]:
        if self.plan.calls:  # a model needs the whole card, and a process that has seen no length
            self.__exit__()
            self._workers = [Worker(self.plan.device, self.plan.patience)]
        for mode in self.plan.modes_of(case):
            yield self._time(case, mode, self._workers[0], time_model)

    def _time(
        self, case: Case, mode: str, worker: Worker, task: Callable[..., Result], *args: object
    ) -> Result:
        try:
            return self._survive(case, mode, lambda job: worker.run(task, job, *args))
        except TaskError as error:
            return Result.of(case, mode, failed=True, note=str(error))

    def _survive(self, case: Case, mode: str, attempt: Callable[[Job], Value]) -> Value:
        """Try a job again without each contender that takes its worker down."""
        crashed = self._crashed[case.name, mode]
        job = Job(case, mode, self.plan.lineup, self.plan.seconds, crashed)
        while True:
            try:
                return attempt(replace(job, crashed=dict(crashed)))
            except TaskError as error:
                if error.contender is None or error.contender in crashed:
                    raise
                crashed[error.contender] = str(error)


def describe_setup(track: Track, dtypes: Sequence[str]) -> Setup:
    machine = machine_of(track.device)
    packages = ("attn-dispatch", "triton", "transformers", *(peer.package for peer in PEERS))
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": machine.sm and torch.version.cuda,
        "cudnn": machine.cudnn and version_text(machine.cudnn),
        **{package: installed(package) for package in packages if package},
    }
    return Setup(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        device=machine.name,
        versions={name: str(version) for name, version in versions.items() if version},
        ceilings=measure_ceilings(track.device, dtypes),
    )
