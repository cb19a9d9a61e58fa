"""Inputs and outputs as flat tuples of tensors, the form that autograd and operators take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.options.linear import LinearState
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged, SeqLens

Tensors = tuple[Tensor | None, ...]
Named = dict[str, Tensor]  # operands or their gradients

SEQLENS = (Packed, KVLengths, Paged)


def tensors(x: Inputs) -> Tensors:
    """The operands, then the tensors of `seqlens`."""
    lengths = seqlens_tensors(x.seqlens) if isinstance(x.seqlens, SEQLENS) else ()
    return *x.operands().values(), *lengths


def seqlens_tensors(seqlens: SeqLens | None) -> Tensors:
    if seqlens is None:
        return None, None, None
    if isinstance(seqlens, Packed):
        return seqlens.cu_q, seqlens.cu_k, None
    if isinstance(seqlens, KVLengths):
        return seqlens.lengths, seqlens.starts, None
    return seqlens.block_table, seqlens.lengths, seqlens.cu_q


def seqlens_sizes(seqlens: SeqLens | None) -> tuple[str | None, int | None, int]:
    """What `seqlens_from` needs beside the tensors."""
    if isinstance(seqlens, Packed):
        return "packed", seqlens.max_q, seqlens.max_k
    if isinstance(seqlens, Paged):
        return "paged", seqlens.max_q, 0
    return None if seqlens is None else "kv_lengths", 0, 0


def seqlens_from(
    tensors: Sequence[Any], kind: str | None, max_q: Any, max_k: int
) -> SeqLens | None:
    first, second, third = tensors
    if kind == "packed":
        return Packed(first, second, max_q, max_k)
    if kind == "kv_lengths":
        return KVLengths(first, second)
    if kind == "paged":
        return Paged(first, second, third, None if third is None else max_q)
    return None


def map_seqlens(seqlens: SeqLens | None, function: Callable[[Tensor], Tensor]) -> SeqLens | None:
    """Offsets that were passed twice stay one tensor."""
    first, second, third = seqlens_tensors(seqlens)
    found = [
        x if x is None else function(x) for x in (first, None if second is first else second, third)
    ]
    found[1] = found[0] if second is first else found[1]
    return seqlens_from(found, *seqlens_sizes(seqlens))


def results(x: Outputs) -> Tensors:
    """The output, the LSE and the two parts of the state."""
    return x.output, x.lse, *state_parts(x.state)


def state_parts(state: LinearState | Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return state if isinstance(state, tuple) else (state, None)


def state_from(kv: Any, k_sum: Tensor | None) -> LinearState | Tensor | None:
    return kv if k_sum is None else LinearState(kv, k_sum)


def outputs(tensors: Sequence[Any]) -> Outputs:
    """Undo `results`. Any further tensors become `saved`."""
    output, lse, kv, k_sum, *saved = tensors
    return Outputs(output, lse, state_from(kv, k_sum), tuple(saved))


def output_grads(given: Outputs, grads: Sequence[Tensor | None]) -> Outputs:
    """Gradients as `backward` takes them: the output's always, the state's whole or not at all."""
    output, lse, kv, k_sum = grads
    state: LinearState | Tensor | None = kv if isinstance(given.state, Tensor) else None
    if isinstance(given.state, LinearState) and (kv is not None or k_sum is not None):
        state = LinearState(_or_zeros(kv, given.state.kv), _or_zeros(k_sum, given.state.k_sum))
    return Outputs(_or_zeros(output, given.output), lse, state)


def _or_zeros(grad: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if grad is None else grad


def gradients(
    ends: Sequence[Tensor | None],
    sources: Mapping[str, Tensor],
    grads: Sequence[Tensor | None],
    create_graph: bool = False,
    retain_graph: bool | None = None,
) -> Named:
    """`torch.autograd.grad`, less whatever is absent or needs no gradient."""
    pairs = [
        (end, grad)
        for end, grad in zip(ends, grads, strict=True)
        if end is not None and grad is not None and end.requires_grad
    ]
    wanted = {name: x for name, x in sources.items() if x.requires_grad}
    found = torch.autograd.grad(
        [end for end, _ in pairs],
        list(wanted.values()),
        [grad for _, grad in pairs],
        retain_graph=retain_graph,
        create_graph=create_graph,
        materialize_grads=True,
    )
    return dict(zip(wanted, found, strict=True))
