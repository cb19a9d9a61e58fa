"""A backend's first use: compare it with the reference on a small problem of the same kind."""

import math

import torch
from torch import Tensor

from attn_dispatch.contract import flat, registry
from attn_dispatch.contract.backend import Backend, Inputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.dispatch import draws, trial
from attn_dispatch.dispatch.problem import Problem, shrunk
from attn_dispatch.dispatch.stand_ins import with_stand_ins

DROPOUT = 0.25  # enough to show, and a share that every kernel can represent
DROPOUT_TOLERANCE = 0.05  # of the norm; a mask that is wrong or not made up for is off by 0.25


class DisagreementError(RuntimeError):
    """A backend returned wrong numbers."""


def check(backend: Backend, call: Call, machine: Machine, device: torch.device) -> None:
    """Raise if the backend fails or disagrees. Run it inside `trial.shielded`."""
    call = with_stand_ins(call)
    smaller = (shrunk(call, lengths=True), shrunk(call, lengths=False))
    plain = next((c for c in smaller if backend.serves(c, machine)), call.but(dropout_p=0.0))
    inputs = Problem(plain, device).inputs()
    _check_plain(backend, plain, inputs)
    if backend.reads_latent(plain):  # calls of one kind may come in both forms
        _check_plain(backend, plain, inputs._replace(value=inputs.key[..., : plain.value_dim]))
    for further in backend.further_checks(plain, machine):
        _check_plain(backend, further, Problem(further, device).inputs())
    if not call.dropout_p:
        return
    usual = plain.but(dropout_p=DROPOUT, scale=call.head_dim**-0.5)
    choices = (usual.resized(heads=plain.kv_heads * min(plain.group, 2)), usual)
    call = next((c for c in choices if backend.serves(c, machine)), call)
    try:
        with draws.spare(device):
            _check_dropout(backend, call, device)
    except DisagreementError:
        if device.type != "cpu":
            raise
        # A backward pass may repeat its mask by rewinding the program's own stream.
        with trial.forked_rng(device):
            _check_dropout(backend, call, device)


def _widened(call: Call, inputs: Inputs) -> tuple[Call, Inputs]:
    wide = torch.promote_types(call.dtype, torch.float32)
    return call.but(dtype=wide), inputs.map(lambda _, x: x.to(wide) if x.is_floating_point() else x)


def _tolerance(call: Call) -> float:
    return max(4 * torch.finfo(call.dtype).eps, 1e-2 if call.allow_tf32 else 1e-4)


def _check_plain(backend: Backend, call: Call, inputs: Inputs) -> None:
    expected = _evaluate(registry.reference(), *_widened(call, inputs))
    found = _evaluate(backend, call, inputs)
    if "output" in found and found["output"].dtype != call.dtype:
        raise DisagreementError(f"its output is {found['output'].dtype}, not {call.dtype}")
    for name, want in expected.items():
        # A gate or a state may be narrower than the query, and what is written to it is rounded.
        own = inputs.extras.get(name.removesuffix(" gradient")) if call.gated else None
        is_rounded = own is not None and (name != "state" or Feature.IN_PLACE in call.features)
        rounding = torch.finfo(own.dtype).eps if own is not None and is_rounded else 0
        # A slope's gradient is one sum over all rows. It may cancel, but its errors do not.
        terms = call.batch * call.q_len * call.value_dim if name == "alibi_slopes gradient" else 1
        _compare(name, found.get(name), want, max(_tolerance(call), rounding), math.sqrt(terms))


def _check_dropout(backend: Backend, call: Call, device: torch.device) -> None:
    """Each value column is 1 at one key, so the output shows which weights were dropped."""
    problem = Problem(call, device)
    inputs = problem.inputs()
    probes = problem.probes(inputs.value.shape)
    inputs = inputs._replace(value=probes)
    leaves = trial.as_leaves(call, inputs)
    output = backend.prepare(call)(leaves).output
    wide_call, wide = _widened(call.but(dropout_p=0.0), inputs)
    wide = trial.as_leaves(call, wide)
    weights = registry.reference().run(wide_call, wide).output

    share, kept, live = call.dropout_p, output != 0, weights > 1e-3
    count, dropped = int(live.sum()), int((live & ~kept).sum())
    if abs(dropped - share * count) > 6 * math.sqrt(count * share * (1 - share)) + 0.02 * count:
        raise DisagreementError(f"at dropout_p {share} it drops {dropped} of {count} weights")

    wanted = weights * kept / ((1 - share) or 1)
    found, expected = {"output": output}, {"output": wanted}
    if call.training:
        grad = problem.normal(*output.shape)
        found |= _gradients((output,), leaves, (grad,))
        expected |= _gradients((wanted,), wide, (grad.to(wanted.dtype),))
    noise = _tolerance(call) * float(wanted.detach().norm())
    for name in ("output", "query gradient", "key gradient", "value gradient", "bias gradient"):
        if (want := expected.get(name)) is None:
            continue
        difference = (found[name] - want).detach()
        if name == "value gradient":  # elsewhere it depends on draws that the output hides
            difference, want = difference * probes, want * probes
        error = float(difference.norm())
        limit = DROPOUT_TOLERANCE * float(want.detach().norm()) + noise
        if not error <= limit:
            raise DisagreementError(
                f"with dropout, its {name} disagrees with {registry.REFERENCE}: "
                f"off by {error:.3g}, over {limit:.3g}"
            )


def _compare(name: str, got: Tensor | None, want: Tensor, tolerance: float, least: float) -> None:
    if got is None or got.shape != want.shape:
        shape = None if got is None else tuple(got.shape)
        raise DisagreementError(f"its {name} has shape {shape}, not {tuple(want.shape)}")
    got, want = got.detach(), want.detach()
    error = (got - want).where(got != want, 0).abs().max().item()
    limit = tolerance * max(least, want.nan_to_num(0, 0, 0).abs().max().item())
    if not error <= limit:
        raise DisagreementError(
            f"its {name} disagrees with {registry.REFERENCE}: off by {error:.3g}, over {limit:.3g}"
        )


def _evaluate(backend: Backend, call: Call, inputs: Inputs) -> flat.Named:
    leaves = trial.as_leaves(call, inputs)
    outputs = backend.prepare(call)(leaves)
    if Feature.IN_PLACE in call.features:
        outputs = outputs._replace(state=leaves.extras["state"])
    ends = trial.results_of(call, flat.results(outputs))
    names = ("output", "LSE", "state", "state's k_sum")
    found = {name: end for name, end in zip(names, ends, strict=True) if end is not None}
    if not call.training:
        return found
    random = Problem(call, inputs.query.device)
    grads = tuple(None if end is None else random.normal(*end.shape).to(end.dtype) for end in ends)
    return found | _gradients(ends, leaves, grads)


def _gradients(ends: flat.Tensors, leaves: Inputs, grads: flat.Tensors) -> flat.Named:
    found = flat.gradients(ends, leaves.operands(), grads)
    return {f"{name} gradient": gradient for name, gradient in found.items()}
