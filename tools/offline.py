"""Catch the Triton kernels that host code launches, and compile them for a card that is absent."""

import argparse
import multiprocessing
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from attn_dispatch.backends._runtime import launch
from attn_dispatch.contract.machine import Machine


class Launch(NamedTuple):
    kernel: Any
    variant: Any
    arguments: tuple[Any, ...]

    @property
    def identity(self) -> Hashable:
        """Equal for the launches that share one compiled kernel."""
        return self.kernel.fn, self.variant, launch._types(self.arguments)

    def compile(self, sm: int | None) -> Any:
        target = GPUTarget("cuda", sm, 32)
        return launch.compile_kernel(self.kernel, target, self.variant, *self.arguments)


class Footprint(NamedTuple):
    """What a kernel takes of a card."""

    shared_memory: int = 0  # bytes
    registers: int = 0  # of each thread
    spilled: int = 0  # bytes of each thread's stack, which holds what its registers do not
    fault: str | None = None  # why it cannot run there


def launches_of(function: Callable[[], object]) -> list[Launch]:
    """What the function would launch. No kernel runs, so its results hold nothing."""
    with mock.patch.object(launch, "launch") as launched:
        function()
    calls = (each.args for each in launched.call_args_list)
    return [Launch(kernel, variant, tuple(rest)) for kernel, _grid, variant, *rest in calls]


def footprint(machine: Machine, launched: Launch) -> Footprint:
    """This fills Triton's cache on disk too."""
    try:
        compiled = launched.compile(machine.sm)
    except Exception as error:
        return Footprint(fault=f"does not compile: {launch._root_cause(error).splitlines()[0]}")
    shared, fault = compiled.metadata.shared, launch.misfit(compiled, machine)
    return Footprint(shared, *_registers_and_stack(compiled.kernel), fault)


def _registers_and_stack(cubin: bytes) -> tuple[int, int]:
    """Triton asks the driver for these, which takes the card. Its cuobjdump needs none."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
        usage = subprocess.check_output(command, encoding="utf-8")
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return int(registers), int(stack)


def parser_with_compilers(description: str | None) -> argparse.ArgumentParser:
    """The options of a command that compiles the cases of a workloads file."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", type=Path, help="by default, configs/workloads.toml")
    parser.add_argument("--jobs", type=jobs, default=min(os.cpu_count() or 1, 16), help="compilers")
    return parser


def jobs(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def compilers(count: int) -> Executor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
