"""Joins a backend's forward and backward kernels to autograd.

Every tensor goes through `save_for_backward`, so that checkpointing can free it and a change in
place is caught.
"""

import functools
import math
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
_SLOTS = Gradients._fields[:6]  # the common operands, which may be None
_SEVERAL_RESULTS = {Feature.LSE, Feature.LINEAR_STATE}
# With these alone, query, key, value and a layout are all that the reference needs.
_LEFT_TO_TORCH = {Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW, Feature.BACKWARD}
_LEFT_TO_TORCH |= {Feature.GQA, Feature.VALUE_DIM, Feature.DETERMINISTIC, Feature.BLOCK_SPARSE}
COPIED_MASK_ELEMENTS = 2**14  # a CPU's masks up to this size are left to it too, and copied

Backward = Callable[[Inputs, Outputs, Outputs], Gradients]


class AutogradJob(NamedTuple):
    """A backend's two passes, bound to a call."""

    name: str
    call: Call
    forward: Runner
    backward: Backward


def joined(job: AutogradJob) -> Runner:
    forward, is_single = job.forward, not job.call.features & _SEVERAL_RESULTS

    def run(x: Inputs) -> Outputs:
        if not _grad_enabled():
            return forward(x)
        query, key, value, mask, bias, _, seqlens, slopes, sinks, state, rest = x
        if is_single and mask is bias is slopes is sinks is None and not (seqlens or state or rest):
            found = _apply_bare((job, x), query, key, value)
        elif state is None and not rest:
            found = _apply((job, x, (), is_single), query, key, value, bias, sinks, slopes)
        else:
            rest = rest if state is None else {**state._asdict(), **rest}
            given = job, x, tuple(rest), is_single
            found = _apply(given, query, key, value, bias, sinks, slopes, *rest.values())
        return _new(Outputs, (found, None, None, ())) if is_single else flat.outputs(found)

    return run


def by_torch(job: AutogradJob) -> Runner:
    """`joined`, for a `forward` whose output comes straight from an operator with a derivative.

    torch's own node is some 80 µs quicker. A hook hands a GPU's a gradient that is laid out as the
    output is, and swaps in gradients that can be differentiated again when those are asked for.
    """
    call, forward, ours = job.call, job.forward, joined(job)
    reads_any_layout = call.device == "cpu"

    def before_backward(
        strides: tuple[int, ...] | None, masks: tuple[Any, ...], grads: flat.Tensors
    ) -> flat.Tensors | None:
        grad = grads[0]
        if grad is None:
            return None
        if _grad_enabled():
            torch_private.replace_running_gradients(functools.partial(from_reference, grad, masks))
        if strides is None:
            return None
        try:
            if grad.stride() == strides and not grad.data_ptr() % ALIGNMENT:
                return None
        except RuntimeError:  # a batch of gradients has no address
            pass
        return grad.new_empty_strided(grad.shape, strides).copy_(grad), *grads[1:]

    def from_reference(grad: Tensor, masks: tuple[Any, ...], *qkv: Any) -> flat.Tensors:
        found = reference_gradients(call, Inputs(*qkv, *masks), (grad, None, None, None))
        return found.get("query"), found.get("key"), found.get("value")

    def run(x: Inputs) -> Outputs:
        if torch_private.saved_tensor_hooks():  # they may not hand a tensor back twice
            return ours(x)
        outputs = forward(x)
        if (node := outputs[0].grad_fn) is not None:
            strides = None if reads_any_layout else outputs[0].stride()
            _, _, _, mask, bias, sparse = x[:6]
            masks = None if mask is None else mask.clone(), None if bias is None else bias.clone()
            node.register_prehook(functools.partial(before_backward, strides, (*masks, sparse)))
        return outputs

    beyond = call.features - _LEFT_TO_TORCH
    if beyond and call.device == "cpu" and beyond <= {Feature.MASK, Feature.BIAS}:
        largest = max(math.prod(shape or ()) for shape in (call.mask_shape, call.bias_shape))
        return run if largest <= COPIED_MASK_ELEMENTS else ours
    return ours if beyond else run


class _Kernels(torch.autograd.Function):
    """Takes `_SLOTS`, then any other operands. It runs on every call, so it is written flat."""

    @staticmethod
    def forward(
        ctx: Any, given: tuple[AutogradJob, Inputs, tuple[str, ...], bool], *operands: Any
    ) -> Tensor | flat.Tensors:
        job, x, names, is_single = given
        output, lse, state, saved = job.forward(x)
        lengths = flat.seqlens_tensors(x.seqlens) if x.seqlens else ()
        kv, k_sum = (None, None) if is_single else flat.state_parts(state)
        ctx.save_for_backward(output, lse, kv, k_sum, x.mask, *operands, *lengths, *saved)
        ctx.given = job, names, x.sparse
        if is_single:
            return output
        ctx.set_materialize_grads(False)
        return output, lse if job.call.return_lse else None, kv, k_sum

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> flat.Tensors:
        job, names, sparse = ctx.given
        saved = ctx.saved_tensors
        output, lse, kv, k_sum, mask, query, key, value, bias, sinks, slopes, *rest = saved
        call, seqlens, count = job.call, None, len(names)
        if call.seqlens:
            seqlens = flat.seqlens_from(
                rest[count : count + 3], call.seqlens, call.max_q, call.max_k
            )
            del rest[count : count + 3]
        x = _new(Inputs, (query, key, value, mask, bias, sparse, seqlens, slopes, sinks, None, {}))
        if names:
            x = x.with_optional(x.optional() | dict(zip(names, rest, strict=False)))
        state = kv if k_sum is None else flat.state_from(kv, k_sum)
        outputs = _new(Outputs, (output, lse, state, tuple(rest[count:]) if rest else ()))
        if len(grads) == 1 and not names and is_readable(grads[0]) and not _grad_enabled():
            return None, *job.backward(x, outputs, _new(Outputs, (grads[0], None, None, ())))[:6]
        return None, *map(_any_gradients(job, x, outputs, grads).get, (*_SLOTS, *names))


class _BareKernels(torch.autograd.Function):
    """`_Kernels` for the commonest calls: query, key and value in, and the output alone out."""

    @staticmethod
    def forward(ctx: Any, given: tuple[AutogradJob, Inputs], *qkv: Tensor) -> Tensor:
        job, x = given
        output, lse, _, saved = job.forward(x)
        ctx.save_for_backward(*qkv, output, lse, *saved)
        ctx.given = job, x.sparse
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> flat.Tensors:
        (job, sparse), saved = ctx.given, ctx.saved_tensors
        x = _new(Inputs, (*saved[:3], None, None, sparse, None, None, None, None, {}))
        outputs = _new(Outputs, (saved[3], saved[4], None, saved[5:]))
        if is_readable(grad) and not _grad_enabled():
            found = job.backward(x, outputs, _new(Outputs, (grad, None, None, ())))
            return None, found[0], found[1], found[2]
        return None, *map(_any_gradients(job, x, outputs, (grad,)).get, _SLOTS[:3])


_apply = torch_private.bare_apply(_Kernels)
_apply_bare = torch_private.bare_apply(_BareKernels)


def _any_gradients(
    job: AutogradJob, x: Inputs, outputs: Outputs, grads: flat.Tensors
) -> flat.Named:
    differentiate = _differentiable_gradients if _grad_enabled() else _gradients
    return differentiate(job, x, outputs, (*grads, None, None, None)[:4])


def _gradients(job: AutogradJob, x: Inputs, outputs: Outputs, grads: flat.Tensors) -> flat.Named:
    def by_kernel(plain: flat.Tensors) -> flat.Named:
        return job.backward(x, outputs, flat.output_grads(outputs, plain)).by_name()

    if all(map(is_readable, grads)):
        return by_kernel(grads)
    return unbatch.each(by_kernel, grads, list(x.operands()))


def _differentiable_gradients(
    job: AutogradJob, x: Inputs, outputs: Outputs, grads: flat.Tensors
) -> flat.Named:
    if not job.call.dropout_p:  # whose mask the reference cannot repeat
        return reference_gradients(job.call, x, grads)
    with torch.no_grad():
        found = _gradients(job, x, outputs, grads)
    marked = _FirstOrderOnly.apply(job.name, tuple(found.values()), *x.operands().values(), *grads)
    return dict(zip(found, marked, strict=True))


def reference_gradients(call: Call, x: Inputs, grads: flat.Tensors) -> flat.Named:
    """A kernel's gradients cannot be differentiated again, and these can."""
    # Views keep one tensor that is passed twice from getting its whole gradient twice.
    views = x.map(lambda _, tensor: tensor.view_as(tensor))
    with torch_private.no_autocast():
        outputs = registry.reference().run(call, views)
    return flat.gradients(flat.results(outputs), views.operands(), grads, create_graph=True)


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
