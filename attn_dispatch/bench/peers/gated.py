"""Gated linear attention by fla's kernels. Its layout and any repeated heads are ready before."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.bench.gated import entry_of_pair
from attn_dispatch.bench.peers.sdpa import repeated
from attn_dispatch.bench.problem import Entry, Problem, UnsupportedError, swap_heads
from attn_dispatch.bench.workloads import CallSpec
from attn_dispatch.contract.call import DECODE_QUERIES


def chunks(problem: Problem, fused: bool = False, saving: bool = False) -> Entry:
    """`saving` keeps the chunks' states for the backward pass, which otherwise makes them again."""
    family = _family(problem.spec)
    if _is_step(problem):
        raise UnsupportedError("a step is for its recurrent kernel")
    if fused and family != "simple_gla":
        raise UnsupportedError("has no fused kernel for this recurrence")
    if saving and not (problem.training and problem.spec.delta):
        raise UnsupportedError("differs from fla_chunk only in the delta rule's backward pass")
    if family == "gated_delta_rule" and not problem.spec.decay:
        raise UnsupportedError("needs a decay")
    keywords = {"disable_recompute": True} if saving else {}
    return _entry(problem, "fused_chunk" if fused else "chunk", keywords)


def recurrent(problem: Problem, value_first: bool = False) -> Entry:
    """`value_first` stores the state transposed, as its callers may."""
    if not _is_step(problem):
        raise UnsupportedError(f"is for {DECODE_QUERIES} tokens at most, without gradients")
    return _entry(problem, "fused_recurrent", {"state_v_first": True} if value_first else {})


def _is_step(problem: Problem) -> bool:
    return problem.spec.shape.q_len <= DECODE_QUERIES and not problem.training


def _family(spec: CallSpec) -> str:
    if spec.decay == "feature":
        return "kda" if spec.delta else "gla"
    return "gated_delta_rule" if spec.delta else "simple_gla"


def _entry(problem: Problem, kind: str, keywords: dict[str, Any]) -> Entry:
    spec, family = problem.spec, _family(problem.spec)
    function = getattr(importlib.import_module(f"fla.ops.{family}"), f"{kind}_{family}")
    own = {name: swap_heads(x) for name, x in problem.tensors.items() if name != "state"}
    if spec.delta:
        keywords |= {"beta": own["beta"], "use_qk_l2norm_in_kernel": True}
    else:  # these kernels know no groups
        group = spec.value_heads // spec.shape.heads
        own |= {name: repeated(own[name], group, 2) for name in ("q", "k")}
    is_transposed = "state_v_first" in keywords
    if spec.state:
        state = problem.tensors["state"]
        own["state"] = state.mT.contiguous() if is_transposed else state
        keywords |= {"initial_state": own["state"], "output_final_state": True}
    if spec.docs:  # it keeps what it derives from this tensor, so only the first call syncs
        keywords["cu_seqlens"] = torch.tensor(problem.pattern.boundaries, device=problem.device)
    attend = partial(function, own["q"], own["k"], own["v"], own.get("decay"), **keywords)

    def call() -> tuple[Tensor, Tensor | None]:
        out, final = attend()
        return out, final.mT if is_transposed and spec.state else final

    return entry_of_pair(call, list(own.values()), restore=swap_heads)
