"""Finding the config file, and our settings in it."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from attn_dispatch.contract.registry import normalise
from attn_dispatch.errors import ConfigError, logger, reraise_interruption

FILE_NAME = "attn-dispatch.toml"
PYPROJECT = "pyproject.toml"
TABLE = "[tool.attn-dispatch]"

_OUR_TABLE = re.compile(rb"""^[\s\["']*tool[\s"'.\]]+attn[-_ ]*dispatch(?![\w-])""", re.I | re.M)


def nearby() -> Path | None:
    """The config file of the working folder."""
    if not os.path.isfile(FILE_NAME):
        return Path(PYPROJECT) if os.path.isfile(PYPROJECT) else None
    if _has_our_table(Path(PYPROJECT)):
        logger.warning("%s of %s is not read, since %s is there", TABLE, PYPROJECT, FILE_NAME)
    return Path(FILE_NAME)


def read(path: Path, keys: Collection[str], asked_for: bool) -> dict[str, Any]:
    """The settings in a file, not yet validated. `keys` are the names of all settings."""
    is_shared = path.name == PYPROJECT
    try:
        document = _parsed(path)
    except ConfigError as error:
        if asked_for or not is_shared or _has_our_table(path):
            raise
        logger.warning("no settings are taken from %s", error)
        return {}
    tables = list(_our_tables(path, document, is_shared))
    if not is_shared:
        tables.append({key: value for key, value in document.items() if key != "tool"})
    elif strays := [key for key in document if normalise(key) in keys]:
        problem = f"{path}: {strays[0]!r} is outside {TABLE}. Write tool.attn-dispatch.{strays[0]}"
        if tables:
            raise ConfigError(problem)
        logger.warning("%s, if it is meant for attn-dispatch", problem)
    settings: dict[str, Any] = {}
    for table in tables:
        for key in table.keys() & settings.keys():
            raise ConfigError(f"{path}: the key {key!r} is given twice")
        settings |= table
    return settings


def _parsed(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        reraise_interruption(error)
        problem = f"not valid TOML: {error}"
        if isinstance(error, UnicodeDecodeError):
            problem = f"not UTF-8 text ({error}). Save it as UTF-8"
        elif isinstance(error, OSError):
            problem = f"cannot read the config file: {error.strerror}"
        raise ConfigError(f"{path}: {problem}") from None


def _has_our_table(path: Path) -> bool:
    """Asked of files that do not parse, too: UTF-16 has a zero beside each of these letters."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    text = path.read_bytes().replace(b"\0", b"").lstrip(bytes(range(128, 256)))
    return _OUR_TABLE.search(text) is not None


def _our_tables(path: Path, document: dict[str, Any], is_shared: bool) -> Iterator[dict[str, Any]]:
    """A near miss is refused. So is any other tool's table, in a file that is ours alone."""
    for outer, tables in document.items():
        if _resembles(outer, "attn_dispatch"):
            raise ConfigError(f"{path}: unknown table [{outer}]. Did you mean {TABLE}?")
        if outer == "tool" and not is_shared and not isinstance(tables, dict):
            raise ConfigError(f"{path}: tool: expected {TABLE}, got {tables!r}")
        if not (_resembles(outer, "tool") and isinstance(tables, dict)):
            continue
        for name, table in tables.items():
            if (outer, normalise(name)) == ("tool", "attn_dispatch"):
                if not isinstance(table, dict):
                    raise ConfigError(f"{path}: expected one table {TABLE}, got {table!r}")
                yield table
            elif not is_shared or _resembles(name, "attn_dispatch"):
                raise ConfigError(f"{path}: unknown table [{outer}.{name}]. Did you mean {TABLE}?")


def _resembles(given: str, name: str) -> bool:
    word = normalise(given)
    is_a_plugins = word.startswith(f"{name}_")
    return not is_a_plugins and difflib.SequenceMatcher(None, word, name).ratio() >= 0.8
