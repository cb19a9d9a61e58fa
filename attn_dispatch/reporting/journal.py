"""A `Report` that is on disk after every call, so that it outlives a process that is killed."""

import array
import os
import pickle
import uuid
from pathlib import Path
from typing import BinaryIO

from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.dispatch.listeners import whole_process
from attn_dispatch.errors import logger
from attn_dispatch.reporting.report import Report, Row, lock


class Journal(Report):
    """Writes NAME.counts, with a number for each row, and NAME.0, NAME.1 and so on: the rows."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._stem = folder / uuid.uuid4().hex
        self._counts: BinaryIO | None = None
        self._written: dict[int, tuple[int, object]] = {}  # by a row's id: its number and spans
        self._has_failed = False

    def append(self, decision: Decision) -> None:
        with lock.current:
            if self._has_failed:
                return
            try:
                self._write(self._count(decision))
            except OSError as error:  # a full disk must not stop the program
                self._has_failed = True
                logger.warning("later calls are left out of the report: %s", error)

    def _write(self, row: Row) -> None:
        number, spans = self._written.get(id(row), (len(self._written), None))
        if spans != row.spans:
            draft = self._stem.with_suffix(".draft")
            draft.write_bytes(pickle.dumps(row))
            draft.replace(self._stem.with_suffix(f".{number}"))
            self._written[id(row)] = number, row.spans
        if self._counts is None:
            self._counts = self._stem.with_suffix(".counts").open("wb", buffering=0)
        count = array.array("q", [row.count])
        self._counts.seek(number * count.itemsize)
        self._counts.write(count)


def keep(folder: str) -> None:
    """Record the calls of every thread of this process, and of those that it forks."""

    def start() -> None:
        others = (x for x in whole_process if not isinstance(x, Journal))
        whole_process[:] = [*others, Journal(Path(folder))]

    start()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=start)


def read(folder: Path) -> Report:
    """The journals of a folder, summed up."""
    report = Report()
    for path in folder.glob("*.counts"):
        for number, count in enumerate(array.array("q", path.read_bytes())):
            row = pickle.loads(path.with_suffix(f".{number}").read_bytes())
            row.count = count
            report.add(row)
    return report
