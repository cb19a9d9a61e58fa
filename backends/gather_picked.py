"""Plain PyTorch that gathers each query's picked keys, for a slice of the queries at a time."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import SOFTMAX_FEATURES, Call, Feature, operand
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.picks import Picked, Picks, is_latent
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import Needs
from attn_dispatch.contract.strides import rows_like

from ._shared import gathering


@register
class GatherPicked(KernelBackend):
    """Plain PyTorch whose time and memory follow a `TopK`'s picks, on any device."""

    name = "gather_picked"
    features = SOFTMAX_FEATURES - {Feature.DROPOUT} | {Feature.TOP_K, Feature.SCALED}
    requires = (Needs(Feature.TOP_K),)

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        picks, latent = Picks(call, inputs), is_latent(inputs)
        output = rows_like(inputs.query, call.value_dim)
        wide = torch.promote_types(call.dtype, torch.float32)
        lse = output.new_empty(output.shape[:3], dtype=wide)
        for queries in gathering.slices(call, picks):
            picked = picks.of(queries)
            part = gathering.taken(call, inputs, picked, latent)
            rows, lse[picked.place] = gathering.attend(call, part, picked, latent)
            output[picked.place] = rows.to(call.dtype)
        return Outputs(output, lse)

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        """Each slice is computed again, and its gradients are added where it was gathered from."""
        picks, latent, given = Picks(call, inputs), is_latent(inputs), inputs.operands()
        wide = torch.promote_types(call.dtype, torch.float32)
        totals = {
            name: x.new_zeros(x.shape, dtype=wide)
            for name, x in given.items()
            if operand(name).grad in call.features and f"{name}_scale" not in given
        }
        for queries in gathering.slices(call, picks):
            picked = picks.of(queries)
            part = gathering.taken(call, inputs, picked, latent)
            upstream = [None if x is None else x[picked.place].to(wide) for x in grads[:2]]
            with torch_private.no_autocast(), torch_private.autograd_restored():
                part = part.map(lambda _, x: x.detach())
                leaves = {n: x.requires_grad_() for n, x in part.operands().items() if n in totals}
                found = flat.gradients(gathering.attend(call, part, picked), leaves, upstream)
            for name, grad in found.items():
                _add(call, inputs, picked, name, grad, totals[name])
        rounded: dict[str, Any] = {"key": None, "value": None}  # a Scaled takes none
        rounded |= {name: x.to(given[name].dtype) for name, x in totals.items()}
        return Gradients(**rounded)

    def estimate(self, call: Call, machine: Machine) -> float:
        return gathering.seconds(call, machine)


def _add(call: Call, x: Inputs, picked: Picked, name: str, grad: Tensor, total: Tensor) -> None:
    """Undo `gathering.taken` for one operand's gradient."""
    if name == "query":
        total[picked.place] = grad[:, :, 0]
    elif name in ("key", "value"):
        entry, head, row = gathering.key_index(call, x, picked)
        rows = (entry * total.shape[1] + head) * total.shape[2] + row
        total.flatten(0, 2).index_add_(0, rows.flatten(), grad.flatten(0, 2))
    elif name == "bias":
        total.index_put_(gathering.score_index(call, total.shape, picked), grad, accumulate=True)
    elif name == "alibi_slopes":
        total.index_add_(0, picked.entry.flatten() % len(total), grad)
    else:
        total += grad
