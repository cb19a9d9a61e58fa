"""Gated linear attention in Triton. Importing this imports no Triton."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from attn_dispatch.contract import roofline
from attn_dispatch.contract.call import DECODE_QUERIES, GATED_FEATURES, Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import (
    BF16_NEEDS_SM80,
    DTypes,
    HeadDim,
    Installed,
    Needs,
    Rule,
    SeqLen,
    Sm,
)

from .._shared.planned import PlannedBackend
from .._shared.repairs import pad_head_dim, skip_padding

if TYPE_CHECKING:
    from .plan import GatedPlan


def takes_steps(call: Call) -> bool:
    """Up to here the recurrence takes no longer than moving its state does."""
    return not call.training and (call.max_q or call.q_len) <= DECODE_QUERIES


def _too_many_chunks(call: Call, machine: Machine) -> int:
    chunks = call.value_heads * (call.batch * (call.q_len // 16 + 1) + call.sequences)
    return chunks if chunks > 2**26 else 0


@register
class TritonGated(PlannedBackend):
    """Our kernels for gated linear attention: chunks, or steps for a few tokens."""

    name = "triton_gated"
    starts_slowly = True
    requires = (
        Needs(Feature.GATED),
        Sm(min=75, max=121),
        Installed("triton", min="3.6"),
        DTypes(torch.float16, torch.bfloat16, torch.float32),
        BF16_NEEDS_SM80,
        HeadDim(max=256),
        SeqLen(max=2**28),
        Rule("seqlen", "at most 2^26 runs of 16 tokens over all heads", _too_many_chunks),
    )
    features = GATED_FEATURES
    asserts_lengths = True
    repairs = (skip_padding, pad_head_dim(8))

    def passes(self, call: Call, device: torch.device) -> GatedPlan:
        from .plan import plan_for  # imports Triton

        return plan_for(call, device)

    def estimate(self, call: Call, machine: Machine) -> float:
        if takes_steps(call):
            return roofline.seconds(call, machine, efficiency=0.05, launches=3)
        efficiency = 0.08 if Feature.FEATURE_DECAY in call.features else 0.2
        if call.dtype == torch.float16:
            efficiency *= 0.3 if (machine.sm or 0) >= 80 else 0.05
        terms = roofline.least_bytes(call)
        return roofline.seconds(call, machine, efficiency=efficiency, extra_bytes=terms, launches=5)
