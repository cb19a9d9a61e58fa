"""Triton's interpreter with assertions on, and a check on every address."""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
import torch

from attn_dispatch import torch_private
from tests.backends.triton_workers import interpreted

_ACCESSES = {"create_masked_load": 1, "create_masked_store": 2, "create_atomic_rmw": 3}


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def on(device, check, *args):
    """`check(*args, device)`: on a GPU as it is, and on the CPU in the interpreter."""
    return check(*args, device) if device == "cuda" else interpreted(strictly, check, *args, device)


def strictly(function, *args):
    with strict():
        return function(*args)


@contextlib.contextmanager
def strict():
    from triton.runtime import interpreter

    from attn_dispatch.backends._runtime import launch

    builder, usual_launch, spans = interpreter.interpreter_builder, launch.launch, []

    def note_memory(kernel, grid, variant, *args):
        leaves = (getattr(x, "base", x) for x in torch_private.tree_leaves(args))
        spans[:] = [_span(x) for x in leaves if isinstance(x, torch.Tensor)]
        options = {"debug": getattr(variant, "asserts", False), "sanitize_overflow": False}
        with mock.patch.object(builder, "options", dataclasses.replace(builder.options, **options)):
            usual_launch(kernel, grid, variant, *args)

    def checked(access, mask_place, *args, **kwargs):
        pointers, mask = args[mask_place == 3].data, args[mask_place].data
        addresses = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)]
        if addresses.size:  # all in one tensor: a stray address could lie in its neighbour
            first, last = addresses.min(), addresses.max()
            assert any(low <= first and last < high for low, high in spans), "out of bounds"
        return access(*args, **kwargs)

    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        stack.enter_context(mock.patch.object(launch, "launch", note_memory))
        for name, place in _ACCESSES.items():
            guarded = functools.partial(checked, getattr(builder, name), place)
            stack.enter_context(mock.patch.object(builder, name, guarded))
        yield
