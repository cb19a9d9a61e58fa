"""What a decision gained over SDPA, and what would let a faster backend take its call."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend

from attn_dispatch import torch_private
from attn_dispatch.contract import registry
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.dispatch.decision import Decision

_BEYOND_SDPA = {Feature.SOFTCAP, Feature.ALIBI, Feature.SINKS, Feature.LINEAR, Feature.LSE}
_BEYOND_SDPA |= {Feature.GATED, Feature.TOP_K, Feature.SCALED, Feature.MASK_MOD, Feature.SCORE_MOD}
VECTOR = 8  # GPU kernels take head dims in multiples of this


def seconds_gained(decision: Decision) -> float | None:
    """For one call: the measured time of the kernel that SDPA would run, less the chosen one's."""
    if decision.chosen not in decision.measured or decision.call.features & _BEYOND_SDPA:
        return None
    kernel = _sdpa_kernel(decision.call) if decision.machine.sm else "any"
    same = (name for name, backend in registry.backends().items() if backend.sdpa_kernel == kernel)
    if (theirs := next(same, None)) is None or theirs not in decision.measured:
        return None
    return decision.eligible[theirs] - decision.eligible[decision.chosen]


def _sdpa_kernel(call: Call) -> str:
    """Ask torch, with tensors of the call's sizes that hold one row each."""

    def blank(heads: int, rows: int, width: int) -> torch.Tensor:
        row = torch.empty(width, dtype=call.dtype, device=call.device, requires_grad=call.training)
        return row.expand(call.batch, heads, rows, width)

    banded = call.window or (call.is_causal and call.align != "top_left")
    masked = call.mask_shape or call.bias_shape or call.seqlens or call.block or banded
    choice = torch_private.sdpa_choice(
        blank(call.heads, call.q_len, call.head_dim),
        blank(call.kv_heads, call.kv_len, call.head_dim),
        blank(call.kv_heads, call.kv_len, call.value_dim),
        blank(1, call.q_len, call.kv_len).detach() if masked else None,
        call.dropout_p,
        call.is_causal and not masked,
        enable_gqa=call.group > 1,
    )
    return str(SDPBackend(choice).name)


def hints(decision: Decision) -> list[str]:
    return [*_about_backends(decision), *_about_inputs(decision)]


def _about_backends(decision: Decision) -> Iterator[str]:
    call, machine, known = decision.call, decision.machine, registry.backends()
    if decision.chosen is None or decision.chosen not in known:
        return
    fastest = next(iter(decision.eligible))
    if fastest != decision.chosen and decision.because in ("forced", "rule"):
        yield f"{fastest} ranks first, but was overridden ({decision.note})"
    to_beat = known[decision.chosen].estimate(call, machine)
    for name, reasons in decision.rejected.items():
        curable = all(reason.fix or reason.code in ("disabled", "failed") for reason in reasons)
        if curable and name in known and known[name].estimate(call, machine) <= to_beat:
            cures = dict.fromkeys(reason.fix or reason.got for reason in reasons)
            yield f"{name} may be faster: {'; '.join(cures)}"
    if call.dtype in (torch.float32, torch.float64):
        narrow = replace(call, dtype=torch.float16, bias_dtype=call.bias_dtype and torch.float16)
        waiting = [n for n in decision.rejected if n in known and known[n].serves(narrow, machine)]
        if waiting := [name for name in waiting if not known[name].serves(call, machine)]:
            yield f"16-bit inputs, or autocast, would allow {', '.join(waiting)}"


def _about_inputs(decision: Decision) -> Iterator[str]:
    call = decision.call
    if decision.machine.sm is None or decision.chosen == registry.REFERENCE:
        return
    uneven = sorted({dim for dim in (call.head_dim, call.value_dim) if dim % VECTOR})
    for dim in uneven:
        yield f"head dim {dim} is being padded: a multiple of {VECTOR} needs no padding"
    if not call.aligned and not uneven:
        yield "query, key or value is being copied: its rows are strided, expanded or misaligned"
    if any(
        shape and shape[1] == 1 and min(shape[2:]) > 1
        for shape in (call.mask_shape, call.bias_shape)
    ):
        yield (
            "a dense mask is read on every call: if it is causal, a window or padding, pass that "
            "instead (in transformers, attn_implementation='attn_dispatch')"
        )
