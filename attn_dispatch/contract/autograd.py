"""Joins a backend's forward and backward kernels to autograd.

Every tensor goes through `save_for_backward`, so that checkpointing can free it and a change in
place is caught.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import flat, registry, unbatch
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.strides import ALIGNMENT
from attn_dispatch.contract.unbatch import is_readable

_new = tuple.__new__  # a third of the cost of calling a NamedTuple
_grad_enabled = torch.is_grad_enabled
_UNUSUAL = {Feature.LSE, Feature.LINEAR_STATE, Feature.ALIBI_GRAD}

Backward = Callable[[Inputs, Outputs, Outputs], Gradients]


class AutogradJob(NamedTuple):
    """A backend's two passes, bound to a call."""

    name: str
    call: Call
    forward: Runner
    backward: Backward


def joined(job: AutogradJob) -> Runner:
    forward = job.forward

    def usual(x: Inputs) -> Outputs:
        if not _grad_enabled():
            return forward(x)
        return _new(Outputs, (_apply_usual(x[0], x[1], x[2], x[4], x[8], job, x), None, None, ()))

    def general(x: Inputs) -> Outputs:
        if not _grad_enabled():
            return forward(x)
        return flat.outputs(_apply_general(*flat.differentiable(x), job, x))

    return general if job.call.features & _UNUSUAL else usual


def by_torch(job: AutogradJob) -> Runner:
    """`joined`, for a `forward` whose output comes straight from an operator with a derivative.

    torch's own node is some 80 µs quicker. A hook hands it a gradient that is laid out as the
    output is, and swaps in gradients that can be differentiated again when those are asked for.
    """
    call, forward, ours = job.call, job.forward, joined(job)

    def before_backward(strides: tuple[int, ...], grads: flat.Tensors) -> flat.Tensors | None:
        grad = grads[0]
        if grad is None:
            return None
        if _grad_enabled():
            torch_private.replace_running_gradients(functools.partial(from_reference, grad))
        try:
            if grad.stride() == strides and not grad.data_ptr() % ALIGNMENT:
                return None
        except RuntimeError:  # a batch of gradients has no address
            pass
        return grad.new_empty_strided(grad.shape, strides).copy_(grad), *grads[1:]

    def from_reference(grad: Tensor, query: Tensor, key: Tensor, value: Tensor) -> flat.Tensors:
        return _reference_gradients(call, Inputs(query, key, value), (grad, None, None, None))[:3]

    def run(x: Inputs) -> Outputs:
        if torch_private.saved_tensor_hooks():  # they may not hand a tensor back twice
            return ours(x)
        outputs = forward(x)
        if (node := outputs[0].grad_fn) is not None:
            node.register_prehook(functools.partial(before_backward, outputs[0].stride()))
        return outputs

    is_plain = not (
        call.features & _UNUSUAL or call.mask_shape or call.bias_shape or call.dropout_p
    )
    return run if is_plain else ours


class _Usual(torch.autograd.Function):
    """One result, and gradients for query, key, value, bias and sinks. It is flat, for speed."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        query, key, value, bias, sinks, job, x = arguments
        outputs: Outputs = job[2](x)
        output, lse, _, saved = outputs
        _, _, _, mask, _, sparse, seqlens, slopes, _, _ = x
        lengths = flat.seqlens_tensors(seqlens) if seqlens else ()
        ctx.save_for_backward(
            query, key, value, mask, bias, slopes, sinks, output, lse, *saved, *lengths
        )
        ctx.job = job, sparse
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> flat.Tensors:
        job, sparse = ctx.job
        _, call, _, backward = job
        query, key, value, mask, bias, slopes, sinks, output, lse, *saved = ctx.saved_tensors
        seqlens = None
        if call.seqlens:
            seqlens = flat.seqlens_from(call.seqlens, saved[-3:], call.max_q, call.max_k)
            del saved[-3:]
        x = _new(Inputs, (query, key, value, mask, bias, sparse, seqlens, slopes, sinks, None))
        outputs = _new(Outputs, (output, lse, None, tuple(saved)))
        if _grad_enabled():
            found = _differentiable_gradients(job, x, outputs, (grad, None, None, None))
        elif is_readable(grad):
            found = backward(x, outputs, _new(Outputs, (grad, None, None, ())))
        else:
            found = _gradients(job, x, outputs, (grad, None, None, None))
        return found[0], found[1], found[2], found[3], found[4], None, None


class _General(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> flat.Tensors:
        *tensors, job, x = arguments
        outputs = job.forward(x)
        results = flat.results(outputs)
        ctx.save_for_backward(*tensors, *flat.constant(x), *results, *outputs.saved)
        ctx.job = job, x.sparse
        ctx.set_materialize_grads(False)
        return results if job.call.return_lse else (results[0], None, *results[2:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> flat.Tensors:
        job, sparse = ctx.job
        saved = ctx.saved_tensors
        x, outputs = flat.inputs(job.call, saved, sparse), flat.outputs(saved[flat.INPUTS :])
        differentiate = _differentiable_gradients if _grad_enabled() else _gradients
        found = zip(differentiate(job, x, outputs, grads), ctx.needs_input_grad, strict=False)
        return *(gradient if needed else None for gradient, needed in found), None, None


_apply_usual, _apply_general = map(torch_private.bare_apply, (_Usual, _General))


def _gradients(job: AutogradJob, x: Inputs, outputs: Outputs, grads: flat.Tensors) -> flat.Tensors:
    if all(map(is_readable, grads)):
        return _kernel_gradients(job, x, outputs, grads)
    return unbatch.each(functools.partial(_kernel_gradients, job, x, outputs), grads)


def _kernel_gradients(
    job: AutogradJob, x: Inputs, outputs: Outputs, grads: flat.Tensors
) -> flat.Tensors:
    return flat.differentiable(job.backward(x, outputs, flat.output_grads(outputs, grads)))


def _differentiable_gradients(
    job: AutogradJob, x: Inputs, outputs: Outputs, grads: flat.Tensors
) -> flat.Tensors:
    """A kernel's gradients cannot be differentiated again, so these are the reference's."""
    if job.call.dropout_p:  # whose mask the reference cannot repeat
        with torch.no_grad():
            found = _gradients(job, x, outputs, grads)
        return tuple(_FirstOrderOnly.apply(job.name, found, *flat.differentiable(x), *grads))
    return _reference_gradients(job.call, x, grads)


def _reference_gradients(call: Call, x: Inputs, grads: flat.Tensors) -> flat.Tensors:
    # Views keep one tensor that is passed twice from getting its whole gradient twice.
    views = tuple(None if each is None else each.view_as(each) for each in flat.differentiable(x))
    with torch_private.no_autocast():
        outputs = registry.reference().run(call, flat.replace_differentiable(x, views))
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
