"""Pictures of a run: the speed-up in each case, and time against length."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from attn_dispatch.bench import summary
from attn_dispatch.bench.results import ATTENTION, Result
from attn_dispatch.bench.workloads import CALL_MODES

RIVALS = {"default SDPA": summary.default_sdpa, "best peer": summary.best_peer}
MODE_TITLES = {"forward": "forward", "backward": "forward and backward"}
PLAIN_NUMBERS = FuncFormatter(lambda value, position: f"{value:g}")


def draw(results: Sequence[Result], device: str, folder: Path) -> list[Path]:
    """Save whichever pictures these results have the data for."""
    saved = []
    with rc_context({"text.parse_math": False}):  # a case's name is text, dollar signs and all
        for name, figure in (("speedup", _speedups(results)), ("lengths", _lengths(results))):
            if figure is not None:
                figure.supxlabel(device, fontsize="small", color="gray")
                folder.mkdir(parents=True, exist_ok=True)
                saved.append(folder / f"{name}.png")
                figure.savefig(saved[-1], dpi=110)
    return saved


def _speedups(results: Sequence[Result]) -> Figure | None:
    calls = [result for result in results if result.mode in CALL_MODES]
    compared = [result for result in calls if summary.speedup(result, summary.best_peer, "wall")]
    if not compared:
        return None
    cases = list(dict.fromkeys(result.case for result in compared))
    modes = [mode for mode in CALL_MODES if any(result.mode == mode for result in compared)]
    figure = Figure((2 + 4 * len(modes), 1.8 + 0.27 * len(cases)), layout="constrained")
    figure.suptitle("How many times as fast attention() is, by wall time")
    panels = figure.subplots(1, len(modes), sharex=True, sharey=True, squeeze=False)[0]
    for axes, mode in zip(panels, modes, strict=True):
        for offset, (label, rival) in zip((-0.2, 0.2), RIVALS.items(), strict=True):
            ratios = {
                cases.index(result.case) + offset: ratio
                for result in compared
                if result.mode == mode and (ratio := summary.speedup(result, rival, "wall"))
            }
            bars = axes.barh(list(ratios), [r - 1 for r in ratios.values()], 0.4, 1, label=label)
            axes.bar_label(bars, [f"{r:.2f}" for r in ratios.values()], fontsize=6, padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.set_xscale("log", base=2)
        axes.margins(x=0.1)
        axes.xaxis.set_major_formatter(PLAIN_NUMBERS)
        axes.set(title=MODE_TITLES[mode], ylim=(len(cases) - 0.5, -0.5))
    panels[0].set_yticks(range(len(cases)), cases)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", frameon=False)
    return figure


def _lengths(results: Sequence[Result]) -> Figure | None:
    series = max(summary.length_series(results, "forward"), key=len, default=[])
    curves: dict[str, dict[int, float]] = {}
    for result in series:
        for timing in result.timings:
            if seconds := timing.on("wall"):
                curves.setdefault(timing.contender, {})[result.spec["shape"][4]] = seconds * 1e3
    if not curves:
        return None
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for index, (name, points) in enumerate(curves.items()):
        color, width = ("black", 2.5) if name == ATTENTION else (colormaps["tab20"](index % 20), 1)
        axes.plot(list(points), list(points.values()), ".-", label=name, color=color, lw=width)
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel="keys", ylabel="wall time, ms")
    axes.set_title(f"Forward time against length, {series[0].case} to {series[-1].case}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PLAIN_NUMBERS)
    figure.legend(loc="outside right upper", frameon=False)
    return figure
