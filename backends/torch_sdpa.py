"""torch's own choice of kernel, on every device but NVIDIA's."""

import math

import torch
from torch import Tensor

from attn_dispatch import roofline, torch_private
from attn_dispatch.backend import Gradients, Inputs, Outputs, Runner
from attn_dispatch.call import Call, Feature
from attn_dispatch.machine import Machine
from attn_dispatch.registry import register
from attn_dispatch.requirements import Devices, Rule

from . import repairs, torch_kernel
from .repairs import Inner
from .torch_kernel import TorchKernel, additive_mask, aten

# With fewer keys than its vectors are wide, the CPU kernel turns a NaN row to zeros.
VECTOR_WIDTH = 16

_cpu_forward = torch._scaled_dot_product_flash_attention_for_cpu


def _has_cpu_kernel(call: Call) -> bool:
    return call.device == "cpu" and not call.dropout_p and not call.bias_grad


def _is_native(call: Call) -> bool:
    if call.seqlens or call.block or call.window or (call.is_causal and call.align != "top_left"):
        return False
    both = call.is_causal and (call.mask_shape or call.bias_shape)
    return not both or (_has_cpu_kernel(call) and not call.return_lse)


def _through_sdpa(call: Call, inner: Inner) -> Runner:
    """Where we do not call the kernel ourselves, SDPA chooses one and differentiates it."""
    if _has_cpu_kernel(call):
        return inner(call)

    def run(x: Inputs) -> Outputs:
        mask, empty = x.mask if x.bias is None else x.bias.to(call.dtype), None
        if mask is not None:
            if x.mask is not None and x.bias is not None:
                mask = mask.where(x.mask, -math.inf)
            # Not every device's kernel copes with a row that has no key.
            empty = ~(mask if x.bias is None else mask != -math.inf).any(-1, keepdim=True)
            mask = mask.masked_fill(empty, 1).expand(-1, -1, -1, call.kv_len)
        output = torch_private.sdpa(
            *x[:3],
            mask,
            call.dropout_p,
            call.is_causal,
            scale=call.scale,
            enable_gqa=call.group > 1,
        )
        return Outputs(output if empty is None else output.masked_fill(empty, 0))

    return repairs.realign(call, lambda _: run)


def _dense_rows(call: Call, inner: Inner) -> Runner:
    """The CPU kernel needs no alignment, but takes the last stride for 1.

    It lays its output out like the query, so no other dimension of the query may tie for innermost.
    """
    dense = not call.seqlens and all(strides[3] == 1 for strides in call.strides)
    if dense and call.strides:
        outer = zip((call.batch, call.heads, call.q_len), call.strides[0], strict=False)
        dense = all(size == 1 or stride > 1 for size, stride in outer)
    return repairs.realign(call.but(aligned=call.aligned or dense), inner)


def _bias_is_rounded(call: Call, _: Machine) -> torch.dtype | None:
    takes_float32 = _has_cpu_kernel(call) and call.dtype != torch.float64
    kept = (None, call.dtype, torch.float32 if takes_float32 else None)
    return None if call.bias_dtype in kept else call.bias_dtype


@register
class TorchSdpa(TorchKernel):
    """torch's own choice on CPU, MPS, XPU and ROCm."""

    name = "torch_sdpa"
    features = (
        torch_kernel.COMMON_FEATURES
        | torch_kernel.MASK_FEATURES
        | {Feature.BIAS_GRAD, Feature.DETERMINISTIC}
    )
    requires = (
        Devices("cpu", "mps", "xpu", "rocm"),
        Rule(
            "feature",
            "for an LSE: the CPU, no dropout and no gradient for the mask",
            lambda call, _: call.return_lse and not _has_cpu_kernel(call) and "lse",
        ),
        Rule("dtype", "an additive mask in the query's dtype", _bias_is_rounded),
        torch_kernel.EXACT_FLOAT32_GRADIENTS,
        torch_kernel.mask_fits(_is_native),
    )
    repairs = (
        _dense_rows,
        repairs.gather_pages,
        repairs.as_dense_mask(_is_native),
        _through_sdpa,
        repairs.pad_head_dim(1, equal=True),
    )

    def bind(self, call: Call) -> Runner:
        if call.mask_shape or call.bias_shape:
            return super().bind(call)
        # The kernel's path for masks keeps NaN, so few keys get a mask of zeros.
        mask = None
        if call.kv_len < VECTOR_WIDTH:
            wide = torch.promote_types(call.dtype, torch.float32)
            mask = torch.zeros(1, 1, 1, call.kv_len, dtype=wide, device="cpu")
        causal, scale = call.is_causal, call.scale
        return lambda x: Outputs(
            *_cpu_forward(x[0], x[1], x[2], 0.0, causal, attn_mask=mask, scale=scale)
        )

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        mask = additive_mask(call, inputs)
        if mask is None:
            return self.bind(call)(inputs)
        output, lse = _cpu_forward(
            *inputs[:3], 0.0, call.is_causal, attn_mask=mask, scale=call.scale
        )
        return Outputs(output, torch_kernel.mark_empty_rows(lse, mask) if call.return_lse else lse)

    def torch_differentiates(self, call: Call) -> bool:
        return True

    def kernel_backward(self, call: Call, x: Inputs, outputs: Outputs, grad: Tensor) -> Gradients:
        query, key, value = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            grad, x.query, x.key, x.value, outputs.output, outputs.lse, 0.0, call.is_causal,
            attn_mask=additive_mask(call, x), scale=call.scale,
        )  # fmt: skip
        return Gradients(query, key, value)

    def estimate(self, call: Call, machine: Machine) -> float:
        if call.device == "cpu" and not _has_cpu_kernel(call):  # SDPA stores the scores
            pairs = roofline.all_pairs(call)
            return roofline.seconds(call, machine, pairs=pairs, extra_bytes=64 * pairs, launches=20)
        return torch_kernel.estimate(call, machine, _is_native(call), 0.7)
