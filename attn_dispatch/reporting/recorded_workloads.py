"""Recorded calls as the cases of a workloads file."""

import json
from collections.abc import Mapping
from typing import Any

from attn_dispatch.bench.workloads import UsageError, parse
from attn_dispatch.contract.call import Call, Feature, dtype_name

# A case has no key for these.
_LEFT_OUT = {Feature.DROPOUT, Feature.ALIBI, Feature.LSE, Feature.LINEAR_STATE}


def workloads_text(calls: Mapping[str, Call]) -> str:
    """A case for each call, under a comment that holds its description."""
    lines = ["# Recorded attention calls, for `attn-dispatch tune` and `bench`.", "[recorded]"]
    written: list[dict[str, Any]] = []
    for description, call in calls.items():
        keys = _keys(call)
        lines += ("", f"# {description}")
        try:
            parse(keys, "has no case")
        except UsageError as error:
            lines.append(f"# {error}")
            continue
        if lost := _lost(call):
            lines.append(f"# The case differs in: {', '.join(lost)}")
        if keys in written:
            lines.append(f"# The same as call-{written.index(keys) + 1}.")
            continue
        written.append(keys)
        # For numbers, lists and plain words, JSON is TOML.
        table = ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
        lines.append(f"call-{len(written)} = {{ {table} }}")
    return "\n".join(lines) + "\n"


def _keys(call: Call) -> dict[str, Any]:
    reach = max(call.q_len, call.kv_len)
    keys = {
        "shape": [call.batch, call.heads, call.kv_heads, call.q_len, call.kv_len, call.head_dim],
        "dtype": dtype_name(call.dtype),
        "dv": call.value_dim != call.head_dim and call.value_dim,
        "train": call.training,
        "causal": call.is_causal,
        "align": call.align != "top_left" and call.align,
        "window": call.window and [reach if side is None else side for side in call.window],
        "softcap": call.softcap,
        "mask": _mask(call),
        "docs": call.seqlens == "packed" and call.sequences,
        "page": call.page_size,
        "block": call.block,
        "density": call.block and call.density,
        "linear": call.linear is not None,
        "sinks": call.has_sinks,
    }
    return {key: value for key, value in keys.items() if value}


def _mask(call: Call) -> str | None:
    if call.bias_shape:
        return "trainable_bias" if call.bias_grad else "bias"
    if call.mask_shape and call.mask_shape[2] > 1 and call.q_len == call.kv_len:
        return "causal_padded"
    return "key_padding" if call.mask_shape or call.seqlens == "kv_lengths" else None


def _lost(call: Call) -> list[str]:
    lost = sorted(map(str, call.features & (_LEFT_OUT | {Feature.KV_LENGTHS})))
    rows = call.q_len if _mask(call) == "causal_padded" else 1
    if call.mask_shape and (
        call.bias_shape or call.mask_shape != (call.batch, 1, rows, call.kv_len)
    ):
        lost.append("mask")
    if call.bias_shape not in (None, (1, call.heads, call.q_len, call.kv_len)):
        lost.append("bias")
    if call.linear and not call.is_causal:
        lost.append("causal")
    if call.page_size and call.packed_queries:
        lost.append("packed queries")
    return lost
