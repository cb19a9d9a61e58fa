"""The memory-efficient CUTLASS kernels that ship in torch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch.contract import geometry, roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import BF16_NEEDS_SM80, DTypes, HeadDim, Sm
from attn_dispatch.options.seqlens import Packed

from ._shared import torch_kernel
from ._shared.repairs import round_up
from ._shared.torch_kernel import (
    GRID_LIMIT,
    TorchKernel,
    additive_mask,
    aten,
    lengths,
    zero_idle_rows,
)

LSE_ROWS = 32  # the kernel pads its LSE to a multiple of this
NO_MASK, TOP_LEFT, BOTTOM_RIGHT = range(3)


def _is_native(call: Call) -> bool:
    """The kernel's own causal masks and packing, where they leave no row without a key."""
    masked = call.mask_shape or call.bias_shape
    banded = call.band != (None, None)
    if call.block or call.seqlens not in (None, "packed") or (banded and not call.is_causal):
        return False
    if call.seqlens:
        uneven = not call.square and (call.window or call.align == "bottom_right")
        return not (masked or call.dropout_p or uneven or call.sequences > GRID_LIMIT)
    if call.q_len > call.kv_len and (call.window or call.align == "bottom_right") and banded:
        return False
    if call.training and call.window and call.align == "bottom_right":
        return False  # torch 2.11's backward kernel counts a window's left edge from the top left
    return not (banded and masked and (call.return_lse or call.bias_grad or call.window))


@register
class TorchEfficient(TorchKernel):
    """The memory-efficient kernel that ships in torch."""

    name = "torch_efficient"
    sdpa_kernel = "EFFICIENT_ATTENTION"
    features = torch_kernel.MASKED_FEATURES | {Feature.BIAS_GRAD, Feature.DETERMINISTIC}
    requires = (
        Sm(min=50, max=121),
        torch_kernel.operators(
            "_scaled_dot_product_efficient_attention",
            "ops.aten._efficient_attention_forward",
            "ops.aten._efficient_attention_backward",
        ),
        DTypes(torch.float16, torch.bfloat16, torch.float32),
        BF16_NEEDS_SM80,
        HeadDim(max=65536),
        *torch_kernel.MASKED_RULES,
        torch_kernel.EXACT_FLOAT32_GRADIENTS,
        torch_kernel.mask_fits(_is_native),
    )
    repairs = torch_kernel.masked_repairs(_is_native, takes_gqa=False)

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        additive, packed = additive_mask(call, inputs), inputs.seqlens
        bias, wants_lse = _expanded(call, additive), call.training or call.return_lse
        # With no LSE, a lone query on keys whose heads have a stride of 0 loses its causal mask.
        wants_lse = wants_lse or inputs.key.stride(1) == 0
        if packed is None and call.window is None and _mask_type(call) != BOTTOM_RIGHT:
            output, lse, *seeds = torch._scaled_dot_product_efficient_attention(
                inputs.query, inputs.key, inputs.value, bias, wants_lse, call.dropout_p,
                call.is_causal, scale=call.scale,
            )  # fmt: skip
        else:
            output, lse, *seeds, _, _ = aten._efficient_attention_forward.default(
                *(x.transpose(1, 2) for x in inputs.qkv), bias, *lengths(call, inputs),
                call.dropout_p, _mask_type(call), wants_lse,
                scale=call.scale, window_size=_window_size(call),
            )  # fmt: skip
            output = output.transpose(1, 2)
        if isinstance(packed, Packed):
            zero_idle_rows(packed.cu_q, packed.cu_k, output)
        if not wants_lse:
            return Outputs(output)
        lse = (
            _packed_lse(call, lse, packed) if isinstance(packed, Packed) else lse[..., : call.q_len]
        )
        if call.return_lse:
            lse = torch_kernel.mark_empty_rows(lse, additive)
        return Outputs(output, lse, None, tuple(seeds))

    def kernel_backward(self, call: Call, x: Inputs, outputs: Outputs, grad: Tensor) -> Gradients:
        assert outputs.lse is not None
        seeds = outputs.saved or (torch.empty((), dtype=torch.int64, device="cpu"),) * 2
        query, key, value, bias = aten._efficient_attention_backward.default(
            *(t.transpose(1, 2) for t in (grad, x.query, x.key, x.value)),
            _expanded(call, additive_mask(call, x)), outputs.output.transpose(1, 2).contiguous(),
            *lengths(call, x), _padded_lse(call, outputs.lse, x), call.dropout_p, *seeds,
            _mask_type(call), call.bias_grad, scale=call.scale, window_size=_window_size(call),
            num_splits_key=1 if call.deterministic else None,
        )  # fmt: skip
        query, key, value = (gradient.transpose(1, 2) for gradient in (query, key, value))
        bias = bias.sum_to_size(x.bias.shape) if call.bias_grad and x.bias is not None else None
        return Gradients(query, key, value, bias)

    def estimate(self, call: Call, machine: Machine) -> float:
        efficiency = 0.25 if (machine.sm or 0) >= 90 else 0.45
        efficiency = 0.6 if call.dtype == torch.float32 else efficiency
        # It does not split the keys, so a few queries leave most multiprocessors idle.
        tiles = call.batch * call.kv_heads * math.ceil(call.group * call.q_len / 64)
        idle = max(machine.multiprocessors / tiles - 1, 0) * roofline.key_bytes(call)
        busy = torch_kernel.estimate(call, machine, _is_native(call), efficiency)
        return busy + idle / machine.bandwidth


def _expanded(call: Call, bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.expand(call.batch, call.heads, call.q_len, call.kv_len)


def _mask_type(call: Call) -> int:
    if not call.is_causal:
        return NO_MASK
    return TOP_LEFT if call.align == "top_left" else BOTTOM_RIGHT


def _window_size(call: Call) -> int | None:
    left = call.band[0]
    return None if left is None else left + 1


def _packed_lse(call: Call, lse: Tensor, packed: Packed) -> Tensor:
    """From the kernel's (sequences, heads, padded max_q) to (1, heads, q_len)."""
    rows = torch.arange(call.q_len, device=lse.device)
    sequence, _ = geometry.sequence_of(rows, packed.cu_q)
    slot = (rows - packed.cu_q[sequence]).clamp(0, lse.shape[2] - 1)
    return torch_kernel.mark_idle_rows(lse[sequence, :, slot].T[None], packed)


def _padded_lse(call: Call, lse: Tensor, x: Inputs) -> Tensor:
    """The LSE as the forward kernel leaves it, with infinity past each sequence's end."""
    if not isinstance(x.seqlens, Packed):
        spare = -call.q_len % LSE_ROWS
        return (pad(lse, (0, spare), value=math.inf) if spare else lse).contiguous()
    cu_q = x.seqlens.cu_q
    rows = cu_q[:-1, None] + torch.arange(round_up(call.max_q, LSE_ROWS), device=lse.device)
    padded = lse[0][:, rows.clamp(0, call.q_len - 1)].where(rows < cu_q[1:, None], math.inf)
    return padded.transpose(0, 1).contiguous()
