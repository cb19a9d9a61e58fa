"""The exceptions of the public API, and the package's logger."""

import difflib
import logging
from collections.abc import Iterable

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
