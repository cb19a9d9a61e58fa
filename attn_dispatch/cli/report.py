"""bench's results as text."""

from collections.abc import Sequence

from attn_dispatch.bench import summary
from attn_dispatch.bench.results import Record, Result, Setup, Timing
from attn_dispatch.cli.output import columns, duration, times

MEAN_TITLES = {
    "best_peer_kernel": "best peer, kernel",
    "best_peer_wall": "best peer, wall",
    "sdpa_kernel": "SDPA, kernel",
    "sdpa_wall": "SDPA, wall",
    "untuned_wall": "tune off, wall",
    "floor_kernel": "floor, kernel",
}


def record_text(record: Record) -> str:
    return _setup_text(record) if isinstance(record, Setup) else _result_text(record)


def _setup_text(setup: Setup) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in setup.versions.items())
    rates = "".join(
        f", {d} matmul {r / 1e12:.3g} TFLOP/s" for d, r in setup.ceilings.matmul.items()
    )
    return (
        f"{setup.device}: copy {setup.ceilings.copy_bandwidth / 1e9:.0f} GB/s{rates}\n{versions}\n"
    )


def _result_text(result: Result) -> str:
    """Every contender of one case, fastest first. Those without a right result come last."""
    title = f"{result.case}, {result.mode}"
    if result.note:
        return f"{title}: {result.note}\n"
    if result.floor:
        title += f" (floor {duration(result.floor)})"
    ranked = sorted((t for t in result.timings if t.on("wall")), key=lambda t: t.wall or 0)
    header = ("", "wall", "spread", "kernel", "of floor", "peak MiB", "error")
    rows = [header, *(_timing_row(result, timing) for timing in ranked)]
    lines = [title, *([columns(rows, "<>>>>>>", indent=2)] if ranked else [])]
    lines += [
        f"  {timing.contender}: {timing.status.upper()}: {timing.note}"
        for timing in result.timings
        if timing.status in ("wrong", "failed", "skipped")
    ]
    return "\n".join(lines if len(lines) > 1 else [f"{title}: no contender can run it"]) + "\n"


def _timing_row(result: Result, timing: Timing) -> tuple[str, ...]:
    chosen = f" ({result.chosen})" if timing.kind == "attention" and result.chosen else ""
    return (
        timing.contender + chosen,
        duration(timing.wall),
        "" if timing.spread is None else f"{timing.spread:.1%}",
        duration(timing.kernel),
        times(timing.kernel / result.floor if timing.kernel and result.floor else None),
        "" if timing.peak_bytes is None else f"{timing.peak_bytes / 2**20:.0f}",
        "" if timing.error is None else f"{timing.error:.1e}",
    )


def summary_text(results: Sequence[Result]) -> str:
    parts = (_standings(results), _means(results), _findings(results))
    return "\n\n".join(part for part in parts if part)


def _standings(results: Sequence[Result]) -> str:
    rows = [_standing(result) for result in results if result.best("attention", "wall")]
    header = ["case", "mode", "runs", "wall", "kernel", "of floor", "SDPA, wall"]
    header += ["best peer, wall", "", "best peer, kernel", ""]
    title = "attention() in each case, and how many times as fast it is as the others"
    return f"{title}\n{columns([header, *rows], '<<<>>>>><><', indent=2)}" if rows else ""


def _standing(result: Result) -> tuple[str, ...]:
    ours = result.best("attention", "wall")
    assert ours is not None
    nearness = summary.speedup(result, summary.floor, "kernel")
    cells = [
        *(result.case, result.mode, result.chosen or ""),
        *(duration(ours.wall), duration(ours.kernel), times(nearness and 1 / nearness)),
        times(summary.speedup(result, summary.default_sdpa, "wall")),
    ]
    for clock in ("wall", "kernel"):
        peer = result.best("peer", clock)
        cells.append(times(summary.speedup(result, summary.best_peer, clock)))
        cells.append(peer.contender if peer else "")
    return tuple(cells)


def _means(results: Sequence[Result]) -> str:
    rows = [("group", "mode", "cases", *MEAN_TITLES.values())]
    for group in summary.group_means(results):
        cells = (_mean_cell(group.means[name], group.cases) for name in MEAN_TITLES)
        rows.append((group.group, group.mode, str(group.cases), *cells))
    title = "Geometric means of their time over attention()'s (in brackets: on fewer cases)"
    return f"{title}\n{columns(rows, '<<>>>>>>>', indent=2)}" if len(rows) > 1 else ""


def _mean_cell(mean: summary.Mean | None, cases: int) -> str:
    if mean is None:
        return ""
    return times(mean.ratio) + (f" ({mean.cases})" if mean.cases < cases else "")


def _findings(results: Sequence[Result]) -> str:
    lines = []
    for result in results:
        if (overhead := summary.host_overhead(result)) is not None:
            lines.append(f"{result.case}: attention() adds {overhead:.0%} to SDPA's host time")
    rivals = {
        "the best backend": summary.best_backend,
        "SDPA": summary.default_sdpa,
        "the best peer": summary.best_peer,
    }
    for name, rival in rivals.items():
        if behind := [f"{r.case} {r.mode}" for r in results if summary.is_behind(r, rival)]:
            lines.append(f"Over 5% and 10 us behind {name}: {', '.join(behind)}")
    if faults := [f"{result.case} {result.mode}" for result in results if result.at_fault]:
        lines.append(f"WRONG OR FAILED: {', '.join(faults)}")
    return "\n".join(lines)
