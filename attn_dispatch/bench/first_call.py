"""The first call of a function that nothing has compiled yet, in a process that has run others."""

import os
import time

import torch
from torch import Tensor

from attn_dispatch.bench.calls import BenchJob, reference_of, starters
from attn_dispatch.bench.contenders import FLEX, FLEX_FLASH, Contender
from attn_dispatch.bench.floor import count_work, too_large
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.problem import Problem, UnsupportedError
from attn_dispatch.bench.results import ATTENTION, Ceilings, Result
from attn_dispatch.bench.timing import CACHE_VARIABLES, Track
from attn_dispatch.bench.workloads import CallSpec, Shape
from attn_dispatch.dispatch.measure import synchronize
from attn_dispatch.settings.config import configure

WARM_UP_SHAPE = Shape(1, 2, 2, 512, 512, 64)

_warm: set[str] = set()


def time_first_call(track: Track, job: BenchJob, ceilings: Ceilings, caches: str) -> Result:
    """The process must have started for this mode, with the folder `caches` empty."""
    spec = job.case.spec
    assert isinstance(spec, CallSpec)
    pattern = Pattern(spec, track.device)
    if note := too_large(count_work(pattern, False).seconds(ceilings, spec.dtype)):
        return Result.of(job.case, job.mode, note=note)
    os.environ.update(dict.fromkeys(CACHE_VARIABLES, caches))
    configure()
    problem = Problem(pattern, training=False)
    reference, result = reference_of(problem), Result.of(job.case, job.mode)
    for contender, timing in starters(job, problem):
        if contender.name not in (ATTENTION, FLEX, FLEX_FLASH):
            continue
        result.timings.append(timing)
        if timing.status != "ok":
            continue
        with track.turn(timing):
            try:
                _warm_up(contender, spec.dtype, track.device)
                start = time.perf_counter()
                entry = contender.enter(problem)  # which builds a block mask
                entry.call()
            except UnsupportedError as reason:
                timing.status, timing.note = "unsupported", str(reason)
                continue
            synchronize(track.device)
            timing.wall = time.perf_counter() - start
            reference.check(entry, zero_empty_rows=timing.kind != "peer").record(timing)
    return result


def _warm_up(contender: Contender, dtype: str, device: torch.device) -> None:
    """Load its compiler, with a function that no case has."""
    if contender.name not in _warm:
        pattern = Pattern(CallSpec(shape=WARM_UP_SHAPE, dtype=dtype, mod="causal"), device)
        pattern.mask_mod = _every_other_key
        contender.enter(Problem(pattern, training=False)).call()
        _warm.add(contender.name)
    synchronize(device)


def _every_other_key(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (i + j) % 2 == 0
