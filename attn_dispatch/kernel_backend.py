"""Backends made of a forward and a backward kernel, joined to autograd in one place."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import flat, registry, torch_private
from attn_dispatch.backend import Backend, Inputs, Outputs, Runner
from attn_dispatch.call import Call

# A repair takes a call, and a way to prepare the rest of the chain for a call of its choosing.
# Where it is not needed it returns `inner(call)`, and so costs nothing at run time.
Repair = Callable[[Call, Callable[[Call], Runner]], Runner]


class KernelBackend(Backend):
    """Write `forward` and `backward`; autograd, second derivatives and compiled graphs follow.

    `backward` takes its weights from the output and LSE that it is given: the ring merges them.
    """

    repairs: Sequence[Repair] = ()  # differentiable, outermost first

    @abc.abstractmethod
    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        """Run the kernel. Autograd does not watch. When training, return the LSE too."""

    def bind(self, call: Call) -> Runner:
        """Bind `forward` to a call. Override it to work out launch settings once."""
        return functools.partial(self.forward, call)

    def run(self, call: Call, inputs: Inputs) -> Outputs:
        return self.prepare(call)(inputs)

    def prepare(self, call: Call) -> Runner:
        return self._chain(self._differentiable)(call)

    def has_backward(self, call: Call) -> bool:
        # `backward` undoes `forward` alone, so it serves calls that no repair has touched.
        bare = functools.partial(self.forward, call)
        return super().has_backward(call) and self._chain(lambda _: bare)(call) is bare

    def _chain(self, last: Callable[[Call], Runner]) -> Callable[[Call], Runner]:
        for repair in reversed(self.repairs):
            last = functools.partial(_link, repair, last)
        return last

    def _differentiable(self, call: Call) -> Runner:
        forward = self.bind(call)
        if not call.training:
            return forward

        def run(inputs: Inputs) -> Outputs:
            if not torch.is_grad_enabled():
                return forward(inputs)
            tensors = flat.differentiable(inputs)
            return flat.outputs(_Kernel.apply((self, call, forward, inputs), *tensors))

        return run


def _link(repair: Repair, inner: Callable[[Call], Runner], call: Call) -> Runner:
    return repair(call, inner)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: tuple[KernelBackend, Call, Runner, Inputs], *tensors: Tensor | None
    ) -> flat.Tensors:
        backend, call, forward, inputs = job
        outputs = forward(inputs)
        results = flat.results(outputs)
        # Every tensor goes through save_for_backward, so that checkpointing can free it and an
        # in-place change is caught.
        ctx.save_for_backward(*tensors, *flat.constant(inputs), *results, *outputs.saved)
        ctx.job = backend, call, inputs.sparse
        ctx.set_materialize_grads(False)
        return results if call.return_lse else (results[0], None, *results[2:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> flat.Tensors:
        backend, call, sparse = ctx.job
        saved = ctx.saved_tensors
        inputs = flat.inputs(call, saved, sparse)
        outputs = flat.outputs(saved[flat.INPUTS :])
        second_order = torch.is_grad_enabled()
        if second_order and not call.dropout_p:
            return None, *_reference_gradients(call, inputs, grads)
        with torch.no_grad():
            found = backend.backward(call, inputs, outputs, flat.output_grads(outputs, grads))
        gradients = flat.differentiable(found)
        if second_order:
            ancestors = (*flat.differentiable(inputs), *grads)
            gradients = _FirstOrderOnly.apply(backend.name, gradients, *ancestors)
        wanted = zip(gradients, ctx.needs_input_grad[1:], strict=True)
        return None, *(gradient if needed else None for gradient, needed in wanted)


def _reference_gradients(call: Call, inputs: Inputs, grads: flat.Tensors) -> flat.Tensors:
    """Gradients that can be differentiated again, which a kernel's cannot."""
    # Views keep one tensor that is passed twice from getting its whole gradient twice.
    views = tuple(None if x is None else x.view_as(x) for x in flat.differentiable(inputs))
    inputs = flat.replace_differentiable(inputs, views)
    with torch_private.no_autocast():
        outputs = registry.reference().run(call, inputs)
    return flat.gradients(flat.results(outputs), views, grads, create_graph=True)


class _FirstOrderOnly(torch.autograd.Function):
    """Passes gradients on, and explains itself if they are differentiated."""

    @staticmethod
    def forward(
        ctx: Any, name: str, gradients: flat.Tensors, *ancestors: Tensor | None
    ) -> flat.Tensors:
        ctx.backend_name = name
        return gradients

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> None:
        raise RuntimeError(
            f"{ctx.backend_name} has no second derivatives with dropout; "
            'backend="naive" always has them'
        )
