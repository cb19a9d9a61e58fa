"""`record()`: the decisions of the calls made in a block."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.reporting.report import Report


class Recording(list[Decision]):
    """One `Decision` for each call, in order."""

    def report(self) -> Report:
        """The calls so far, summed up. `print` shows it as a table."""
        return Report(self)


# A new thread starts with the default, so what is in this list hears every thread.
_whole_process: list[Report] = []
recordings: ContextVar[Sequence[Recording | Report]] = ContextVar(
    "attn_dispatch_record",
    default=_whole_process,
)


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Collect one `Decision` for each call that this thread or task makes inside the block."""
    decisions = Recording()
    token = recordings.set((*recordings.get(), decisions))
    try:
        yield decisions
    finally:
        recordings.reset(token)


@contextlib.contextmanager
def report_on_process() -> Iterator[Report]:
    """Sum up every thread's calls as they come, in memory that does not grow with their count."""
    report = Report()
    _whole_process.append(report)
    try:
        yield report
    finally:
        _whole_process.remove(report)
