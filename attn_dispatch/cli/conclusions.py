"""The tables and findings that end bench's report."""

from collections.abc import Iterator, Sequence

from attn_dispatch.bench import figures, summary
from attn_dispatch.bench.results import ATTENTION, CLOCKS, Result
from attn_dispatch.bench.workloads import CALL_MODES, MODEL_MODES
from attn_dispatch.cli.output import columns, duration, times

FURTHEST_SHOWN = 10
MEAN_TITLES = {
    "best_peer_kernel": "best peer, kernel",
    "best_peer_wall": "best peer, wall",
    "flex_wall": "Flex, wall",
    "sdpa_kernel": "SDPA, kernel",
    "sdpa_wall": "SDPA, wall",
    "untuned_wall": "tune off, wall",
    "floor_kernel": "floor, kernel",
}
RIVALS = {"the best backend": summary.best_backend, "SDPA": summary.default_sdpa}

Row = tuple[str, ...]


def summary_text(results: Sequence[Result]) -> str:
    served = [result for result in results if result.seconds(ATTENTION, "wall")]
    calls = [result for result in served if result.mode in CALL_MODES]
    parts = (
        _standings(calls),
        _rates(calls),
        _duels(served),
        _gated(calls),
        _models([result for result in served if result.mode in MODEL_MODES]),
        _means(results),
        _furthest(calls),
        _estimates(results),
        "\n".join(_findings(results)),
    )
    return "\n\n".join(part for part in parts if part)


def _table(title: str, header: Row, align: str, rows: Sequence[Row]) -> str:
    return f"{title}\n{columns([header, *rows], align, indent=2)}" if rows else ""


def _standings(results: Sequence[Result]) -> str:
    header: Row = (
        "case",
        "mode",
        "runs",
        "wall",
        "kernel",
        "of floor",
        "peak/inputs",
        "SDPA, wall",
    )
    header += ("best peer, wall", "", "best peer, kernel", "")
    title = "attention() in each case, and how many times as fast it is as the others"
    return _table(title, header, "<<<>>>>>><><", [_standing(result) for result in results])


def _standing(result: Result) -> Row:
    cells = [
        *(result.case, result.mode, result.chosen or ""),
        duration(result.seconds(ATTENTION, "wall")),
        duration(result.seconds(ATTENTION, "kernel")),
        times(summary.floor_distance(result, "kernel")),
        times(summary.memory_over_inputs(result)),
        times(summary.speedup(result, summary.default_sdpa, "wall")),
    ]
    for clock in ("wall", "kernel"):
        peer = result.best("peer", clock)
        cells.append(times(summary.speedup(result, summary.best_peer, clock)))
        cells.append(peer.contender if peer else "")
    return tuple(cells)


def _rates(results: Sequence[Result]) -> str:
    def tera(flops: figures.ByClock) -> list[str]:
        return [f"{flops[clock] / 1e12:.3g}" if clock in flops else "" for clock in CLOCKS]

    rows = [
        (
            *(rates.case, rates.mode, *tera(rates.flops), *tera(rates.backward_flops)),
            *(f"{x:.0%}" if (x := rates.bandwidth_share.get(clock)) else "" for clock in CLOCKS),
        )
        for rates in figures.rates(results)
    ]
    header: Row = ("case", "mode", "TFLOP/s, wall", "kernel", "backward alone, wall", "kernel")
    header += ("of copy bandwidth, wall", "kernel")
    return _table("attention()'s rates, on live work", header, "<<>>>>>>", rows)


def _duels(results: Sequence[Result]) -> str:
    rows: list[Row] = []
    absent: dict[str, list[str]] = {}
    for duel in figures.duels(results):
        if duel.wall is None:
            absent.setdefault(f"{duel.rival} {duel.note}", []).append(f"{duel.case} {duel.mode}")
            continue
        speedups = (times(duel.speedup.get(clock)) for clock in CLOCKS)
        share = times(1 / duel.speedup["wall"])
        rows.append((duel.case, duel.mode, duel.rival, duration(duel.wall), *speedups, share))
    header = ("case", "mode", "rival", "its wall", "times as fast, wall", "kernel", "of its time")
    table = _table("attention() against its twins and rivals", header, "<<<>>>>", rows)
    notes = (f"{why}: {', '.join(cases)}" for why, cases in absent.items())
    return "\n".join(filter(None, (table, *notes)))


def _gated(results: Sequence[Result]) -> str:
    rows = [
        (r.case, r.mode, times(summary.memory_over_peers(r)), times(worst[0]), worst[1])
        for r in results
        if r.spec.keys() & {"decay", "delta"} and (worst := summary.error_over_peers(r))
    ]
    title = "Gated cases: attention()'s peak memory and error, over the least of any peer"
    return _table(title, ("case", "mode", "memory", "error", "worst in"), "<<>><", rows)


def _models(results: Sequence[Result]) -> str:
    header: Row = ("model", "row", "wall", "peak GiB", "best peer", "wall", "peak GiB")
    header += ("times as fast", "of its memory", "as SDPA")
    title = "Models on attention(), against the best peer of each row. Memory includes the weights"
    return _table(title, header, "<<>><>>>>>", [_model_row(result) for result in results])


def _model_row(result: Result) -> Row:
    peer = result.best("peer", "wall")
    names = (ATTENTION, peer.contender if peer else "")
    ours, theirs = peaks = [summary.model_memory(result, name) for name in names]
    walls = [duration(result.seconds(name, "wall")) for name in names]
    sizes = [f"{peak / 2**30:.1f}" if peak else "" for peak in peaks]
    return (
        *(result.case, result.mode, walls[0], sizes[0], names[1], walls[1], sizes[1]),
        times(summary.speedup(result, summary.best_peer, "wall")),
        f"{ours / theirs:.0%}" if ours and theirs else "",
        times(summary.speedup(result, summary.default_sdpa, "wall")),
    )


def _means(results: Sequence[Result]) -> str:
    rows = [
        (
            *(group.group, group.mode, str(group.cases)),
            *(_mean_cell(group.means[name], group.cases) for name in MEAN_TITLES),
            *((times(group.lowest[0]), group.lowest[1]) if group.lowest else ("", "")),
        )
        for group in summary.group_means(results)
    ]
    title = "Geometric means of their time over attention()'s (in brackets: on fewer cases)"
    header = ("group", "mode", "cases", *MEAN_TITLES.values(), "lowest, best peer", "")
    return _table(title, header, "<<>>>>>>>>><", rows)


def _mean_cell(mean: summary.Mean | None, cases: int) -> str:
    if mean is None:
        return ""
    return times(mean.ratio) + (f" ({mean.cases})" if mean.cases < cases else "")


def _furthest(results: Sequence[Result]) -> str:
    def distance(result: Result) -> float:
        by_kernel = summary.floor_distance(result, "kernel")
        return by_kernel or summary.floor_distance(result, "wall") or 0

    ranked = sorted((r for r in results if not r.spec.get("host")), key=distance, reverse=True)
    rows = [
        (
            *(result.case, result.mode, result.chosen or "", duration(result.floor)),
            "bytes" if result.memory_bound else "operations",
            times(summary.floor_distance(result, "kernel")),
            times(summary.floor_distance(result, "wall")),
        )
        for result in ranked[:FURTHEST_SHOWN]
    ]
    header = ("case", "mode", "runs", "floor", "set by", "kernel", "wall")
    return _table("Furthest from the floor", header, "<<<><>>", rows if len(rows) > 1 else [])


def _estimates(results: Sequence[Result]) -> str:
    rows = [
        (
            *(fit.backend, fit.mode, str(fit.mean.cases), times(fit.mean.ratio)),
            *(times(fit.lowest[0]), fit.lowest[1], times(fit.highest[0]), fit.highest[1]),
        )
        for fit in summary.estimate_fits(results)
    ]
    header = ("backend", "mode", "cases", "mean", "lowest", "", "highest", "")
    return _table("Measured wall time over the estimate", header, "<<>>><><", rows)


def _findings(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        if (overhead := summary.host_overhead(result)) is not None:
            yield f"{result.case}: attention() adds {overhead:.0%} to SDPA's host time"
    for case, delay in summary.first_generate_delays(results).items():
        yield f"{case}: on empty caches, the first generate is delayed by {delay:.1f} s"
    for growth in summary.growths(results):
        memory = f" and {times(growth.memory)} the memory" if growth.memory else ""
        yield (
            f"{growth.shortest} to {growth.longest}, {growth.mode}: "
            f"{growth.length:g}x the length takes {times(growth.time)} the time{memory}"
        )
    functions = [result for result in results if "mod" in result.spec]
    yield from _losses(results, "the best peer", summary.best_peer, summary.LEVEL)
    yield from _losses(functions, "FlexAttention, with a function", summary.best_flex, 1)
    lists = {}
    for name, rival in RIVALS.items():
        lists[f"Over 5% and 10 us behind {name}"] = [
            f"{r.case} {r.mode} ({1 / ratio:.2f}x)"
            for r in results
            if summary.is_behind(r, rival) and (ratio := summary.speedup(r, rival, "wall"))
        ]
    lists["With tune off, over 5% slower"] = [
        f"{r.case} {r.mode} ({r.chosen_untuned}, {ratio:.2f}x)"
        for r in results
        if r.chosen_untuned != r.chosen
        and (ratio := summary.speedup(r, summary.untuned, "wall") or 0) > summary.BEHIND_RATIO
    ]
    lists["WRONG OR FAILED"] = [f"{r.case} {r.mode}" for r in results if r.at_fault]
    yield from (f"{title}: {', '.join(items)}" for title, items in lists.items() if items)


def _losses(
    results: Sequence[Result], name: str, rival: summary.Rival, level: float
) -> Iterator[str]:
    if found := summary.standings(results, rival):
        lost = [f"{r.case} {r.mode} ({ratio:.3f}x)" for ratio, r in found if ratio < level]
        count = f"{len(lost)} of {len(found)} under {level:.2f}x the speed of {name}"
        yield f"{count}: {', '.join(lost)}" if lost else count
