"""The rates that attention() reaches, and how it stands against the rivals made for a case."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from attn_dispatch.bench.contenders import FLEX, FLEX_BLOCK, FLEX_FLASH, GATHER, NSA
from attn_dispatch.bench.results import ATTENTION, CLOCKS, Clock, Result
from attn_dispatch.bench.twins import TWINS
from attn_dispatch.bench.workloads import CALL_MODES, CallSpec, parse

ByClock = dict[Clock, float]


class Rates(BaseModel):
    case: str
    mode: str
    flops: ByClock  # operations of the live work, a second
    backward_flops: ByClock  # those that the backward pass adds, over the time that it adds
    bandwidth_share: ByClock  # of the copy bandwidth, where bytes set the floor


class Duel(BaseModel):
    case: str
    mode: str
    rival: str
    wall: float | None  # the rival's
    speedup: ByClock  # its time over attention()'s
    note: str | None  # why there is none


def _seconds(result: Result | None, contender: str = ATTENTION) -> ByClock:
    return {clock: s for clock in CLOCKS if result and (s := result.seconds(contender, clock))}


def rates(results: Sequence[Result]) -> list[Rates]:
    calls = [r for r in results if r.mode in CALL_MODES and _seconds(r) and not r.spec.get("host")]
    forwards = {result.case: result for result in calls if result.mode == "forward"}
    return [_rates(result, forwards.get(result.case)) for result in calls]


def _rates(result: Result, forward: Result | None) -> Rates:
    seconds, operations = _seconds(result), result.operations
    added = operations and forward and forward.operations and operations - forward.operations
    floor = result.floor if result.memory_bound else None
    return Rates(
        case=result.case,
        mode=result.mode,
        flops={clock: operations / s for clock, s in seconds.items() if operations},
        backward_flops={
            clock: added / (seconds[clock] - s)
            for clock, s in _seconds(forward).items()
            if added and seconds.get(clock, 0) > s
        },
        bandwidth_share={clock: floor / s for clock, s in seconds.items() if floor},
    )


def duels(results: Sequence[Result]) -> list[Duel]:
    return [duel for result in results if _seconds(result) for duel in _duels(result)]


def _duels(result: Result) -> Iterator[Duel]:
    spec, ours = parse(result.spec, result.case), _seconds(result)
    for name in _rivals(spec) if isinstance(spec, CallSpec) else ():
        if timing := result.timing(name):
            theirs = _seconds(result, name)
            verdict = {"wrong": "was wrong", "failed": "failed"}.get(timing.status, "did not run")
            yield Duel(
                case=result.case,
                mode=result.mode,
                rival=name,
                wall=theirs.get("wall"),
                speedup={clock: s / ours[clock] for clock, s in theirs.items() if clock in ours},
                note=None if theirs else f"{verdict} ({timing.note})",
            )


def _rivals(spec: CallSpec) -> list[str]:
    names = [name for name, changes in TWINS.items() if changes(spec)]
    if spec.peers and (spec.mod or spec.is_fresh):
        names += [FLEX, FLEX_BLOCK, FLEX_FLASH] if spec.layout_block else [FLEX, FLEX_FLASH]
    return [*names, NSA, GATHER] if spec.peers and spec.topk else names
