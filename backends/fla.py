"""flash-linear-attention's gated kernels, which compile and tune themselves at first use."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import flat, roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import DECODE_QUERIES, GATED_FEATURES, Call, Feature, dtype_name
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import Machine, installed, parse_version
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import DTypes, HeadDim, Installed, Needs, Rule, Sm

from ._shared import repairs
from ._shared.recurrence import finished

# Its chunks subtract running sums of decays, so -inf gives NaN and -10,000 swallows its neighbours.
# exp() of this is 0 in float32 too, and a chunk's sum of it still rounds less than bfloat16 does.
STRONGEST_DECAY = -104.0
# Its Python costs far less. The rest keeps calls that it cannot win from waiting for its tuner.
STEP_LAUNCHES, CHUNK_LAUNCHES = 100, 600


@functools.cache
def _function(kind: str, family: str) -> Callable[..., Any]:
    found = getattr(importlib.import_module(f"fla.ops.{family}"), f"{kind}_{family}")
    # Its wrapper hands chunks to FlashQLA where that is installed, which drops old history.
    function: Callable[..., Any] = inspect.unwrap(found) if kind == "chunk" else found
    return function


def _is_step(call: Call) -> bool:
    """Whether it runs a token at a time, in float32 throughout."""
    return call.q_len <= DECODE_QUERIES and not call.training


def _without_a_kernel(call: Call, _: Machine) -> str | None:
    lacked = call.features & {Feature.FEATURE_DECAY, Feature.L2NORM}
    return f"{min(lacked)} without beta" if lacked and Feature.BETA not in call.features else None


def _inexact_in_chunks(call: Call, _: Machine) -> str | None:
    """Its chunks round float32 to tf32, and keep their states in the inputs' dtype."""
    return None if _is_step(call) or call.dtype == torch.bfloat16 else dtype_name(call.dtype)


def _miscompiled(call: Call, machine: Machine) -> str | None:
    has_decay = Feature.HEAD_DECAY in call.features and Feature.BETA not in call.features
    triton = installed("triton") if call.training and has_decay and machine.sm == 90 else None
    return f"Triton {triton}" if triton and parse_version(triton) < (3, 7, 1) else None


def _too_large(call: Call, _: Machine) -> str | None:
    heads = call.batch * call.value_heads
    if heads > 65535 and not _is_step(call):
        return f"{heads} heads"
    rows = max(call.q_len, -(-call.q_len // 64) * call.head_dim)  # of a tensor, or of its states
    elements = heads * rows * max(call.head_dim, call.value_dim)
    return f"{elements} elements" if elements >= 2**31 else None


@register
class Fla(KernelBackend):
    """flash-linear-attention: Gated DeltaNet, KDA and Mamba-2."""

    name = "fla"
    starts_slowly = True
    requires = (
        Needs(Feature.GATED),
        Sm(min=80),
        Installed("fla-core", min="0.6.2"),
        Installed("triton"),
        DTypes(torch.float16, torch.bfloat16, torch.float32),
        HeadDim(min=16, max=256),
        Rule("feature", "beta, for l2norm or a decay for each feature", _without_a_kernel),
        Rule(
            "dtype",
            f"bfloat16, for gradients or more than {DECODE_QUERIES} tokens",
            _inexact_in_chunks,
        ),
        Rule("version", "on sm90, Triton 3.7.1 for a decay's gradients without beta", _miscompiled),
        Rule(
            "seqlen",
            "under 2^31 elements a tensor; in chunks, at most 65535 heads in the batch",
            _too_large,
        ),
    )
    # With packed sequences it reads their offsets on the host, and leaves spare rows unwritten.
    features = GATED_FEATURES - {Feature.PACKED, Feature.DETERMINISTIC}
    repairs = (repairs.skip_padding,)

    def load(self) -> None:
        _function("chunk", "gated_delta_rule")

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        return finished(call, inputs, *_attend(call, inputs))

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        """It has no public backward kernels, so the forward pass runs again under autograd."""
        with torch_private.autograd_restored():
            leaves = inputs.map(lambda _, x: x.detach().requires_grad_())
            wanted = (grads.output, flat.state_parts(grads.state)[0])
            found = flat.gradients(_attend(call, leaves), leaves.operands(), wanted)
        return Gradients(found.pop("query"), found.pop("key"), found.pop("value"), extras=found)

    def estimate(self, call: Call, machine: Machine) -> float:
        if _is_step(call):
            return roofline.seconds(call, machine, efficiency=0.02, launches=STEP_LAUNCHES)
        copied = 8 * roofline.least_bytes(call)  # each kernel hands whole tensors to the next
        return roofline.seconds(call, machine, extra_bytes=copied, launches=CHUNK_LAUNCHES)


def _attend(call: Call, x: Inputs) -> tuple[Tensor, Any]:
    """The output, and the final state if the call returns it."""
    assert call.gated is not None
    gated, is_step = call.gated, _is_step(call)
    query, key, value = (part.transpose(1, 2) for part in x.qkv)
    state = x.extras.get("state")
    keywords: dict[str, Any] = {
        "scale": call.scale,
        "initial_state": None if state is None else state.float(),
        "output_final_state": gated.return_state,
    }
    if gated.decay:
        decay = x.extras["decay"].transpose(1, 2).float()
        decay = decay if is_step else decay.clamp_min(STRONGEST_DECAY)
        name = "gk" if is_step and gated.decay == "feature" else "g"
        keywords[name] = decay if gated.decay == "feature" else decay.squeeze(3)
    if gated.has_beta:
        family = "kda" if gated.decay == "feature" and not is_step else "gated_delta_rule"
        beta = x.extras["beta"].transpose(1, 2).squeeze(3).float()
        keywords |= {"beta": beta, "use_qk_l2norm_in_kernel": gated.l2norm}
        if not (gated.decay or is_step):
            keywords["g"] = torch.zeros_like(beta)
    else:
        family = "simple_gla"
        if gated.group > 1:  # which these kernels do not know
            query, key = (part.repeat_interleave(gated.group, 2) for part in (query, key))
    function = _function("fused_recurrent" if is_step else "chunk", family)
    output, final = function(query, key, value, **keywords)
    return output.to(call.dtype).transpose(1, 2), final
