"""Attention on picked keys, gathered once for all the heads that share them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from attn_dispatch.contract import roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import (
    BF16_NEEDS_SM80,
    DTypes,
    HeadDim,
    Installed,
    Needs,
    Rule,
    Sm,
)

from .._shared.repairs import pad_head_dim
from . import plan

if TYPE_CHECKING:
    from .host import Passes


@register
class TritonPicked(KernelBackend):
    """Our kernels that gather a `TopK`'s keys for the heads that share them."""

    name = "triton_picked"
    requires = (
        Needs(Feature.TOP_K),
        Sm(min=75, max=121),
        Installed("triton", min="3.6"),
        DTypes(torch.float16, torch.bfloat16, torch.float32),
        BF16_NEEDS_SM80,
        HeadDim(max=576),
    )
    features = {
        *(Feature.TOP_K, Feature.SCALED, Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW),
        *(Feature.PACKED, Feature.KV_LENGTHS, Feature.PAGED, Feature.GQA, Feature.VALUE_DIM),
        *(Feature.SOFTCAP, Feature.ALIBI, Feature.SINKS, Feature.LSE),
        *(Feature.BACKWARD, Feature.SINKS_GRAD, Feature.LSE_GRAD, Feature.DETERMINISTIC),
    }
    asserts_lengths = True
    repairs = (pad_head_dim(8),)

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        return _passes(call, inputs.query.device).forward(inputs)

    def bind(self, call: Call) -> Runner:
        passes_on = functools.cache(functools.partial(_passes, call))
        return lambda inputs: passes_on(inputs.query.device).forward(inputs)

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        return _passes(call, inputs.query.device).backward(inputs, outputs, grads)


def _passes(call: Call, device: torch.device) -> Passes:
    from .host import passes_for  # imports Triton

    return passes_for(call, device)
