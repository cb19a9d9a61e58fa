"""xformers' memory-efficient attention, on whichever of its operators it picks."""

import math
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.contract import geometry, roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.packages import fmha
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import (
    BF16_NEEDS_SM80,
    DTypes,
    HeadDim,
    Installed,
    Rule,
    Sm,
)
from attn_dispatch.options.seqlens import Packed

from ._shared import flash_common, torch_kernel
from ._shared.repairs import round_up
from ._shared.torch_kernel import GRID_LIMIT, TorchKernel, additive_mask, zero_idle_rows

HOST_LAUNCHES = 20  # its own dispatch, on top of a kernel that is usually torch's


def _suits_flash(call: Call) -> bool:
    """Whether its flash operator takes the call. The rest go to its CUTLASS operator."""
    width = round_up(call.head_dim, 8)
    return not (
        call.dtype == torch.float32
        or width != round_up(call.value_dim, 8)
        or width > (192 if call.training else 256)
        or call.mask_shape
        or call.bias_shape
        or call.block
        or flash_common.is_cached(call)
        or flash_common.left_aligned(call)
        or flash_common.overhanging_window(call)
        or (call.seqlens and call.window and not call.is_causal)  # it has no mask class for this
        or call.sequences > GRID_LIMIT
    )


def _family(call: Call) -> Any:
    """The module whose operators must run the call, or None to let xformers pick."""
    if not _suits_flash(call):
        return fmha().cutlass
    # FlashAttention 3 reads whole tiles, into the next sequence. CUTLASS's backward kernel
    # misplaces a window that is aligned to the bottom right.
    misplaced = call.training and call.window and call.align == "bottom_right"
    return fmha().flash if call.seqlens or misplaced else None


def _is_native(call: Call) -> bool:
    is_masked_twice = call.is_causal and (call.mask_shape or call.bias_shape)
    return _suits_flash(call) or (torch_kernel.fits_sdpa(call) and not is_masked_twice)


def _no_operator(call: Call, machine: Machine) -> str | None:
    sm, flash = machine.sm or 80, _suits_flash(call)
    needs_flash = flash and (call.window or call.seqlens or call.align == "bottom_right")
    return f"sm{sm}" if (sm < 80 and needs_flash) or (sm > 90 and not flash) else None


@register
class Xformers(TorchKernel):
    """The xformers package."""

    name = "xformers"
    starts_slowly = True
    empty_row_lse = math.inf
    features = torch_kernel.MASKED_FEATURES | {Feature.BIAS_GRAD}
    requires = (
        Sm(min=60, max=121),
        Installed("xformers", min="0.0.35"),
        DTypes(torch.float16, torch.bfloat16, torch.float32),
        BF16_NEEDS_SM80,
        HeadDim(max=65536),
        Rule(
            "feature",
            "sm80 or newer for windows, packing and bottom_right; past sm90, a call that suits "
            "FlashAttention",
            _no_operator,
        ),
        *torch_kernel.MASKED_RULES,
        torch_kernel.EXACT_FLOAT32_GRADIENTS,
        torch_kernel.mask_fits(_is_native),
    )
    repairs = torch_kernel.masked_repairs(_is_native, takes_gqa=False)

    def load(self) -> None:
        fmha()

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        additive, packed = additive_mask(call, inputs), inputs.seqlens
        given = _inputs(call, inputs, additive)
        family, context = _family(call), None
        operator = family and family.FwOp
        if call.training or call.return_lse:
            output, context = fmha()._memory_efficient_attention_forward_requires_grad(
                given, operator
            )
        else:
            output = fmha()._memory_efficient_attention_forward(given, operator)
        output = output.transpose(1, 2)
        if isinstance(packed, Packed):
            zero_idle_rows(packed.cu_q, packed.cu_k, output)
        if context is None:
            return Outputs(output)
        lse = context.lse[..., : call.q_len]
        if call.return_lse:  # each operator marks a row with no key in its own way
            rows = geometry.rows_of(call, inputs)
            lse = lse.masked_fill((rows.first >= rows.end)[..., 0], -math.inf)
            lse = torch_kernel.mark_empty_rows(lse, additive)
        seeds = context.rng_state
        return Outputs(output, lse, None, (seeds,) if isinstance(seeds, Tensor) else seeds or ())

    def kernel_backward(self, call: Call, x: Inputs, outputs: Outputs, grad: Tensor) -> Gradients:
        assert outputs.lse is not None
        seeds = outputs.saved
        context = fmha().common.Context(
            lse=outputs.lse.contiguous(),
            out=outputs.output.transpose(1, 2).contiguous(),
            rng_state=seeds[0] if len(seeds) == 1 else seeds or None,
        )
        given = _inputs(call, x, additive_mask(call, x))
        family = _family(call)
        found = fmha()._memory_efficient_attention_backward(
            context, given, grad.transpose(1, 2), family and family.BwOp
        )
        query, key, value = (t.transpose(1, 2) for t in (found.dq, found.dk, found.dv))
        bias = found.db.sum_to_size(x.bias.shape) if call.bias_grad and x.bias is not None else None
        return Gradients(query, key, value, bias)

    def estimate(self, call: Call, machine: Machine) -> float:
        efficiency = 0.45 if _suits_flash(call) or call.dtype == torch.float32 else 0.25
        host = HOST_LAUNCHES * machine.launch * (roofline.TRAINING_COST if call.training else 1)
        return host + torch_kernel.estimate(call, machine, _is_native(call), efficiency)


def _inputs(call: Call, x: Inputs, additive: Tensor | None) -> object:
    bias: object
    if additive is None:
        bias = _structured_bias(call, x)
    else:
        whole = additive.detach().expand(call.batch, call.heads, call.q_len, call.kv_len)
        bias = whole.requires_grad_(call.bias_grad)
    tensors = (t.detach().transpose(1, 2) for t in x.qkv)
    return fmha().Inputs(*tensors, attn_bias=bias, p=call.dropout_p, scale=call.scale)


def _structured_bias(call: Call, x: Inputs) -> object:
    biases = fmha().attn_bias
    left, right = call.band
    if isinstance(x.seqlens, Packed):
        # The lists of offsets serve its checks alone; filling them would sync the device.
        sides = (
            biases._SeqLenInfo(seqstart=offsets, max_seqlen=longest, min_seqlen=0, seqstart_py=[])
            for offsets, longest in ((x.seqlens.cu_q, call.max_q), (x.seqlens.cu_k, call.max_k))
        )
        blocks = biases.BlockDiagonalMask(*sides)
        if left is not None:
            return blocks.make_local_attention_from_bottomright(left + 1)
        return blocks.make_causal_from_bottomright() if call.is_causal else blocks
    if call.window:
        reach = call.q_len + call.kv_len
        return biases.LocalAttentionFromBottomRightMask(
            reach if left is None else left, reach if right is None else right
        )
    if not call.is_causal:
        return None
    if call.align == "bottom_right":
        return biases.LowerTriangularFromBottomRightMask()
    return biases.LowerTriangularMask()
