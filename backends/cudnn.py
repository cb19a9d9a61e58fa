"""cuDNN's fused attention, through the operators that ship in torch."""

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine, version_text
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import DTypes, Rule, SeqLen, Sm

from ._shared import torch_kernel
from ._shared.repairs import round_up
from ._shared.torch_kernel import TorchKernel, additive_mask, aten, fits_sdpa


def _too_wide(call: Call, machine: Machine) -> str | None:
    """128 everywhere. Hopper and data-centre Blackwell take more, as torch's version allows."""
    dims = round_up(call.head_dim, 8), round_up(call.value_dim, 8)
    if max(dims) <= 128 or (max(dims) <= 256 and _takes_wide(dims, call, machine)):
        return None
    return f"{call.head_dim} and {call.value_dim}"


def _takes_wide(dims: tuple[int, int], call: Call, machine: Machine) -> bool:
    cudnn = machine.cudnn or ()
    if machine.sm not in (90, 100, 103):
        return False
    if dims == (192, 128):
        return cudnn >= (9, 11)
    trains_any_width = machine.sm == 90 and machine.torch < (2, 12) and dims[0] == dims[1]
    if call.training and dims != (256, 256) and not trains_any_width:
        return False
    if machine.torch < (2, 12):
        return machine.sm == 90 and cudnn >= (9, 10)
    return cudnn > (9, 22, 0)


def _unsafe_dropout(call: Call, machine: Machine) -> str | None:
    if not call.dropout_p:
        return None
    if (9, 11) <= (machine.cudnn or ()) < (9, 14):
        return f"cuDNN {version_text(machine.cudnn or ())}"
    if call.dropout_p * 16 % 1:
        return f"dropout_p {call.dropout_p}"
    return "one query" if (call.max_q or call.q_len) == 1 else None


def _decodes_wrongly(call: Call, machine: Machine) -> str | None:
    """pytorch#193893. Paged queries that are packed run as a batch of `max_q` rows."""
    cudnn = (*(machine.cudnn or ()), 0, 0, 0)[:3]
    is_faulty = (9, 19, 0) <= cudnn <= (9, 25, 0) and cudnn != (9, 24, 1)
    if is_faulty and (machine.sm or 0) // 10 in (10, 11) and (call.max_q or call.q_len) == 1:
        return f"cuDNN {version_text(cudnn)} on sm{machine.sm}"
    return None


def _leaves_half_a_tile_open(call: Call, _: Machine) -> str | None:
    """Its backward pass then weighs 64 keys that do not exist, and overflows on low scores."""
    if call.seqlens == "packed":  # its tiles have no such width
        return None
    hidden = call.is_causal and fits_sdpa(call) and call.q_len <= call.kv_len
    return (
        f"{call.kv_len} keys" if call.training and call.kv_len % 128 == 64 and not hidden else None
    )


@register
class Cudnn(TorchKernel):
    """cuDNN's fused attention."""

    name = "cudnn"
    sdpa_kernel = "CUDNN_ATTENTION"
    plans_per_shape = True
    features = torch_kernel.MASKED_FEATURES
    requires = (
        Sm(min=80, max=121),
        Rule(
            "version",
            "cuDNN 9 or newer",
            lambda _, machine: (
                machine.sm
                and (machine.cudnn or ()) < (9,)
                and version_text(machine.cudnn or ()) + ("" if machine.cudnn else "none")
            ),
        ),
        torch_kernel.operators(
            "_scaled_dot_product_cudnn_attention",
            "ops.aten._scaled_dot_product_cudnn_attention_backward",
        ),
        DTypes(torch.float16, torch.bfloat16),
        Rule(
            "head_dim",
            "head dim at most 128 (on sm90 to sm103, up to 256 with a recent cuDNN)",
            _too_wide,
        ),
        SeqLen(min=2, of="kv"),
        Rule(
            "version",
            "for one query on sm10x and sm11x, a cuDNN outside 9.19 to 9.25.0, or 9.24.1",
            _decodes_wrongly,
            fix="upgrade torch, which brings a newer cuDNN",
        ),
        Rule(
            "seqlen",
            "to train without is_causal, a key length that is not 64 past a multiple of 128",
            _leaves_half_a_tile_open,
        ),
        Rule(
            "feature",
            "dropout in sixteenths, on several queries, outside cuDNN 9.11 to 9.13",
            _unsafe_dropout,
        ),
        *torch_kernel.MASKED_RULES,
        torch_kernel.mask_fits(fits_sdpa),
    )
    repairs = torch_kernel.masked_repairs(fits_sdpa, takes_gqa=True)

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        bias = additive_mask(call, inputs)
        wants_lse = call.training or call.return_lse
        result = torch._scaled_dot_product_cudnn_attention(
            inputs.query, inputs.key, inputs.value, bias, wants_lse, call.dropout_p, call.is_causal,
            False, scale=call.scale,
        )  # fmt: skip
        if not wants_lse:
            return Outputs(result[0])
        lse = result[1].view(call.batch, call.heads, call.q_len)
        return Outputs(result[0], lse, None, (result[6], result[7]))

    def torch_differentiates(self, call: Call) -> bool:
        return True

    def kernel_backward(self, call: Call, x: Inputs, outputs: Outputs, grad: Tensor) -> Gradients:
        assert outputs.lse is not None
        seed, offset = outputs.saved or grad.new_empty(2, dtype=torch.int64).unbind()
        query, key, value = aten._scaled_dot_product_cudnn_attention_backward.default(
            grad, x.query, x.key, x.value, outputs.output, outputs.lse[..., None], seed, offset,
            additive_mask(call, x), None, None, call.q_len, call.kv_len, call.dropout_p,
            call.is_causal, scale=call.scale,
        )  # fmt: skip
        return Gradients(query, key, value)

    def estimate(self, call: Call, machine: Machine) -> float:
        efficiency = 0.55
        if (machine.sm or 0) // 10 in (9, 10):
            efficiency = 0.86 if max(call.head_dim, call.value_dim) > 64 else 0.53
            efficiency *= 1 if not call.training else 0.72 if call.value_dim > 128 else 0.93
        return torch_kernel.estimate(call, machine, fits_sdpa(call), efficiency)
