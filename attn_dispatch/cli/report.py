"""bench's records as text, one at a time."""

from attn_dispatch.bench.results import Record, Result, Setup, Timing
from attn_dispatch.cli.output import columns, duration, times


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
        bound = "bytes" if result.memory_bound else "operations"
        title += f" (floor {duration(result.floor)}, set by {bound})"
    ranked = sorted((t for t in result.timings if t.on("wall")), key=lambda t: t.wall or 0)
    header = ("", "wall", "spread", "kernel", "of floor", "peak MiB", "error", "estimate")
    rows = [header, *(_timing_row(result, timing) for timing in ranked)]
    lines = [title, *([columns(rows, "<>>>>>>>", indent=2)] if ranked else [])]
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
        duration(timing.estimate),
    )
