"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from attn_dispatch.bench.workloads import UsageError

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document in place of text.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:1, ... Default: the GPU, if there is one.")
]
Gpu = Annotated[
    str | None, typer.Option(help="Answer for another GPU: sm86, 8.6, or a name such as A100.")
]
Workloads = Annotated[
    Path | None,
    typer.Argument(metavar="FILE", help="A workloads file. Default: the one in the package."),
]
Cases = Annotated[
    list[str] | None,
    typer.Option("--case", "-c", metavar="NAMES", help="Cases, by name or pattern: a,b or 'a*'."),
]
Groups = Annotated[
    list[str] | None,
    typer.Option("--group", "-g", metavar="NAMES", help="Groups of cases, or `suite`."),
]


def words(values: list[str] | None) -> list[str]:
    """An option may be repeated, or hold several values between commas."""
    return [word.strip() for value in values or () for word in value.split(",") if word.strip()]


def resolve_device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    present = ["cpu"]
    if accelerator:
        numbered = (f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))
        present += [accelerator.type, *numbered]
    if name.strip().lower() not in present:
        raise UsageError(f"--device: no {name!r} here. This machine has: {', '.join(present)}")
    return torch.device(name.strip().lower())
