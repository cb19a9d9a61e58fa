"""Split-KV attention for a few queries against a long or paged cache."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from types import ModuleType
from typing import Any

import torch

from attn_dispatch.contract import roofline
from attn_dispatch.contract.backend import Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import (
    BF16_NEEDS_SM80,
    DTypes,
    HeadDim,
    Installed,
    Rule,
    SeqLen,
    Sm,
)

from .._shared.repairs import Inner, pad_head_dim
from .._tiled.functions.requirements import FUNCTIONS_FIT
from .plan import MAX_LENGTH, MAX_PACKED_SEQUENCES
from .tiles import MAX_HEAD_DIM, MAX_WIDTH, may_be_latent

# Past both of these, a call fills the GPU without splits, and the fused kernels are faster.
MAX_QUERIES, MAX_ROWS = 64, 16384


def _is_prefill(call: Call, machine: Machine) -> str | None:
    rows = call.batch * call.heads * call.q_len
    no_other_takes_it = call.page_size or max(call.head_dim, call.value_dim) > MAX_WIDTH
    if no_other_takes_it or call.q_len <= MAX_QUERIES or rows <= MAX_ROWS:
        return None
    return f"{call.q_len} queries, {rows} over the batch and heads"


def _too_wide(call: Call, machine: Machine) -> int:
    widest = max(call.head_dim, call.value_dim)
    return widest if call.dtype == torch.float32 and widest > 256 else 0


def _too_wide_for_turing(call: Call, machine: Machine) -> int:
    """There, operands lie in shared memory as float32."""
    return call.head_dim if call.head_dim > MAX_WIDTH and (machine.sm or 0) < 80 else 0


def _unaligned_bytes(call: Call, machine: Machine) -> int:
    dims = (call.head_dim, call.value_dim) if Feature.SCALED in call.features else ()
    return next((dim for dim in dims if dim % 16), 0)


def _too_many_sequences(call: Call, machine: Machine) -> int:
    return call.sequences if call.packed_queries and call.sequences > MAX_PACKED_SEQUENCES else 0


def _too_large(call: Call, machine: Machine) -> int:
    rows = call.batch * call.heads * call.q_len
    return rows if rows > 2**30 else 0


def _may_raise_padding(call: Call, machine: Machine) -> str | None:
    """The kernel takes the lowest bias to hide its key, and a function may show it again."""
    return "both" if call.score_mod and call.bias_shape else None


def _cut_wide_values(call: Call, inner: Inner) -> Runner:
    """Registers hold the sums of `MAX_WIDTH` columns. The rest take a launch of their own."""
    if call.value_dim <= MAX_WIDTH:
        return inner(call)
    dims = [MAX_WIDTH, call.value_dim - MAX_WIDTH]
    runs = [inner(call.but(value_dim=dim)) for dim in dims]

    def in_two(x: Inputs) -> Outputs:
        values = x.value.split(dims, 3)
        first, rest = (run(x._replace(value=v)) for run, v in zip(runs, values, strict=True))
        return first._replace(output=torch.cat((first.output, rest.output), 3))

    return in_two


@register
class TritonDecode(KernelBackend):
    """Our split-KV kernel for a few queries against a long or paged cache."""

    name = "triton_decode"
    starts_slowly = True
    requires = (
        Sm(min=75, max=121),
        Installed("triton", min="3.6"),
        DTypes(torch.float16, torch.bfloat16, torch.float32),
        BF16_NEEDS_SM80,
        HeadDim(max=MAX_HEAD_DIM),
        Rule("head_dim", "head dim at most 256 in float32", _too_wide),
        Rule("head_dim", f"head dim at most {MAX_WIDTH} before sm80", _too_wide_for_turing),
        Rule("head_dim", "with Scaled, head dims that are multiples of 16", _unaligned_bytes),
        SeqLen(max=MAX_LENGTH),
        Rule(
            "seqlen",
            f"a paged cache, a head dim over {MAX_WIDTH}, at most {MAX_QUERIES} queries, "
            f"or {MAX_ROWS} over the batch and heads",
            _is_prefill,
        ),
        Rule("seqlen", f"at most {MAX_PACKED_SEQUENCES} packed sequences", _too_many_sequences),
        Rule("seqlen", "at most 2^30 query rows", _too_large),
        *FUNCTIONS_FIT,
        Rule("feature", "no score_mod beside an additive mask", _may_raise_padding),
    )
    features = {
        Feature.CAUSAL,
        Feature.BOTTOM_RIGHT,
        Feature.WINDOW,
        Feature.MASK,
        Feature.BIAS,
        Feature.KV_LENGTHS,
        Feature.PAGED,
        Feature.SCALED,
        Feature.SOFTCAP,
        Feature.ALIBI,
        Feature.SINKS,
        Feature.MASK_MOD,
        Feature.SCORE_MOD,
        Feature.LSE,
        Feature.GQA,
        Feature.VALUE_DIM,
        Feature.DETERMINISTIC,
    }
    asserts_lengths = True
    repairs = (pad_head_dim(8), _cut_wide_values)

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        return self.bind(call)(inputs)

    def bind(self, call: Call) -> Runner:
        runners: dict[int, Runner] = {}

        def run(inputs: Inputs) -> Outputs:
            index = inputs[0].get_device()
            if (runner := runners.get(index)) is None:
                runner = runners[index] = _host().runner_for(call, inputs.query.device)
            return runner(inputs)

        return run

    def compile_ahead(self, call: Call, inputs: Inputs) -> Sequence[Future[Any]]:
        return () if self.needs_repair(call) else _host().compile_ahead(call, inputs)

    def reads_latent(self, call: Call) -> bool:
        return may_be_latent(call)

    def estimate(self, call: Call, machine: Machine) -> float:
        # A tile is computed whole, however few of its rows hold a query.
        rows = call.group * call.q_len
        set_up = 2 * roofline.TILE_SET_UP * call.batch * call.heads * call.q_len
        pairs = (roofline.live_pairs(call) + set_up) * max(16 / rows, 1)
        has_tensor_cores = (machine.sm or 0) >= 80 or call.dtype == torch.float32
        fit = min(call.head_dim / 128, 128 / call.head_dim)  # its tiles suit head dim 128
        efficiency = 0.6 * fit if has_tensor_cores else 0.05
        seen = min(roofline.live_pairs(call) / roofline.all_pairs(call) * call.q_len, 1)
        skipped = (1 - seen) * roofline.key_bytes(call)
        return roofline.seconds(
            call, machine, efficiency=efficiency, pairs=pairs, extra_bytes=-skipped, launches=4
        )


@functools.cache
def _host() -> ModuleType:
    from . import host  # imports Triton

    return host
