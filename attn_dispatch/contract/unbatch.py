"""Gives backward kernels gradients that they can read.

A gradient under `vmap` has no memory of its own, nor has a wrapper subclass. Passed through an
operator, it is taken apart by whoever made it, and the kernels run once on each plain tensor.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attn_dispatch.contract import flat

_numbers = itertools.count()
_running: dict[int, Callable[[flat.Tensors], flat.Tensors]] = {}
_library = torch.library.Library("attn_dispatch", "FRAGMENT")


def is_readable(grad: Tensor | None) -> bool:
    try:
        return grad is None or (type(grad) is Tensor and grad.data_ptr() >= 0)
    except RuntimeError:
        return False


def each(
    differentiate: Callable[[flat.Tensors], flat.Named], grads: flat.Tensors, names: Sequence[str]
) -> flat.Named:
    """`differentiate(grads)`, from the gradients of `flat.results` to those of some of `names`."""
    present: set[str] = set()

    def run(plain: flat.Tensors) -> flat.Tensors:
        found = differentiate(plain)
        present.update(found)
        return tuple(found.get(name, found["query"].new_empty(0)) for name in names)

    number = next(_numbers)
    _running[number] = run
    try:
        found = _operator(len(names))(*grads, number)
    finally:
        del _running[number]
    return {name: x for name, x in zip(names, found, strict=True) if name in present}


@functools.cache
def _operator(results: int) -> Callable[..., tuple[Tensor, ...]]:
    """`vmap` cannot take apart an operator that returns a list."""
    name = _library.define(
        f"each_gradient_{next(_numbers)}(Tensor? output, Tensor? lse, Tensor? kv, Tensor? k_sum, "
        f"int number) -> ({', '.join(['Tensor'] * results)})"
    )
    _library.impl(name, lambda *x: _running[x[-1]](x[:-1]), "CompositeExplicitAutograd")
    return getattr(torch.ops.attn_dispatch, name).default  # type: ignore[no-any-return]
