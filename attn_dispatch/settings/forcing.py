"""`use_backend`, and how a checkpoint's recomputation finds what its forward pass was told."""

import math
import threading
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from attn_dispatch import torch_private
from attn_dispatch.contract import registry
from attn_dispatch.errors import ConfigError

REMEMBERED_BLOCKS = 4096


@dataclass(slots=True)
class _Block:
    names: tuple[str, ...]
    outer: "_Block | None"
    graph_task: int  # the backward pass that it was entered in, or -1
    thread: object
    # The autograd sequence numbers that it covers. Each thread counts its own.
    start: int
    end: float = math.inf


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # Dynamo cannot read a ContextVar, but guards on these two.
        self.mirror: Any = None  # so that a change of backend does not replay an old CUDA graph
        self.traced: Any = None  # a block entered inside compiled code
        # Threads that only run backward passes for others have no identity of their own.
        self.identity = object() if torch_private.graph_task() == -1 else None


_active: ContextVar[_Block | None] = ContextVar("attn_dispatch_backend", default=None)
_history: deque[_Block] = deque(maxlen=REMEMBERED_BLOCKS)
thread_state = _ThreadState()


class use_backend:
    """Force the first eligible of these backends, in this thread or task only."""

    def __init__(self, *names: str) -> None:
        if torch.compiler.is_dynamo_compiling():
            self._names = names  # checked when the graph runs
            return
        self._names = registry.resolve(names, "use_backend")
        if not self._names:
            raise ConfigError("use_backend needs at least one backend's name")

    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            thread_state.traced = (self._names, thread_state.traced)
            return
        task, start = torch_private.graph_task(), torch_private.next_sequence_number()
        block = _Block(self._names, _active.get(), task, thread_state.identity, start)
        # A block inside a checkpoint is entered again by the recomputation itself.
        if task == -1 and not torch_private.inside_checkpoint():
            _history.append(block)
        _activate(block)

    def __exit__(self, *exception: object) -> None:
        block = None if torch.compiler.is_dynamo_compiling() else _active.get()
        if block is None:  # entered in compiled code, perhaps before a graph break
            thread_state.traced = thread_state.traced[1]
            return
        block.end = torch_private.next_sequence_number()
        _activate(block.outer)


def _activate(block: _Block | None) -> None:
    _active.set(block)
    thread_state.mirror = block and block.names


def forced_names() -> tuple[str, ...] | None:
    """The names that `use_backend` forces here."""
    block = _active.get()
    task = torch_private.graph_task() if _history else -1
    if task != -1 and (block is None or block.graph_task != task):
        block = _block_of_running_node()
    return None if block is None else block.names


def _block_of_running_node() -> _Block | None:
    number, thread = torch_private.running_sequence_number(), thread_state.identity
    if number is None:
        return None
    ours = (block for block in reversed(_history.copy()) if thread in (None, block.thread))
    return next((block for block in ours if block.start <= number < block.end), None)
