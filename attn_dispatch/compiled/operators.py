"""What the operators do when a compiled graph runs."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.compiled import dropout
from attn_dispatch.compiled.signature import (
    ARGUMENTS,
    TENSORS,
    Static,
    blank_gradients,
    blank_results,
    conformed,
    unshared,
)
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Backend, Inputs
from attn_dispatch.dispatch import trial
from attn_dispatch.dispatch.choose import Forced
from attn_dispatch.dispatch.plans import MOST_PLANS, CallPlan, forced_by, keep, key_of, plans
from attn_dispatch.frontend.arguments import LinearOptions, Options, compact_copy
from attn_dispatch.frontend.describe import Wanted
from attn_dispatch.options.block_sparse import BlockSparse

_RESULTS = 4


class _Served(NamedTuple):
    """What a backward pass must know of its forward pass, to use that pass's results."""

    backend: Backend
    has_lse: bool


# By `_identity`. It is not in a tensor, since a CUDA graph can neither write to the host nor read
# from the device. None where like calls were served differently: backward then runs forward again.
_served: dict[Hashable, _Served | None] = {}
_layouts: dict[int, BlockSparse] = {}


def _identity(arguments: Sequence[Any]) -> Hashable:
    tensors = [x is None or (x.shape, x.stride(), x.dtype, x.device) for x in arguments[:TENSORS]]
    return *tensors, *(tuple(x) if isinstance(x, list) else x for x in arguments[TENSORS:])


def _note(arguments: Sequence[Any], served: _Served) -> None:
    identity = _identity(arguments)
    _served[identity] = served if _served.pop(identity, served) == served else None
    if len(_served) > MOST_PLANS:
        _served.pop(next(iter(_served)), None)


def _sparse_of(layout: Tensor, block: int) -> BlockSparse:
    """One BlockSparse for each layout tensor, so that its tables are built once."""
    known = _layouts.get(id(layout))
    stamp = (block, torch_private.version_of(layout))
    if known is None or known.derived("stamp", lambda: None) != stamp:
        if known is None:
            weakref.finalize(layout, _layouts.pop, id(layout), None)
        known = _layouts[id(layout)] = BlockSparse.from_blocks(layout, block)
        known.derived("stamp", lambda: stamp)
    return known


def _plan(arguments: Sequence[Any], backend: Backend | None = None) -> tuple[CallPlan, Inputs]:
    s = Static(*arguments[TENSORS:])
    mask, first, second, third, layout, _ = arguments[flat.DIFFERENTIABLE : TENSORS]
    second = first if second is None and s.seqlens == "packed" else second
    seqlens = flat.seqlens_from(s.seqlens, (first, second, third), s.max_q, s.max_k)
    sparse = None if layout is None else _sparse_of(layout, s.block)
    frame = Inputs(arguments[0], arguments[1], arguments[2], mask, None, sparse, seqlens)
    x = flat.replace_differentiable(frame, arguments[: flat.DIFFERENTIABLE])
    linear = LinearOptions(s.feature_map, s.normalize, s.eps, s.return_state) if s.linear else None
    window = None if s.left is None and s.right is None else (s.left, s.right)
    options = Options(
        s.dropout_p, s.is_causal, s.scale, True, "bhsd", s.align, window, s.softcap, s.return_lse,
        linear,
    )  # fmt: skip
    wanted = Wanted(*s.wanted)
    key = key_of(x, options, backend or s.backend), wanted
    plan = plans.get(key)
    if plan is None:
        forced = Forced((backend.name,), "the forward pass") if backend else forced_by(s.backend)
        plan = keep(key, CallPlan(x, options, forced, wanted))
    return plan, x


def _copied(arguments: Sequence[Any]) -> list[Any]:
    tensors = [None if t is None else compact_copy(t) for t in arguments[: flat.INPUTS]]
    return [*tensors, *arguments[flat.INPUTS :]]


def _laid_out(
    found: flat.Tensors,
    plan: CallPlan,
    blanks_of: Callable[..., list[Tensor]],
    arguments: Sequence[Any],
) -> list[Tensor]:
    if (blanks := plan.blanks.get(blanks_of)) is None:
        blanks = plan.blanks[blanks_of] = blanks_of(arguments, "meta")
    device = arguments[0].device
    return [conformed(x, blank, device) for x, blank in zip(found, blanks, strict=True)]


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    s, device = Static(*arguments[TENSORS:]), arguments[0].device
    with torch_private.no_autocast(), torch.no_grad():
        plan, x = _plan(arguments)
        if s.wanted[0] and s.dropout_p:
            found, ticket = dropout.forward(plan, x, lambda: _plan(_copied(arguments)))
            return *_laid_out(found, plan, blank_results, arguments), ticket
        plan, outputs = plan.run(x)
    results = _laid_out(flat.results(outputs), plan, blank_results, arguments)
    if s.linear:
        results = unshared(results, arguments[: flat.DIFFERENTIABLE])
    if s.wanted[0]:
        _note(arguments, _Served(plan.backend, outputs.lse is not None))
    return *results, torch.empty(0, dtype=torch.uint8, device=device)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    s, device = Static(*arguments[TENSORS:]), arguments[0].device
    ticket = torch.empty(0, dtype=torch.uint8, device=device)
    if s.wanted[0] and s.dropout_p:
        ticket = dropout.blank_ticket(device)
    return *blank_results(arguments, device), ticket


def _run_backward(
    grads: Sequence[Tensor | None], results: Sequence[Tensor], ticket: Tensor, *arguments: Any
) -> list[Tensor]:
    with torch_private.no_autocast(), torch.no_grad():
        if len(ticket):
            plan, x = _plan(arguments, dropout.backend_of(ticket))
            gradients = dropout.backward_of(ticket, plan, x)(x, results, tuple(grads))
        else:
            plan, gradients = _without_dropout(arguments, results, grads)
    return unshared(_laid_out(gradients, plan, blank_gradients, arguments), grads)


def _without_dropout(
    arguments: Sequence[Any], results: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> tuple[CallPlan, flat.Tensors]:
    served = _served.get(_identity(arguments))
    plan, x = _plan(arguments, served.backend if served else None)
    call = plan.choice.call
    if served and plan.has_backward:
        output, lse, *state = results
        kept = state if call.linear and call.linear.return_state else (None, None)
        outputs = flat.outputs((output, lse if served.has_lse else None, *kept))
        found = served.backend.backward(call, x, outputs, flat.output_grads(outputs, grads))
        return plan, flat.differentiable(found)
    with torch_private.autograd_restored():
        leaves = trial.as_leaves(call, x)
        ends = flat.results(plan.outputs(leaves))
        return plan, flat.gradients(ends, flat.differentiable(leaves), grads)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSORS])
    ctx.static = inputs[TENSORS:]


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    s, saved = Static(*ctx.static), ctx.saved_tensors
    asked = (True, s.return_lse, s.return_state, s.return_state)
    given = [grad if used else None for grad, used in zip(grads, asked, strict=False)]
    backward = _uncaptured_backward if s.dropout_p or s.block else _backward
    found = backward(given, list(saved[:_RESULTS]), *saved[_RESULTS:], *ctx.static)
    padded = (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))
    return tuple(
        x if needed else None for x, needed in zip(padded, ctx.needs_input_grad, strict=True)
    )


def _fake_backward(grads: Any, results: Any, ticket: Tensor, *arguments: Any) -> list[Tensor]:
    return blank_gradients(arguments, arguments[0].device)


# torch.library.custom_op would add its own layers of Python to every call.
_library = torch.library.Library("attn_dispatch", "DEF")


def _define(name: str, schema: str, run: Any, fake: Any, *tags: torch.Tag) -> Any:
    _library.define(name + schema, tags=(torch.Tag.needs_exact_strides, *tags))
    _library.impl(name, torch_private.outside_dynamo(run), "CompositeExplicitAutograd")
    operator = getattr(torch.ops.attn_dispatch, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


_FORWARD = (
    f"({ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_forward,
    _fake_forward,
)
inference = _define("attention", *_FORWARD)
training = _define("attention_for_training", *_FORWARD)
_BACKWARD = (
    f"(Tensor?[] grads, Tensor[] results, Tensor ticket, {ARGUMENTS}) -> Tensor[]",
    _run_backward,
    _fake_backward,
)
_backward = _define("attention_backward", *_BACKWARD)
# These stay outside Inductor's CUDA graphs: dropout reads the generator on the host, and a block
# layout's tables are built there.
_UNSAFE = torch.Tag.cudagraph_unsafe
_RANDOM = torch.Tag.nondeterministic_seeded  # makes a checkpoint replay the generator
uncaptured = _define("uncaptured_attention", *_FORWARD, _UNSAFE)
_random = _define("random_attention", *_FORWARD, _RANDOM, _UNSAFE)
_uncaptured_backward = _define("uncaptured_attention_backward", *_BACKWARD, _UNSAFE)
for _operator in (training, uncaptured, _random):
    torch.library.register_autograd(_operator, _differentiate, setup_context=_save, lib=_library)


def _draw_once(*arguments: Any) -> Any:
    results = _random(*arguments)
    torch_private.forbid_fresh_draws(_random)
    return results


# Dynamo records this operator whole, so that its Python runs while the backward graph is traced.
_library.define("attention_with_dropout" + _FORWARD[0], tags=(_RANDOM,))
_library.impl(
    "attention_with_dropout", torch_private.outside_dynamo(_draw_once), "CompositeImplicitAutograd"
)
with_dropout = torch.ops.attn_dispatch.attention_with_dropout.default
