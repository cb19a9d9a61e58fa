"""`attn-dispatch explain`."""

import re
from typing import Annotated, Any

import torch
import typer
from typer import Option

from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.recorded import problem_of
from attn_dispatch.bench.workloads import CallSpec, UsageError, validated
from attn_dispatch.cli import options
from attn_dispatch.cli.output import say, say_json

MASKS = "key_padding, causal_padded, bias or trainable_bias"


def explain(
    context: typer.Context,
    shape: Annotated[str, Option(metavar="B,H,L,D", help="Batch, heads, length, head dim.")],
    dtype: Annotated[str, Option(help="bf16, fp16 or fp32.")] = "bf16",
    kv_len: Annotated[int | None, Option(min=1, help="Keys, if not L.")] = None,
    kv_heads: Annotated[int | None, Option(min=1, help="Key and value heads, if not H.")] = None,
    dv: Annotated[int | None, Option(help="Value head dim, if not D.")] = None,
    causal: Annotated[bool, Option("--causal", help="No query sees to its right.")] = False,
    align: Annotated[str, Option(help="top_left or bottom_right.")] = "top_left",
    window: Annotated[str | None, Option(metavar="LEFT,RIGHT", help="A sliding window.")] = None,
    mask: Annotated[str | None, Option(help=f"A dense tensor: {MASKS}.")] = None,
    softcap: Annotated[float | None, Option(help="Cap on the scores.")] = None,
    dropout: Annotated[float, Option(min=0, max=1, help="Dropout probability.")] = 0.0,
    alibi: Annotated[bool, Option("--alibi", help="With ALiBi slopes.")] = False,
    sinks: Annotated[bool, Option("--sinks", help="With sink logits.")] = False,
    lse: Annotated[bool, Option("--lse", help="Return the log-sum-exp too.")] = False,
    docs: Annotated[int | None, Option(help="This many packed sequences share L.")] = None,
    page: Annotated[int | None, Option(help="A paged cache with this page size.")] = None,
    block: Annotated[int | None, Option(help="Block-sparse, with this block size.")] = None,
    density: Annotated[float | None, Option(help="Share of live blocks. Default: 0.1.")] = None,
    linear: Annotated[bool, Option("--linear", help="Causal linear attention.")] = False,
    decay: Annotated[str | None, Option(help="Gated: a decay for each head or feature.")] = None,
    delta: Annotated[bool, Option("--delta", help="Gated, with the delta rule.")] = False,
    v_heads: Annotated[int | None, Option(help="Value heads of a gated call, if not H.")] = None,
    state: Annotated[bool, Option("--state", help="A gated state goes in and out.")] = False,
    train: Annotated[bool, Option("--train", help="A backward pass follows.")] = False,
    backend: Annotated[str | None, Option(help="Force these backends: a,b.")] = None,
    gpu: options.Gpu = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Say which backend a call would get, and why each other one is rejected.

    No attention runs. The exit status is 1 if nothing is eligible.

    \b
    Example:
      attn-dispatch explain --shape 2,32,4096,128 --dtype bf16 --causal --gpu sm75
    """
    batch, heads, length, head_dim = _integers("--shape", shape, "B,H,L,D")
    keys = {key: given for key, given in context.params.items() if key in CallSpec.model_fields}
    keys |= {
        "shape": [batch, heads, kv_heads or heads, length, kv_len or length, head_dim],
        "window": window and _integers("--window", window, "LEFT,RIGHT"),
        "density": 0.1 if block and density is None else density,
    }
    spec = validated(CallSpec, keys, "this call")
    # Only a real GPU's own tensors lead to the measurements that are stored for it.
    where = options.resolve_device(device)
    if gpu or where.type == "cpu":
        where = torch.device("meta")
    extra: dict[str, Any] = {"dropout_p": dropout, "return_lse": lse, "backend": backend}
    if alibi:
        extra["alibi_slopes"] = torch.ones(heads, device=where)
    try:
        decision = problem_of(Pattern(spec, where), train).explain(gpu=gpu, **extra)
    except (ValueError, TypeError, torch.OutOfMemoryError) as error:
        raise UsageError(str(error)) from None
    if json:
        say_json(decision.to_dict())
    else:
        say(str(decision))
    if decision.chosen is None:
        raise typer.Exit(1)


def _integers(option: str, text: str, form: str) -> list[int]:
    """Numbers as people paste them: 1,2 or 1x2 or (1, 2)."""
    parts = re.split(r"\s*[,xX]\s*|\s+", text.strip(" ()[]"))
    if len(parts) != len(form.split(",")) or not all(part.isdecimal() for part in parts):
        raise UsageError(f"{option}: expected whole numbers {form}, got {text!r}")
    return [int(part) for part in parts]
