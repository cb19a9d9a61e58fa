"""Measurements and passed checks, on disk, shared by threads and processes."""

import functools
import hashlib
import json
import os
from pathlib import Path

import filelock
import torch

from attn_dispatch.contract.backend import Backend
from attn_dispatch.contract.locks import ForkSafeLock
from attn_dispatch.contract.machine import Machine, installed, version_text
from attn_dispatch.contract.requirements import packages
from attn_dispatch.errors import logger, reraise_interruption

FORMAT = 1
LOCK_SECONDS = 10
LEAST, MOST = 1e-15, 1e9  # of a stored number

Entry = dict[str, float]

_lock = ForkSafeLock()  # held around the file lock, so that a child is not forked with that


@functools.cache
def identity(backend: Backend) -> str:
    """A backend's name with a digest that changes when its code or its packages do."""
    code = getattr(type(backend).run, "__code__", None)
    constants = [c for c in code.co_consts if isinstance(c, int | float | str)] if code else []
    versions = list(packages(backend.requires).values())
    return f"{backend.name}@{_digest(repr((code and code.co_code, constants, versions)))}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


class Store:
    """One JSON file for one machine: named entries, each a number for each backend."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        self._machine = (
            f"{machine.name}, {machine.multiprocessors} multiprocessors, "
            f"torch {torch.__version__}, cuDNN {version_text(machine.cudnn or (0,))}, "
            f"attn-dispatch {installed('attn-dispatch')}"
        )
        self.path = folder / f"measurements-{_digest(self._machine)}.json"
        self._on_disk = True
        self._warned = False
        self._entries = self._read()

    def get(self, name: str) -> Entry:
        return self._entries.get(name, {})

    def refresh(self) -> None:
        """Take in what other processes have written."""
        with _lock.current:
            self._entries = {**self._entries, **self._read()}

    def put(self, name: str, entry: Entry) -> None:
        with _lock.current:
            self._entries[name] = entry
            if not self._on_disk:
                return
            try:
                self._write(name, entry)
            except (OSError, NotImplementedError) as error:  # some file systems have no locks
                reraise_interruption(error)
                self._on_disk = False
                self._warn(f"cannot be written ({error}); measurements stay in memory")

    def _write(self, name: str, entry: Entry) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path.with_suffix(".lock"), timeout=LOCK_SECONDS):
            self._entries = {**self._entries, **self._read(), name: entry}
            if not self._on_disk:
                return
            content = {"format": FORMAT, "machine": self._machine, "entries": self._entries}
            draft = self.path.with_suffix(".tmp")
            draft.write_text(json.dumps(content, indent=1), encoding="utf-8")
            os.replace(draft, self.path)

    def _read(self) -> dict[str, Entry]:
        try:
            content = json.loads(self.path.read_bytes(), parse_int=float)
        except (OSError, ValueError, RecursionError) as error:
            reraise_interruption(error)
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                self._warn(f"cannot be read ({type(error).__name__}: {error}); starting afresh")
            return {}
        table = content if isinstance(content, dict) else {}
        found, entries = table.get("format"), table.get("entries")
        if found not in (None, FORMAT):
            # Another release wrote it and can still read it, so it is left as it is.
            self._on_disk = False
            self._warn(f"has format {str(found).removesuffix('.0')}, not {FORMAT}; it is not used")
            return {}
        if found is None or not isinstance(entries, dict):
            self._warn('has no "format" or no table of "entries"; starting afresh')
            return {}
        if bad := [name for name, entry in entries.items() if not _is_entry(entry)]:
            self._warn(f"holds other things than times in {bad}; those entries are dropped")
        return {name: entry for name, entry in entries.items() if _is_entry(entry)}

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("the cache %s %s", self.path, problem)


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(number, float) and LEAST < number < MOST for number in entry.values()
    )
