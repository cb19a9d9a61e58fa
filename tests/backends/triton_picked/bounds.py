"""In Triton's interpreter, an access outside the tensors of its launch becomes an error."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


@contextlib.contextmanager
def checked():
    from triton.runtime.interpreter import interpreter_builder as builder

    from attn_dispatch.backends._runtime import launch

    spans, usual_launch = [], launch.launch

    def launch_within(kernel, grid, variant, *args):
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        spans[:] = np.array([_span(x) for x in tensors], np.uint64).T
        usual_launch(kernel, grid, variant, *args)

    def guarded(name, pointers_at, mask_at):
        usual = getattr(builder, name)

        def access(*args, **kwargs):
            pointers, mask = args[pointers_at].data, args[mask_at].data
            used = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)]
            # All in one tensor: a stray address could lie in its neighbour.
            if used.size and not ((spans[0] <= used.min()) & (used.max() < spans[1])).any():
                raise IndexError(f"{name} is out of bounds")
            return usual(*args, **kwargs)

        return mock.patch.object(builder, name, access)

    with (
        mock.patch.object(launch, "launch", launch_within),
        guarded("create_masked_load", 0, 1),
        guarded("create_masked_store", 0, 2),
        guarded("create_atomic_rmw", 1, 3),
    ):
        yield
