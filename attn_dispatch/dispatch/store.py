"""Measurements and passed checks, on disk, shared by threads and processes."""

import functools
import hashlib
import json
import math
import os
import threading
from pathlib import Path

import filelock
import torch

from attn_dispatch.backend import Backend
from attn_dispatch.errors import logger
from attn_dispatch.machine import Machine, installed, version_text
from attn_dispatch.requirements import Installed

FORMAT = 1
LOCK_SECONDS = 10

Entry = dict[str, float]


@functools.cache
def identity(backend: Backend) -> str:
    """A backend's name with a digest that changes when its code or its packages do."""
    code = getattr(type(backend).run, "__code__", None)
    constants = [c for c in code.co_consts if isinstance(c, int | float | str)] if code else []
    packages = [installed(n.distribution) for n in backend.requires if isinstance(n, Installed)]
    return f"{backend.name}@{_digest(repr((code and code.co_code, constants, packages)))}"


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
        self._lock = threading.Lock()
        self._entries = self._read()

    def get(self, name: str) -> Entry:
        return self._entries.get(name, {})

    def refresh(self) -> None:
        """Take in what other processes have written."""
        with self._lock:
            self._entries = {**self._entries, **self._read()}

    def put(self, name: str, entry: Entry) -> None:
        with self._lock:
            self._entries[name] = entry
            if not self._on_disk:
                return
            try:
                self._write(name, entry)
            except (OSError, NotImplementedError) as error:  # some file systems have no locks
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
            content = json.loads(self.path.read_bytes())
            if content["format"] != FORMAT:
                # Another release wrote it and can still read it, so it is left as it is.
                self._on_disk = False
                self._warn(f"has format {content['format']}, not {FORMAT}; it is not used")
                return {}
            return {
                name: {backend: _positive(number) for backend, number in entry.items()}
                for name, entry in content["entries"].items()
            }
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            self._warn(f"cannot be read ({type(error).__name__}: {error}); starting afresh")
            return {}

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("the cache %s %s", self.path, problem)


def _positive(number: float) -> float:
    if not 0 < number < math.inf:
        raise ValueError(f"{number!r} is not a time")
    return number
