"""Settings: from `configure`, then the environment, then the config file."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attn_dispatch.contract.locks import ForkSafeLock
from attn_dispatch.errors import logger
from attn_dispatch.settings import config_file

if TYPE_CHECKING:
    from attn_dispatch.settings.schema import Settings

on_change: list[Callable[[], None]] = []

_current: "Settings | None" = None
_handler: logging.Handler | None = None
_importing = ForkSafeLock()


def settings() -> "Settings":
    """The settings in force. They are read at first use."""
    return _current or _adopt(_read(None, {}))


def configure(path: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Read the settings again, from `path` if given. Keywords win over the environment.

    Choices made so far are dropped; measurements on disk are kept. On an error nothing changes.
    """
    _adopt(_read(path, settings))
    for listener in on_change:
        listener()


def _read(path: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> "Settings":
    with _importing.current:
        from attn_dispatch.settings import schema  # pydantic is slow to import

    environment = schema.environment()
    variable = environment.pop("config", None)
    asked_for = path or variable
    file = Path(os.path.expanduser(asked_for)) if asked_for else config_file.nearby()
    table = config_file.read(file, schema.Settings.model_fields, bool(asked_for)) if file else {}
    return schema.merged(
        schema.Layer(table, lambda key: f"{file}: {key}", file.parent if file else Path()),
        schema.Layer(environment, lambda key: f"{schema.PREFIX}{key.upper()}"),
        schema.Layer(keywords, lambda key: f"configure(): {key}"),
    )


def _adopt(new: "Settings") -> "Settings":
    global _current, _handler
    if _handler is not None:
        logger.removeHandler(_handler)
        logger.setLevel(logging.NOTSET)
        _handler = None
    if new.log is not None:
        _handler = logging.StreamHandler()
        _handler.setFormatter(logging.Formatter("%(name)s %(levelname)s: %(message)s"))
        logger.addHandler(_handler)
        logger.setLevel(new.log.upper())
    _current = new
    return new
