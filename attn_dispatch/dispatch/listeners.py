"""Who is told of each call's `Decision`."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Protocol, TypeVar

from attn_dispatch.dispatch.decision import Decision


class Listener(Protocol):
    def append(self, decision: Decision, /) -> None: ...


L = TypeVar("L", bound=Listener)

# A new thread starts with the default, so what is in this list hears every thread.
whole_process: list[Listener] = []
listeners: ContextVar[Sequence[Listener]] = ContextVar(
    "attn_dispatch_record", default=whole_process
)


@contextlib.contextmanager
def listening(listener: L) -> Iterator[L]:
    """Tell `listener` of the calls that this thread or task makes inside the block."""
    token = listeners.set((*listeners.get(), listener))
    try:
        yield listener
    finally:
        listeners.reset(token)
