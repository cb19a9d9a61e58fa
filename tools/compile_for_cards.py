"""Compile the Triton kernels of the benchmark's cases for cards that need not be here.

    python -m tools.compile_for_cards                            # every case, for six cards
    python -m tools.compile_for_cards llama-8k 'block*' --cards sm86 b200

Each distinct kernel is compiled once for a card, and cards are compiled side by side. The exit
status is 1 if a kernel does not compile or does not fit. Spilled registers are only reported.
"""

import argparse
import functools
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from attn_dispatch.backends._tiled.arguments import Variant
from attn_dispatch.bench import workloads
from attn_dispatch.bench.workloads import CallSpec, UsageError
from attn_dispatch.cli.output import columns, say
from attn_dispatch.contract.machine import Machine, imagined, installed
from attn_dispatch.errors import ConfigError
from tools import offline
from tools.imagined_card import call_of, launches_on, triton_backends
from tools.offline import Footprint, Launch

CARDS = ("sm75", "sm80", "sm86", "sm89", "sm100", "sm120")


class Kernel(NamedTuple):
    backend: str  # the first to launch it
    name: str
    tile: str  # rows by columns, for the tiled kernels
    warps: int
    stages: int
    used: Footprint
    cases: list[str]


def kernels_of(
    machine: Machine, cases: dict[str, CallSpec], backends: Sequence[str]
) -> list[Kernel]:
    """Compile the distinct kernels of each of these backends that could serve a case."""
    found: dict[Hashable, Kernel] = {}
    for case, spec in cases.items():
        for backend, launch in _launches(machine, spec, backends):
            if launch.identity not in found:
                found[launch.identity] = _compiled(machine, backend, launch)
            if case not in (users := found[launch.identity].cases):
                users.append(case)
    return sorted(found.values(), key=lambda kernel: (kernel.backend, kernel.name))


def _compiled(machine: Machine, backend: str, launch: Launch) -> Kernel:
    variant, used = launch.variant, offline.footprint(machine, launch)
    tile = f"{variant.own}x{variant.step}" if isinstance(variant, Variant) else ""
    return Kernel(backend, launch.kernel.__name__, tile, variant.warps, variant.stages, used, [])


def _launches(
    machine: Machine, spec: CallSpec, backends: Sequence[str]
) -> Iterator[tuple[str, Launch]]:
    if (machine.sm or 0) < 80 and spec.dtype == "bfloat16":  # which such a card lacks
        spec = spec.model_copy(update={"dtype": "float16"})
    for mode in spec.modes:
        call, inputs = call_of(spec, training=mode == "backward")
        for name, backend in triton_backends().items():
            if name in backends and backend.serves(call, machine):
                yield from ((name, x) for x in launches_on(machine, backend, call, inputs))


def table_of(kernels: Sequence[Kernel]) -> str:
    rows = [
        ["backend", "kernel", "tile", "warps", "stages", "shared", "registers", "spilled", "cases"]
    ]
    for *described, used, cases in kernels:
        users = cases[0] + f" and {len(cases) - 1} more" * (len(cases) > 1)
        note = f"{users}: FAILED, {used.fault}" if used.fault else users
        numbers = used.shared_memory, used.registers, used.spilled
        rows.append([*map(str, (*described, *numbers)), note])
    return columns(rows, "<<>>>>>><", indent=2)


def summary(by_card: dict[Machine, list[Kernel]]) -> str:
    rows = [["card", "backend", "kernels", "failed", "most shared", "spilling", "most spilled"]]
    for machine, kernels in by_card.items():
        for backend in dict.fromkeys(kernel.backend for kernel in kernels):
            used = [kernel.used for kernel in kernels if kernel.backend == backend]
            numbers = (
                len(used),
                sum(bool(x.fault) for x in used),
                f"{max(x.shared_memory for x in used)} of {machine.shared_memory}",
                sum(x.spilled > 0 for x in used),
                max(x.spilled for x in used),
            )
            rows.append([machine.name, backend, *map(str, numbers)])
    return columns(rows, "<<>>>>>")


def _parser() -> argparse.ArgumentParser:
    parser, names = offline.parser_with_compilers(__doc__), list(triton_backends())
    parser.add_argument("cases", nargs="*", help="names, or patterns such as 'block*'; else all")
    parser.add_argument("--cards", nargs="+", default=CARDS, help="such as sm86, 8.6 or 'rtx 3090'")
    parser.add_argument("--backends", nargs="+", choices=names, default=names)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        chosen = workloads.select_cases(workloads.load(options.workloads), options.cases, ())
        machines = list(dict.fromkeys(map(imagined, options.cards)))
    except (UsageError, ConfigError) as error:
        parser.error(str(error))
    cases = {case.name: case.spec for case in chosen if isinstance(case.spec, CallSpec)}
    compile_for = functools.partial(kernels_of, cases=cases, backends=options.backends)
    say(f"Triton {installed('triton')}. Memory is in bytes; registers and spills are a thread's.")
    by_card = {}
    with offline.compilers(options.jobs) as pool:
        for machine, kernels in zip(machines, pool.map(compile_for, machines), strict=True):
            by_card[machine] = kernels
            say(f"\n{machine.name}, with {machine.shared_memory} of shared memory")
            say(table_of(kernels))
            if idle := [x.name for x in chosen if not any(x.name in k.cases for k in kernels)]:
                say(f"  nothing to compile for {', '.join(idle)}")
    if not any(by_card.values()):
        parser.error("none of these backends serves any of these cases on these cards")
    say(f"\n{summary(by_card)}")
    return int(any(kernel.used.fault for kernels in by_card.values() for kernel in kernels))


if __name__ == "__main__":
    sys.exit(main())
