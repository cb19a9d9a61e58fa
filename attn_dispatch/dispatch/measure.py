"""Timing candidates on the caller's tensors."""

import math
import time
from collections.abc import Callable, Mapping

import torch

from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Backend, Inputs
from attn_dispatch.contract.call import Call
from attn_dispatch.dispatch import trial

ROUNDS = 5
SAMPLE_SECONDS = 2e-3  # short calls are repeated back to back for about this long
MOST_REPEATS = 20
BUDGET_SECONDS = 0.5  # no further round starts after this
FAR_BEHIND = 2.0  # times the best; such a candidate sits out the later rounds
LAST_CHANCE_SECONDS = 0.1  # a shorter step runs in the last round whatever came before

Step = Callable[[], object]


def step_of(backend: Backend, call: Call, inputs: Inputs) -> Step:
    """One forward pass, and a backward pass if the call trains."""
    run, leaves = backend.prepare(call), trial.as_leaves(call, inputs)
    if not call.training:
        return lambda: run(leaves)

    def step() -> object:
        ends = trial.results_of(call, flat.results(run(leaves)))
        # The results are as good a gradient as any, and cost no memory.
        grads = [None if end is None else end.detach() for end in ends]
        # A model hands over to autograd's thread once a step, not once a layer.
        with torch.autograd.set_multithreading_enabled(False):
            return flat.gradients(ends, leaves.operands(), grads)

    return step


def race(steps: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    """Wall seconds of steps that have been warmed up. They take turns, so drift hits all alike."""
    began = time.perf_counter()
    best = {name: sample(step, 1, device) for name, step in steps.items()}
    for round_ in range(ROUNDS):
        is_late = time.perf_counter() - began > BUDGET_SECONDS
        for name, step in steps.items():
            is_close = round_ == 0 or best[name] < FAR_BEHIND * min(best.values())
            # Other work on the device may have spoilt its early turns.
            has_last_chance = round_ == ROUNDS - 1 and best[name] < LAST_CHANCE_SECONDS
            if (is_close and not is_late) or has_last_chance:
                repeats = min(math.ceil(SAMPLE_SECONDS / best[name]), MOST_REPEATS)
                best[name] = min(best[name], sample(step, repeats, device))
    return best


def sample(step: Step, repeats: int, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize(device)
    return max(time.perf_counter() - start, 1e-9) / repeats


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
