"""How attention() stands against the others: for one result, and as geometric means."""

import json
import statistics
from collections.abc import Callable, Sequence

from pydantic import BaseModel

from attn_dispatch.bench.contenders import FLEX
from attn_dispatch.bench.results import ATTENTION, SDPA, Clock, Result
from attn_dispatch.bench.workloads import CALL_MODES, FIRST_GENERATE

BEHIND_RATIO, BEHIND_SECONDS = 1.05, 10e-6
LEVEL = 0.98  # of a rival's speed; anything under it is a loss

Rival = Callable[[Result, Clock], float | None]


class Mean(BaseModel):
    ratio: float
    cases: int


class GroupMeans(BaseModel):
    """Each mean is a rival's time over attention()'s, on the cases that both ran."""

    group: str
    mode: str
    cases: int
    means: dict[str, Mean | None]
    lowest: tuple[float, str] | None  # against the best peer by wall time, and its case


class EstimateFit(BaseModel):
    """A backend's measured wall time over its estimate: the geometric mean and the extremes."""

    backend: str
    mode: str
    mean: Mean
    lowest: tuple[float, str]  # the ratio and its case
    highest: tuple[float, str]


class Growth(BaseModel):
    """attention() in the longest case of a series over attention() in the shortest."""

    shortest: str
    longest: str
    mode: str
    length: float
    time: float
    memory: float | None


def best_peer(result: Result, clock: Clock) -> float | None:
    best = result.best("peer", clock)
    return best.on(clock) if best else None


def best_backend(result: Result, clock: Clock) -> float | None:
    best = result.best("backend", clock)
    return best.on(clock) if best else None


def best_flex(result: Result, clock: Clock) -> float | None:
    """FlexAttention, on whichever backend and tiles are fastest."""
    found = (timing.on(clock) for timing in result.timings if timing.contender.startswith(FLEX))
    return min(filter(None, found), default=None)


def default_sdpa(result: Result, clock: Clock) -> float | None:
    return result.seconds(SDPA, clock)


def untuned(result: Result, clock: Clock) -> float | None:
    return result.seconds(result.chosen_untuned, clock)


def floor(result: Result, clock: Clock) -> float | None:
    return result.floor


MEANS: dict[str, tuple[Rival, Clock]] = {
    "best_peer_kernel": (best_peer, "kernel"),
    "best_peer_wall": (best_peer, "wall"),
    "flex_wall": (best_flex, "wall"),
    "sdpa_kernel": (default_sdpa, "kernel"),
    "sdpa_wall": (default_sdpa, "wall"),
    "untuned_wall": (untuned, "wall"),
    "floor_kernel": (floor, "kernel"),
}


def speedup(result: Result, rival: Rival, clock: Clock) -> float | None:
    """The rival's time over attention()'s."""
    theirs, ours = rival(result, clock), result.seconds(ATTENTION, clock)
    return theirs / ours if theirs and ours else None


def standings(results: Sequence[Result], rival: Rival) -> list[tuple[float, Result]]:
    """attention()'s speed over the rival's by wall time, in the calls that both ran."""
    calls = (result for result in results if result.mode in CALL_MODES)
    return [(ratio, result) for result in calls if (ratio := speedup(result, rival, "wall"))]


def is_behind(result: Result, rival: Rival) -> bool:
    """Whether attention() takes over 5% and over 10 µs more wall time than the rival."""
    theirs, ours = rival(result, "wall"), result.seconds(ATTENTION, "wall")
    return bool(theirs and ours and ours > max(BEHIND_RATIO * theirs, theirs + BEHIND_SECONDS))


def host_overhead(result: Result) -> float | None:
    """What attention() adds to a host case, as a share of SDPA's time."""
    ratio = speedup(result, default_sdpa, "wall")
    return 1 / ratio - 1 if ratio and result.spec.get("host") else None


def floor_distance(result: Result, clock: Clock) -> float | None:
    """attention()'s time over the floor."""
    nearness = speedup(result, floor, clock)
    return nearness and 1 / nearness


def memory_over_inputs(result: Result) -> float | None:
    """What one call of attention() allocates, over the size of its query, key and value."""
    ours = result.timing(ATTENTION)
    if ours is None or ours.peak_bytes is None or not result.held_bytes:
        return None
    return ours.peak_bytes / result.held_bytes


def error_over_peers(result: Result) -> tuple[float, str] | None:
    """attention()'s error over the most exact peer's, in the tensor where that is largest."""
    ours = result.timing(ATTENTION)
    peers = [t.errors for t in result.timings if t.kind == "peer" and t.status == "ok"]
    ratios = [
        (error / least, name)
        for name, error in (ours.errors if ours else {}).items()
        if (least := min((errors[name] for errors in peers if name in errors), default=0))
    ]
    return max(ratios, default=None)


def memory_over_peers(result: Result) -> float | None:
    """attention()'s peak memory over the leanest peer's."""
    ours = result.timing(ATTENTION)
    peaks = [t.peak_bytes for t in result.timings if t.kind == "peer" and t.on("wall")]
    least = min(filter(None, peaks), default=None)
    return ours.peak_bytes / least if ours and ours.peak_bytes and least else None


def model_memory(result: Result, contender: str) -> int | None:
    """A model's peak bytes, weights included."""
    timing = result.timing(contender)
    if timing is None or timing.peak_bytes is None:
        return None
    return timing.peak_bytes + (result.held_bytes or 0)


def first_generate_delays(results: Sequence[Result]) -> dict[str, float]:
    """For each model, how much longer `generate` takes on empty caches than at new lengths."""
    walls = {(r.case, r.mode): r.seconds(ATTENTION, "wall") for r in results}
    return {
        case: first - later
        for (case, mode), first in walls.items()
        if mode == FIRST_GENERATE and first and (later := walls.get((case, "generate-new")))
    }


def length_series(results: Sequence[Result], mode: str) -> list[list[Result]]:
    """The sets of calls that differ in nothing but their lengths, each shortest first."""
    families: dict[str, dict[int, Result]] = {}
    for result in results:
        if result.mode == mode and result.timings:
            *heads, q_len, kv_len, head_dim = result.spec["shape"]
            likeness = {
                "shape": [*heads, q_len != kv_len and q_len, head_dim],
                "density": round(result.spec.get("density", 0) * kv_len),  # live keys in a row
                "train": None,
            }
            family = json.dumps(result.spec | likeness, sort_keys=True)
            families.setdefault(family, {})[kv_len] = result
    return [[found[n] for n in sorted(found)] for found in families.values() if len(found) > 1]


def growths(results: Sequence[Result]) -> list[Growth]:
    found = []
    for mode in CALL_MODES:
        for first, *_, last in length_series(results, mode):
            short, long = first.best("attention", "wall"), last.best("attention", "wall")
            if short and long and short.wall and long.wall:
                by_kernel = short.kernel and long.kernel and long.kernel / short.kernel
                growth = Growth(
                    shortest=first.case,
                    longest=last.case,
                    mode=mode,
                    length=last.spec["shape"][4] / first.spec["shape"][4],
                    time=by_kernel or long.wall / short.wall,
                    memory=(long.peak_bytes or 0) / short.peak_bytes if short.peak_bytes else None,
                )
                found.append(growth)
    return found


def estimate_fits(results: Sequence[Result]) -> list[EstimateFit]:
    ratios: dict[tuple[str, str], list[tuple[float, str]]] = {}
    for result in results:
        for timing in result.timings:
            if timing.estimate and (wall := timing.on("wall")):
                pair = (wall / timing.estimate, result.case)
                ratios.setdefault((timing.contender, result.mode), []).append(pair)
    return [
        EstimateFit(
            backend=backend,
            mode=mode,
            mean=Mean(ratio=statistics.geometric_mean(r for r, _ in pairs), cases=len(pairs)),
            lowest=min(pairs),
            highest=max(pairs),
        )
        for (backend, mode), pairs in sorted(ratios.items())
    ]


def group_means(results: Sequence[Result]) -> list[GroupMeans]:
    """For each group in each mode, and then for the suite."""
    members: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        if result.mode in CALL_MODES:
            members.setdefault((result.group, result.mode), []).append(result)
    for result in results:
        if result.in_suite:
            members.setdefault(("suite", result.mode), []).append(result)
    rows = [
        GroupMeans(
            group=group,
            mode=mode,
            cases=len(cases),
            means={name: _mean(cases, *against) for name, against in MEANS.items()},
            lowest=min(((ratio, r.case) for ratio, r in standings(cases, best_peer)), default=None),
        )
        for (group, mode), cases in members.items()
    ]
    return [row for row in rows if any(row.means.values())]


def _mean(results: Sequence[Result], rival: Rival, clock: Clock) -> Mean | None:
    ratios = [ratio for result in results if (ratio := speedup(result, rival, clock))]
    return Mean(ratio=statistics.geometric_mean(ratios), cases=len(ratios)) if ratios else None
