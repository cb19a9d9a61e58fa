"""Locks that a forked child does not inherit in a held state."""

import contextlib
import os
import threading

FORK_WAIT_SECONDS = 5.0


class ForkSafeLock:
    """A reentrant lock for a module's lifetime. Take it by `with lock.current:`.

    A fork waits a while for its holder, who may also hold a file lock or one of Python's import
    locks. Those cannot be renewed in the child, as this one is.
    """

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._wait, after_in_parent=self._resume, after_in_child=self._renew
            )

    def _renew(self) -> None:
        self.current = threading.RLock()

    def _wait(self) -> None:
        self.current.acquire(timeout=FORK_WAIT_SECONDS)

    def _resume(self) -> None:
        with contextlib.suppress(RuntimeError):  # the wait ran out
            self.current.release()
