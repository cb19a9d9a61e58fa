"""The FlashAttention 2 kernels that ship in torch."""

import math

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import DTypes, HeadDim, Rule, Sm
from attn_dispatch.options.seqlens import Packed

from ._shared import flash_common, repairs, torch_kernel
from ._shared.flash_common import from_kernel, to_kernel
from ._shared.torch_kernel import GRID_LIMIT, TorchKernel, aten, zero_idle_rows


def _too_wide_to_train(call: Call, machine: Machine) -> str | None:
    dim = max(call.head_dim, call.value_dim)
    if call.training and machine.sm in (86, 87, 89, 120, 121) and dim > 192:
        return str(dim) if dim <= 224 or call.dropout_p else None
    return None


@register
class TorchFlash(TorchKernel):
    """FlashAttention 2 as it ships in torch."""

    name = "torch_flash"
    sdpa_kernel = "FLASH_ATTENTION"
    empty_row_lse = math.inf
    features = torch_kernel.COMMON_FEATURES | {Feature.PACKED, Feature.DETERMINISTIC}
    requires = (
        Sm(min=80, max=121),
        Rule(
            "unavailable",
            "a torch built with it",
            lambda _, machine: machine.sm and not machine.torch_has_flash and "a build without",
        ),
        torch_kernel.operators(
            "_scaled_dot_product_flash_attention",
            "ops.aten._flash_attention_forward",
            "ops.aten._flash_attention_backward",
        ),
        DTypes(torch.float16, torch.bfloat16),
        HeadDim(max=256),
        Rule(
            "head_dim",
            "to train on sm86, sm89 or sm12x: head dim to 192, or over 224 without dropout",
            _too_wide_to_train,
        ),
        flash_common.RIGHT_ALIGNED,
        flash_common.WINDOW_WITHIN_KEYS,
        Rule(
            "seqlen",
            f"at most {GRID_LIMIT} packed sequences",
            lambda call, _: call.sequences > GRID_LIMIT and call.sequences,
        ),
        torch_kernel.DROPOUT_LIMITS,
        torch_kernel.HEADS_FIT_THE_GRID,
    )
    repairs = (
        repairs.split_batch(lambda _: GRID_LIMIT),
        repairs.pad_head_dim(8, equal=True),
        repairs.realign,
    )

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        query, key, value = inputs.qkv
        if call.window is None and inputs.seqlens is None:
            result = torch._scaled_dot_product_flash_attention(
                query, key, value, call.dropout_p, call.is_causal, False, scale=call.scale
            )
            output, lse, seeds = result[0], result[1], result[6:8]
        else:
            output, lse, *seeds, _ = aten._flash_attention_forward.default(
                *(to_kernel(call, x) for x in (query, key, value)), *_lengths(call, inputs),
                call.dropout_p, call.is_causal, False, **_keywords(call),
            )  # fmt: skip
            output = from_kernel(call, output)
        if isinstance(packed := inputs.seqlens, Packed):
            zero_idle_rows(packed.cu_q, packed.cu_k, output)
            lse = torch_kernel.mark_idle_rows(lse[None], packed) if call.return_lse else lse[None]
        if call.return_lse:
            lse = lse.masked_fill(lse == math.inf, -math.inf)
        return Outputs(output, lse, None, tuple(seeds))

    def torch_differentiates(self, call: Call) -> bool:
        return call.window is None and call.seqlens is None

    def kernel_backward(self, call: Call, x: Inputs, outputs: Outputs, grad: Tensor) -> Gradients:
        assert outputs.lse is not None
        seeds = outputs.saved or (grad.new_empty(2, dtype=torch.uint64),) * 2
        found = aten._flash_attention_backward.default(
            *(to_kernel(call, t) for t in (grad, x.query, x.key, x.value, outputs.output)),
            (outputs.lse[0] if call.seqlens else outputs.lse).contiguous(), *_lengths(call, x),
            call.dropout_p, call.is_causal, *seeds, **_keywords(call),
        )  # fmt: skip
        query, key, value = (from_kernel(call, gradient) for gradient in found)
        return Gradients(query, key, value)

    def estimate(self, call: Call, machine: Machine) -> float:
        efficiency = 0.38 if (machine.sm or 0) // 10 in (9, 10) else 0.65
        return torch_kernel.estimate(call, machine, True, efficiency)


def _lengths(call: Call, x: Inputs) -> tuple[Tensor | None, Tensor | None, int, int]:
    cu_q, cu_k, max_q, max_k = torch_kernel.lengths(call, x)
    # Told that no sequence has two queries, the kernel takes each to have exactly one.
    return cu_q, cu_k, max(max_q, 2) if call.seqlens else max_q, max_k


def _keywords(call: Call) -> dict[str, float | None]:
    left, right = call.window or (None, None)
    return {"scale": call.scale, "window_size_left": left, "window_size_right": right}
