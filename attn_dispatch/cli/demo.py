"""`attn-dispatch demo`."""

import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import torch
import typer

from attn_dispatch import Decision, Feature
from attn_dispatch.bench.calls import BenchJob, time_call
from attn_dispatch.bench.contenders import Lineup
from attn_dispatch.bench.floor import measure_ceilings
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.problem import Problem
from attn_dispatch.bench.results import ATTENTION, SDPA, Result
from attn_dispatch.bench.timing import Track
from attn_dispatch.bench.workloads import CallSpec, Case
from attn_dispatch.cli import options
from attn_dispatch.cli.backends import MACHINE_CODES
from attn_dispatch.cli.output import columns, duration, say, say_json, times
from attn_dispatch.contract.machine import machine_of

SECONDS_A_CALL = 0.1
WIDTH = 100


def _calls(device: torch.device) -> dict[str, CallSpec]:
    on_cpu = device.type == "cpu"
    heads, length, dtype = (4, 1024, "float32") if on_cpu else (16, 4096, "float16")
    square = (1, heads, heads, length, length, 64)
    keys: dict[str, dict[str, Any]] = {
        "Causal attention": {"shape": square, "causal": True},
        "A sliding window": {"shape": square, "causal": True, "window": (length // 16 - 1, 0)},
        "Decoding a padded batch": {
            "shape": (8, heads, heads // 4, 1, 2 * length, 128),
            "mask": "key_padding",
        },
        "Block-sparse attention": {"shape": square, "block": 64, "density": 0.05},
        "Causal linear attention": {"shape": square, "linear": True},
    }
    return {title: CallSpec.model_validate({**k, "dtype": dtype}) for title, k in keys.items()}


def demo(device: options.Device = None, json: options.Json = False) -> None:
    """Run a few calls, each with its choice, the rejections, its error, and its time beside SDPA's.

    \b
    Example:
      attn-dispatch demo --device cpu
    """
    track = Track(options.resolve_device(device))
    calls = _calls(track.device)
    ceilings = measure_ceilings(track.device, {spec.dtype for spec in calls.values()})
    machine = machine_of(track.device).name
    print("Checking and timing five calls. A GPU compiles its kernels first.", file=sys.stderr)
    shown = []
    for title, spec in calls.items():
        lineup = Lineup((ATTENTION, SDPA))
        job = BenchJob(Case(title, "demo", spec), "forward", lineup, SECONDS_A_CALL)
        result = time_call(track, job, ceilings)
        shown.append((result, Problem(Pattern(spec, track.device), training=False).explain()))
    if json:
        entries = [{**r.model_dump(), "decision": decision.to_dict()} for r, decision in shown]
        say_json({"device": machine, "calls": entries})
    else:
        say(f"attention() on {machine}, torch {torch.__version__}\n")
        say("\n".join(_screen(shown)))
    if any(result.at_fault for result, _ in shown):
        raise typer.Exit(1)


def _screen(shown: list[tuple[Result, Decision]]) -> Iterator[str]:
    head = ("", "chose", "time", "SDPA", "speed-up", "error")
    head_line, *lines = columns([head, *(_row(*pair) for pair in shown)], "<<>>>>").splitlines()
    absent = _absent(shown[0][1])
    absent_names = {name for names in absent.values() for name in names}
    yield head_line
    for line, (result, decision) in zip(lines, shown, strict=True):
        yield line
        # What a backend can do matters only if this machine has it, and it is for such calls.
        left_out = absent_names.union(_for_other_kinds(decision))
        faults = (f"{t.contender} {t.status}: {t.note}" for t in result.timings if t.status != "ok")
        notes = [_grouped(decision.passed_over(), left_out), result.note]
        for note in filter(None, [*notes, *(faults if result.at_fault else ())]):
            yield textwrap.fill(note, WIDTH, initial_indent="    ", subsequent_indent="    ")
    yield ""
    if absent:
        yield textwrap.fill(f"Not on this machine: {_grouped(absent, set())}.", WIDTH)
    yield "The other backends serve other kinds of attention: `attn-dispatch explain` has them all."
    yield "Errors are relative, against float64."


def _absent(decision: Decision) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, reasons in decision.rejected.items():
        if lacking := [reason for reason in reasons if reason.code in MACHINE_CODES]:
            groups.setdefault(f"needs {lacking[0].need}", []).append(name)
    return groups


def _for_other_kinds(decision: Decision) -> list[str]:
    marks = {f"a {decision.call.kind} call", Feature.LINEAR}
    return [name for name, why in decision.rejected.items() if marks & {x.got for x in why}]


def _row(result: Result, decision: Decision) -> tuple[str, ...]:
    ours, theirs = (result.seconds(name, "wall") for name in (ATTENTION, SDPA))
    error = next((t.error for t in result.timings if t.contender == ATTENTION), None)
    return (
        result.case,
        decision.chosen or "nothing",
        duration(ours),
        duration(theirs) or "cannot",
        times(theirs / ours if ours and theirs else None),
        "" if error is None else f"{error:.0e}",
    )


def _grouped(groups: dict[str, list[str]], left_out: set[str]) -> str:
    kept = {why: [n for n in names if n not in left_out] for why, names in groups.items()}
    return "; ".join(f"{', '.join(names)} ({why})" for why, names in kept.items() if names)
