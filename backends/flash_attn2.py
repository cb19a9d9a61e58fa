"""flash-attn 2, through the functions that its own autograd wrappers call."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch.contract import geometry, roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import DTypes, HeadDim, Installed, Rule, Sm
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged

from ._shared import flash_common, repairs, torch_kernel
from ._shared.flash_common import from_kernel, is_cached, kernel_qkv, to_kernel
from ._shared.torch_kernel import TorchKernel

PAGE_MULTIPLE = 256
WIDE_DROPOUT_BYTES = 144 * 1024  # of shared memory, for a backward pass past head dim 192


@functools.cache
def _interface() -> Any:
    import flash_attn.flash_attn_interface as interface

    return interface


def _unfit_cache(call: Call, _: Machine) -> str | None:
    if is_cached(call) and (call.training or call.dropout_p):
        return "gradients or dropout"
    return f"pages of {call.page_size}" if call.page_size % PAGE_MULTIPLE else None


def _no_backward(call: Call, machine: Machine) -> str | None:
    """From 2.7.3 it launches nothing here, and returns the gradients' memory as it found it."""
    dim = max(call.head_dim, call.value_dim)
    is_small = machine.sm and machine.shared_memory < WIDE_DROPOUT_BYTES
    return str(dim) if call.training and call.dropout_p and dim > 192 and is_small else None


@register
class FlashAttn2(TorchKernel):
    """The flash-attn package, version 2."""

    name = "flash_attn2"
    empty_row_lse = math.inf
    requires = (
        Sm(min=80, max=121),
        Installed("flash-attn", min="2.7.1"),
        DTypes(torch.float16, torch.bfloat16),
        HeadDim(max=256),
        Rule(
            "head_dim",
            "to train with dropout on sm86, sm89 or sm12x: head dim to 192",
            _no_backward,
        ),
        flash_common.RIGHT_ALIGNED,
        flash_common.WINDOW_WITHIN_KEYS,
        Rule(
            "feature",
            f"a cache without gradients or dropout, its pages a multiple of {PAGE_MULTIPLE}",
            _unfit_cache,
        ),
        Rule(
            "feature",
            "no dropout beside a soft cap",
            lambda call, _: call.softcap and call.dropout_p and f"dropout_p {call.dropout_p}",
        ),
        # It drops the part of the bias that is constant along a causal row, which shifts the LSE.
        Rule(
            "feature",
            "no LSE of causal ALiBi",
            lambda call, _: call.has_alibi and call.is_causal and call.return_lse and "return_lse",
        ),
        torch_kernel.DROPOUT_LIMITS,
        flash_common.SEQUENCES_FIT_THE_GRID,
        torch_kernel.HEADS_FIT_THE_GRID,
    )
    features = torch_kernel.COMMON_FEATURES | {
        *(Feature.PACKED, Feature.KV_LENGTHS, Feature.PAGED),
        *(Feature.SOFTCAP, Feature.ALIBI, Feature.DETERMINISTIC),
    }
    repairs = (repairs.pad_head_dim(8, equal=True), repairs.realign)

    def load(self) -> None:
        _interface()

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        interface, seqlens = _interface(), inputs.seqlens
        tensors, keywords = kernel_qkv(call, *inputs.qkv), _keywords(call, inputs)
        seed = None
        if seqlens is None:
            output, lse, _, seed = interface._flash_attn_forward(
                *tensors, return_softmax=False, **keywords
            )
        elif call.packed_queries:
            output, lse, _, seed = interface._flash_attn_varlen_forward(
                *tensors, **_packing(call, inputs), **keywords
            )
            lse = lse[None]
        else:
            output, lse = _from_cache(call, inputs, tensors)
        output = from_kernel(call, output)
        if isinstance(seqlens, Packed | Paged) and seqlens.cu_q is not None:
            written = geometry.facing_rows(call.q_len, seqlens.cu_q, seqlens.cu_q)
            output.masked_fill_(~written[:, None], 0)
            lse = lse.where(written, math.inf)
        if call.return_lse:
            lse = lse.masked_fill(lse == math.inf, -math.inf)
        return Outputs(output, lse, None, (seed,))

    def kernel_backward(self, call: Call, x: Inputs, outputs: Outputs, grad: Tensor) -> Gradients:
        assert outputs.lse is not None
        interface = _interface()
        tensors = [to_kernel(call, t) for t in (grad, x.query, x.key, x.value, outputs.output)]
        found = [torch.empty_like(t) for t in tensors[1:4]]
        keywords = _keywords(call, x)
        keywords |= {"deterministic": call.deterministic, "rng_state": (*outputs.saved, None)[0]}
        if isinstance(x.seqlens, Packed):
            interface._flash_attn_varlen_backward(
                *tensors, outputs.lse[0].contiguous(), *found, **_packing(call, x), **keywords
            )
        else:
            interface._flash_attn_backward(*tensors, outputs.lse.contiguous(), *found, **keywords)
        query, key, value = (from_kernel(call, gradient) for gradient in found)
        return Gradients(query, key, value)

    def estimate(self, call: Call, machine: Machine) -> float:
        efficiency = 0.45 if (machine.sm or 0) // 10 in (9, 10) else 0.65
        return roofline.seconds(call, machine, efficiency=efficiency, launches=8)


def _reach(call: Call) -> tuple[int, ...]:
    return tuple(-1 if side is None else side for side in call.window or (None, None))


def _scoring(call: Call, x: Inputs) -> dict[str, object]:
    return {
        "softmax_scale": call.scale,
        "causal": call.is_causal,
        "softcap": call.softcap or 0.0,
        "alibi_slopes": None if x.alibi_slopes is None else x.alibi_slopes.squeeze(0),
    }


def _keywords(call: Call, x: Inputs) -> dict[str, object]:
    window = dict(zip(("window_size_left", "window_size_right"), _reach(call), strict=True))
    return {"dropout_p": call.dropout_p, **window, **_scoring(call, x)}


def _packing(call: Call, x: Inputs) -> dict[str, object]:
    seqlens = x.seqlens
    assert isinstance(seqlens, Packed | Paged)
    # Told that the longest has one query, it takes every sequence to have exactly one.
    packing = {"cu_seqlens_q": seqlens.cu_q, "max_seqlen_q": max(call.max_q, 2)}
    packing["max_seqlen_k"] = call.max_k
    if isinstance(seqlens, Packed):
        return {**packing, "cu_seqlens_k": seqlens.cu_k}
    cu_k = pad(seqlens.lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return {**packing, "cu_seqlens_k": cu_k, "block_table": seqlens.block_table}


def _from_cache(call: Call, x: Inputs, tensors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    cache = x.seqlens
    assert isinstance(cache, KVLengths | Paged)
    starts = cache.starts if isinstance(cache, KVLengths) else None
    output, lse = _interface().flash_attn_with_kvcache(
        *tensors,
        cache_seqlens=cache.lengths,
        cache_leftpad=None if starts is None else torch.minimum(starts, cache.lengths),
        block_table=cache.block_table if isinstance(cache, Paged) else None,
        window_size=_reach(call),
        return_softmax_lse=True,
        **_scoring(call, x),
    )
    return output, lse
