"""Printing. Results go to stdout and progress to stderr; no text is ever read as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from pydantic import BaseModel
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


def say(text: str = "") -> None:
    print(text, flush=True)


def say_json(document: object) -> None:
    say(json.dumps(document, indent=2, default=BaseModel.model_dump))


def columns(rows: Iterable[Sequence[str]], align: str, indent: int = 0) -> str:
    """Rows of cells in columns. `align` has a "<" or ">" for each column."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        )
        for row in rows
    )
    return "\n".join((" " * indent + line).rstrip() for line in lines)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{3 + (seconds < 1e-4)}f} ms"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


@contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call with each finished step. Off a terminal, a step is a line."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    layout = (TextColumn(what), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *layout,
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=1,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=total)

        def advance(step: str) -> None:
            bar.update(task, advance=1, description=step)
            if not console.is_terminal:
                state = bar.tasks[0]
                line = f"{what} {state.completed}/{total} {state.elapsed:.0f} s: {step}"
                print(line, file=sys.stderr, flush=True)

        yield advance
