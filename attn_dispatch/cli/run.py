"""`attn-dispatch run`."""

import inspect
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from attn_dispatch.bench.workloads import UsageError
from attn_dispatch.cli import startup
from attn_dispatch.cli.output import say, say_json
from attn_dispatch.reporting import journal

# Whatever follows PROGRAM is the program's, even if it looks like one of our options.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_STDERR = 2
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def run(
    program: Annotated[
        str, typer.Argument(metavar="PROGRAM", help="A Python file, or a command such as torchrun.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="The program's own arguments.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module, as for python.")] = False,
    save: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", dir_okay=False, help="Also write the calls as a workloads file."
        ),
    ] = None,
    json: Annotated[
        bool,
        typer.Option("--json", help="Print one JSON document. The program then prints to stderr."),
    ] = False,
) -> None:
    """Run an unchanged program with SDPA sent through the dispatcher, then report on its calls.

    The Python processes that it starts are included. The exit status is the program's.

    \b
    Example:
      attn-dispatch run --save calls.toml train.py --epochs 1
      attn-dispatch run torchrun --nproc-per-node 8 train.py
    """
    command = [sys.executable, "-m", program] if module else _command(program)
    if save is not None:
        if not save.parent.is_dir():
            raise UsageError(f"--save: there is no folder {save.parent}")
        if save.resolve() in (Path(name).resolve() for name in (program, *(arguments or ()))):
            raise UsageError(f"--save: {save} is the script itself, or one of its arguments")
    with tempfile.TemporaryDirectory(prefix="attn-dispatch-", ignore_cleanup_errors=True) as folder:
        status = _execute([*command, *(arguments or ())], folder, _STDERR if json else None)
        report = journal.read(Path(folder))
    try:
        if save is not None and save.exists() and not report:
            print(f"No call was recorded, so {save} is left as it was.", file=sys.stderr)
        elif save is not None:  # before the report, which a closed terminal does not take
            report.save_workloads(save)
    except OSError as error:
        raise UsageError(f"--save: {error}") from None
    finally:
        if json:
            say_json(report.to_dict())
        else:
            say(f"\n{report}")
    sys.exit(status)


def _command(program: str) -> list[str]:
    path = Path(program)
    if path.is_file():
        is_command = path.suffix.lower() != ".py" and os.access(path, os.X_OK)
        return [str(path.absolute())] if is_command else [sys.executable, "--", program]
    if path.is_dir():
        raise UsageError(f"{program} is a directory")
    found = shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program)
    if found is None:
        raise UsageError(f"there is no file or command {program}")
    return [found]


def _execute(command: list[str], folder: str, stdout: int | None) -> int:
    """Returns the exit status as a shell has it: 128 plus its number, after a signal."""
    source = f"{inspect.getsource(startup)}\ninstall({folder!r}, {sys.prefix!r})\n"
    Path(folder, "sitecustomize.py").write_text(source, encoding="utf-8")
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    try:
        child = subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)
    except OSError as error:
        raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not _has_the_keyboard():  # Ctrl-C reaches the child too
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    status = child.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _has_the_keyboard() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
