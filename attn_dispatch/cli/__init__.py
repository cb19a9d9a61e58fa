"""The `attn-dispatch` command."""

import sys
from typing import Annotated

import typer

from attn_dispatch.bench.workloads import UsageError
from attn_dispatch.cli import backends, bench, demo, doctor, explain, run, tune
from attn_dispatch.cli.output import say
from attn_dispatch.contract.machine import installed
from attn_dispatch.errors import ConfigError

app = typer.Typer(
    name="attn-dispatch",
    help="See which attention kernel runs on this machine, why, and how fast.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    explain.explain,
    backends.backends,
    tune.tune,
    bench.bench,
    doctor.doctor,
):
    app.command()(command)
app.command(context_settings=run.CONTEXT_SETTINGS)(run.run)


def _show_versions(asked: bool) -> None:
    if asked:
        others = (f"{name} {installed(name) or 'not installed'}" for name in ("torch", "triton"))
        say(f"attn-dispatch {installed('attn-dispatch')} ({', '.join(others)})")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_versions, help="Show the versions and exit.")
    ] = False,
) -> None:
    """The options that come before a command."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="attn-dispatch")
    except (UsageError, ConfigError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
