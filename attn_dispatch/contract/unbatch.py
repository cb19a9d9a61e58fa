"""Gives backward kernels gradients that they can read.

A gradient under `vmap` has no memory of its own, nor has a wrapper subclass. Passed through an
operator, it is taken apart by whoever made it, and the kernels run once on each plain tensor.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from attn_dispatch.contract import flat

Differentiate = Callable[[flat.Tensors], flat.Tensors]

_numbers = itertools.count()
_running: dict[int, Differentiate] = {}


def is_readable(grad: Tensor | None) -> bool:
    try:
        return grad is None or (type(grad) is Tensor and grad.data_ptr() >= 0)
    except RuntimeError:
        return False


def each(differentiate: Differentiate, grads: flat.Tensors) -> flat.Tensors:
    """`differentiate(grads)`, from the gradients of `flat.results` to `flat.differentiable`'s."""
    absent: list[bool] = []

    def run(plain: flat.Tensors) -> flat.Tensors:
        found = differentiate(plain)
        absent[:] = (gradient is None for gradient in found)
        like = next(grad for grad in plain if grad is not None)
        return tuple(like.new_empty(0) if gradient is None else gradient for gradient in found)

    number = next(_numbers)
    _running[number] = run
    try:
        found = _operator(*grads, number)
    finally:
        del _running[number]
    return tuple(None if none else gradient for gradient, none in zip(found, absent, strict=True))


_library = torch.library.Library("attn_dispatch", "FRAGMENT")
_library.define(
    "each_gradient(Tensor? output, Tensor? lse, Tensor? kv, Tensor? k_sum, int number)"
    f" -> ({', '.join(['Tensor'] * flat.DIFFERENTIABLE)})"
)
_library.impl("each_gradient", lambda *x: _running[x[-1]](x[:-1]), "CompositeExplicitAutograd")
_operator = torch.ops.attn_dispatch.each_gradient.default
