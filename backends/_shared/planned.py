"""Backends whose host code is one object for each call and device."""

import abc
import functools
from typing import Protocol

import torch

from attn_dispatch.contract.backend import Gradients, Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.kernel_backend import KernelBackend


class BothPasses(Protocol):
    def forward(self, inputs: Inputs, /) -> Outputs: ...

    def backward(self, inputs: Inputs, outputs: Outputs, grads: Outputs, /) -> Gradients: ...


class PlannedBackend(KernelBackend):
    @abc.abstractmethod
    def passes(self, call: Call, device: torch.device) -> BothPasses:
        """Keep them: each backward pass asks again."""

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        return self.passes(call, inputs.query.device).forward(inputs)

    def bind(self, call: Call) -> Runner:
        passes_on = functools.cache(functools.partial(self.passes, call))  # no call to hash
        return lambda inputs: passes_on(inputs.query.device).forward(inputs)

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        return self.passes(call, inputs.query.device).backward(inputs, outputs, grads)
