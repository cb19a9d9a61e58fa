"""`record()`: the decisions of the calls made in a block."""

import contextlib

from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.dispatch.listeners import listening
from attn_dispatch.reporting.report import Report


class Recording(list[Decision]):
    """One `Decision` for each call, in order."""

    def report(self) -> Report:
        """The calls so far, summed up. `print` shows it as a table."""
        return Report(self)


def record() -> contextlib.AbstractContextManager[Recording]:
    """Collect one `Decision` for each call that this thread or task makes inside the block."""
    return listening(Recording())
