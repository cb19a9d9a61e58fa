"""Random numbers for a check of dropout, which are not taken from the program's stream.

Saving the stream and rewinding it would make other threads' draws repeat.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from attn_dispatch import torch_private
from attn_dispatch.contract.locks import ForkSafeLock
from attn_dispatch.dispatch.trial import forked_rng

SEED = 0x5EED_0A77

_lock = ForkSafeLock()
_borrowers: collections.Counter[int] = collections.Counter()
_programs_states: dict[int, Any] = {}


def spare(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type == "cpu":
        return _redirected()
    if device.type == "cuda":
        return _swapped(torch.cuda.current_device() if device.index is None else device.index)
    return forked_rng(device)


@contextlib.contextmanager
def _redirected() -> Iterator[None]:
    before = torch.get_rng_state()
    with torch_private.drawing_from(torch.Generator().manual_seed(SEED)) as redirected:
        try:
            yield
        finally:
            if not redirected:  # an extension's kernel, which can only have drawn from the stream
                torch.set_rng_state(before)


@functools.cache
def _spare_generator(index: int) -> torch.Generator:
    return torch.Generator(torch.device("cuda", index)).manual_seed(SEED)


@contextlib.contextmanager
def _swapped(index: int) -> Iterator[None]:
    """Fused kernels take no generator, so the device's own is pointed at another state."""
    generator = torch.cuda.default_generators[index]
    with _lock.current:
        if not _borrowers[index]:
            _programs_states[index] = generator.graphsafe_get_state()
            generator.graphsafe_set_state(_spare_generator(index))
        _borrowers[index] += 1
    try:
        yield
    finally:
        with _lock.current:
            _borrowers[index] -= 1
            if not _borrowers[index]:
                generator.graphsafe_set_state(_programs_states.pop(index))
