"""Wall time, kernel time and peak memory of several contenders, measured in turns."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count

import torch
from torch.profiler import ProfilerActivity, profile

from attn_dispatch.bench.results import Timing
from attn_dispatch.dispatch.measure import synchronize

SAMPLE_SECONDS = 0.005  # calls run back to back for this long, with one sync
MIN_ROUNDS, MAX_ROUNDS = 5, 101
KERNEL_ROUNDS, KERNEL_CALLS = 3, 8
PROFILE_MARGIN = 0.005  # seconds; the profiler drops what its two clocks put outside the session
OUT_OF_THE_RUNNING = 1.5  # times the leader
CACHE_VARIABLES = (
    "ATTN_DISPATCH_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
)

Announce = Callable[[str | None], None]  # told whose code runs, so that a crash can be attributed


@dataclass
class Lane:
    """One contender in a race."""

    timing: Timing
    step: Callable[[], object]
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    calls: int = 1
    samples: list[float] = field(default_factory=list)

    @property
    def wall(self) -> float:
        return statistics.median(self.samples)

    def record_wall(self) -> None:
        self.timing.wall = self.wall
        if len(self.samples) >= 3:
            low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
            self.timing.spread = (high - low) / self.wall


def describe(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:300]


@dataclass(frozen=True)
class Track:
    """The device that contenders take turns on."""

    device: torch.device
    announce: Announce = lambda name: None

    @contextmanager
    def turn(self, timing: Timing) -> Iterator[None]:
        """Run one contender's code. Its failure is its own result, unless the device is lost."""
        self.announce(timing.contender)
        try:
            yield
            synchronize(self.device)
        except Exception as error:
            synchronize(self.device)  # raises again after an illegal address
            timing.status, timing.note = "failed", describe(error)
        self.announce(None)

    def sample(self, lane: Lane) -> None:
        """Add one wall time: calls back to back, with one sync at the end."""
        on_gpu = self.device.type == "cuda"
        with self.turn(lane.timing), lane.context(), _no_collection():
            step, watch_memory = lane.step, on_gpu and not lane.samples
            if watch_memory:
                torch.cuda.reset_peak_memory_stats()
                held = torch.cuda.memory_allocated()
            start = time.perf_counter()
            for _ in range(lane.calls):
                step()
            synchronize(self.device)
            lane.samples.append((time.perf_counter() - start) / lane.calls)
            if watch_memory:
                lane.timing.peak_bytes = torch.cuda.max_memory_allocated() - held

    def race(self, lanes: Sequence[Lane], seconds: float) -> None:
        """Record wall times. Rounds in shuffled order share the card's throttling out evenly, and
        those far behind drop out early, which leaves the time to the close contest."""
        deadline = time.perf_counter() + seconds
        for lane in lanes:
            self.sample(lane)
        shuffler = random.Random(0)
        for done in count():
            contest = [lane for lane in running(lanes) if _needs_more(lane, lanes, done)]
            if done == MAX_ROUNDS or (done >= MIN_ROUNDS and time.perf_counter() > deadline):
                break
            _size_samples(running(lanes))
            for lane in shuffler.sample(contest, len(contest)):
                self.sample(lane)
        for lane in running(lanes):
            del lane.samples[0]  # a single call, to size the next
            lane.record_wall()

    def profile(self, lanes: Sequence[Lane]) -> None:
        """Record kernel times, from one profiler session. A marker kernel parts the turns."""
        marker = torch.zeros(1, dtype=torch.int16, device=self.device)
        turns = [
            lane
            for done in range(KERNEL_ROUNDS)
            for lane in random.Random(done).sample(running(lanes), len(running(lanes)))
            if done == 0 or lane.wall < SAMPLE_SECONDS or not _is_behind(lane, lanes)
        ]
        with profile(activities=[ProfilerActivity.CUDA]) as session, _no_collection():
            marker.zero_()
            time.sleep(PROFILE_MARGIN)
            for lane in turns:
                marker.bitwise_xor_(marker)
                with self.turn(lane.timing), lane.context():
                    for _ in range(min(lane.calls, KERNEL_CALLS)):
                        lane.step()
            time.sleep(PROFILE_MARGIN)
        busy = busy_between_markers(_device_events(session), "BitwiseXorFunctor<short>")
        if len(busy) != len(turns):
            return  # the profiler is unavailable, or lost events
        for lane in running(lanes):
            own = [seconds for turn, seconds in zip(turns, busy, strict=True) if turn is lane]
            lane.timing.kernel = statistics.median(own) / min(lane.calls, KERNEL_CALLS) or None


def running(lanes: Sequence[Lane]) -> list[Lane]:
    return [lane for lane in lanes if lane.timing.status == "ok"]


def _size_samples(lanes: Sequence[Lane]) -> None:
    """The device idles while a sample's first call is issued. Close rivals make equally many
    calls, so that this weighs the same on each."""
    leader = min((lane.wall for lane in lanes), default=0.0)
    for lane in lanes:
        is_close = lane.wall <= OUT_OF_THE_RUNNING * leader
        lane.calls = math.ceil(SAMPLE_SECONDS / (leader if is_close else lane.wall))


def _is_behind(lane: Lane, lanes: Sequence[Lane]) -> bool:
    leader = min(other.wall for other in running(lanes))
    return lane.timing.kind != "attention" and lane.wall > OUT_OF_THE_RUNNING * leader


def _needs_more(lane: Lane, lanes: Sequence[Lane], done: int) -> bool:
    enough_when_behind = 1 if lane.wall > 2 * SAMPLE_SECONDS else 3
    return done < enough_when_behind or not _is_behind(lane, lanes)


@contextmanager
def _no_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _device_events(session: profile) -> list[tuple[int, int, str]]:
    # session.events() would build a tree of Python objects, which takes longer than the timing.
    assert session.profiler is not None and session.profiler.kineto_results is not None
    return [
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in session.profiler.kineto_results.events()
        if event.device_type().name == "CUDA" and not event.is_user_annotation()
    ]


def busy_between_markers(events: Sequence[tuple[int, int, str]], marker: str) -> list[float]:
    """Seconds for which the device ran something after each marker, from (start, end, name) in
    nanoseconds. Kernels that overlap count once."""
    busy: list[float] = []
    covered = 0
    for start, end, name in sorted(events):
        if marker in name:
            busy.append(0.0)
        elif busy:
            busy[-1] += max(0, end - max(start, covered)) * 1e-9
            covered = max(covered, end)
    return busy
