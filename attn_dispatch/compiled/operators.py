"""The operators, and what they do when a graph runs."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.compiled import dropout, flops, for_onnx
from attn_dispatch.compiled.signature import (
    SCHEMA,
    Signature,
    blank_gradients,
    blank_results,
    conformed,
    unshared,
)
from attn_dispatch.contract import flat, unbatch
from attn_dispatch.contract.autograd import reference_gradients
from attn_dispatch.contract.backend import Backend, Inputs
from attn_dispatch.dispatch import trial
from attn_dispatch.dispatch.choose import Forced
from attn_dispatch.dispatch.plans import MOST_PLANS, CallPlan, forced_by, keep, key_of, plans
from attn_dispatch.frontend.arguments import compact_copy
from attn_dispatch.frontend.describe import describe
from attn_dispatch.options.block_sparse import BlockSparse

_RESULTS = 4
_TENSORS = Signature._fields.index("names")  # the arguments before this one


class _Served(NamedTuple):
    """What a backward pass must know of its forward pass, to use that pass's results."""

    backend: Backend
    has_lse: bool


# By `_identity`. It is not in a tensor, since a CUDA graph can neither write to the host nor read
# from the device. None where like calls were served differently: backward then runs forward again.
_served: dict[object, _Served | None] = {}
_layouts: dict[int, BlockSparse] = {}


def _identity(s: Signature) -> object:
    return *((x.shape, x.stride(), x.dtype, x.device) for x in s.tensors().values()), s[_TENSORS:]


def _note(s: Signature, served: _Served) -> None:
    identity = _identity(s)
    _served[identity] = served if _served.pop(identity, served) == served else None
    if len(_served) > MOST_PLANS:
        _served.pop(next(iter(_served)), None)


def _sparse_of(layout: Tensor, block: int) -> BlockSparse:
    """One BlockSparse for each layout tensor, so that its tables are built once."""
    if layout.is_cuda:  # it has none, and a CUDA graph must read the tensor anew
        return BlockSparse(layout, block)
    known = _layouts.get(id(layout))
    stamp = (block, torch_private.version_of(layout))
    if known is None or known.derived("stamp", lambda: None) != stamp:
        if known is None:
            weakref.finalize(layout, _layouts.pop, id(layout), None)
        known = _layouts[id(layout)] = BlockSparse.from_blocks(layout, block)
        known.derived("stamp", lambda: stamp)
    return known


def _inputs(s: Signature) -> Inputs:
    x = s.inputs()
    return x._replace(sparse=_sparse_of(s.tensors()["layout"], s.block)) if s.block else x


def _plan(
    s: Signature, backend: Backend | None = None, in_place: bool = False
) -> tuple[CallPlan, Inputs]:
    x, options = _inputs(s), s.options(in_place)
    key = key_of(x, options, backend or s.backend), s.wanted
    plan = plans.get(key)
    if plan is None:
        forced = Forced((backend.name,), "the forward pass") if backend else forced_by(s.backend)
        plan = keep(key, CallPlan(x, options, forced, tuple(s.wanted.split())))
    return plan, x


def _laid_out(
    found: Iterable[Tensor | None],
    plan: CallPlan,
    blanks_of: Callable[..., list[Tensor]],
    s: Signature,
) -> list[Tensor]:
    if (blanks := plan.blanks.get(blanks_of)) is None:
        blanks = plan.blanks[blanks_of] = blanks_of(s, "meta")
    device = s.query.device
    return [conformed(x, blank, device) for x, blank in zip(found, blanks, strict=True)]


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    s = Signature(*arguments)
    with torch_private.no_autocast(), torch.no_grad():
        plan, x = _plan(s)
        if s.wanted and s.dropout_p:
            found, ticket = dropout.forward(plan, x, lambda: _plan(_copied(s)))
            return *_laid_out(found, plan, blank_results, s), ticket
        plan, outputs = plan.run(x)
    results = _laid_out(flat.results(outputs), plan, blank_results, s)
    if s.linear:
        results = unshared(results, s.tensors().values())
    if s.wanted:
        _note(s, _Served(plan.backend, outputs.lse is not None))
    return *results, torch.empty(0, dtype=torch.uint8, device=s.query.device)


def _with_state(state: Tensor, arguments: Sequence[Any]) -> Signature:
    s = Signature(*arguments)
    return s._replace(others=[*s.others, state], names=f"{s.names} state")


def _run_in_place(state: Tensor, *arguments: Any) -> Tensor:
    s = _with_state(state, arguments)
    with torch_private.no_autocast(), torch.no_grad():
        plan, x = _plan(s, in_place=True)
        plan, outputs = plan.run(x)
    return _laid_out([outputs.output], plan, _blank_output, s)[0]


def _blank_output(s: Signature, device: torch.device | str) -> list[Tensor]:
    return blank_results(s, device)[:1]


def _fake_in_place(state: Tensor, *arguments: Any) -> Tensor:
    return _blank_output(_with_state(state, arguments), state.device)[0]


def _copied(s: Signature) -> Signature:
    copies = [x if name == "layout" else compact_copy(x) for name, x in s.tensors().items()]
    return s._replace(query=copies[0], key=copies[1], value=copies[2], others=copies[3:])


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    s = Signature(*arguments)
    if torch_private.exporting():
        _teach_later_counters()
    ticket = torch.empty(0, dtype=torch.uint8, device=s.query.device)
    if s.wanted and s.dropout_p:
        ticket = dropout.blank_ticket(s.query.device)
    return *blank_results(s, s.query.device), ticket


def _run_backward(
    grads: Sequence[Tensor | None], results: Sequence[Tensor], ticket: Tensor, *arguments: Any
) -> list[Tensor]:
    s = Signature(*arguments)
    with torch_private.no_autocast(), torch.no_grad():
        if len(ticket):
            plan, x = _plan(s, dropout.backend_of(ticket))
            backward = dropout.backward_of(ticket, plan, x)
        else:
            served = _served.get(_identity(s))
            plan, x = _plan(s, served.backend if served else None)
            if served and plan.has_backward:
                backward = dropout.by_kernel(plan, served.has_lse)
            else:
                backward = functools.partial(_by_rerunning, plan)
        found = backward(x, results, tuple(grads))
    return unshared(_laid_out(map(found.get, s.wanted.split()), plan, blank_gradients, s), grads)


def _by_rerunning(plan: CallPlan, x: Inputs, _: object, grads: flat.Tensors) -> flat.Named:
    with torch_private.autograd_restored():
        leaves = trial.as_leaves(plan.choice.call, x)
        return flat.gradients(flat.results(plan.outputs(leaves)), leaves.operands(), grads)


def _is_real(s: Signature) -> bool:
    return not (s.query.is_meta or torch_private.tracing(s.query))


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    s = Signature(*inputs)
    if s.dropout_p and s.wanted and _is_real(s) and torch_private.graph_task() != -1:
        dropout.catch_up(output[_RESULTS], s.query.device)
    ctx.save_for_backward(*output, *s.tensors().values())
    ctx.static = inputs[_TENSORS:]


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    ticket, query, key, value, *others = saved[_RESULTS:]
    s = Signature(query, key, value, others, *ctx.static)
    asked = (True, s.return_lse, *s.returned.split(), False, False)[:_RESULTS]
    given = tuple(grad if used else None for grad, used in zip(grads, asked, strict=False))

    def by_operator(plain: flat.Tensors) -> flat.Named:
        backward = _uncaptured_backward if s.dropout_p or s.block else _backward
        found = backward(list(plain), list(saved[:_RESULTS]), ticket, *s)
        return dict(zip(s.wanted.split(), found, strict=True))

    teach_counters()
    is_traced = torch_private.tracing(query)
    if not is_traced and torch.is_grad_enabled():
        found = _differentiably(s, given)
    elif is_traced or all(map(unbatch.is_readable, given)):
        found = by_operator(given)
    else:
        found = unbatch.each(lambda x: {"query": query} | by_operator(x), given, s.wanted.split())
    query, key, value, *others = map(found.get, s.tensors())
    return query, key, value, others, *[None] * len(ctx.static)


def _differentiably(s: Signature, grads: flat.Tensors) -> flat.Named:
    if s.dropout_p:  # whose mask the reference cannot repeat
        raise RuntimeError(
            "with dropout, attention() has no second derivatives in an exported program, under "
            "FlopCounterMode or under selective checkpointing"
        )
    x = _inputs(s)
    call = describe(x, s.options(), tuple(s.wanted.split()), s.query.device.type)
    return reference_gradients(call, x, grads)


def _fake_backward(grads: object, results: object, ticket: Tensor, *arguments: Any) -> list[Tensor]:
    return blank_gradients(Signature(*arguments), arguments[0].device)


# torch.library.custom_op would add its own layers of Python to every call.
_library = torch.library.Library("attn_dispatch", "DEF")


def _define(name: str, schema: str, run: Any, fake: Any, *tags: torch.Tag) -> Any:
    _library.define(name + schema, tags=(torch.Tag.needs_exact_strides, *tags))
    _library.impl(name, torch_private.outside_dynamo(run), "CompositeExplicitAutograd")
    operator = getattr(torch.ops.attn_dispatch, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


_FORWARD = (
    f"({SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_forward,
    _fake_forward,
)
# The one that tools see, and that a checkpoint's policy names. `_lowered` has what it becomes.
attention = _define("attention", *_FORWARD)
_inference = _define("attention_for_inference", *_FORWARD)  # spared autograd's layer of Python
_training = _define("attention_for_training", *_FORWARD)
in_place = _define(
    "attention_in_place", f"(Tensor(a!) state, {SCHEMA}) -> Tensor", _run_in_place, _fake_in_place
)
_BACKWARD = (
    f"(Tensor?[] grads, Tensor[] results, Tensor ticket, {SCHEMA}) -> Tensor[]",
    _run_backward,
    _fake_backward,
)
_backward = _define("attention_backward", *_BACKWARD)
# These stay outside Inductor's CUDA graphs: dropout reads the generator on the host, and a block
# layout's tables are built there.
_UNSAFE = torch.Tag.cudagraph_unsafe
_RANDOM = torch.Tag.nondeterministic_seeded  # makes a checkpoint replay the generator
_uncaptured = _define("uncaptured_attention", *_FORWARD, _UNSAFE)
random = _define("random_attention", *_FORWARD, _RANDOM, _UNSAFE)
_uncaptured_backward = _define("uncaptured_attention_backward", *_BACKWARD, _UNSAFE)
for _operator in (_training, _uncaptured, random):
    torch.library.register_autograd(_operator, _differentiate, setup_context=_save, lib=_library)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Signature, *tensors: Tensor) -> Any:
        with torch_private.below_autograd():
            results = attention(*s)
        _save(ctx, s, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[object, ...]:
        query, key, value, others, *_ = _differentiate(ctx, *grads)
        return None, query, key, value, *others


def _under_autograd(*arguments: Any) -> Any:
    """Ask again which gradients are wanted.

    Dynamo misses that a tensor needs one if it was filled through a view, and an exported program
    may be trained though it was traced for inference.
    """
    s = Signature(*arguments)
    tensors = s.tensors()
    wanted = [name for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()]
    s = s._replace(wanted=" ".join(wanted))
    if wanted:
        return _Differentiated.apply(s, *tensors.values())
    with torch_private.below_autograd():
        return attention(*s)


_library.impl("attention", _under_autograd, "Autograd")


def _lowered(*arguments: Any) -> Any:
    s = Signature(*arguments)
    if torch_private.exporting_to_onnx():
        return for_onnx.attention(s)
    if torch_private.exporting():  # whether the program will be trained is not known yet
        return None
    if not s.dropout_p:
        return (_uncaptured if s.block else _training if s.wanted else _inference)(*s)
    results = random(*s)
    torch_private.forbid_fresh_draws(random)
    return results


torch_private.when_functionalized(attention, _lowered, _library)

_FORMULAS = {
    attention.overloadpacket: flops.forward,
    random.overloadpacket: flops.forward,
    in_place.overloadpacket: flops.in_place,
    _backward.overloadpacket: flops.backward,
    _uncaptured_backward.overloadpacket: flops.backward,
}


def teach_counters() -> None:
    """Give our formulas to the FLOP counters in force.

    To register them at import would load Triton, and have the compiler weigh traced sizes.
    """
    for table in torch_private.flop_tables():
        for operator, formula in _FORMULAS.items():
            table.setdefault(operator, formula)


def _teach_later_counters() -> None:
    """An exported program calls the operator without passing through `attention()`."""
    from torch.utils.flop_counter import flop_registry

    flop_registry.setdefault(attention.overloadpacket, flops.forward)
