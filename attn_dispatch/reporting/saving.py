"""Recorded calls as the cases of a workloads file. Every field of a `Call` is written."""

import dataclasses
import json
from collections.abc import Iterable

import torch

from attn_dispatch.bench.workloads import FIELDS, Shape, UsageError, parse
from attn_dispatch.contract.call import Call, dtype_name


def workloads_text(calls: Iterable[tuple[str, Call]]) -> str:
    """A case for each call, under a comment that holds its description."""
    lines = ["# Recorded attention calls, for `attn-dispatch tune` and `bench`.", "[recorded]"]
    for number, (description, call) in enumerate(calls, start=1):
        given = (f for f in dataclasses.fields(call) if f.init and f.name != "device")
        rest = {f.name: getattr(call, f.name) for f in given if getattr(call, f.name) != f.default}
        if call.window:  # TOML has no null, and a side this long is none
            rest["window"] = [max(call.q_len, call.kv_len) if n is None else n for n in call.window]
        keys = {"shape": [rest.pop(name) for name in Shape._fields]}
        keys |= {key: rest.pop(name) for key, name in FIELDS.items() if name in rest}
        case = keys | {"recorded": rest}
        lines += ("", f"# {description}")
        try:
            parse(case, "has no case")  # it is empty, or past a limit
            lines.append(f"call-{number} = {_toml(case)}")
        except UsageError as error:
            lines.append(f"# {error}")
    return "\n".join(lines) + "\n"


def _toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{key} = {_toml(item)}" for key, item in value.items() if item is not None)
        return f"{{ {', '.join(pairs)} }}"
    if dataclasses.is_dataclass(value):
        return _toml(vars(value))
    if isinstance(value, frozenset):
        return _toml(sorted(value))
    # For numbers, lists and plain words, JSON is TOML.
    return json.dumps(dtype_name(value) if isinstance(value, torch.dtype) else value)
