"""When a call should not wait for a compiler, because someone is waiting for its answer.

Most first calls are better off waiting: they are a warm-up before a timing or a capture.
"""

import sys
from types import CodeType, FrameType

from attn_dispatch.dispatch.listeners import listeners

callers: set[CodeType] = set()  # functions under which calls are in a hurry


def in_a_hurry() -> bool:
    """Asked only of a call with no plan. A record is of what will run for good, so it waits."""
    frame: FrameType | None = sys._getframe() if callers and not listeners.get() else None
    while frame is not None and frame.f_code not in callers:
        frame = frame.f_back
    return frame is not None
