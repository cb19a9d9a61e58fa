"""Causal linear attention in CUDA C++, compiled by NVRTC for the GPU that it runs on."""

import functools

import torch

from attn_dispatch.contract import roofline
from attn_dispatch.contract.call import LINEAR_FEATURES, Call, Feature
from attn_dispatch.contract.machine import Machine, machine_of
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import DTypes, Installed, Needs, Rule, Sm

from .._shared.planned import PlannedBackend
from .passes import Passes
from .plan import forward_plan

MAX_FEATURES = 512
MAX_VALUE_DIM = 256
MAX_ROWS = 2**30  # positions and block indices are 32-bit


def _too_wide(call: Call, machine: Machine) -> str | None:
    if call.head_dim > MAX_FEATURES:
        return f"{call.head_dim} features"
    return f"value dim {call.value_dim}" if call.value_dim > MAX_VALUE_DIM else None


def _not_causal(call: Call, machine: Machine) -> str | None:
    if call.linear is None:
        return None
    if call.q_len != call.kv_len:
        return f"{call.q_len} queries and {call.kv_len} keys"
    return None if call.is_causal or call.q_len == 1 else "is_causal=False"


def _too_long(call: Call, machine: Machine) -> int:
    rows = max(call.q_len * call.group, call.batch * call.heads * (16 + call.q_len // 256))
    return call.batch * call.heads * call.q_len if rows > MAX_ROWS else 0


@register
class CudaLinear(PlannedBackend):
    """Our CUDA C++ kernel for causal linear attention."""

    name = "cuda_linear"
    starts_slowly = True
    requires = (
        Needs(Feature.LINEAR),
        Sm(min=75, max=121),
        Installed("cuda-bindings", min="12"),
        DTypes(torch.float16, torch.bfloat16, torch.float32),
        Rule(
            "head_dim", f"at most {MAX_FEATURES} features and value dim {MAX_VALUE_DIM}", _too_wide
        ),
        Rule("feature", "causal, with as many queries as keys", _not_causal),
        Rule("seqlen", "at most 2^30 queries for each key head, and 2^30 blocks", _too_long),
    )
    features = LINEAR_FEATURES

    def passes(self, call: Call, device: torch.device) -> Passes:
        return _passes(call, device)

    def estimate(self, call: Call, machine: Machine) -> float:
        plan = forward_plan(call, machine)
        is_split = plan.split.segments > 1
        peak = machine.half_flops if call.dtype.itemsize == 2 else machine.float_flops
        reached = 0.25 * peak if plan.scan.jobs[0][0].tensor_cores else 0.3 * machine.float_flops
        moved = roofline.least_bytes(call) + is_split * roofline.key_bytes(call)
        return roofline.seconds(
            call,
            machine,
            efficiency=reached / peak,
            extra_bytes=1.05 * moved - roofline.least_bytes(call),
            launches=6 if is_split else 4,
        )


@functools.lru_cache(maxsize=256)
def _passes(call: Call, device: torch.device) -> Passes:
    return Passes(call, machine_of(device))
