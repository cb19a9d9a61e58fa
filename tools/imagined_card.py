"""Run our Triton backends' host code on meta tensors, as it would run on a given card."""

import contextlib
import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

import torch

from attn_dispatch import api
from attn_dispatch.backends._runtime import replay
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.recorded import problem_of
from attn_dispatch.bench.workloads import CallSpec
from attn_dispatch.contract import registry
from attn_dispatch.contract.backend import Backend, Inputs
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.requirements import packages
from attn_dispatch.contract.strides import ALIGNMENT
from attn_dispatch.frontend.arguments import checked_options
from attn_dispatch.frontend.arrange import arrange
from attn_dispatch.frontend.describe import describe, wanted_gradients
from attn_dispatch.frontend.frame import frame_of
from attn_dispatch.options.block_sparse import BlockSparse
from tools.offline import Launch, launches_of

_META = torch.device("meta")


def triton_backends() -> dict[str, Backend]:
    """Ours that need Triton and no other package."""
    return {
        name: backend
        for name, backend in registry.backends().items()
        if registry.is_built_in(type(backend)) and packages(backend.requires).keys() == {"triton"}
    }


def call_of(spec: CallSpec, training: bool) -> tuple[Call, Inputs]:
    """A case as a backend on a GPU would receive it."""
    problem = problem_of(Pattern(spec, _META), training)
    tensors, keywords = problem.arguments
    given = api.arguments_of(*tensors, **keywords)
    x, options = api._sorted(*api.parted(given), given["attn_mask"], given["linear"])
    options = checked_options(x, options)
    inputs = arrange(frame_of(x, options), options, x)
    if not spec.latent:  # on meta, every tensor starts at the same address
        value = inputs.value
        inputs = inputs._replace(value=value.as_strided(value.shape, value.stride(), ALIGNMENT))
    with problem.modes():
        call = describe(inputs, options, wanted_gradients(x), "cuda")
    return call.but(layout_on_gpu=bool(spec.fresh and spec.block)), inputs


def launches_on(machine: Machine, backend: Backend, call: Call, inputs: Inputs) -> list[Launch]:
    """Those of the forward pass and, if the call trains, of the backward pass."""

    def run() -> None:
        output = backend.run(call, inputs).output
        if output.requires_grad:
            output.backward(torch.empty_like(output), retain_graph=True)

    with _imagining(machine):
        return launches_of(run)


@contextlib.contextmanager
def _imagining(machine: Machine) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in _modules_that_ask_the_card():
            stack.enter_context(mock.patch.object(module, "machine_of", lambda _: machine))
            _forget_plans(module)
            stack.callback(_forget_plans, module)
        # A kept layout's values choose the tiles, so it stays on the CPU.
        stack.enter_context(mock.patch.object(BlockSparse, "blocks_on", lambda x, _: x.blocks))
        stack.enter_context(mock.patch.object(replay, "device", lambda: _META))
        yield


def _modules_that_ask_the_card() -> list[ModuleType]:
    backends = importlib.import_module(registry.ENTRY_POINTS)
    found = pkgutil.walk_packages(backends.__path__, f"{backends.__name__}.")
    modules = (importlib.import_module(each.name) for each in found)
    return [module for module in modules if hasattr(module, "machine_of")]


def _forget_plans(module: ModuleType) -> None:
    """They are kept by device, and here every card is the same one."""
    for member in vars(module).values():
        if hasattr(member, "cache_clear"):
            member.cache_clear()
