"""`attn-dispatch bench`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from attn_dispatch.bench import drawn, figures, results, summary, workloads
from attn_dispatch.bench.contenders import choose_lineup
from attn_dispatch.bench.results import Record, Result, Setup
from attn_dispatch.bench.session import BenchPlan, Session
from attn_dispatch.bench.workloads import UsageError
from attn_dispatch.cli import conclusions, options, report
from attn_dispatch.cli.options import words
from attn_dispatch.cli.output import progress, say, say_json
from attn_dispatch.contract.machine import installed

ALL_MODES = (*workloads.CALL_MODES, workloads.FIRST_CALL, *workloads.MODEL_MODES)
MAX_DEFAULT_JOBS = 12


def bench(
    file: options.Workloads = None,
    case: options.Cases = None,
    group: options.Groups = None,
    random: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=drawn.MAX_DRAWN,
            help="Add N shapes drawn at random, as a group.",
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="For --random. Default: 0.")] = None,
    mode: Annotated[
        list[str] | None,
        typer.Option("--mode", "-m", metavar="NAMES", help=f"Of {', '.join(ALL_MODES)}."),
    ] = None,
    contender: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="Who runs: names, patterns, `twins`, `backends` or `peers`. Default: all.",
        ),
    ] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Who does not, likewise.")
    ] = None,
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Fill the compilers' caches, and time nothing.")
    ] = False,
    skip_compile: Annotated[
        bool, typer.Option("--skip-compile", help="Time at once, in a single worker.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Workers that compile side by side.")
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="Time to spend on the wall times of a case in one mode.")
    ] = BenchPlan.seconds,
    timeout: Annotated[
        float,
        typer.Option(min=1, max=86400, help="Seconds until a silent contender counts as hung."),
    ] = BenchPlan.patience,
    out: Annotated[
        Path | None, typer.Option(help="Append each result to this file, as a line of JSON.")
    ] = None,
    saved: Annotated[
        list[Path] | None,
        typer.Option(
            "--from", metavar="FILE", exists=True, dir_okay=False, help="Report on files of --out."
        ),
    ] = None,
    no_optional: Annotated[
        bool,
        typer.Option(
            "--no-optional", help="With --from: report as if no optional package were installed."
        ),
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(file_okay=False, help="Draw pictures into this folder.")
    ] = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Check and time attention(), each eligible backend and the installed peers.

    The exit status is 1 if attention() or a backend failed or was wrong.

    \b
    Example:
      attn-dispatch bench --group decode --contender attention,sdpa,flex --out decode.jsonl
    """
    if compile_only + skip_compile + bool(saved) > 1:
        raise UsageError("--compile-only, --skip-compile and --from exclude one another")
    if no_optional and not saved:
        raise UsageError("--no-optional goes with --from")
    if seed is not None and not random:
        raise UsageError("--seed goes with --random")
    if random and saved:
        raise UsageError(f"--random does not go with --from: select them by --group {drawn.GROUP}")
    if plot and not installed("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib")
    modes = workloads.matching("mode", words(mode) or ["*"], ALL_MODES)
    lineup = choose_lineup(words(contender), words(without))
    if saved:
        kept = lineup.names if contender or without else None
        source = results.read(saved)
        if no_optional:
            source = [r.without_optional() if isinstance(r, Result) else r for r in source]
        source = results.select(source, words(case), words(group), modes, kept)
        records = _report(iter(source), out, json)
    else:
        where = options.resolve_device(device)
        extra = drawn.drawn_cases(random or 0, seed or 0, small=where.type == "cpu")
        cases = workloads.select_cases([*workloads.load(file), *extra], words(case), words(group))
        if not any(chosen in extra for chosen in cases):
            cases += extra
        plan = BenchPlan(cases, modes, lineup, where, seconds, timeout)
        if not plan.results:
            raise UsageError(f"none of these cases has the mode {' or '.join(modes)}")
        skip_compile = skip_compile or (plan.device.type == "cpu" and not compile_only)
        workers = 1 if skip_compile else jobs or min(os.cpu_count() or 1, MAX_DEFAULT_JOBS)
        if compile_only:
            _compile_only(plan, workers, json)
            return
        records = _report(_run(plan, workers, skip_compile), out, json)
    _conclude(records, plot, json)


def _compile(session: Session) -> Iterator[tuple[str, list[str]]]:
    with progress("compiling", len(session.plan.calls)) as advance:
        for case, causes in session.compile():
            yield case.name, causes
            advance(case.name)


def _compile_only(plan: BenchPlan, workers: int, json: bool) -> None:
    with Session(plan, workers) as session:
        if json:
            say_json({"failures": dict(_compile(session))})
            return
        for name, causes in _compile(session):
            say("\n  ".join([f"{name}: {'some failed' if causes else 'compiled'}", *causes]))


def _run(plan: BenchPlan, workers: int, skip_compile: bool) -> Iterator[Record]:
    with Session(plan, workers) as session:
        if not skip_compile:
            list(_compile(session))  # whoever failed fails again below, and is reported there
        with progress("timing", plan.results) as advance:
            for record in session.time():
                yield record
                if isinstance(record, Result):
                    advance(f"{record.case}, {record.mode}")


def _report(source: Iterator[Record], out: Path | None, json: bool) -> list[Record]:
    """Save and print each record as it comes."""
    records = []
    with ExitStack() as stack:
        try:
            file = stack.enter_context(out.open("a", encoding="utf-8")) if out else None
        except OSError as error:
            raise UsageError(f"--out: {error}") from None
        for record in source:
            records.append(record)
            if file:
                print(record.model_dump_json(), file=file, flush=True)
            if not json:
                say(report.record_text(record))
    return records


def _conclude(records: Sequence[Record], plot: Path | None, json: bool) -> None:
    setups = [record for record in records if isinstance(record, Setup)]
    timed = [record for record in records if isinstance(record, Result)]
    if json:
        document = {"setups": setups, "results": timed, "means": summary.group_means(timed)}
        document |= {"rates": figures.rates(timed), "duels": figures.duels(timed)}
        document |= {"growths": summary.growths(timed), "estimates": summary.estimate_fits(timed)}
        say_json(document)
    else:
        say(conclusions.summary_text(timed))
    if plot:
        from attn_dispatch.bench.plot import draw

        pictures = draw(timed, ", ".join(dict.fromkeys(setup.device for setup in setups)), plot)
        typer.echo(f"Drew {', '.join(map(str, pictures)) or 'nothing: too few results'}", err=True)
    if any(result.at_fault for result in timed):
        raise typer.Exit(1)
