"""Running a backend on the side, so that the caller's program sees no trace of it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from attn_dispatch import torch_private
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call, Feature


@contextlib.contextmanager
def shielded(training: bool) -> Iterator[None]:
    """Keep saved-tensor hooks, dispatch modes and autocast from what runs inside."""
    with (
        torch_private.unobserved(),
        torch_private.no_autocast(),
        torch_private.autograd_restored() if training else torch.no_grad(),
        torch_private.own_saved_tensors(),
    ):
        yield


def forked_rng(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    devices = [] if device.type == "cpu" else [device]
    return torch.random.fork_rng(devices, device_type=device.type)


def as_leaves(call: Call, inputs: Inputs) -> Inputs:
    """The same data outside the caller's graph, asking for the gradients that `call` names.

    A state that the call would write into is copied.
    """
    if Feature.IN_PLACE in call.features:
        inputs = inputs._replace(extras={**inputs.extras, "state": inputs.extras["state"].clone()})
    leaves = inputs.map(lambda row, x: x.detach().requires_grad_(row.grad in call.features))
    for data, dtype in (leaves.key, call.key_dtype), (leaves.value, call.value_dtype):
        if dtype:
            data.requires_grad_(False)
    return leaves


def results_of(call: Call, outputs: flat.Tensors) -> flat.Tensors:
    """`flat.results`, less what the call did not ask for."""
    output, lse, *state = outputs
    kept = state if call.returns_state else (None, None)
    return output, lse if call.return_lse else None, *kept


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        "out of memory" in text or "can't allocate memory" in text or "_ALLOC_FAILED" in text
    )
