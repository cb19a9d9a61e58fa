"""Host code: from a call's tensors to the passes, and back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.flat import Tensors, seqlens_tensors
from attn_dispatch.contract.lengths import check_same_offsets
from attn_dispatch.contract.machine import machine_of

from .._runtime import launch
from .._runtime.launch import is_viewable, viewable
from .._runtime.replay import Recordings
from .._tiled.host.lengths import assert_lengths
from . import passes, takes_steps, tiles
from .arguments import Problem, Tokens
from .tiles import Kernels

_TOKENS = len(Tokens._fields)
# Of the tiles, the problem, the tokens, the state and, in a backward pass, the two gradients.
_Body = Callable[..., Tensors]


class GatedPlan:
    """The kernels of one call, and what each pass launches for the layouts that it has met."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self._call, self._machine = call, machine_of(device)
        self._chosen = tiles.choose(call, self._machine)
        self._forwards, self._backwards = Recordings(), Recordings()
        self._takes_steps = takes_steps(call)

    def forward(self, x: Inputs) -> Outputs:
        if x.seqlens:
            check_same_offsets(self._call, x)
        state = x.extras.get("state")
        readable = state
        if self._takes_steps and state is not None and not _can_step_in(state):
            readable = viewable(state)
        out, final = self._run(self._forwards, self._attend, x, readable)
        if state is not None and Feature.IN_PLACE in self._call.features:
            written: Any = readable if final is None else final
            if written is not state:
                state.copy_(written)
            final = state
        return Outputs(out, None, final)

    def backward(self, x: Inputs, _outputs: Outputs, grads: Outputs) -> Gradients:
        given = x.extras.get("state"), viewable(grads.output), grads.state
        dq, dk, dv, *rest = self._run(self._backwards, passes.backward, x, *given)
        found = zip(("decay", "beta", "state"), rest, strict=True)
        extras = {name: grad for name, grad in found if grad is not None}
        return Gradients(_summed(dq, x.query), _summed(dk, x.key), dv, extras=extras)

    def _run(self, recordings: Recordings, body: _Body, x: Inputs, *rest: Any) -> Any:
        call, offsets = self._call, seqlens_tensors(x.seqlens)[0]
        decay, beta = x.extras.get("decay"), x.extras.get("beta")
        if found := recordings.run((*x.qkv, decay, beta, offsets, *rest)):
            return found
        if Feature.FEATURE_DECAY in call.features:
            decay = viewable(decay)
        tensors = (*map(viewable, x.qkv), decay, beta, offsets, *rest)
        sizes = call.sequences or call.batch, call.q_len, call.value_heads

        def bound(kernels: Kernels, *given: Tensor | None) -> Tensors:
            problem = Problem(given[_TOKENS], *sizes, call.value_heads // call.heads, call.scale)
            return body(kernels, problem, Tokens(*given[:_TOKENS]), *given[_TOKENS + 1 :])

        def run_with(kernels: Kernels) -> Any:
            return launch.run(recordings, tensors, functools.partial(bound, kernels))

        return launch.stepping_down(run_with, self._chosen, tiles.portable(call, self._machine))

    def _attend(
        self, kernels: Kernels, problem: Problem, x: Tokens, state: Tensor | None
    ) -> Tensors:
        """The output, and the final state unless it has replaced the first."""
        call, final = self._call, None
        if call.seqlens:
            assert_lengths(call, (problem.offsets, problem.offsets, None), 0)
        # Two programs of a chunked scan may start from one state, so neither may write over it.
        in_place = self._takes_steps and Feature.IN_PLACE in call.features
        flipped = self._takes_steps and state is not None and not is_viewable(state)
        if call.returns_state and not in_place:
            sides = (call.value_dim, call.head_dim) if flipped else (call.head_dim, call.value_dim)
            final = x.key.new_empty((problem.sequences, problem.heads, *sides), dtype=torch.float32)
            final = final.mT if flipped else final
        if not self._takes_steps:
            return passes.forward(kernels, problem, x, state, final), final
        variant = tiles.for_steps(call, self._machine, flipped)
        return passes.take_steps(variant, problem, x, state, state if in_place else final), final


plan_for = functools.lru_cache(maxsize=256)(GatedPlan)


def _can_step_in(state: Tensor) -> bool:
    return is_viewable(state) or is_viewable(state.mT)


def _summed(grad: Tensor, tensor: Tensor) -> Tensor:
    """Several programs may have shared a key head's value heads."""
    heads = tensor.shape[1]
    if grad.shape[1] == heads:
        return grad
    return torch.unflatten(grad, 1, (heads, -1)).sum(2).to(tensor.dtype)
