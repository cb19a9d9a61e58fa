"""Memory that our kernels are about to write holds NaN, so that none passes on what lay there."""

import functools

import torch

from attn_dispatch import torch_private


def poisoned(allocate):
    """Every byte becomes 0xFF: NaN in each float format, and -1 in each integer."""

    @functools.wraps(allocate)
    def allocate_and_fill(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if not tensor.is_meta:
            with torch_private.unobserved():
                tensor.untyped_storage().fill_(0xFF)
        return tensor

    return allocate_and_fill


def poison_replays(patch):
    """The results and the scratch of every recorded pass: Triton's on a GPU, and cuda_linear's."""
    from attn_dispatch.backends._runtime import replay

    for owner, name in ((torch_private, "empty_on_current_gpu"), (replay, "_empty_beside")):
        patch.setattr(owner, name, poisoned(getattr(owner, name)))


def poison_this_process():
    """For Triton's interpreter, under which a body allocates for itself."""
    for name in ("new_empty", "new_empty_strided"):
        setattr(torch.Tensor, name, poisoned(getattr(torch.Tensor, name)))
