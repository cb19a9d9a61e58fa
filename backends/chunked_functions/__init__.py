"""`mask_mod` and `score_mod` in plain PyTorch, on the tiles that some query sees."""

import math
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import flat, roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import (
    FUNCTION_FEATURES,
    SOFTMAX_FEATURES,
    Call,
    Feature,
    operand,
)
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import Rule
from attn_dispatch.options.scaled import FLOAT8

from .._shared import plain, strips
from .._shared.strip_softmax import (
    Places,
    as_rows,
    attend,
    blank_rows,
    from_rows,
    seed_for,
    with_summable_operands,
)
from .search import live_slices


@register
class ChunkedFunctions(KernelBackend):
    """Plain PyTorch that runs a function in slices, and skips the tiles that it hides."""

    name = "chunked_functions"
    features = SOFTMAX_FEATURES | FUNCTION_FEATURES | {Feature.TOP_K, Feature.SCALED}
    requires = (
        Rule(
            "feature",
            "a mask_mod or a score_mod",
            lambda call, _: not (call.mask_mod or call.score_mod) and f"a {call.kind} call",
        ),
    )

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        with torch.no_grad():
            x, seed = with_summable_operands(call, inputs), seed_for(call, inputs.query.device)
            sequences = strips.sequences_of(call, x)
            results = blank_rows(call, x)
            for part in live_slices(call, x, sequences):
                at = Places(call, x, sequences, part)
                rows = at.flat_rows()
                for whole, found in zip(results, attend(at, at.taken(x), seed), strict=True):
                    whole.index_copy_(0, rows, as_rows(found).to(whole.dtype))
        # Autograd would let nobody write to a view.
        output, lse = (from_rows(whole, x.query).detach() for whole in results)
        return Outputs(output, lse, None, () if seed is None else (seed,))

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        """Each slice is computed again, and autograd's graph lives no longer than it."""
        seed = outputs.saved[0] if call.dropout_p else None
        with torch_private.no_autocast(), torch.no_grad():
            x = with_summable_operands(call, inputs)
            sequences, sums = strips.sequences_of(call, x), _Sums(call, x, grads)
            for part in live_slices(call, x, sequences):
                at = Places(call, x, sequences, part)
                sums.add(at, _gradients(at, at.taken(x), seed, grads))
            return sums.gradients(inputs)

    def estimate(self, call: Call, machine: Machine) -> float:
        pairs = roofline.live_pairs(call) * (0.5 if call.mask_mod else 1)  # nobody knows how many
        launches = 100 + 80 * math.ceil(pairs / strips.slice_scores(call))
        return plain.seconds(call, machine, pairs, 5 * roofline.least_bytes(call), launches)


def _gradients(at: Places, taken: Inputs, seed: Tensor | None, grads: Outputs) -> flat.Named:
    lse_grad = None if grads.lse is None else at.queries_of(grads.lse[..., None])[..., 0]
    given = at.queries_of(grads.output), lse_grad
    with torch_private.autograd_restored(), torch_private.own_saved_tensors():
        leaves = taken.map(lambda row, x: x.detach().requires_grad_(row.grad in at.call.features))
        return flat.gradients(attend(at, leaves, seed), leaves.operands(), given)


class _Sums:
    """Gradients in float32 or wider. Those of query, key and value are flat rows."""

    def __init__(self, call: Call, x: Inputs, grads: Outputs) -> None:
        self._x, self._totals = x, {}
        for name, t in x.operands().items():
            if (row := operand(name)).grad in call.features and t.dtype not in FLOAT8:
                shape = t.shape
                if row.follows_layout:
                    shape = torch.Size((shape[0] * shape[2] + 1, shape[1], shape[3]))
                wide = torch.promote_types(t.dtype, torch.float32)
                self._totals[name] = t.new_zeros(shape, dtype=wide)
        # The LSE of a row that no slice holds is its sink.
        self._of_sinks = None
        if grads.lse is not None and Feature.SINKS_GRAD in call.features:
            self._of_sinks = torch.nn.functional.pad(as_rows(grads.lse), (0, 0, 0, 1))

    def add(self, at: Places, found: flat.Named) -> None:
        rows, keys = at.flat_rows(), at.flat_keys(self._x.key)
        for name, total in self._totals.items():
            if name in ("query", "key", "value"):
                total.index_add_(0, rows if name == "query" else keys, as_rows(found[name]))
            elif name == "bias":
                total.index_put_(at.in_scores(total.shape), found[name].to(total), accumulate=True)
            else:
                total.add_(found[name])
        if self._of_sinks is not None:
            self._of_sinks.index_fill_(0, rows, 0)

    def gradients(self, inputs: Inputs) -> Gradients:
        if self._of_sinks is not None:
            self._totals["sinks"].add_(self._of_sinks.sum(0))
        found = {}
        for name, x in inputs.operands().items():
            if (total := self._totals.pop(name, None)) is not None:
                total = from_rows(total, x) if operand(name).follows_layout else total
                found[name] = total.to(x.dtype)
        extras = {name: found.pop(name) for name in inputs.extras if name in found}
        common: list[Any] = [found.get(name) for name in Gradients._fields[:6]]
        return Gradients._make([*common, None, extras])
