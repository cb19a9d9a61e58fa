"""What `triton_sparse` and `triton_fused` have in common. Importing this imports no Triton."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import torch

from attn_dispatch.contract import roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import FUNCTION_FEATURES, Call, Feature
from attn_dispatch.contract.kernel_backend import KernelBackend, Repair
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.requirements import BF16_NEEDS_SM80, DTypes, Installed, Rule, Sm

from .._shared.learned_slopes import slopes_as_function
from .._shared.repairs import pad_head_dim
from .functions.requirements import FUNCTIONS_FIT
from .host.tiles import MOST_ADDING_KEYS, choose, width_of

if TYPE_CHECKING:
    from .host.passes import TiledPlan


def _outgrows_shared_memory(call: Call, machine: Machine) -> str | None:
    """The smallest tiles hold 48 rows in all, or 80 in the backward pass."""
    width = max(call.head_dim, call.value_dim)
    needed = (80 if call.training else 48) * width_of(width) * call.dtype.itemsize
    if machine.sm and needed > machine.shared_memory:
        return f"head dim {width}, which takes {needed} bytes of {machine.shared_memory}"
    return None


REQUIRES = (
    Sm(min=70),
    Installed("triton", min="3.6"),
    DTypes(torch.float16, torch.bfloat16, torch.float32),
    BF16_NEEDS_SM80,
    Rule("head_dim", "rows that fit the shared memory", _outgrows_shared_memory),
    Rule("seqlen", "lengths up to 2**28", lambda call, _: _over(_longest(call), 2**28)),
    Rule(
        "seqlen",
        "fewer than 2**22 keys with a bias",
        lambda call, _: call.bias_shape and _over(call.kv_len, 2**22 - 8),
    ),
    Rule(
        "seqlen",
        "at most 2**30 tiles of 16 rows",
        lambda call, _: _over(call.batch * call.heads * (_longest(call) // 16 + 1), 2**30),
    ),
    *FUNCTIONS_FIT,
)
FEATURES = frozenset(
    {
        *(Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW, Feature.MASK, Feature.BIAS),
        *(Feature.SOFTCAP, Feature.ALIBI, Feature.SINKS, Feature.DROPOUT, Feature.LSE),
        *(Feature.GQA, Feature.VALUE_DIM, Feature.DETERMINISTIC, Feature.BACKWARD),
        *(Feature.BIAS_GRAD, Feature.SINKS_GRAD, Feature.LSE_GRAD, Feature.ALIBI_GRAD),
        *(Feature.PACKED, Feature.KV_LENGTHS, *FUNCTION_FEATURES),
    }
)


class TiledBackend(KernelBackend):
    """The shared kernels, walking the tiles that a subclass names."""

    repairs: Sequence[Repair] = (slopes_as_function, pad_head_dim(8))
    starts_slowly = True
    asserts_lengths = True

    @abc.abstractmethod
    def plan(self, call: Call, inputs: Inputs) -> TiledPlan:
        """The kernels for this call."""

    def further_checks(self, call: Call, machine: Machine) -> Sequence[Call]:
        """With keys enough for one backward kernel. A band changes none of its code."""
        long = call.but(is_causal=False, window=None, density=1.0).resized(
            batch=1, heads=min(call.group, 2), kv_heads=1, q_len=130, kv_len=MOST_ADDING_KEYS + 70
        )
        return (long,) if choose(long, machine, call.block).key_grad.adds_queries else ()

    def compile_ahead(self, call: Call, inputs: Inputs) -> Sequence[Future[Any]]:
        return () if self.needs_repair(call) else self.plan(call, inputs).compile_ahead(inputs)

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        return self.plan(call, inputs).forward(inputs)

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        return self.plan(call, inputs).backward(inputs, outputs, grads)


@functools.cache
def searching_planner() -> Callable[[Call, torch.device], TiledPlan]:
    from .search.plan import plan_for

    return plan_for


def seconds(call: Call, machine: Machine, pairs: float, speed: float, launches: float) -> float:
    """An estimate, where `speed` is relative to the kernels at their best for this head dim."""
    width = max(width_of(call.head_dim), width_of(call.value_dim))
    efficiency = {16: 0.17, 32: 0.34, 64: 0.56, 128: 0.9, 256: 0.9, 512: 0.45}.get(width, 0.1)
    efficiency *= (call.head_dim + call.value_dim) / (2 * width)
    if call.training:
        wide = 0.85 if width == 256 and machine.sm == 90 else 0.55
        efficiency *= wide if width > 128 else 0.88 if width == 128 else 1
    if (machine.sm or 0) < 80:
        efficiency *= 0.1 if call.dtype.itemsize == 2 else 0.7
    elif call.dtype.itemsize == 4:  # a share of the rate without tensor cores, which it does use
        efficiency *= 4 if call.allow_tf32 else 2.4 if machine.sm == 90 and width <= 128 else 1
    elif machine.sm != 90:  # the portable kernels
        efficiency *= 0.7
    extras = (call.bias_shape, call.softcap, call.has_alibi, call.dropout_p, call.score_mod)
    efficiency *= speed * 0.78 ** sum(map(bool, extras))
    # A tile of queries is not shared among multiprocessors.
    efficiency *= min(call.batch * call.heads * -(-call.q_len // 64) / machine.multiprocessors, 1)
    pairs = roofline.tiled_pairs(call, 64, pairs)
    return roofline.seconds(call, machine, efficiency=efficiency, pairs=pairs, launches=launches)


def _longest(call: Call) -> int:
    return max(call.q_len, call.kv_len)


def _over(value: int, limit: int) -> int | None:
    return value if value > limit else None
