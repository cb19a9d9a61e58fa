"""Checks an output and its gradients against `naive` in float64, on sampled query rows.

The upstream gradient of the check is zero outside those rows. That makes the exact gradients of
every key and value, in every head, as cheap as the sampled output.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.bench.pattern import seeded
from attn_dispatch.bench.problem import QKV, Entry, Problem
from attn_dispatch.bench.recorded import output_of
from attn_dispatch.bench.results import Timing
from attn_dispatch.contract.registry import REFERENCE
from attn_dispatch.options.linear import Linear

SAMPLED_ROWS = 64
SAMPLED_BATCHES = 4
SAMPLED_ELEMENTS = 2**25  # of the keys and queries; one batch entry is taken whatever its size


class Verdict(NamedTuple):
    """The tensor that came nearest to its limit, or went furthest past it."""

    tensor: str
    error: float
    limit: float
    errors: Mapping[str, float] = {}  # of every tensor

    def record(self, timing: Timing) -> None:
        if not math.isfinite(self.error):
            timing.status, timing.note = "wrong", f"{self.tensor} holds NaN or infinity"
            return
        timing.error, timing.errors = self.error, dict(self.errors)
        if self.error > self.limit:
            timing.status = "wrong"
            timing.note = f"{self.tensor} is off by {self.error:.2g}; the limit is {self.limit:.2g}"


def relative_errors(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """Each error's norm over its reference's; the plain norm where the reference is all zeros."""
    pairs = zip(found, expected, strict=True)
    norms = [x.norm() for got, want in pairs for x in (got.detach().float() - want, want)]
    rows = torch.stack(norms).view(-1, 2).tolist()
    return [error / size if size > 1e-9 else error for error, size in rows]


class Reference:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        query, key, _ = problem.qkv
        self.batches: Tensor | slice = slice(None)
        self.rows: Tensor | slice = slice(None)
        self.has_keys: Tensor | bool = True
        if not problem.spec.beyond_keys:  # else no rule says what a row sees, and all are taken
            batches = SAMPLED_ELEMENTS // (query[0].numel() + key[0].numel())
            self.batches = self._sample(len(query), min(max(batches, 1), SAMPLED_BATCHES))
            self.rows = self._sample(query.shape[2], SAMPLED_ROWS)
            self.visible = problem.pattern.visible(problem.pattern.rules, self.batches, self.rows)
            self.has_keys = self.visible.any(-1, keepdim=True)
        self.upstream = self._sampled(problem.grad_out) * self.has_keys
        if problem.spec.linear:  # the first row's dq is 0 plus rounding, which dwarfs all others
            self.upstream[:, :, self.rows == 0] = 0
        self.expected = self._compute(wide=True)
        products = torch.float16 if problem.spec.recorded.get("allow_tf32") else query.dtype
        slack = 2 * max(torch.finfo(products).eps, 64 * torch.finfo(torch.float32).eps)
        plain = relative_errors(self._compute(wide=False), self.expected)
        self.limits = [2 * error + slack for error in plain]

    def _sample(self, size: int, count: int) -> Tensor:
        """The last index, the first, then random ones."""
        order = torch.randperm(size, generator=seeded())[:count].tolist()
        chosen = list(dict.fromkeys([size - 1, 0, *order]))[:count]
        return torch.tensor(chosen, device=self.problem.device)

    def _sampled(self, tensor: Tensor) -> Tensor:
        return tensor[:, :, self.rows][self.batches]

    def _compute(self, wide: bool) -> list[Tensor]:
        def leaf(name: str, tensor: Tensor) -> Tensor:
            part = tensor.detach()
            if name in QKV:
                part = self._sampled(part) if name == "q" else part[self.batches]
            part = part.clone() if name == "state" else part  # a call may write into it
            return (part.double() if wide else part).requires_grad_(tensor.requires_grad)

        tensors = {name: leaf(name, tensor) for name, tensor in self.problem.tensors.items()}
        out = self._naive(tensors)
        leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
        gradients = torch.autograd.grad(out, leaves, self.upstream.to(out.dtype)) if leaves else ()
        found = [tensor.detach().float() for tensor in (out, *gradients)]
        if gradients:  # the query's comes first, and is zero in the other rows
            whole = found[1].new_zeros(len(out), *self.problem.qkv[0].shape[1:])
            whole[:, :, self.rows] = found[1]
            found[1] = whole
        return found

    def _naive(self, x: dict[str, Tensor]) -> Tensor:
        spec, naive = self.problem.spec, partial(output_of, enable_gqa=True, backend=REFERENCE)
        if isinstance(self.rows, slice):
            qkv, options = self.problem.arguments_from(x)
            return naive(*qkv, **options | {"dropout_p": 0.0})
        query, key, value = self.problem.qkv_of(x)
        if spec.has_score_mod:
            assert isinstance(self.batches, Tensor)
            bias = self.problem.score_bias(x, self.batches, self.rows)
            return naive(query, key, value, (self.visible, bias))
        if not spec.linear:
            masks = (self.visible, x["bias"][:, :, self.rows]) if "bias" in x else self.visible
            return naive(query, key, value, masks, softcap=spec.softcap, sinks=x.get("sinks"))
        # Linear attention takes no mask by row, so each row gets the keys up to its own.
        dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
        query, key, value = query.to(wide), key.to(wide), value.to(wide)  # once for all rows
        rows = [
            naive(row, key[:, :, :end], value[:, :, :end], linear=Linear(None))
            for row, end in zip(query.split(1, 2), (self.rows + 1).tolist(), strict=True)
        ]
        return torch.cat(rows, 2).to(dtype)

    def check(self, entry: Entry, *, zero_empty_rows: bool) -> Verdict:
        """Run the entry once. Rows without keys are padding, which peers may fill as they like."""
        leaves = self.problem.leaves
        undropped = {"dropout_p": 0.0} if "dropout_p" in self.problem.spec.recorded else {}
        out = entry.restore(entry.call(**undropped))
        sampled = self._sampled(out)
        whole = {"the output": out}
        compared = [sampled if zero_empty_rows else sampled * self.has_keys]
        if self.problem.training:
            gradients = torch.autograd.grad(sampled, list(leaves.values()), self.upstream)
            for name, gradient in zip(leaves, gradients, strict=True):
                whole[f"d{name}"] = gradient
                compared.append(gradient[self.batches] if name in QKV else gradient)
        finite = torch.stack([tensor.isfinite().all() for tensor in whole.values()]).tolist()
        errors = relative_errors(compared, self.expected)
        errors = [error if ok else torch.inf for error, ok in zip(errors, finite, strict=True)]
        by_name = dict(zip(whole, errors, strict=True))
        verdicts = map(partial(Verdict, errors=by_name), whole, errors, self.limits)
        return max(verdicts, key=lambda verdict: verdict.error / verdict.limit)
