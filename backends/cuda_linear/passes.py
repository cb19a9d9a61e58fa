"""The forward pass and the three gradients, as scans. csrc/scan.cu has the table."""

import functools

import torch
from torch import Tensor

from attn_dispatch.backend import Gradients, Inputs, Outputs
from attn_dispatch.call import Call
from attn_dispatch.machine import Machine
from attn_dispatch.options import LinearState

from .scan import NO_ROWS, Operands, Pass, Rows, Scan, offsets, rows


def forward(scan: Scan, x: Inputs) -> Outputs:
    """`Outputs.lse` holds each query's weight, the inverse of its denominator."""
    call, linear = scan.call, scan.call.linear
    assert linear is not None
    query, key, value = _dense_rows(x.query), _dense_rows(x.key), _dense_rows(x.value)
    output = _laid_out_like(query, call.value_dim)
    weight = None
    if call.training:
        new = query.new_empty if linear.normalize else query.new_ones
        weight = new(query.shape[:3], dtype=torch.float32)
    initial = _contiguous(x.state)
    final = _empty_state(call, query) if linear.return_state else None
    weights = NO_ROWS if weight is None else rows(weight)
    operands = Operands(
        rows(query), rows(key), rows(value), rows(output), NO_ROWS, weights, NO_ROWS, _keep(x.mask)
    )
    sums = scan.run(query.device, operands, initial, final)
    return Outputs(output, weight, final, (sums,) if call.training else ())


def backward(call: Call, machine: Machine, x: Inputs, given: Outputs, grads: Outputs) -> Gradients:
    assert call.linear is not None and given.lse is not None
    for_q, for_k, for_v = _gradient_scans(call, machine)
    tensors = [_dense_rows(t) for t in (x.query, x.key, x.value, grads.output)]
    if call.linear.normalize:
        offset = offsets(tensors[3], _dense_rows(given.output))
    else:
        offset = torch.zeros_like(given.lse)
    gradients = [_laid_out_like(t, t.shape[3]) for t in tensors[:3]]
    q, k, v, do, dq, dk, dv = map(rows, tensors + gradients)
    by_row, device = (rows(given.lse), rows(offset), _keep(x.mask)), offset.device

    # dq runs through the same states as the forward pass, and dv through the same as dk.
    reusable = given.saved and for_q.split == forward_scan(call, machine).split
    state = _contiguous(x.state)
    sums = given.saved[0] if reusable else None
    for_q.run(device, Operands(do, v, k, dq, q, *by_row), state, sums=sums)
    seed = _contiguous(grads.state)
    grad_state = None if state is None else _empty_state(call, offset)
    sums = for_k.run(device, Operands(v, do, q, dk, k, *by_row), seed, grad_state)
    sums = sums if for_v.split == for_k.split else None
    for_v.run(device, Operands(k, q, do, dv, NO_ROWS, *by_row), seed, sums=sums)
    return Gradients(gradients[0], gradients[1], gradients[2], state=grad_state)


@functools.lru_cache(maxsize=256)
def forward_scan(call: Call, machine: Machine) -> Scan:
    return Scan(Pass.FORWARD, call, machine)


@functools.lru_cache(maxsize=256)
def _gradient_scans(call: Call, machine: Machine) -> list[Scan]:
    return [Scan(which, call, machine) for which in (Pass.DQ, Pass.DK, Pass.DV)]


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _contiguous(state: LinearState | None) -> LinearState | None:
    return state and LinearState(state.kv.contiguous(), state.k_sum.contiguous())


def _laid_out_like(x: Tensor, width: int) -> Tensor:
    """An empty tensor, with tokens outside heads if `x` has them so."""
    batch, heads, length, _ = x.shape
    _, head_stride, token_stride, _ = x.stride()
    shape = batch, heads, length, width
    if 0 < head_stride < token_stride:
        return x.new_empty_strided(shape, (length * heads * width, width, heads * width, 1))
    return x.new_empty(shape)


def _empty_state(call: Call, near: Tensor) -> LinearState:
    shape = call.batch, call.kv_heads, call.head_dim
    return LinearState(
        near.new_empty((*shape, call.value_dim), dtype=torch.float32),
        near.new_empty(shape, dtype=torch.float32),
    )


def _keep(mask: Tensor | None) -> Rows:
    if mask is None:
        return NO_ROWS
    batch, head, _, key = (
        s if n > 1 else 0 for n, s in zip(mask.shape, mask.stride(), strict=True)
    )
    return mask.data_ptr(), batch, head, key
