"""Runs packed linear or gated attention as a few padded batches of sequences of like length."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call, Feature, operand
from attn_dispatch.options.seqlens import Packed

SLACK = 8  # tokens of padding that are cheaper than another batch


def unpack_sequences(call: Call, inner: Callable[[Call], Runner]) -> Runner:
    """A repair. A gated call's padding is zeros, so `skip_padding` comes before it."""
    if call.seqlens != "packed" or call.kind not in ("linear", "gated"):
        return inner(call)
    dense = call.but(seqlens=None, packed_queries=False, sequences=0, max_q=0, max_k=0)
    dense = dense.but(align="top_left", square=True, aligned=False)
    if call.gated:
        dense = dense.but(gated=dataclasses.replace(call.gated, in_place=False))

    def run(x: Inputs) -> Outputs:
        packed = x.seqlens
        assert isinstance(packed, Packed)
        lengths, order = packed.cu_q.diff().maximum(packed.cu_k.diff()).sort(descending=True)
        sources = _with_a_row_of_zeros(call, x)
        outputs, places, states = [], [], []
        for ranks, length in _batches(call, lengths):
            chosen = order[ranks]
            queries = _rows(call, packed.cu_q, chosen, length, call.q_len)
            keys = _rows(call, packed.cu_k, chosen, length, call.kv_len)
            part = _gathered(sources, chosen, queries, keys)
            mask_shape = None if part.mask is None else tuple(part.mask.shape)
            sizes = {"batch": len(chosen), "q_len": length, "kv_len": length}
            found = inner(dense.but(**sizes, mask_shape=mask_shape))(part)
            outputs.append(found.output.transpose(1, 2).flatten(0, 1))
            places.append(queries.flatten())
            states.append(flat.state_parts(found.state))
        blank = outputs[0].new_zeros(call.q_len + 1, *outputs[0].shape[1:])
        output = blank.index_copy(0, torch.cat(places), torch.cat(outputs))
        output = output[None, :-1].transpose(1, 2)
        if not call.returns_state:
            return Outputs(output)
        kv, k_sum = (_in_order(parts, order) for parts in zip(*states, strict=True))
        if Feature.IN_PLACE in call.features:
            assert kv is not None
            kv = x.extras["state"].copy_(kv)
        return Outputs(output, state=flat.state_from(kv, k_sum))

    return run


def _batches(call: Call, descending: Tensor) -> Iterator[tuple[slice, int]]:
    """Runs of the sequences, longest first, each with a length that holds all of them."""
    if descending.is_cpu and not call.transformed:
        lengths = descending.tolist()
    else:  # without reading them: the nth longest has at most an nth of the tokens
        longest = max(call.max_q, call.max_k)
        total = call.q_len if call.square or call.gated else call.q_len + call.kv_len
        lengths = [min(longest, total // n) for n in range(1, call.sequences + 1)]
    first = 0
    for rank, length in enumerate(lengths):
        if 2 * length <= lengths[first] - SLACK:
            yield slice(first, rank), lengths[first]
            first = rank
    yield slice(first, None), max([1, *lengths[first : first + 1]])


def _rows(call: Call, offsets: Tensor, chosen: Tensor, length: int, spare: int) -> Tensor:
    """(sequences, length): the packed row in each slot, or `spare`. Alignment is kept."""
    starts, ends = offsets[chosen, None], offsets[chosen + 1, None]
    origin = ends - length if call.align == "bottom_right" else starts
    rows = origin + torch.arange(length, device=offsets.device)
    return rows.where((rows >= starts) & (rows < ends), spare)


def _with_a_row_of_zeros(call: Call, x: Inputs) -> flat.Named:
    """Operands that have a row for each token become (tokens + 1, heads, width)."""
    found = x.operands()
    if call.linear:  # whose keys of 0 would have a weight
        mask = x.key.new_ones(1, 1, 1, 1, dtype=torch.bool) if x.mask is None else x.mask
        found["mask"] = mask.expand(-1, -1, -1, call.kv_len).mT
    return {
        name: t if _is_state(name) else pad(t[0].transpose(0, 1), (0, 0, 0, 0, 0, 1))
        for name, t in found.items()
    }


def _is_state(name: str) -> bool:
    return operand(name).dims.startswith("sequences")


def _gathered(sources: flat.Named, chosen: Tensor, queries: Tensor, keys: Tensor) -> Inputs:
    def part(name: str, x: Tensor) -> Tensor:
        if _is_state(name):
            return x.index_select(0, chosen)
        rows = queries if name == "query" else keys
        x = x.index_select(0, rows.flatten()).view(*rows.shape, *x.shape[1:]).transpose(1, 2)
        return x.mT if name == "mask" else x

    found = {name: part(name, x) for name, x in sources.items()}
    return Inputs(found.pop("query"), found.pop("key"), found.pop("value")).with_optional(found)


def _in_order(parts: tuple[Any, ...], order: Tensor) -> Tensor | None:
    return None if parts[0] is None else torch.cat(parts).index_select(0, order.argsort())
