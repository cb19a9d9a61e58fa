"""The exceptions of the public API, and the package's logger."""

import difflib
import functools
import inspect
import logging
import signal
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

logger = logging.getLogger("attn_dispatch")


class ConfigError(ValueError):
    """A setting, a config file or a backend's name is wrong."""


class NoBackendError(RuntimeError):
    """No allowed backend can serve the call."""


def choices(given: str, allowed: Iterable[str]) -> str:
    """Finish an error message with the nearest right spelling and all that is allowed."""
    names = sorted(allowed)
    nearest = difflib.get_close_matches(given, names, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Allowed: {', '.join(names)}"


def reraise_interruption(error: BaseException) -> None:
    """Call this first in an `except` that goes on: what a signal handler raised is the caller's.

    Its class may be any, and a library may have wrapped it, so it is known by its traceback.
    """
    catcher = error.__traceback__ and error.__traceback__.tb_frame.f_back
    callers = {frame for frame, _ in traceback.walk_stack(catcher)} if catcher else set()
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        if frames and frames[0] in callers:  # an earlier error, which the caller is handling
            return
        if any(map(_is_signal_handler, frames[1:], frames)):
            raise link from link.__cause__
        link = link.__cause__ or link.__context__


def _is_signal_handler(frame: FrameType, outer: FrameType) -> bool:
    # A handler is passed the frame that it interrupts. It may drop that, or uninstall itself.
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    return any(x is outer for x in arguments) or frame.f_code in map(_code_of, handlers)


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler if inspect.isroutine(handler) else handler.__call__, "__code__", None)
