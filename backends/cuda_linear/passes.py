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
from .scan import Scan, is_precise, operands

_NO_STATE = (None, None)


class Passes:
    """`Outputs.lse` holds each query's weight, the inverse of its denominator.

    `Outputs.saved` has the output's low part, then a split sequence's sums, where there are such.
    """

    def __init__(self, call: Call, machine: Machine) -> None:
        self._call, self._machine = call, machine
        self._recordings = Recordings()  # the two passes differ in how many tensors they have

    def forward(self, x: Inputs) -> Outputs:
        output, weight, kv, k_sum, *saved = self._run(
            self._attend, x[:3], (x.mask,), x.state or _NO_STATE
        )
        return Outputs(output, weight, _state(kv, k_sum), tuple(x for x in saved if x is not None))

    def backward(self, x: Inputs, given: Outputs, grads: Outputs) -> Gradients:
        precise = is_precise(self._call)
        if precise and not given.saved:  # a compiled graph has dropped it
            given = self.forward(x)
        saved = iter(given.saved)
        low = next(saved) if precise else None
        sums = next(saved, None)
        packed = (*(x.state or _NO_STATE), *(grads.state or _NO_STATE), given.lse, low, sums)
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
        low = query.new_empty(output.shape) if is_precise(call) else None
        weight = query.new_empty(query.shape[:3], dtype=torch.float32) if call.training else None
        final = _empty_state(call, query) if call.linear.return_state else None
        tensors = operands(
            features=(query, key, None, None),
            values=(value, output, None, None, low),
            by_token=(weight, None, _by_key(mask)),
        )
        sums = Scan(call, plan.forward_plan(call, self._machine)).run(
            tensors, _state(*state), final
        )
        return output, weight, *(final or _NO_STATE), low, sums if call.training else None

    def _differentiate(self, *given: Any) -> Tensors:
        query, key, value, output, grad_output, mask, *states, weight, low, sums = given
        call, state, grad_final = self._call, _state(*states[:2]), _state(*states[2:])
        for_dq, for_dk_and_dv = (Scan(call, x) for x in plan.backward_plans(call, self._machine))
        dq, dk, dv = (rows_like(x, x.shape[3]) for x in (query, key, value))
        tensors = operands(
            features=(query, key, dq, dk),
            values=(value, output, dv, grad_output, low),
            by_token=(weight, weight.new_empty(weight.shape), _by_key(mask)),
        )
        for_dq.run(tensors, state, sums=sums)
        grad_state = None if state is None else _empty_state(call, query)
        for_dk_and_dv.run(tensors, grad_final, grad_state)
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
