"""Checks the values of `seqlens` and gates: an error on the CPU, and an assertion elsewhere."""

import torch
from torch import Tensor

from attn_dispatch.contract import geometry
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged


def check_lengths(call: Call, x: Inputs) -> None:
    """Nothing here waits for a GPU."""
    seqlens = x.seqlens
    if isinstance(seqlens, Packed):
        _check_offsets("q", seqlens.cu_q, call.q_len, seqlens.max_q)
        if not (call.square and seqlens.max_k == seqlens.max_q and call.q_len == call.kv_len):
            _check_offsets("k", seqlens.cu_k, call.kv_len, seqlens.max_k)
    elif isinstance(seqlens, KVLengths):
        _check_range("lengths", seqlens.lengths, call.kv_len)
        if seqlens.starts is not None:
            _check_range("starts", seqlens.starts, call.kv_len)
    elif isinstance(seqlens, Paged):
        _check_range("lengths", seqlens.lengths, call.page_size * seqlens.block_table.shape[1])
        if seqlens.cu_q is not None:
            _check_offsets("q", seqlens.cu_q, call.q_len, seqlens.max_q or 0)
        in_use = pages_in_use(call, seqlens)
        _check_range("block_table's entries in use", seqlens.block_table, len(x.key) - 1, in_use)
    if call.gated:
        _check_gated(call, x)


def check_same_offsets(call: Call, x: Inputs) -> None:
    if isinstance(x.seqlens, Packed) and not call.square:
        cu_k = x.seqlens.cu_k
        _refuse(cu_k, cu_k != x.seqlens.cu_q, "in gated attention, seqlens.cu_k must equal cu_q")


def _check_gated(call: Call, x: Inputs) -> None:
    check_same_offsets(call, x)
    strays = []  # NaN is no fault: it shows in the output
    if (decay := x.extras.get("decay")) is not None:
        strays.append((decay, decay > 0, "linear.decay is a logarithm, and must be at most 0"))
    if (beta := x.extras.get("beta")) is not None:
        strays.append((beta, (beta < 0) | (beta > 2), "linear.beta must be from 0 to 2"))
    for gate, stray, rule in strays:
        if not gate.is_cpu or stray.any():
            exists = geometry.existing_keys(call, x)
            stray = stray if exists is None else stray & exists
            _refuse(gate, stray if x.mask is None else stray & x.mask.mT, rule)


def pages_in_use(call: Call, paged: Paged) -> Tensor:
    """Bool, shaped as the table: the entries that hold a key which some query sees."""
    first, end = torch.zeros_like(paged.lengths), paged.lengths
    queries = call.q_len if paged.cu_q is None else paged.cu_q.diff()
    position = end - queries if call.align == "bottom_right" else first  # of the first query
    left, right = call.band
    if left is not None:
        first = (position - left).clamp_min(0)
    if right is not None:
        end = end.minimum(position + queries + right)
    end = end * ((first < end) & (queries > 0))
    starts = torch.arange(paged.block_table.shape[1], device=end.device) * call.page_size
    return (starts < end[:, None]) & (starts + call.page_size > first[:, None])


def _check_range(name: str, values: Tensor, most: int, counted: Tensor | None = None) -> None:
    stray = values.clamp(0, most) != values if most >= 0 else torch.ones_like(values).bool()
    stray = stray if counted is None else stray & counted
    _refuse(values, stray, f"seqlens.{name} must be from 0 to {most}")


def _refuse(values: Tensor, stray: Tensor, rule: str) -> None:
    if not values.is_cpu:
        torch._assert_async(~stray.any(), rule)
    elif stray.any():
        raise ValueError(f"{rule}, got {values[stray][0].item()}")


def _check_offsets(side: str, offsets: Tensor, total: int, longest: int) -> None:
    _check_range(f"cu_{side}", offsets, total)
    _check_range(f"cu_{side}'s steps, given max_{side},", offsets.diff(), min(longest, total))
