"""`attn-dispatch tune`."""

from typing import Any

import typer

import attn_dispatch as ad
from attn_dispatch.bench import workloads
from attn_dispatch.bench.floor import count_work, measure_ceilings, too_large
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.recorded import problem_of
from attn_dispatch.bench.results import Ceilings
from attn_dispatch.bench.timing import describe
from attn_dispatch.bench.workloads import CallSpec
from attn_dispatch.cli import options
from attn_dispatch.cli.options import words
from attn_dispatch.cli.output import duration, progress, say, say_json


def tune(
    file: options.Workloads = None,
    case: options.Cases = None,
    group: options.Groups = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Compile and measure the calls of a workloads file now, so that later programs need not.

    The exit status is 1 if a call failed.

    \b
    Example:
      attn-dispatch tune my-model.toml
    """
    cases = workloads.select_cases(workloads.load(file), words(case), words(group))
    specs = {case.name: case.spec for case in cases if isinstance(case.spec, CallSpec)}
    if not specs:
        raise workloads.UsageError("nothing to tune: model cases are for bench only")
    where = options.resolve_device(device)
    ad.configure(tune="auto")
    ceilings = measure_ceilings(where, {spec.dtype for spec in specs.values()})
    calls = [(name, mode) for name, spec in specs.items() for mode in spec.modes]
    rows = []
    with progress("tuning", len(calls)) as advance:
        for name, mode in calls:
            outcome = _tune(Pattern(specs[name], where), mode == "backward", ceilings)
            rows.append({"case": name, "mode": mode, **outcome})
            if not json:
                say(f"{name}, {mode}: {_text(outcome)}")
            advance(f"{name}, {mode}")
    if json:
        say_json({"calls": rows})
    if any("failed" in row for row in rows):
        raise typer.Exit(1)


def _tune(pattern: Pattern, training: bool, ceilings: Ceilings) -> dict[str, Any]:
    if reason := too_large(count_work(pattern, training).seconds(ceilings, pattern.spec.dtype)):
        return {"skipped": reason}
    try:
        entry = problem_of(pattern, training).dispatched()
        with entry.context(), ad.record() as decisions:
            out = entry.call()
            if training:  # a backend that had no rival to be measured against compiles here
                out.backward(out.detach())
    except (RuntimeError, MemoryError, workloads.UsageError) as error:
        return {"failed": describe(error)}
    return {"decision": decisions[-1].to_dict()}


def _text(outcome: dict[str, Any]) -> str:
    if "decision" not in outcome:
        return ", ".join(f"{status}: {cause}" for status, cause in outcome.items())
    decision = outcome["decision"]
    seconds = decision["eligible"][decision["chosen"]]
    return f"{decision['chosen']}, {duration(seconds)} ({decision['because']})"
