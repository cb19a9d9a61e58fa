"""Time the portable kernels on this card against PyTorch's flash backend.

    python -m tools.bench_portable                     # the dense cases
    python -m tools.bench_portable llama-8k 'causal-*'

On Hopper they otherwise run only if Gluon fails. Checks and timing are those of `bench`.
"""

import argparse
from collections.abc import Iterator, Sequence
from unittest import mock

import torch

from attn_dispatch.backends._tiled.host import tiles
from attn_dispatch.backends.triton_fused.plan import plan_for
from attn_dispatch.bench import workloads
from attn_dispatch.bench.calls import BenchJob, time_call
from attn_dispatch.bench.contenders import choose_lineup
from attn_dispatch.bench.results import Ceilings
from attn_dispatch.bench.session import describe_setup
from attn_dispatch.bench.timing import Track
from attn_dispatch.bench.workloads import CallSpec, Case, UsageError

CONTENDERS = ("triton_fused", "sdpa_flash")


def compare(track: Track, case: Case, ceilings: Ceilings, seconds: float) -> Iterator[str]:
    """A line for each of the case's modes."""
    for mode in (mode for mode in case.spec.modes if mode != workloads.FIRST_CALL):
        plan_for.cache_clear()
        with mock.patch.object(tiles, "choose", tiles.portable):
            job = BenchJob(case, mode, choose_lineup(CONTENDERS, ()), seconds)
            result = time_call(track, job, ceilings)
        plan_for.cache_clear()
        ours, flash = (result.seconds(name, "wall") for name in CONTENDERS)
        if ours and flash:
            verdict = f"{ours * 1e3:.3f} ms, {flash / ours:.2f} times flash's speed"
        else:
            faults = (f"{x.contender}: {x.note}" for x in result.timings if x.status != "ok")
            verdict = result.note or "; ".join(faults)
        yield f"{case.name} {mode}: {verdict}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="names of cases, or patterns")
    parser.add_argument("--seconds", type=float, default=0.25, help="of timing, for each line")
    options = parser.parse_args(argv)
    try:
        groups = () if options.cases else ("dense",)
        cases = workloads.select_cases(workloads.load(), options.cases, groups)
    except UsageError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("timing the kernels needs an NVIDIA GPU")
    track = Track(torch.device("cuda"))
    calls = [case for case in cases if isinstance(case.spec, CallSpec)]
    ceilings = describe_setup(track, sorted({case.spec.dtype for case in calls})).ceilings
    for case in calls:
        for line in compare(track, case, ceilings, options.seconds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
