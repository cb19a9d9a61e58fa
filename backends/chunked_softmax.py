"""Plain PyTorch on the live pieces of a call, for the options that SDPA lacks."""

import functools

import torch

from attn_dispatch.contract import geometry, roofline
from attn_dispatch.contract.backend import Backend, Inputs, Outputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import Devices, Rule

from . import naive
from ._shared import pieces, torch_kernel
from .torch_sdpa import TorchSdpa

KEPT_SCORES = 2**16  # a call with more recomputes them in the backward pass


@register
class ChunkedSoftmax(Backend):
    """Plain PyTorch that skips what causality, a window or `seqlens` hides."""

    name = "chunked_softmax"
    features = (
        torch_kernel.COMMON_FEATURES
        | torch_kernel.MASK_FEATURES
        | {Feature.SOFTCAP, Feature.ALIBI, Feature.SINKS, Feature.DETERMINISTIC}
        | {Feature.BIAS_GRAD, Feature.ALIBI_GRAD, Feature.SINKS_GRAD}
    )
    requires = (
        Devices("cpu", "mps", "xpu", "rocm"),
        Rule(
            "feature",
            "causality, a window or seqlens",
            lambda call, _: not call.seqlens and call.band == (None, None) and "none",
        ),
        Rule(
            "feature",
            "the CPU for seqlens",
            lambda call, machine: not pieces.can_cut(call) and machine.platform,
        ),
        # It does the same work several times slower, so timing it would only delay first calls.
        Rule(
            "feature",
            "a call that torch_sdpa refuses",
            lambda call, machine: TorchSdpa().serves(call, machine) and "one that it serves",
        ),
    )

    def run(self, call: Call, inputs: Inputs) -> Outputs:
        attend = functools.partial(_attend, call)
        # Recomputing dropout rewinds the generator, which a first-use check must never do.
        if pieces.work(call)[0] > (naive.slice_scores(call) if call.dropout_p else KEPT_SCORES):
            attend = naive.recomputed(call, attend)
        return pieces.run(call, inputs, pieces.cut(call, inputs), attend)

    def estimate(self, call: Call, machine: Machine) -> float:
        pairs, count = pieces.work(call)
        copied = 3 * roofline.least_bytes(call)
        return naive.seconds(call, machine, pairs, copied, launches=30 * count)


def _attend(call: Call, piece: pieces.Piece, x: Inputs) -> Outputs:
    position = torch.arange(piece.position, piece.position + piece.q_len, device=x.query.device)
    first, end = torch.zeros_like(position), torch.full_like(position, piece.kv_len)
    rows = geometry.within_band(call, position[None], first, end)
    part = call.but(batch=piece.batch, q_len=piece.q_len, kv_len=piece.kv_len)
    output, lse, *_ = naive.softmax(part, naive.widened(call, x), rows, piece.hides_keys(call))
    return Outputs(output.to(call.dtype), lse)
