"""Gloo processes on the loopback interface, started once and then handed one task after another."""

import multiprocessing
import os
import sys
import time
import traceback

import torch
import torch.distributed as dist

PATIENCE = 120  # seconds; past this, the ranks are taken to hang
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Ranks are forked from a process that has done the slow imports, so each costs almost nothing.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["attn_dispatch.frontend.dtensor", "torch._dynamo", "pytest"])


class World:
    def __init__(self, size, folder, backend="gloo"):
        self.size, self._folder, self._backend = size, folder, backend
        self._ranks = []

    def run(self, task, *arguments):
        """Call `task(*arguments)` on every rank, and return what each returned."""
        if not self._ranks:
            self._start()
        for _, pipe in self._ranks:
            pipe.send((task, arguments))
        results, waiting = {}, {pipe: rank for rank, (_, pipe) in enumerate(self._ranks)}
        try:
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), PATIENCE)
                assert ready, f"ranks {sorted(waiting.values())} hang"
                rank = waiting.pop(ready[0])
                results[rank], failure = ready[0].recv()
                assert failure is None, f"rank {rank} of {self.size} failed:\n{failure}"
        except BaseException:
            self.stop()  # the others may be stuck in a collective
            raise
        return [results[rank] for rank in range(self.size)]

    def stop(self):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        self._ranks = []

    def _start(self):
        meeting = f"file://{self._folder}/store-{time.monotonic_ns()}"
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, self._backend, meeting, rank, self.size, str(self._folder))
            process = _context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))


def _serve(pipe, backend, meeting, rank, size, cache):
    for name in [name for name in os.environ if name.startswith("ATTN_DISPATCH_")]:
        del os.environ[name]
    os.environ.update(
        GLOO_SOCKET_IFNAME=LOOPBACK,
        NCCL_SOCKET_IFNAME=LOOPBACK,
        ATTN_DISPATCH_CACHE_DIR=cache,
        ATTN_DISPATCH_TUNE="off",
        ATTN_DISPATCH_STRICT="1",
    )
    torch.set_num_threads(1)
    dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=size)
    while True:
        try:
            task, arguments = pipe.recv()
        except EOFError:
            return
        torch.manual_seed(0)
        try:
            pipe.send((task(*arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
