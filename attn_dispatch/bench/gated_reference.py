"""Checks a gated case against float64 chunks, at every token of a few value heads.

The check's upstream gradient is zero in the other heads, so a key head's gradient is exact too.
"""

import itertools
import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.bench.problem import Entry, Problem
from attn_dispatch.bench.reference import Verdict

SPREAD_HEADS = 4
OUTPUT, FINAL_STATE = "the output", "the final state"
# In a head that forgets at once these are almost 0, so their error is taken over all the heads.
POOLED = ("ddecay", "dbeta", "dstate")


class GatedReference:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        spec = problem.spec
        last, group = spec.value_heads - 1, spec.value_heads // spec.shape.heads
        spread = (round(last * step / (SPREAD_HEADS - 1)) for step in range(SPREAD_HEADS))
        self.heads = sorted({min(1, last), *spread})  # the first two may share a key head
        self.key_heads = sorted({head // group for head in self.heads})
        self.reads = [self.key_heads.index(head // group) for head in self.heads]
        self.batches = slice(None, None, max(spec.shape.batch - 1, 1))  # the first and the last
        self.upstream: list[Tensor] = []
        self.expected = self._compute()
        self.limit = 4 * max(torch.finfo(spec.torch_dtype).eps, 64 * torch.finfo(torch.float32).eps)

    def _sampled(self, name: str, tensor: Tensor) -> Tensor:
        heads = self.key_heads if name in ("q", "k", "dq", "dk") else self.heads
        return tensor[self.batches, heads]

    def _compute(self) -> dict[str, Tensor]:
        problem = self.problem
        leaves = {
            name: self._sampled(name, tensor.detach()).double().requires_grad_(problem.training)
            for name, tensor in problem.tensors.items()
        }
        ends = self._formula(leaves)[: 1 + problem.spec.state]
        found = dict(zip((OUTPUT, FINAL_STATE), ends, strict=False))
        if problem.training:
            self.upstream = [problem.normal(*end.shape) for end in ends]
            wide = [gradient.double() for gradient in self.upstream]
            gradients = torch.autograd.grad(ends, list(leaves.values()), wide)
            found |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
        return {name: tensor.detach() for name, tensor in found.items()}

    def _formula(self, x: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        spec, value = self.problem.spec, x["v"]
        query, key = (x[name][:, self.reads] for name in ("q", "k"))
        if spec.delta:
            query, key = (
                t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (query, key)
            )
        decay = x.get("decay", value.new_zeros(value.shape[:3])).reshape(*value.shape[:3], -1)
        tokens = [query * spec.shape.head_dim**-0.5, key, value, decay]
        tokens += [x["beta"][..., None]] if spec.delta else []
        sizes = (spec.docs or len(value), len(self.heads), spec.shape.head_dim, spec.value_dim)
        starts = x.get("state", value.new_zeros(sizes)).split(len(value))
        spans = itertools.pairwise(self.problem.pattern.boundaries)
        outputs, states = zip(
            *(
                in_chunks(start, *(tensor[:, :, first:end] for tensor in tokens))
                for start, (first, end) in zip(starts, spans, strict=True)
            ),
            strict=True,
        )
        return torch.cat(outputs, 2), torch.cat(states)

    def check(self, entry: Entry, *, zero_empty_rows: bool) -> Verdict:
        """Run the entry once. Every row has a key: its own."""
        problem = self.problem
        out, state = entry.with_state() if entry.with_state else (entry.call(), None)
        whole = {OUTPUT: entry.restore(out)}
        if problem.spec.state:
            assert state is not None
            whole[FINAL_STATE] = state
        if problem.training:
            ends = [self._sampled(name, tensor) for name, tensor in whole.items()]
            upstream = [x.to(end.dtype) for x, end in zip(self.upstream, ends, strict=True)]
            gradients = torch.autograd.grad(ends, list(problem.leaves.values()), upstream)
            whole |= {f"d{name}": x for name, x in zip(problem.leaves, gradients, strict=True)}
        errors = {name: self._error(name, tensor.detach()) for name, tensor in whole.items()}
        verdicts = (
            Verdict(name, error, self.limit * (2 if name in POOLED else 1), errors)
            for name, error in errors.items()
        )
        return max(verdicts, key=lambda verdict: verdict.error / verdict.limit)

    def _error(self, name: str, whole: Tensor) -> float:
        """The difference's norm over the reference's, in the worst head."""
        if not whole.isfinite().all():
            return math.inf
        want = self.expected[name]
        dims = [dim for dim in range(want.ndim) if dim != 1 or name in POOLED]
        error, size = (
            x.square().sum(dims).sqrt() for x in (self._sampled(name, whole) - want, want)
        )
        return float((error / size.where(size > 1e-9, 1)).max())


def in_chunks(state: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the final state. `tokens` are the scaled query, key, value, finite decays and
    any beta, each (batch, heads, length, width). It shares no code with a backend."""
    length, by_feature = tokens[0].shape[2], tokens[3].shape[3] > 1
    size = min(length, 16 if by_feature else 64)
    q, k, v, decay, *beta = (
        F.pad(x, (0, 0, 0, -length % size)).unflatten(2, (-1, size)) for x in tokens
    )
    since_start = decay.cumsum(3)
    is_future = torch.ones(size, size, dtype=torch.bool, device=q.device).triu(1)[..., None]
    gaps = since_start.unsqueeze(4) - since_start.unsqueeze(3)
    # Of token j at token i: (..., i, j, width)
    kept: Tensor = gaps.masked_fill(is_future, -math.inf).exp()
    faded_keys = kept * k.unsqueeze(3) if by_feature else None

    def against_keys(rows: Tensor) -> Tensor:
        if faded_keys is None:
            return torch.matmul(rows, k.mT) * kept.squeeze(5)
        return torch.sum(faded_keys * rows.unsqueeze(4), 5)

    # What the tokens of a chunk write is `writes - erased @ state`.
    writes, erased = v, torch.zeros_like(k)
    if beta:
        overlap = (beta[0] * against_keys(k)).tril(-1)
        writes, erased = (
            torch.linalg.solve_triangular(overlap, beta[0] * x, upper=False, unitriangular=True)
            for x in (v, k * since_start.exp())
        )
    total = since_start[:, :, :, -1:]
    steps = (writes, erased, (k * (total - since_start).exp()).mT, total.exp().mT)
    starts, written = [], []
    for write, erase, keys, fade in zip(*(x.unbind(2) for x in steps), strict=True):
        starts.append(state)
        written.append(write - erase @ state)
        state = fade * state + keys @ written[-1]
    out = q * since_start.exp() @ torch.stack(starts, 2) + against_keys(q) @ torch.stack(written, 2)
    return out.flatten(2, 3)[:, :, :length], state
