"""The forward pass and the three gradients, as scans. csrc/scan.cu has the table."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.flat import Tensors
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.strides import rows_like
from attn_dispatch.options.linear import LinearState

from .._runtime.replay import Body, Recordings
from . import plan
from .scan import Scan, is_repairable, operands

_NO_STATE = (None, None)


class Passes:
    """`Outputs.lse` holds each query's weight, the inverse of its denominator."""

    def __init__(self, call: Call, machine: Machine) -> None:
        self._call, self._machine = call, machine
        self._recordings = Recordings()  # the two passes differ in how many tensors they have

    def forward(self, x: Inputs) -> Outputs:
        output, weight, sums, kv, k_sum = self._run(
            self._attend, x[:3], (x.mask,), x.state or _NO_STATE
        )
        return Outputs(output, weight, _state(kv, k_sum), () if sums is None else (sums,))

    def backward(self, x: Inputs, given: Outputs, grads: Outputs) -> Gradients:
        sums = given.saved[0] if given.saved else None
        packed = (*(x.state or _NO_STATE), *(grads.state or _NO_STATE), given.lse, sums)
        dq, dk, dv, kv, k_sum = self._run(
            self._differentiate, (*x[:3], given.output, grads.output), (x.mask,), packed
        )
        return Gradients(dq, dk, dv, state=_state(kv, k_sum))

    def _run(self, body: Body, rows: tuple[Tensor, ...], mask: Tensors, packed: Tensors) -> Any:
        if found := self._recordings.run((*rows, *mask, *packed)):
            return found
        packed = tuple(None if x is None else x.contiguous() for x in packed)
        return self._recordings.run((*map(_dense_rows, rows), *mask, *packed), body)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *state: Any
    ) -> Tensors:
        call = self._call
        assert call.linear is not None
        output = rows_like(query, call.value_dim)
        weight = query.new_empty(query.shape[:3], dtype=torch.float32) if call.training else None
        final = _empty_state(call, query) if call.linear.return_state else None
        tensors = operands(
            features=(query, key, None, None),
            values=(value, output, None, None),
            others=(weight, None, _by_key(mask), None, None),
        )
        sums = Scan(call, plan.forward_plan(call, self._machine)).run(
            tensors, _state(*state), final
        )
        return output, weight, sums if call.training else None, *(final or _NO_STATE)

    def _differentiate(self, *given: Any) -> Tensors:
        query, key, value, output, grad_output, mask, *states, weight, sums = given
        call, state, grad_final = self._call, _state(*states[:2]), _state(*states[2:])
        forward = plan.forward_plan(call, self._machine)
        for_dq, for_dk_and_dv = plan.backward_plans(call, self._machine)
        repair: Tensors = None, None
        if is_repairable(call):
            segments = call.batch, call.kv_heads, call.group * forward.split.segments
            parts = *weight.shape, forward.scan.blocks
            repair = weight.new_empty(segments, dtype=torch.bool), weight.new_empty(parts)
        dq, dk, dv = (rows_like(x, x.shape[3]) for x in (query, key, value))
        tensors = operands(
            features=(query, key, dq, dk),
            values=(value, output, dv, grad_output),
            others=(weight, weight.new_empty(weight.shape), _by_key(mask), *repair),
        )
        sums = Scan(call, for_dq).run(tensors, state, sums=sums)
        if is_repairable(call):
            for again in forward, for_dq:
                Scan(call, again, repairs=True).run(tensors, state, sums=sums)
        grad_state = None if state is None else _empty_state(call, query)
        Scan(call, for_dk_and_dv).run(tensors, grad_final, grad_state)
        return dq, dk, dv, *(grad_state or _NO_STATE)


def _dense_rows(x: Tensor) -> Tensor:
    """The kernels need dense rows, less than 4 GiB apart."""
    _, _, token_stride, stride = x.stride()
    return x if stride == 1 and token_stride < 2**30 else x.contiguous()


def _state(kv: Any, k_sum: Any) -> LinearState | None:
    return None if kv is None else LinearState(kv, k_sum)


def _empty_state(call: Call, near: Tensor) -> LinearState:
    shape = call.batch, call.kv_heads, call.head_dim
    return LinearState(
        near.new_empty((*shape, call.value_dim), dtype=torch.float32),
        near.new_empty(shape, dtype=torch.float32),
    )


def _by_key(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[:, :, 0]
