"""Attention on picked keys, gathered once for all the heads that share them."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import torch

from attn_dispatch.contract import roofline
from attn_dispatch.contract.call import Call, Feature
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

from .._shared.planned import PlannedBackend
from .._shared.repairs import pad_head_dim, round_up
from .._tiled.host.tiles import width_of
from .._tiled.latent.plan import serves
from . import plan
from .tiles import Kernel, tiles_for

if TYPE_CHECKING:
    from .host import Passes

_DIM_STEP = 8  # head dims are padded to a multiple
_CACHE_SPEED = 2.3  # of the second-level cache, where picked keys are found, to that of memory


def _outgrows_shared_memory(call: Call, machine: Machine) -> str | None:
    """A `Call` does not say whether its value is latent, so there must be room for both."""
    if not (machine.sm and call.pick_block and call.head_dim and call.value_dim and call.kv_len):
        return None
    head_dim, value_dim = (round_up(dim, _DIM_STEP) for dim in (call.head_dim, call.value_dim))
    padded = call.but(head_dim=head_dim, value_dim=value_dim)
    kernels: list[Kernel] = ["forward", *(plan.backward_kernels(padded) if call.training else ())]
    latent = {False, value_dim <= head_dim}
    if all(tiles_for(padded, machine, *each) for each in itertools.product(kernels, latent)):
        return None
    return f"head dims {call.head_dim} and {call.value_dim}, with {machine.shared_memory} bytes"


def _too_wide(call: Call, machine: Machine) -> int:
    widest = max(call.head_dim, call.value_dim)
    return widest if widest > 256 and (call.dtype == torch.float32 or machine.sm == 75) else 0


def _unaligned_bytes(call: Call, machine: Machine) -> int:
    rows = ((call.head_dim, call.key_dtype), (call.value_dim, call.value_dtype))
    return next((dim for dim, narrow in rows if narrow and dim % 16), 0)


def _too_many(call: Call, machine: Machine) -> int:
    most = max(call.batch * call.heads * call.q_len // 2, call.q_len, call.kv_len, call.picks)
    return most if most > plan.MAX_LENGTH else 0


def _adds_atomically(call: Call, machine: Machine) -> str | None:
    is_asked = call.deterministic and plan.has_key_gradients(call)
    return "gradients of keys or values, which are added in any order" if is_asked else None


@register
class TritonPicked(PlannedBackend):
    """Our kernels that gather a `TopK`'s keys for the heads that share them."""

    name = "triton_picked"
    starts_slowly = True
    requires = (
        Needs(Feature.TOP_K),
        Sm(min=75, max=121),
        Installed("triton", min="3.6"),
        DTypes(torch.float16, torch.bfloat16, torch.float32),
        BF16_NEEDS_SM80,
        HeadDim(max=576),
        Rule("head_dim", "head dim at most 256 in float32 or on sm75", _too_wide),
        Rule("head_dim", "with Scaled, head dims that are multiples of 16", _unaligned_bytes),
        Rule("head_dim", "rows that fit the shared memory", _outgrows_shared_memory),
        Rule("seqlen", "lengths and picks up to 2^29, and at most 2^30 query rows", _too_many),
        Rule("feature", "no backward pass in deterministic mode", _adds_atomically),
    )
    features = {
        *(Feature.TOP_K, Feature.SCALED, Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW),
        *(Feature.PACKED, Feature.KV_LENGTHS, Feature.PAGED, Feature.GQA, Feature.VALUE_DIM),
        *(Feature.SOFTCAP, Feature.ALIBI, Feature.SINKS, Feature.LSE),
        *(Feature.BACKWARD, Feature.SINKS_GRAD, Feature.LSE_GRAD, Feature.DETERMINISTIC),
    }
    asserts_lengths = True
    repairs = (pad_head_dim(_DIM_STEP),)

    def passes(self, call: Call, device: torch.device) -> Passes:
        from .host import passes_for  # imports Triton

        return passes_for(call, device)

    def reads_latent(self, call: Call) -> bool:
        return call.value_dim <= call.head_dim and call.key_dtype == call.value_dtype

    def estimate(self, call: Call, machine: Machine) -> float:
        """Fitted to an H100. A key that could hold its value is taken to."""
        rows = min(width_of(call.group), 64)
        gathers = roofline.live_pairs(call) / call.group * -(-call.group // rows)
        size = (call.key_dtype or call.dtype).itemsize
        gathered = gathers * (call.head_dim + call.value_dim) * size
        has_tensor_cores = (machine.sm or 0) >= 80 or call.dtype == torch.float32
        efficiency = (0.45 if rows == 64 else 0.3) if has_tensor_cores else 0.05
        if call.head_dim >= 512 and serves(call, machine, call.group):
            efficiency, gathered = 0.85, gathers * call.head_dim * size
        set_up = roofline.TILE_SET_UP * call.batch * call.kv_heads * call.q_len
        seconds = roofline.seconds(
            call,
            machine,
            efficiency=efficiency,
            pairs=(gathers + set_up) * rows,
            extra_bytes=max(gathered / _CACHE_SPEED - roofline.key_bytes(call), 0),
            launches=5,
        )
        if plan.backward_kernels(call) == ("scatter",):
            seconds += 4 * gathers * (call.head_dim + call.value_dim) / machine.bandwidth
        return seconds
