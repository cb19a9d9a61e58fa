"""Find the fastest tiles of the tiled Triton kernels on this card.

    python -m tools.sweep_tiles llama-8k gpt2-1k --kernel forward --stages 2 3

For each case, one kernel's tile varies at a time. Candidates are compiled side by side, checked
against the usual tiles, and timed in turns. The best make a row for a table of tiles.
"""

import argparse
import copy
import functools
import io
import itertools
import math
import pickle
import pkgutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor

from attn_dispatch.backends._runtime.replay import Recordings
from attn_dispatch.backends._tiled.arguments import GROUP_ROWS
from attn_dispatch.backends._tiled.functions import generate
from attn_dispatch.backends._tiled.host import tiles
from attn_dispatch.backends._tiled.host.passes import TiledPlan
from attn_dispatch.backends._tiled.host.tiles import Tile, Tiles
from attn_dispatch.bench import workloads
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.problem import Problem
from attn_dispatch.bench.reference import Reference, relative_errors
from attn_dispatch.bench.results import Timing
from attn_dispatch.bench.timing import Lane, Track, running
from attn_dispatch.bench.workloads import CallSpec, UsageError
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.machine import Machine
from attn_dispatch.errors import NoBackendError
from tools import offline

SIDES = (16, 32, 64, 128)


class Space(NamedTuple):
    """The values to try for each field of a `Tile`. Its other fields stay as they are."""

    own: Sequence[int] = SIDES[1:]
    step: Sequence[int] = SIDES[1:]
    warps: Sequence[int] = (4, 8)
    stages: Sequence[int] = (2, 3)

    def around(self, usual: Tile, largest: int | None) -> list[Tile]:
        """The usual tile, then the others of its kind that have no side over `largest`."""
        found = [usual]
        for own, step, warps, stages in itertools.product(*self):
            tile = usual._replace(own=own, step=step, warps=warps, stages=stages)
            if largest and max(own, step) > largest:
                continue
            if not usual.hopper:
                found.append(tile)
            elif own % GROUP_ROWS == 0 and stages > 1:
                for residents in (2, 3) if own == GROUP_ROWS else (1,):
                    shared_out = tiles._groups(own, step, stages, residents)
                    found.append(tile._replace(warps=4, registers=shared_out.registers))
        return list(dict.fromkeys(found))


@dataclass
class Subject:
    """One call, as the tiled kernels receive it."""

    plan: TiledPlan
    inputs: Inputs

    @functools.cached_property
    def _saved(self) -> tuple[Outputs, Outputs]:
        outputs = self.plan.forward(self.inputs)
        return outputs, Outputs(torch.randn_like(outputs.output))

    def runner(self, kernel: str, tile: Tile) -> functools.partial[Any]:
        """The pass that holds this kernel, with this tile."""
        plan = copy.copy(self.plan)
        plan._tiles, plan._recordings = plan._tiles._replace(**{kernel: tile}), Recordings()
        if kernel == "forward":
            return functools.partial(plan.forward, self.inputs)
        return functools.partial(plan.backward, self.inputs, *self._saved)

    def launches(self, kernel: str, tile: Tile) -> bytes:
        """What `runner` would launch, for another process to compile."""
        file = io.BytesIO()
        _TypesOnly(file).dump(offline.launches_of(self.runner(kernel, tile)))
        return file.getvalue()


class _TypesOnly(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return functools.partial(torch.empty, dtype=value.dtype), (0,)
        if isinstance(value, triton.JITFunction) and value.__name__.startswith("generated"):
            return generate.jitted, (value.src.replace(value.__name__, "NAME"),)
        if isinstance(value, triton.JITFunction):
            return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__name__}",)
        return NotImplemented


def compile_launches(machine: Machine, launches: bytes) -> str | None:
    """Fill Triton's cache on disk. Returns why these kernels cannot run, if they cannot."""
    faults = (offline.footprint(machine, each).fault for each in pickle.loads(launches))
    return next(filter(None, faults), None)


def race(subject: Subject, kernel: str, candidates: list[Tile], seconds: float) -> list[Timing]:
    """Time the candidates whose results agree with those of the first."""
    track, lanes = Track(subject.inputs.query.device), []
    expected = [x.float() for x in _results(kernel, subject.runner(kernel, candidates[0])())]
    precision = torch.float16 if subject.plan.call.allow_tf32 else torch.float32
    limit = 2 * max(torch.finfo(subject.plan.call.dtype).eps, torch.finfo(precision).eps, 2**-17)
    for tile in candidates:
        lanes.append(
            lane := Lane(
                Timing(contender=source(tile), kind="backend"), subject.runner(kernel, tile)
            )
        )
        with track.turn(lane.timing):
            errors = relative_errors(_results(kernel, lane.step()), expected)
            if not all(error <= limit for error in errors):
                lane.timing.status, lane.timing.note = "wrong", f"wrong: errors of {errors}"
    track.race(running(lanes), seconds)
    return [lane.timing for lane in lanes]


def _results(kernel: str, found: Any) -> list[Tensor]:
    """Copies. The originals become NaN, lest the next candidate be given them ready written."""
    tensors = found[:1] if kernel == "forward" else found[:3]
    copies = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(math.nan)
    return copies


def sweep(
    subject: Subject, kernels: Sequence[str], space: Space, pool: Executor, seconds: float
) -> Iterator[str]:
    """The lines of one case's report. Both backward kernels are timed as the whole pass."""
    plan, best = subject.plan, subject.plan._tiles._asdict()
    compiling = {
        kernel: {
            tile: pool.submit(compile_launches, plan._machine, subject.launches(kernel, tile))
            for tile in space.around(best[kernel], plan.largest_side)
        }
        for kernel in kernels
    }
    faults = {
        kernel: {tile: job.result() for tile, job in jobs.items()}
        for kernel, jobs in compiling.items()
    }
    for kernel, by_tile in faults.items():
        candidates = [tile for tile, fault in by_tile.items() if fault is None]
        timings = dict(zip(candidates, race(subject, kernel, candidates, seconds), strict=True))
        times = {tile: t.wall for tile, t in timings.items() if t.status == "ok" and t.wall}
        yield f"  {kernel}"
        for tile in sorted(times, key=times.__getitem__):
            mark = "  (in use)" if tile == best[kernel] else ""
            yield f"    {times[tile] * 1e6:9.1f} us  {source(tile)}{mark}"
        for tile, fault in by_tile.items():
            if tile not in times:
                yield f"    {'-':>12}  {source(tile)}  {fault or timings[tile].note}"
        best[kernel] = min(times, key=times.__getitem__, default=best[kernel])
    width = tiles.width_of(max(plan.call.head_dim, plan.call.value_dim))
    yield f"  {width}: Tiles({', '.join(map(source, best.values()))}),"


def source(tile: Tile) -> str:
    """A tile as a table would write it."""
    defaults = Tile._field_defaults
    named = [f"{k}={v}" for k, v in tile._asdict().items() if k in defaults and v != defaults[k]]
    return f"Tile({', '.join([*map(str, tile[:4]), *named])})"


def subject_of(spec: CallSpec, training: bool) -> Subject:
    """Run a case through attention(), hold it to the formula, and keep what the kernels got."""
    problem = Problem(Pattern(spec, torch.device("cuda")), training)
    entry = problem.dispatched(backend="triton_sparse" if spec.block else "triton_fused")
    with mock.patch.object(
        TiledPlan, "forward", autospec=True, side_effect=TiledPlan.forward
    ) as spy:
        verdict = Reference(problem).check(entry, zero_empty_rows=True)
    if not verdict.error <= verdict.limit:
        raise RuntimeError(f"the tiles in use are wrong: {verdict}")
    return Subject(*spy.call_args.args)


def _parser() -> argparse.ArgumentParser:
    parser = offline.parser_with_compilers(__doc__)
    parser.add_argument("cases", nargs="+", help="names of cases, or patterns such as 'block*'")
    parser.add_argument("--kernel", nargs="+", choices=Tiles._fields, default=Tiles._fields)
    allowed = Space((*SIDES, 192, 256), SIDES, (1, 2, 4, 8), range(1, 7))
    for name, choices, default in zip(Space._fields, allowed, Space(), strict=True):
        parser.add_argument(f"--{name}", nargs="+", type=int, choices=choices, default=default)
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing, for each kernel")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        cases = workloads.select_cases(workloads.load(options.workloads), options.cases, ())
    except UsageError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("timing tiles needs an NVIDIA GPU")
    space = Space(*(getattr(options, name) for name in Space._fields))
    with offline.compilers(options.jobs) as pool:
        for case in cases:
            print(case.name, flush=True)
            if not isinstance(spec := case.spec, CallSpec):
                print("  is a whole model, and has no tiles")
                continue
            kernels = [kernel for kernel in options.kernel if spec.train or kernel == "forward"]
            try:
                subject = subject_of(spec, training=any(x != "forward" for x in kernels))
            except NoBackendError as error:
                print(f"  does not run in the tiled kernels: {error}")
                continue
            for line in sweep(subject, kernels, space, pool, options.seconds):
                print(line, flush=True)


if __name__ == "__main__":
    main()
