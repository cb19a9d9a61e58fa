from types import SimpleNamespace

import pytest

from attn_dispatch.bench import timing
from attn_dispatch.bench.results import Timing
from attn_dispatch.bench.timing import Lane, Track, busy_between_markers
from tests.bench.cases import CPU


@pytest.fixture
def lane(monkeypatch):
    """Makes lanes whose steps move a pretend clock by `cost(now)`."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)

    def make(cost, kind="peer"):
        def step():
            clock.now += cost(clock.now)

        return Lane(Timing(contender="x", kind=kind), step)

    return make


def test_a_card_that_slows_down_slows_everyone_alike(lane):
    lanes = [lane(lambda now: 1e-3 * (1 + now)) for _ in range(3)]
    Track(CPU).race(lanes, seconds=0.5)
    walls = [each.timing.wall for each in lanes]
    assert min(walls) > 1.2e-3
    assert max(walls) / min(walls) < 1.02


def test_a_stall_does_not_move_the_median(lane):
    costs = iter([1e-3] * 6 + [0.5])
    stalling = lane(lambda now: next(costs, 1e-3))
    Track(CPU).race([stalling], seconds=0)
    assert stalling.timing.wall == pytest.approx(1e-3)


def test_a_slow_first_call_does_not_shorten_a_contenders_samples(lane):
    costs = iter([4e-3])
    cold, warm = lane(lambda _: next(costs, 1.7e-3)), lane(lambda _: 1.6e-3)
    Track(CPU).race([cold, warm], seconds=0)
    assert cold.calls == warm.calls == 4


def test_those_far_behind_drop_out_but_attention_does_not(lane):
    fast, slow, ours = lane(lambda _: 1e-4), lane(lambda _: 0.05), lane(lambda _: 0.05, "attention")
    Track(CPU).race([fast, slow, ours], seconds=0)
    assert [len(each.samples) for each in (fast, slow, ours)] == [5, 1, 5]
    assert (fast.calls, slow.timing.wall) == (pytest.approx(50, abs=1), pytest.approx(0.05))


def test_a_failure_in_the_race_costs_one_contender(lane):
    def runs_out(now):
        if now > 0.01:
            raise MemoryError("no room")
        return 1e-3

    sound, failing = lane(lambda _: 1e-3), lane(runs_out)
    Track(CPU).race([sound, failing], seconds=0)
    assert sound.timing.wall == pytest.approx(1e-3)
    assert (failing.timing.on("wall"), failing.timing.note) == (None, "MemoryError: no room")


def test_kernel_time_leaves_out_gaps_and_counts_overlap_once():
    events = [(0, 1, "before"), (2, 3, "mark"), (10, 30, "a"), (20, 40, "b"), (90, 95, "c")]
    events += [(100, 101, "mark"), (110, 111, "mark"), (120, 127, "d")]
    assert busy_between_markers(events[::-1], "mark") == pytest.approx([35e-9, 0, 7e-9])
