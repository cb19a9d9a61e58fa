"""Inputs and outputs as flat tuples of tensors, the form that autograd and operators take."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call
from attn_dispatch.options.linear import LinearState
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged, SeqLens

if TYPE_CHECKING:
    from attn_dispatch.options.block_sparse import BlockSparse

Tensors = tuple[Tensor | None, ...]

SEQLENS = (Packed, KVLengths, Paged)
DIFFERENTIABLE = 8  # the length of `differentiable`
INPUTS = 12  # and with `constant` after it


def differentiable(x: Inputs | Gradients) -> Tensors:
    """The inputs that may need a gradient, or those gradients."""
    kv, k_sum = x.state or (None, None)
    return x.query, x.key, x.value, x.bias, x.sinks, x.alibi_slopes, kv, k_sum


def replace_differentiable(x: Inputs, tensors: Sequence[Any]) -> Inputs:
    query, key, value, bias, sinks, slopes, kv, k_sum = tensors
    state = None if kv is None else LinearState(kv, k_sum)
    return Inputs(query, key, value, x.mask, bias, x.sparse, x.seqlens, slopes, sinks, state)


def constant(x: Inputs) -> Tensors:
    """The mask, then the tensors of `seqlens`."""
    return x.mask, *seqlens_tensors(x.seqlens)


def seqlens_tensors(seqlens: SeqLens | None) -> Tensors:
    if seqlens is None:
        return None, None, None
    if isinstance(seqlens, Packed):
        return seqlens.cu_q, seqlens.cu_k, None
    if isinstance(seqlens, KVLengths):
        return seqlens.lengths, seqlens.starts, None
    return seqlens.block_table, seqlens.lengths, seqlens.cu_q


def seqlens_from(
    kind: str | None, tensors: Sequence[Any], max_q: int, max_k: int
) -> SeqLens | None:
    first, second, third = tensors
    if kind == "packed":
        return Packed(first, second, max_q, max_k)
    if kind == "kv_lengths":
        return KVLengths(first, second)
    if kind == "paged":
        return Paged(first, second, third, None if third is None else max_q)
    return None


def inputs(call: Call, tensors: Sequence[Any], sparse: "BlockSparse | None") -> Inputs:
    """Undo `differentiable` followed by `constant`."""
    mask, *lengths = tensors[DIFFERENTIABLE:INPUTS]
    seqlens = seqlens_from(call.seqlens, lengths, call.max_q, call.max_k)
    frame = Inputs(tensors[0], tensors[1], tensors[2], mask, None, sparse, seqlens)
    return replace_differentiable(frame, tensors[:DIFFERENTIABLE])


def results(x: Outputs) -> Tensors:
    """The output, the LSE and the two parts of the state."""
    kv, k_sum = x.state or (None, None)
    return x.output, x.lse, kv, k_sum


def outputs(tensors: Sequence[Any]) -> Outputs:
    """Undo `results`. Any further tensors become `saved`."""
    output, lse, kv, k_sum, *saved = tensors
    return Outputs(output, lse, None if kv is None else LinearState(kv, k_sum), tuple(saved))


def output_grads(given: Outputs, grads: Sequence[Tensor | None]) -> Outputs:
    """Gradients as `backward` takes them: the output's always, the state's whole or not at all."""
    output, lse, kv, k_sum = grads
    state = None
    if given.state is not None and (kv is not None or k_sum is not None):
        state = LinearState(_or_zeros(kv, given.state.kv), _or_zeros(k_sum, given.state.k_sum))
    return Outputs(_or_zeros(output, given.output), lse, state)


def _or_zeros(grad: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if grad is None else grad


def gradients(
    ends: Sequence[Tensor | None],
    sources: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
    create_graph: bool = False,
    retain_graph: bool | None = None,
) -> Tensors:
    """`torch.autograd.grad`, with None wherever a tensor is absent or needs no gradient."""
    pairs = [
        (end, grad)
        for end, grad in zip(ends, grads, strict=True)
        if end is not None and grad is not None and end.requires_grad
    ]
    wanted = {i: x for i, x in enumerate(sources) if x is not None and x.requires_grad}
    found = torch.autograd.grad(
        [end for end, _ in pairs],
        list(wanted.values()),
        [grad for _, grad in pairs],
        retain_graph=retain_graph,
        create_graph=create_graph,
        materialize_grads=True,
    )
    by_place = dict(zip(wanted, found, strict=True))
    return tuple(by_place.get(i) for i in range(len(sources)))
