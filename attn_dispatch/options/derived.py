"""Tables that are built once and then read on any CUDA stream."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.options.grids import is_capturing, is_readable

MAX_DERIVED = 32

T = TypeVar("T")


class _Entry(NamedTuple):
    value: object
    tensors: list[Tensor]  # those of its own that are on a GPU
    streams: set[torch.cuda.Stream]  # that the allocator knows to use them


class Derived:
    """Keeps the newest `MAX_DERIVED` values. It sees the tensors in their tuples and lists."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._captured: dict[int, object] = {}

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        entry = self._entries.get(key)
        if entry is None:
            # Autograd refuses to save a tensor that was made in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                value = build()
            self._keep(key, value)
            return value
        if is_capturing():  # the graph holds its address for good
            self._captured[id(entry.value)] = entry.value
        elif entry.tensors:
            lend(entry.tensors, entry.streams)
        return cast(T, entry.value)

    def _keep(self, key: Hashable, value: object) -> None:
        tensors = [x for x in torch_private.tree_leaves(value) if isinstance(x, Tensor)]
        if is_capturing() or not all(x.is_meta or is_readable(x) for x in tensors):
            return  # captured or traced work has not run
        tensors = [x for x in tensors if x.is_cuda]
        streams = {torch.cuda.current_stream(x.device) for x in tensors}
        # Once, and not an event at each use: replayed launches read tables without asking here.
        for stream in streams:
            stream.synchronize()
        newest = [*self._entries.items(), (key, _Entry(value, tensors, streams))]
        self._entries = dict(newest[-MAX_DERIVED:])


def lend(tensors: Sequence[Tensor], streams: set[torch.cuda.Stream]) -> None:
    """Keep these tensors of one GPU from being reused while the current stream has work queued."""
    stream = torch.cuda.current_stream(tensors[0].device)
    if stream not in streams:
        for tensor in tensors:
            tensor.record_stream(stream)
        streams.add(stream)
