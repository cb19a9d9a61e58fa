"""Settings: from `configure`, then the environment, then the config file."""

import logging
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attn_dispatch.errors import ConfigError, logger
from attn_dispatch.registry import normalise

if TYPE_CHECKING:
    from attn_dispatch.schema import Settings

FILE_NAME = "attn-dispatch.toml"

on_change: list[Callable[[], None]] = []

_current: "Settings | None" = None
_handler: logging.Handler | None = None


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
    from attn_dispatch import schema  # pydantic is slow to import

    environment = schema.environment()
    variable = environment.pop("config", None)
    nearby = (name for name in (FILE_NAME, "pyproject.toml") if Path(name).is_file())
    found = path or variable or next(nearby, None)
    file = Path(found or "").expanduser()
    return schema.merged(
        schema.Layer(_table(file) if found else {}, lambda key: f"{file}: {key}", file.parent),
        schema.Layer(environment, lambda key: f"{schema.PREFIX}{key.upper()}"),
        schema.Layer(keywords, lambda key: f"configure(): {key}"),
    )


def _table(path: Path) -> Mapping[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: not UTF-8 text ({error}). Save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config file: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None
    if path.name != "pyproject.toml" and "tool" not in table:
        return table
    tools = table.get("tool")
    sections = tools.items() if isinstance(tools, dict) else ()
    return next((section for name, section in sections if normalise(name) == "attn_dispatch"), {})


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
