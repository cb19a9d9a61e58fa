"""How a compiled backward pass gets the dropout mask of its forward pass.

The forward operator keeps what the backend saved for as long as the graph keeps its ticket, a
tensor on the CPU. A hook that offloads saved tensors keeps a copy of the ticket instead. For that
case alone the ticket also holds the generator's state, and the forward pass is replayed. Last comes
the state after the call, for `catch_up`.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Backend, Inputs
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.dispatch import trial
from attn_dispatch.dispatch.plans import CallPlan

# From the operator's inputs and results, and the gradients of those, to the inputs' gradients.
Backward = Callable[[Inputs, Sequence[Tensor], flat.Tensors], flat.Named]

_HEADER = 2  # a ticket's serial number and its backend's place in `_backends`
_serials = itertools.count()
_kept: dict[int, Backward] = {}
_backends: list[Backend] = []


def blank_ticket(device: torch.device) -> Tensor:
    with torch_private.unobserved():
        size = _HEADER + 2 * len(_generator_state(device))
    return torch.empty(size, dtype=torch.int64, device="cpu")


def forward(
    plan: CallPlan, x: Inputs, on_copies: Callable[[], tuple[CallPlan, Inputs]]
) -> tuple[flat.Tensors, Tensor]:
    """The results and the ticket."""
    if isinstance(plan.backend, KernelBackend) and plan.has_backward:
        state = _generator_state(x.query.device)
        served, outputs = plan.run(x)
        if served is plan:
            backward = by_kernel(plan, outputs.lse is not None, outputs.saved)
            return flat.results(outputs), _ticket(plan.backend, state, x.query.device, backward)
    # The compiler writes over buffers that it believes dead, so a kept graph needs its own.
    plan, x = on_copies()
    state = _generator_state(x.query.device)
    plan, results, backward = _by_graph(plan, x)
    return results, _ticket(plan.backend, state, x.query.device, backward)


def backend_of(ticket: Tensor) -> Backend:
    return _backends[int(ticket[1])]


def backward_of(ticket: Tensor, plan: CallPlan, x: Inputs) -> Backward:
    return _kept.get(int(ticket[0])) or _replayed(plan, x, _states(ticket)[0])


def catch_up(ticket: Tensor, device: torch.device) -> None:
    """Leave the generator as the call left it, if a checkpoint's recomputation has skipped it.

    Later dropout in the region would else be recomputed with another mask.
    """
    with torch_private.unobserved():
        before, after = _states(ticket)
        if torch.equal(_generator_state(device), before):
            _set_generator_state(device, after)


def _states(ticket: Tensor) -> list[Tensor]:
    return [part.to(torch.uint8) for part in ticket[_HEADER:].chunk(2)]


def _ticket(backend: Backend, before: Tensor, device: torch.device, backward: Backward) -> Tensor:
    if backend not in _backends:
        _backends.append(backend)
    serial = next(_serials)
    header = torch.tensor([serial, _backends.index(backend)], device="cpu")
    ticket = torch.cat([header, before.long(), _generator_state(device).long()])
    _kept[serial] = backward
    weakref.finalize(ticket.untyped_storage(), _kept.pop, serial, None)
    return ticket


def by_kernel(plan: CallPlan, has_lse: bool, saved: flat.Tensors = ()) -> Backward:
    def differentiate(x: Inputs, results: Sequence[Tensor], grads: flat.Tensors) -> flat.Named:
        call = plan.choice.call
        output, lse, *state = results
        kept = (*state[: len(plan.options.returned())], None, None)[:2]
        given = flat.outputs((output, lse if has_lse else None, *kept, *saved))
        return plan.backend.backward(call, x, given, flat.output_grads(given, grads)).by_name()

    return differentiate


def _by_graph(plan: CallPlan, x: Inputs) -> tuple[CallPlan, flat.Tensors, Backward]:
    with torch_private.autograd_restored(), torch_private.own_saved_tensors():
        leaves = trial.as_leaves(plan.choice.call, x)
        plan, outputs = plan.run(leaves)
    ends = flat.results(outputs)

    def differentiate(x: Inputs, results: Sequence[Tensor], grads: flat.Tensors) -> flat.Named:
        with torch_private.autograd_restored():
            return flat.gradients(ends, leaves.operands(), grads, retain_graph=True)

    return plan, tuple(None if end is None else end.detach().clone() for end in ends), differentiate


def _replayed(plan: CallPlan, x: Inputs, state: Tensor) -> Backward:
    device = x.query.device
    with trial.forked_rng(device):
        _set_generator_state(device, state)
        return _by_graph(plan, x)[2]


def _generator_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


def _set_generator_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
