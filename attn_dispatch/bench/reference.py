"""Checks an output and its gradients against the float64 formula, on sampled query rows.

The upstream gradient of the check is zero outside those rows. That makes the exact gradients of
every key and value, in every head, as cheap as the sampled output.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.bench.problem import Entry, Problem
from attn_dispatch.bench.results import Timing

SAMPLED_ROWS = 64
SAMPLED_BATCHES = 4
SAMPLED_ELEMENTS = 2**25  # of the keys and queries; one batch entry is taken whatever its size
LINEAR_EPS = 1e-6


class Verdict(NamedTuple):
    """The tensor that came nearest to its limit, or went furthest past it."""

    tensor: str
    error: float
    limit: float

    def record(self, timing: Timing) -> None:
        if not math.isfinite(self.error):
            timing.status, timing.note = "wrong", f"{self.tensor} holds NaN or infinity"
            return
        timing.error = self.error
        if self.error > self.limit:
            timing.status = "wrong"
            timing.note = f"{self.tensor} is off by {self.error:.2g}; the limit is {self.limit:.2g}"


def formula(
    problem: Problem,
    qkv: Sequence[Tensor],
    visible: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention as plain eager code, in the dtype of its inputs."""
    query, key, value = qkv
    by_head, by_group = query.shape[:3], (*key.shape[:2], -1)
    scores = (query.reshape(*by_group, query.shape[-1]) @ key.mT).view(*by_head, -1)
    if problem.spec.linear:
        assert visible is not None
        scores = scores * visible
        total = scores.sum(-1, keepdim=True, dtype=torch.promote_types(query.dtype, torch.float32))
        weights = (scores / (total + LINEAR_EPS)).to(query.dtype)
    else:
        scores = scores * query.shape[-1] ** -0.5
        if cap := problem.spec.softcap:
            scores = cap * torch.tanh(scores / cap)
        if bias is not None:
            scores = scores + bias
        if visible is not None:
            scores = torch.where(visible, scores, torch.finfo(scores.dtype).min)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*by_head, 1)], dim=-1)
        weights = scores.softmax(-1)[..., : key.shape[2]]
    return (weights.reshape(*by_group, key.shape[2]) @ value).view(*by_head, -1)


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
        batches = SAMPLED_ELEMENTS // (query[0].numel() + key[0].numel())
        self.batches = self._sample(len(query), min(max(batches, 1), SAMPLED_BATCHES))
        self.rows = self._sample(query.shape[2], SAMPLED_ROWS)
        self.visible = problem.pattern.visible(problem.pattern.rules, self.batches, self.rows)
        self.has_keys = self.visible.any(-1, keepdim=True)
        self.upstream = self._sampled(problem.grad_out) * self.has_keys
        self.expected = self._compute(torch.float64)
        dtype = problem.spec.torch_dtype
        slack = 2 * max(torch.finfo(dtype).eps, 64 * torch.finfo(torch.float32).eps)
        plain = relative_errors(self._compute(dtype), self.expected)
        self.limits = [2 * error + slack for error in plain]

    def _sample(self, size: int, count: int) -> Tensor:
        """The last index, the first, then random ones."""
        order = torch.randperm(size, generator=torch.Generator().manual_seed(0))[:count].tolist()
        chosen = list(dict.fromkeys([size - 1, 0, *order]))[:count]
        return torch.tensor(chosen, device=self.problem.device)

    def _sampled(self, tensor: Tensor) -> Tensor:
        return tensor[:, :, self.rows][self.batches]

    def _compute(self, dtype: torch.dtype) -> list[Tensor]:
        problem = self.problem

        def leaf(tensor: Tensor) -> Tensor:
            return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)

        qkv = [leaf(tensor[self.batches]) for tensor in problem.qkv]
        bias, sinks = (None if t is None else leaf(t) for t in (problem.bias, problem.sinks))
        sampled = (qkv[0][:, :, self.rows], *qkv[1:])
        bias_rows = None if bias is None else bias[:, :, self.rows]
        out = formula(problem, sampled, self.visible, bias_rows, sinks) * self.has_keys
        leaves = [t for t in (*qkv, bias, sinks) if t is not None and t.requires_grad]
        gradients = torch.autograd.grad(out, leaves, self.upstream.to(dtype)) if leaves else ()
        return [tensor.detach().float() for tensor in (out, *gradients)]

    def check(self, entry: Entry, *, zero_empty_rows: bool) -> Verdict:
        """Run the entry once. Rows without keys are padding, which peers may fill as they like."""
        out = entry.restore(entry.call())
        sampled = self._sampled(out)
        whole, compared = [out], [sampled if zero_empty_rows else sampled * self.has_keys]
        if self.problem.training:
            gradients = torch.autograd.grad(sampled, self.problem.leaves, self.upstream)
            whole += gradients
            compared += [*(gradient[self.batches] for gradient in gradients[:3]), *gradients[3:]]
        extra = ["dbias"] * (self.problem.spec.mask == "trainable_bias") + ["dsinks"]
        names = ["the output", "dq", "dk", "dv", *extra]
        finite = torch.stack([tensor.isfinite().all() for tensor in whole]).tolist()
        verdicts = [
            Verdict(names[index], error if finite[index] else torch.inf, self.limits[index])
            for index, error in enumerate(relative_errors(compared, self.expected))
        ]
        return max(verdicts, key=lambda verdict: verdict.error / verdict.limit)
