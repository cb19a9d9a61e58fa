"""The forward pass and the three gradients, as scans. csrc/scan.cu has the table."""

import functools

import torch
from torch import Tensor

from attn_dispatch.backend import Gradients, Inputs, Outputs
from attn_dispatch.call import Call
from attn_dispatch.machine import Machine
from attn_dispatch.options import LinearState

from . import plan
from .scan import NO_ROWS, Rows, Scan, operands, rows


def forward(scan: Scan, x: Inputs) -> Outputs:
    """`Outputs.lse` holds each query's weight, the inverse of its denominator."""
    call, linear = scan.call, scan.call.linear
    assert linear is not None
    query, key, value = _dense_rows(x.query), _dense_rows(x.key), _dense_rows(x.value)
    output = _laid_out_like(query, call.value_dim)
    weight = query.new_empty(query.shape[:3], dtype=torch.float32) if call.training else None
    initial = _contiguous(x.state)
    final = _empty_state(call, query) if linear.return_state else None
    tensors = operands(
        call,
        query.device,
        features=rows(query) + rows(key) + NO_ROWS * 2,
        values=rows(value) + rows(output) + NO_ROWS * 2,
        by_token=(NO_ROWS if weight is None else rows(weight)) + NO_ROWS + _keep(x.mask),
    )
    sums = scan.run(tensors, initial, final)
    return Outputs(output, weight, final, (sums,) if call.training else ())


def backward(call: Call, machine: Machine, x: Inputs, given: Outputs, grads: Outputs) -> Gradients:
    assert given.lse is not None
    for_dq, for_dk_and_dv = _backward_scans(call, machine)
    query, key, value, output, grad_output = map(_dense_rows, (*x[:3], given.output, grads.output))
    dq, dk, dv = (_laid_out_like(t, t.shape[3]) for t in (query, key, value))
    offset = torch.empty_like(given.lse)
    tensors = operands(
        call,
        query.device,
        features=rows(query) + rows(key) + rows(dq) + rows(dk),
        values=rows(value) + rows(output) + rows(dv) + rows(grad_output),
        by_token=rows(given.lse) + rows(offset) + _keep(x.mask),
    )
    state = _contiguous(x.state)
    for_dq.run(tensors, state, sums=given.saved[0] if given.saved else None)
    grad_state = None if state is None else _empty_state(call, query)
    for_dk_and_dv.run(tensors, _contiguous(grads.state), grad_state)
    return Gradients(dq, dk, dv, state=grad_state)


@functools.lru_cache(maxsize=256)
def forward_scan(call: Call, machine: Machine) -> Scan:
    return Scan(call, plan.forward_plan(call, machine))


@functools.lru_cache(maxsize=256)
def _backward_scans(call: Call, machine: Machine) -> list[Scan]:
    return [Scan(call, each) for each in plan.backward_plans(call, machine)]


def _dense_rows(x: Tensor) -> Tensor:
    """The kernels need dense rows, less than 4 GiB apart."""
    _, _, token_stride, stride = x.stride()
    return x if stride == 1 and token_stride < 2**30 else x.contiguous()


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
