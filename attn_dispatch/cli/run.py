"""`attn-dispatch run`."""

import contextlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from attn_dispatch.bench.workloads import UsageError
from attn_dispatch.cli.output import say, say_json
from attn_dispatch.dispatch.listeners import whole_process
from attn_dispatch.integrations.sdpa import patch_sdpa
from attn_dispatch.reporting.report import Report

# Whatever follows SCRIPT is the script's, even if it looks like one of our options.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
INTERRUPTED = 130


def run(
    script: Annotated[
        Path, typer.Argument(metavar="SCRIPT", exists=True, dir_okay=False, help="A Python file.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own arguments.")
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", dir_okay=False, help="Also write the calls as a workloads file."
        ),
    ] = None,
    json: Annotated[
        bool,
        typer.Option("--json", help="Print one JSON document. The script then prints to stderr."),
    ] = False,
) -> None:
    """Run an unchanged script with SDPA sent through the dispatcher, then report on its calls.

    The exit status is the script's.

    \b
    Example:
      attn-dispatch run --save calls.toml train.py --epochs 1
    """
    if save is not None:
        save = save.resolve()  # the script may change directory
        if not save.parent.is_dir():
            raise UsageError(f"--save: there is no folder {save.parent}")
        if save == script.resolve():
            raise UsageError(f"--save: {save} is the script itself")
    report = Report()  # of every thread's calls, in memory that does not grow with their count
    whole_process.append(report)
    with patch_sdpa(), contextlib.redirect_stdout(sys.stderr if json else sys.stdout):
        status = _execute(script, arguments or [])
    whole_process.remove(report)
    if json:
        say_json(report.to_dict())
    else:
        say(f"\n{report}")
    if save is not None:
        try:
            report.save_workloads(save)
        except OSError as error:
            raise UsageError(f"--save: {error}") from None
    sys.exit(status)


def _execute(script: Path, arguments: list[str]) -> int | str | None:
    """Run it as `python SCRIPT ARGS` would, and return what that would exit with."""
    argv, path = sys.argv, sys.path[:]
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    except SystemExit as stop:
        return stop.code
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        sys.argv, sys.path[:] = argv, path
    return 0
