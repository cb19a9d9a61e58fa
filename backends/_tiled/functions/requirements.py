"""The functions that a kernel can evaluate. Importing this imports no Triton."""

import math
from collections.abc import Iterator

import torch

from attn_dispatch.contract.call import Call, Feature, dtype_name
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.program import Program, is_operand, parse
from attn_dispatch.contract.requirements import Rule

LONGEST = 2**28  # no index that a function is given is larger
MOST_ELEMENTS = 2**31 - 1  # of a captured tensor, whose offsets take 32 bits
_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def programs_of(call: Call) -> Iterator[Program]:
    return (parse(text) for text in (call.mask_mod, call.score_mod) if text)


def _beyond_kernels(call: Call, _: Machine) -> str | None:
    for program in programs_of(call):
        if program.beyond:
            return ", ".join(program.beyond)
        for step in program.steps:
            if step.dtype and step.dtype not in _DTYPES:
                return dtype_name(step.dtype)
    return None


def _too_large(call: Call, _: Machine) -> str | None:
    if not (call.mask_mod or call.score_mod):
        return None
    if max(call.sequences, call.batch, call.heads, call.q_len, call.kv_len) > LONGEST:
        return "a longer call"
    for name, shape in call.operands:
        if is_operand(name) and math.prod(n for n in shape if isinstance(n, int)) > MOST_ELEMENTS:
            return f"a tensor of shape {shape}"
    return None


def _sums_in_any_order(call: Call, _: Machine) -> str | None:
    learned = call.features & {Feature.CAPTURED_GRAD, Feature.ALIBI_GRAD}
    return min(learned) if learned and call.deterministic else None


FUNCTIONS_FIT = (
    Rule("feature", "functions in the pointwise set", _beyond_kernels),
    Rule("seqlen", "with a function, lengths up to 2**28 and tensors under 2**31", _too_large),
    Rule("feature", "in deterministic mode, no learned function or slopes", _sums_in_any_order),
)
