"""`attn-dispatch demo`."""

import textwrap
from typing import Any

import torch
import typer

from attn_dispatch import Decision
from attn_dispatch.bench.calls import BenchJob, time_call
from attn_dispatch.bench.contenders import Lineup
from attn_dispatch.bench.floor import measure_ceilings
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.problem import Problem
from attn_dispatch.bench.results import ATTENTION, SDPA, Result, Timing
from attn_dispatch.bench.timing import Track
from attn_dispatch.bench.workloads import CallSpec, Case
from attn_dispatch.cli import options
from attn_dispatch.cli.output import duration, progress, say, say_json
from attn_dispatch.contract.machine import machine_of

SECONDS_A_CALL = 0.1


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
    if not json:
        say(f"attention() on {machine}, torch {torch.__version__}\n")
    shown = []
    with progress("running", len(calls)) as advance:
        for title, spec in calls.items():
            job = BenchJob(
                Case(title, "demo", spec), "forward", Lineup((ATTENTION, SDPA)), SECONDS_A_CALL
            )
            result = time_call(track, job, ceilings)
            decision = Problem(Pattern(spec, track.device), training=False).explain()
            shown.append((result, decision))
            if not json:
                say(_text(result, decision))
            advance(title)
    if json:
        entries = [{**r.model_dump(), "decision": decision.to_dict()} for r, decision in shown]
        say_json({"device": machine, "calls": entries})
    if any(result.at_fault for result, _ in shown):
        raise typer.Exit(1)


def _text(result: Result, decision: Decision) -> str:
    labels = {ATTENTION: "attention()", SDPA: "SDPA"}
    lines = [str(decision), *(f"{labels[t.contender]:<12} {_outcome(t)}" for t in result.timings)]
    ours, theirs = (result.seconds(name, "wall") for name in labels)
    if ours and theirs:
        lines.append(f"attention() is {theirs / ours:.2f} times as fast.")
    body = "\n".join([*lines, *filter(None, [result.note])])
    return f"{result.case}\n{textwrap.indent(body, '  ')}\n"


def _outcome(timing: Timing) -> str:
    if timing.status != "ok":
        return f"{timing.status}: {timing.note}"
    return f"{duration(timing.wall)}, relative error {timing.error:.1e} against float64"
