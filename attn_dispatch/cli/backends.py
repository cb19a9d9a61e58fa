"""`attn-dispatch backends`: the support table, generated from the predicates."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Annotated

import torch
import typer

from attn_dispatch.bench.workloads import UsageError
from attn_dispatch.cli import options
from attn_dispatch.cli.output import say, say_json
from attn_dispatch.contract import registry
from attn_dispatch.contract.backend import Backend
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine, imagined, machine_of

MACHINE_CODES = ("device", "sm", "version", "unavailable")


def backends(
    gpu: options.Gpu = None,
    device: options.Device = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown tables, alike on every machine.")
    ] = False,
    json: options.Json = False,
) -> None:
    """List each backend: what it needs, what it supports, and whether this machine can run it.

    \b
    Example:
      attn-dispatch backends --gpu "RTX 4090"
    """
    if markdown:
        if json:
            raise UsageError("--markdown and --json exclude one another")
        say(support_table())
        return
    machine = imagined(gpu) if gpu else machine_of(options.resolve_device(device))
    rows = {name: _describe(b, machine) for name, b in sorted(registry.backends().items())}
    for name, cause in registry.unloaded.items():
        rows[name] = {"obstacles": [str(cause)], "needs": [], "features": []}
    if json:
        say_json({"machine": machine.name, "backends": rows})
        return
    say(f"On {machine.name}:")
    for name, row in rows.items():
        say(f"\n{name}: {'not usable' if row['obstacles'] else 'usable'}")
        for label, items in zip(("why not", "needs", "features"), row.values(), strict=True):
            if items:
                text = (", " if label == "features" else "; ").join(items)
                say(f"  {label:<10}" + f"\n{'':12}".join(textwrap.wrap(text, 88)))


def _describe(backend: Backend, machine: Machine) -> dict[str, list[str]]:
    plain = Call(
        device=machine.device, dtype=torch.float16, batch=1, heads=1, kv_heads=1,
        q_len=128, kv_len=128, head_dim=64, value_dim=64,
    )  # fmt: skip
    reasons = backend.rejections(plain, machine)
    return {
        "obstacles": list(dict.fromkeys(str(r) for r in reasons if r.code in MACHINE_CODES)),
        "needs": [str(need) for need in backend.requires],
        "features": [feature.value for feature in Feature if feature in backend.features],
    }


def support_table() -> str:
    """What each backend needs, then which features it serves, as two Markdown tables."""
    known = {f"`{name}`": backend for name, backend in sorted(registry.backends().items())}
    needs = [(name, "; ".join(map(str, b.requires)) or "nothing") for name, b in known.items()]
    features = [
        (f"`{feature}`", *("yes" if feature in b.features else "" for b in known.values()))
        for feature in Feature
    ]
    return f"{_markdown(('backend', 'needs'), needs)}\n\n{_markdown(('feature', *known), features)}"


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
