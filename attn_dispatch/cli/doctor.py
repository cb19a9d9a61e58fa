"""`attn-dispatch doctor`."""

import math
from typing import Annotated

import typer

from attn_dispatch.bench.workloads import UsageError
from attn_dispatch.cli import options
from attn_dispatch.cli.output import say, say_json
from attn_dispatch.doctor.examine import examine
from attn_dispatch.doctor.findings import Finding

SUBJECT_WIDTH = 16


def doctor(
    backend: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Run only these backends: a,b.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="Seconds that each backend gets, compiling included.")
    ] = 180,
    json: options.Json = False,
) -> None:
    """Check the GPUs, libraries, config and cache, and run each backend in its own process.

    The exit status is 1 if something that is installed is broken.

    \b
    Example:
      attn-dispatch doctor --backend flash_attn4,xformers
    """
    if not 0 < timeout < math.inf:
        raise UsageError(f"--timeout must be a positive number of seconds, got {timeout:g}")
    findings: list[Finding] = []
    for finding in examine(timeout, options.words(backend)):
        if not json:
            if not findings or findings[-1].section != finding.section:
                say(finding.section.capitalize())
            say(_text(finding))
        findings.append(finding)
    broken = [finding.subject for finding in findings if finding.status == "broken"]
    if json:
        say_json({"broken": broken, "findings": [finding._asdict() for finding in findings]})
    else:
        say(f"\nBroken: {', '.join(broken)}" if broken else "\nNothing is broken.")
    if broken:
        raise typer.Exit(1)


def _text(finding: Finding) -> str:
    remedy = (("cause", finding.cause), ("fix", finding.fix))
    lines = [*finding.detail.splitlines(), *(f"{label}: {text}" for label, text in remedy if text)]
    head = f"  {finding.status:<8} {finding.subject:<{SUBJECT_WIDTH}} "
    return head + f"\n{'':{len(head)}}".join(lines)
