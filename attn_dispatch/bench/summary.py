"""How attention() stands against the others: for one result, and as geometric means."""

import statistics
from collections.abc import Callable, Sequence

from pydantic import BaseModel

from attn_dispatch.bench.results import ATTENTION, SDPA, Clock, Result

BEHIND_RATIO, BEHIND_SECONDS = 1.05, 10e-6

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


def best_peer(result: Result, clock: Clock) -> float | None:
    best = result.best("peer", clock)
    return best.on(clock) if best else None


def best_backend(result: Result, clock: Clock) -> float | None:
    best = result.best("backend", clock)
    return best.on(clock) if best else None


def default_sdpa(result: Result, clock: Clock) -> float | None:
    return result.seconds(SDPA, clock)


def untuned(result: Result, clock: Clock) -> float | None:
    return result.seconds(result.chosen_untuned, clock)


def floor(result: Result, clock: Clock) -> float | None:
    return result.floor


MEANS: dict[str, tuple[Rival, Clock]] = {
    "best_peer_kernel": (best_peer, "kernel"),
    "best_peer_wall": (best_peer, "wall"),
    "sdpa_kernel": (default_sdpa, "kernel"),
    "sdpa_wall": (default_sdpa, "wall"),
    "untuned_wall": (untuned, "wall"),
    "floor_kernel": (floor, "kernel"),
}


def speedup(result: Result, rival: Rival, clock: Clock) -> float | None:
    """The rival's time over attention()'s."""
    theirs, ours = rival(result, clock), result.seconds(ATTENTION, clock)
    return theirs / ours if theirs and ours else None


def is_behind(result: Result, rival: Rival) -> bool:
    """Whether attention() takes over 5% and over 10 µs more wall time than the rival."""
    theirs, ours = rival(result, "wall"), result.seconds(ATTENTION, "wall")
    return bool(theirs and ours and ours > max(BEHIND_RATIO * theirs, theirs + BEHIND_SECONDS))


def host_overhead(result: Result) -> float | None:
    """What attention() adds to a host case, as a share of SDPA's time."""
    ratio = speedup(result, default_sdpa, "wall")
    return 1 / ratio - 1 if ratio and result.spec.get("host") else None


def group_means(results: Sequence[Result]) -> list[GroupMeans]:
    """For each group in each mode, and then for the suite."""
    members: dict[tuple[str, str], list[Result]] = {}
    for result in results:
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
        )
        for (group, mode), cases in members.items()
    ]
    return [row for row in rows if any(row.means.values())]


def _mean(results: Sequence[Result], rival: Rival, clock: Clock) -> Mean | None:
    ratios = [ratio for result in results if (ratio := speedup(result, rival, clock))]
    return Mean(ratio=statistics.geometric_mean(ratios), cases=len(ratios)) if ratios else None
