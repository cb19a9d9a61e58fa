"""Runs every check in a subprocess, so that a crash or a hang becomes a finding."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from attn_dispatch.contract.registry import normalise
from attn_dispatch.doctor.findings import Finding, failure
from attn_dispatch.doctor.settings import INVALID
from attn_dispatch.errors import ConfigError, choices

MOST_PROCESSES = 4  # each holds a CUDA context


def examine(timeout: float, only: Collection[str] = ()) -> Iterator[Finding]:
    """The machine, the config, then each backend or those named, as their results come."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    findings, death = _work(environment, timeout)
    entries = {finding.subject: finding for finding in findings if finding.section == "backends"}
    names = sorted({normalise(name) for name in only} or entries)
    for name in names:
        if name not in entries and not death:
            raise ConfigError(f"--backend: unknown backend {name!r}. {choices(name, entries)}")
    yield from (finding for finding in findings if finding.section != "backends")
    if death:
        cause = "importing torch, a compiler or a plugin takes the process down"
        fix = "pip uninstall the package that the detail names"
        yield Finding("backends", "discovery", "broken", death, cause, fix)
        return
    if any(finding.subject == INVALID for finding in findings):
        environment = {
            k: v for k, v in environment.items() if not k.upper().startswith("ATTN_DISPATCH_")
        }
        environment["ATTN_DISPATCH_CONFIG"] = os.devnull

    def settle(entry: Finding) -> Finding:
        if entry.status != "pending":
            return entry
        found, death = _work(environment, timeout, entry.subject)
        return failure("backends", entry.subject, death, entry.detail) if death else found[0]

    with ThreadPoolExecutor(min(MOST_PROCESSES, os.cpu_count() or 1)) as pool:
        yield from pool.map(settle, [entries[name] for name in names])


def _work(
    environment: Mapping[str, str], timeout: float, *name: str
) -> tuple[list[Finding], str | None]:
    """The worker's results, and how it died if it did."""
    with tempfile.TemporaryDirectory() as folder:
        results, log = Path(folder, "results"), Path(folder, "log")
        results.touch()
        command = [sys.executable, "-P", "-X", "faulthandler", "-m", f"{__package__}.worker"]
        # A file, not a pipe: a compiler that outlives the worker would hold a pipe open.
        with log.open("wb") as output:
            try:
                status = subprocess.run(
                    [*command, results, *name], env=environment, timeout=timeout,
                    stdin=subprocess.DEVNULL, stdout=output, stderr=output,
                ).returncode  # fmt: skip
            except subprocess.TimeoutExpired:
                status = None
        rows = [Finding(*json.loads(line)) for line in results.read_text("utf-8").splitlines()]
        if status is None:
            return rows, f"no answer within {timeout:g} s"
        if status == 0 and rows:
            return rows, None
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return rows, f"the process died ({how}){_last_words(log.read_text(errors='replace'))}"


def _last_words(log: str) -> str:
    """Where a fatal signal struck, or else the last line printed."""
    stack = log.partition("most recent call first")[2]
    if frame := re.search(r'File "([^<"][^"]*)", line (\d+)', stack):
        return f" in {frame[1]}, line {frame[2]}"
    return "".join(f": {line}" for line in log.strip().splitlines()[-1:])
