"""Plain PyTorch on the live pieces of a call, for the options that SDPA lacks."""

import functools

import torch

from attn_dispatch.contract import geometry, roofline
from attn_dispatch.contract.backend import Backend, Inputs, Outputs
from attn_dispatch.contract.call import SOFTMAX_FEATURES, Call
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import backends, register
from attn_dispatch.contract.requirements import Devices, Rule

from ._shared import pieces, plain

KEPT_SCORES = 2**16  # a call with more recomputes them in the backward pass


def _served_by_sdpa(call: Call, machine: Machine) -> str | None:
    sdpa = backends().get("torch_sdpa")
    return "one that it serves" if sdpa and sdpa.serves(call, machine) else None


@register
class ChunkedSoftmax(Backend):
    """Plain PyTorch that skips what causality, a window or `seqlens` hides."""

    name = "chunked_softmax"
    features = SOFTMAX_FEATURES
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
        Rule("feature", "a call that torch_sdpa refuses", _served_by_sdpa),
    )

    def run(self, call: Call, inputs: Inputs) -> Outputs:
        attend: pieces.Attend = functools.partial(_attend, call)
        # Recomputing dropout rewinds the generator, which a first-use check must never do.
        if pieces.work(call)[0] > (plain.slice_scores(call) if call.dropout_p else KEPT_SCORES):
            attend = plain.recomputed(call, attend, inputs)
        return pieces.run(call, inputs, pieces.cut(call, inputs), attend)

    def estimate(self, call: Call, machine: Machine) -> float:
        pairs, count = pieces.work(call)
        copied = 3 * roofline.least_bytes(call)
        return plain.seconds(call, machine, pairs, copied, launches=30 * count)


def _attend(call: Call, piece: pieces.Piece, x: Inputs) -> Outputs:
    position = torch.arange(piece.position, piece.position + piece.q_len, device=x.query.device)
    first, end = torch.zeros_like(position), torch.full_like(position, piece.kv_len)
    rows = geometry.within_band(call, position[None], first, end)
    part = call.but(batch=piece.batch, q_len=piece.q_len, kv_len=piece.kv_len)
    output, lse, *_ = plain.softmax(part, plain.widened(call, x), rows, piece.hides_keys(call))
    return Outputs(output.to(call.dtype), lse)
