"""`attention()` in compiled graphs: an opaque pair of operators that dispatch at run time.

Choosing while tracing would tie a graph to its lengths and ignore a later `use_backend`.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import flat, torch_private
from attn_dispatch.arguments import LinearOptions, Options, checked_options
from attn_dispatch.arrange import arrange, restore
from attn_dispatch.backend import Backend, Inputs, Outputs
from attn_dispatch.block_sparse import BlockSparse
from attn_dispatch.describe import Wanted, wanted_gradients
from attn_dispatch.dispatch import trial
from attn_dispatch.dispatch.choose import Forced
from attn_dispatch.dispatch.plans import Plan, forced_by, keep, key_of, plans
from attn_dispatch.forcing import thread_state
from attn_dispatch.frame import frame_of
from attn_dispatch.options import KVLengths, Packed, Paged

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? slopes, "
    "Tensor? kv, Tensor? k_sum, Tensor? mask, Tensor? lengths0, Tensor? lengths1, "
    "Tensor? lengths2, Tensor? layout, int block, str? seqlens, SymInt max_q, SymInt max_k, "
    "float dropout_p, bool is_causal, float? scale, str align, SymInt? left, SymInt? right, "
    "float? softcap, bool return_lse, bool linear, str? feature_map, bool normalize, float eps, "
    "bool return_state, bool[] wanted, str? backend, str? enclosing"
)
_TENSORS = flat.INPUTS + 1
_RESULTS = 4
_HEADER = 3  # of a ticket: the backend's number, whether `backward` serves, whether there is an LSE

_numbered: list[Backend] = []
_layouts: dict[int, BlockSparse] = {}


class _Static(NamedTuple):
    """The operators' arguments after the tensors."""

    block: int
    seqlens: str | None
    max_q: int
    max_k: int
    dropout_p: float
    is_causal: bool
    scale: float | None
    align: str
    left: int | None
    right: int | None
    softcap: float | None
    return_lse: bool
    linear: bool
    feature_map: Any
    normalize: bool
    eps: float
    return_state: bool
    wanted: Sequence[bool]
    backend: str | None
    enclosing: str | None  # only so that each `use_backend` block gets a graph of its own


def attention(x: Inputs, options: Options, backend: str | Sequence[str] | None) -> Any:
    """The traced side: check and arrange the arguments, and call the operator."""
    options = checked_options(x, options)
    frame = frame_of(x, options)
    x = arrange(frame, options, x)
    seqlens, linear = x.seqlens, options.linear or LinearOptions(None, False, 0.0, False)
    mask, first, second, third = flat.constant(x)
    kind, max_q, max_k = None, 0, 0
    if isinstance(seqlens, Packed):
        kind, max_q, max_k = "packed", seqlens.max_q, seqlens.max_k
        second = None if second is first else second
    elif isinstance(seqlens, Paged):
        kind, max_q = "paged", 0 if seqlens.max_q is None else seqlens.max_q
    elif isinstance(seqlens, KVLengths):
        kind = "kv_lengths"
    if backend is None and thread_state.traced is not None:
        backend = thread_state.traced[0]
    left, right = (None, None) if options.window is None else options.window
    scale = options.scale
    operator = _forward_with_dropout if options.dropout_p > 0 else _forward
    output, lse, kv, k_sum, _ = operator(
        *flat.differentiable(x), mask, first, second, third,
        None if x.sparse is None else x.sparse.layout, 0 if x.sparse is None else x.sparse.block,
        kind, max_q, max_k, options.dropout_p, options.is_causal,
        scale if scale is None or scale > 0 else -scale if scale < 0 else 1.0,
        options.align, left, right, options.softcap, options.return_lse,
        options.linear is not None, *linear, list(wanted_gradients(x)),
        _joined(backend), _joined(thread_state.mirror),
    )  # fmt: skip
    return restore(frame, options, flat.outputs((output, lse, kv, k_sum)))


def _joined(names: str | Sequence[str] | None) -> str | None:
    return names if names is None or isinstance(names, str) else ",".join(names)


def _sparse_of(layout: Tensor, block: int) -> BlockSparse:
    """One BlockSparse for each layout tensor, so that its tables are built once."""
    known = _layouts.get(id(layout))
    stamp = (block, torch_private.version_of(layout))
    if known is None or known.derived("stamp", lambda: None) != stamp:
        if known is None:
            weakref.finalize(layout, _layouts.pop, id(layout), None)
        known = _layouts[id(layout)] = BlockSparse(layout, block)
        known.derived("stamp", lambda: stamp)
    return known


def _plan(arguments: Sequence[Any], backend: Backend | None = None) -> tuple[Plan, Inputs]:
    s = _Static(*arguments[_TENSORS:])
    mask, first, second, third, layout = arguments[flat.DIFFERENTIABLE : _TENSORS]
    second = first if second is None and s.seqlens == "packed" else second
    seqlens = flat.seqlens_from(s.seqlens, (first, second, third), s.max_q, s.max_k)
    sparse = None if layout is None else _sparse_of(layout, s.block)
    x = flat.replace_differentiable(
        Inputs(*arguments[:3], mask, None, sparse, seqlens), arguments[: flat.DIFFERENTIABLE]
    )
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
        plan = keep(key, Plan(x, options, forced, wanted))
    return plan, x


def _generator_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


def _blank_results(arguments: Sequence[Any], device: torch.device | str) -> list[Tensor]:
    """The forward operator's results, with the shapes and strides that tracing is promised."""
    query, key, value = arguments[:3]
    s = _Static(*arguments[_TENSORS:])
    batch, heads, q_len, features = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    order = (0, 2, 1, 3) if query.stride(1) < query.stride(2) else (0, 1, 2, 3)
    shape = (batch, heads, q_len, value.shape[3])
    state = (batch, key.shape[1], features, value.shape[3])
    rest = (
        shape[:3] if s.return_lse or s.wanted[0] else (0,),
        state if s.return_state else (0,),
        state[:3] if s.return_state else (0,),
    )
    output = torch.empty_permuted(shape, order, dtype=query.dtype, device=device)
    return [output, *(torch.empty(size, dtype=wide, device=device) for size in rest)]


def _conformed(x: Tensor | None, blank: Tensor, device: torch.device) -> Tensor:
    """`x` laid out as `blank`, a meta tensor; zeros if there is none."""
    if x is not None and x.shape == blank.shape:
        dims = zip(x.shape, x.stride(), blank.stride(), strict=True)
        laid_out = all(size == 1 or ours == theirs for size, ours, theirs in dims)
        if laid_out and x.dtype == blank.dtype and x.storage_offset() == 0:
            return x
        return torch.empty_like(blank, device=device).copy_(x)
    return torch.zeros_like(blank, device=device)


def _unshared(results: list[Tensor], given: Iterable[Any]) -> list[Tensor]:
    """An operator's results may share memory neither with its arguments nor with each other."""
    taken = {x.untyped_storage() for x in given if isinstance(x, Tensor)}
    for place, x in enumerate(results):
        if x.untyped_storage() in taken:
            results[place] = x.clone()
        taken.add(x.untyped_storage())
    return results


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    s, device = _Static(*arguments[_TENSORS:]), arguments[0].device
    with torch_private.no_autocast(), torch.no_grad():
        plan, x = _plan(arguments)
        seed = _generator_state(device) if s.dropout_p and s.wanted[0] else None
        plan, outputs = plan.run(x)
    blanks = _blank_results(arguments, "meta")
    pairs = zip(flat.results(outputs), blanks, strict=True)
    results = [_conformed(result, blank, device) for result, blank in pairs]
    if s.linear:
        results = _unshared(results, arguments[: flat.DIFFERENTIABLE])
    if not s.wanted[0]:
        return *results, torch.empty(0, dtype=torch.uint8, device=device)
    if plan.backend not in _numbered:
        _numbered.append(plan.backend)
    explicit = not s.dropout_p and plan.has_backward
    header = [_numbered.index(plan.backend), explicit, outputs.lse is not None]
    ticket = torch.tensor(header, dtype=torch.int32, device="cpu")
    return *results, ticket if seed is None else torch.cat([ticket, seed.int()])


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    s, device = _Static(*arguments[_TENSORS:]), arguments[0].device
    ticket = torch.empty(0, dtype=torch.uint8, device=device)
    if s.wanted[0]:
        with torch_private.unobserved():
            seed = len(_generator_state(device)) if s.dropout_p else 0
        ticket = torch.empty(_HEADER + seed, dtype=torch.int32, device="cpu")
    return *_blank_results(arguments, device), ticket


def _blank_gradients(arguments: Sequence[Any], device: torch.device | str) -> list[Tensor]:
    wanted = _Static(*arguments[_TENSORS:]).wanted
    needed = (True, True, True, *wanted[1:], True, True)
    return [
        torch.empty_like(x, device=device)
        if x is not None and need
        else torch.empty(0, dtype=arguments[0].dtype, device=device)
        for x, need in zip(arguments, needed, strict=False)
    ]


def _run_backward(
    grads: Sequence[Tensor | None], results: Sequence[Tensor], ticket: Tensor, *arguments: Any
) -> list[Tensor]:
    number, explicit, has_lse = ticket[:_HEADER].tolist()
    backend, device = _numbered[number], arguments[0].device
    with torch_private.no_autocast(), torch.no_grad():
        plan, x = _plan(arguments, backend)
        call = plan.choice.call
        if explicit:
            output, lse, *state = results
            kept = state if call.linear and call.linear.return_state else (None, None)
            outputs = flat.outputs((output, lse if has_lse else None, *kept))
            found = backend.backward(call, x, outputs, flat.output_grads(outputs, grads))
            gradients = flat.differentiable(found)
        else:
            gradients = _rerun(plan, x, grads, ticket[_HEADER:].to(torch.uint8))
    pairs = zip(gradients, _blank_gradients(arguments, "meta"), strict=True)
    return _unshared([_conformed(gradient, blank, device) for gradient, blank in pairs], grads)


def _rerun(plan: Plan, x: Inputs, grads: Sequence[Tensor | None], seed: Tensor) -> flat.Tensors:
    device = x.query.device
    with trial.aside(device, training=True) if len(seed) else torch_private.autograd_restored():
        if len(seed) and device.type == "cpu":
            torch.set_rng_state(seed)
        elif len(seed):
            torch.get_device_module(device).set_rng_state(seed, device)
        leaves = trial.as_leaves(plan.choice.call, x)
        outputs: Outputs = plan.outputs(leaves)
        return flat.gradients(flat.results(outputs), flat.differentiable(leaves), grads)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.static = inputs[_TENSORS:]


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    s, saved = _Static(*ctx.static), ctx.saved_tensors
    asked = (True, s.return_lse, s.return_state, s.return_state)
    given = [grad if used else None for grad, used in zip(grads, asked, strict=False)]
    found = _backward(given, list(saved[:_RESULTS]), *saved[_RESULTS:], *ctx.static)
    padded = (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))
    return tuple(
        x if needed else None for x, needed in zip(padded, ctx.needs_input_grad, strict=True)
    )


def _define_forward(name: str, *tags: torch.Tag) -> Any:
    schema = f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    operator = torch.library.custom_op(
        name, _run_forward, mutates_args=(), schema=schema, tags=tags
    )
    operator.register_fake(_fake_forward)
    operator.register_autograd(_differentiate, setup_context=_save)
    return operator


_forward = _define_forward("attn_dispatch::attention")
# Tagged so that two like calls are not merged, and that a checkpoint replays the generator.
_forward_with_dropout = _define_forward(
    "attn_dispatch::attention_with_dropout",
    torch.Tag.nondeterministic_seeded,
    torch.Tag.cudagraph_unsafe,
)
_backward = torch.library.custom_op(
    "attn_dispatch::attention_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor?[] grads, Tensor[] results, Tensor ticket, {_ARGUMENTS}) -> Tensor[]",
)
_backward.register_fake(
    lambda grads, results, ticket, *arguments: _blank_gradients(arguments, arguments[0].device)
)
