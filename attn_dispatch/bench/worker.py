"""A process that runs bench's tasks, so that a crash or a hang costs one contender only."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar, TypeVarTuple, cast

import torch

from attn_dispatch.bench.timing import Track, describe

Arguments = TypeVarTuple("Arguments")
Value = TypeVar("Value")


class TaskError(Exception):
    """A task did not finish. `contender` was running then, if any was."""

    def __init__(self, cause: str, contender: str | None) -> None:
        super().__init__(cause)
        self.contender = contender


class Worker:
    """Starts at once, and again after a failure. What it has compiled stays loaded meanwhile."""

    def __init__(self, device: torch.device, patience: float) -> None:
        self._device, self._patience = device, patience
        self._closed = False
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, self._device), daemon=True)
        self._process.start()
        far_end.close()

    def run(self, task: Callable[[Track, *Arguments], Value], *args: *Arguments) -> Value:
        if self._closed:
            raise TaskError("the run was stopped", None)
        if not self._process.is_alive():
            self._start()
        contender = None
        cause = f"no progress for {self._patience:g} s"
        try:
            self._pipe.send((task, args))
            while self._pipe.poll(self._patience):
                kind, content = self._pipe.recv()
                if kind == "done":
                    return cast(Value, content)
                if kind == "error":
                    cause = content
                    break
                contender = content
        except (EOFError, OSError):
            self._process.join()
            cause = _cause_of_death(self._process.exitcode or 0)
        self._kill()
        raise TaskError(cause, contender)

    def _kill(self) -> None:
        self._process.kill()
        self._process.join()

    def close(self) -> None:
        self._closed = True
        self._kill()


def _cause_of_death(exit_code: int) -> str:
    how = signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"
    return f"the process died with {how}"


def _serve(pipe: Connection, device: torch.device) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
    # A worker ends by being killed, so a named semaphore, such as the lock that tqdm makes under
    # torch.compile, would be left behind. Those made for "fork" have no name. Nothing forks here.
    if os.name == "posix":
        multiprocessing.set_start_method("fork", force=True)
    os.dup2(2, 1)  # what a library prints must not get into the parent's JSON
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the workers are the parallelism
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")
    warnings.simplefilter("ignore")  # SDPA lists its objections to every call it has no kernel for
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    track = Track(device, lambda name: pipe.send(("running", name)))
    while True:
        try:
            task, args = pipe.recv()
        except EOFError:
            return
        try:
            value = task(track, *args)
            if device.type == "cuda":
                torch.cuda.empty_cache()  # other workers share the card
            pipe.send(("done", value))
        except Exception as error:
            pipe.send(("error", describe(error)))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
