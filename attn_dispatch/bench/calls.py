"""Compiles, checks and times the contenders of one attention call."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from attn_dispatch.bench.contenders import Contender, Lineup
from attn_dispatch.bench.floor import count_work, too_large
from attn_dispatch.bench.gated_reference import GatedReference
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.problem import Entry, Problem, UnsupportedError
from attn_dispatch.bench.recorded import problem_of
from attn_dispatch.bench.reference import Reference
from attn_dispatch.bench.results import ATTENTION, SDPA, Ceilings, Result, Timing
from attn_dispatch.bench.timing import Lane, Track
from attn_dispatch.bench.workloads import CallSpec, Case
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.dispatch.listeners import listening
from attn_dispatch.settings.config import configure

NO_KERNEL = ("No available kernel", "No viable backend", "No operator found")

AnyReference = Reference | GatedReference


@dataclass(frozen=True)
class BenchJob:
    """One case in one mode, as it is sent to a worker."""

    case: Case
    mode: str
    lineup: Lineup
    seconds: float
    # The contenders that failed to compile or took a worker down in this job, with the cause.
    failed: Mapping[str, str] = field(default_factory=dict)

    def timing(self, contender: Contender) -> Timing:
        cause = self.failed.get(contender.name)
        return Timing(
            contender=contender.name,
            kind=contender.kind,
            optional=contender.package is not None,
            status="failed" if cause else "ok",
            note=cause,
        )


def compile_call(track: Track, job: BenchJob) -> list[Timing]:
    """Check whoever compiles, and rehearse its timed step. Returns who failed or was wrong."""
    assert isinstance(job.case.spec, CallSpec)
    problem = problem_of(Pattern(job.case.spec, track.device), job.mode == "backward")
    reference = reference_of(problem)
    timings = []
    for contender, timing in starters(job, problem):
        if timing.status == "ok" and contender.compiles:
            with track.turn(timing):
                if entry := _enter(contender, problem, timing):
                    lane = _checked_lane(entry, reference, timing)
                    with lane.context():
                        lane.step()
            timings.append(_excuse_missing_kernel(timing))
    return [timing for timing in timings if timing.status in ("failed", "wrong")]


def time_call(track: Track, job: BenchJob, ceilings: Ceilings) -> Result:
    spec, training = job.case.spec, job.mode == "backward"
    assert isinstance(spec, CallSpec)
    pattern = Pattern(spec, track.device)
    work = count_work(pattern, training)
    floor = work.seconds(ceilings, spec.dtype)
    result = Result.of(job.case, job.mode, floor=floor, note=too_large(floor))
    if result.note:
        return result
    problem = problem_of(pattern, training)
    reference = reference_of(problem)
    result.memory_bound = work.is_memory_bound(ceilings, spec.dtype)
    result.operations, result.held_bytes = work.operations, problem.held_bytes
    lanes = []
    for contender, timing in starters(job, problem):
        result.timings.append(timing)
        if timing.status != "ok":
            continue
        with track.turn(timing), listening(list[Decision]()) as decisions:
            if entry := _enter(contender, problem, timing):
                lanes.append(_checked_lane(entry, reference, timing))
        _excuse_missing_kernel(timing)
        if contender.name == ATTENTION and decisions:
            result.ranking = sorted(decisions[-1].eligible, key=lambda n: n != decisions[-1].chosen)
    del reference
    track.race(lanes, job.seconds)
    if track.device.type == "cuda" and not spec.host:
        track.profile(lanes)
    return result


def reference_of(problem: Problem) -> AnyReference:
    return GatedReference(problem) if problem.spec.gated else Reference(problem)


def starters(job: BenchJob, problem: Problem) -> Iterator[tuple[Contender, Timing]]:
    """Each contender with its blank record, whose status says if it is to run."""
    estimated, on_cpu = _estimated(problem), problem.device.type == "cpu"
    excuses = job.lineup.backend_excuses(estimated)
    for contender in job.lineup.contenders():
        timing = job.timing(contender)
        if contender.kind == "backend":
            timing.estimate = estimated.eligible.get(contender.name)
            timing.status, timing.note = excuses.get(contender.name, (timing.status, timing.note))
        elif contender.kind == "peer" and not problem.spec.peers:
            timing.status, timing.note = "unsupported", "this case runs without peers"
        elif contender.kind == "peer" and problem.spec.host and contender.name != SDPA:
            timing.status, timing.note = "unsupported", "a host case compares with SDPA only"
        elif contender.kind == "peer" and problem.spec.beyond_keys and contender.name != SDPA:
            timing.status, timing.note = "unsupported", "this call compares with SDPA only"
        elif on_cpu and contender.slow_on_cpu and contender.name not in job.lineup.named:
            timing.status, timing.note = "unsupported", "on a CPU it runs only when named"
        yield contender, timing


def _enter(contender: Contender, problem: Problem, timing: Timing) -> Entry | None:
    try:
        return contender.enter(problem)
    except UnsupportedError as reason:
        timing.status, timing.note = "unsupported", str(reason)
        return None


def _excuse_missing_kernel(timing: Timing) -> Timing:
    """SDPA and xformers say only by raising that they have no kernel for a call."""
    if timing.kind == "peer" and any(words in (timing.note or "") for words in NO_KERNEL):
        timing.status, timing.note = "unsupported", "has no kernel for this call"
    return timing


def _checked_lane(entry: Entry, reference: AnyReference, timing: Timing) -> Lane:
    with entry.context():
        reference.check(entry, zero_empty_rows=timing.kind != "peer").record(timing)
        return _lane(entry, reference.problem, timing)


def _lane(entry: Entry, problem: Problem, timing: Timing) -> Lane:
    if not problem.training:
        return Lane(timing, entry.call, entry.context)
    upstream = torch.empty_like(entry.call())  # in the contender's own layout
    entry.restore(upstream).copy_(problem.grad_out)
    own = entry.inputs[:2] if problem.spec.latent else entry.inputs  # its value is no leaf
    inputs = (*own, *list(problem.leaves.values())[len(own) :])
    return Lane(timing, partial(_step, entry, inputs, upstream), entry.context)


def _step(entry: Entry, inputs: tuple[Tensor, ...], upstream: Tensor) -> None:
    torch.autograd.grad(entry.call(), inputs, upstream)


def _estimated(problem: Problem) -> Decision:
    """The decision that nothing measured has a part in."""
    configure(tune="off")
    try:
        with problem.modes():
            return problem.explain()
    finally:
        configure()
