"""`record()`: the decisions of the calls made in a block."""

import contextlib
from collections.abc import Iterator

from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.dispatch.listeners import listening, whole_process
from attn_dispatch.reporting.report import Report


class Recording(list[Decision]):
    """One `Decision` for each call, in order."""

    def report(self) -> Report:
        """The calls so far, summed up. `print` shows it as a table."""
        return Report(self)


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Collect one `Decision` for each call that this thread or task makes inside the block."""
    with listening(Recording()) as decisions:
        yield decisions


@contextlib.contextmanager
def report_on_process() -> Iterator[Report]:
    """Sum up every thread's calls as they come, in memory that does not grow with their count."""
    report = Report()
    whole_process.append(report)
    try:
        yield report
    finally:
        whole_process.remove(report)
