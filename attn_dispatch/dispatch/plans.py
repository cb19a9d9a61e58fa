"""Plans: all that is worked out for one exact call, kept so that its repeats cost a look-up."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from attn_dispatch import torch_private
from attn_dispatch.contract import flat, registry
from attn_dispatch.contract.backend import Backend, Inputs, Outputs, Runner
from attn_dispatch.contract.call import Feature
from attn_dispatch.contract.lengths import check_lengths
from attn_dispatch.contract.machine import machine_of
from attn_dispatch.dispatch.choose import Choice, Forced
from attn_dispatch.dispatch.hurry import in_a_hurry
from attn_dispatch.dispatch.listeners import listeners
from attn_dispatch.dispatch.rank import Stopgap, can_run_trials
from attn_dispatch.errors import NoBackendError, reraise_interruption
from attn_dispatch.frontend.arguments import Options, checked_options
from attn_dispatch.frontend.arrange import arrange, needs_nothing, restore
from attn_dispatch.frontend.describe import Wanted, describe, wanted_gradients
from attn_dispatch.frontend.frame import frame_of
from attn_dispatch.options.seqlens import SeqLens
from attn_dispatch.settings import config
from attn_dispatch.settings.forcing import forced_names
from attn_dispatch.torch_private import any_autocast, deterministic, transformed

MOST_PLANS = 4096

plans: dict[Hashable, "CallPlan"] = {}
config.on_change.append(plans.clear)
registry.on_change.append(plans.clear)

_WINDOW = Options._fields.index("window")

_grad_enabled = torch.is_grad_enabled
_increment_version = torch.autograd.graph.increment_version


def key_of(x: Inputs, options: tuple[Any, ...], backend: object) -> Hashable:
    """Everything that a plan depends on. This runs on every call, so it is written flat."""
    q, k, v, mask, bias, sparse, seqlens, slopes, sinks, state, extras = x
    dtype = q.dtype
    key = (
        q.shape, q.stride(), dtype, q.device, q.requires_grad,
        k.shape, k.stride(), k.dtype, k.device, k.requires_grad,
        v.shape, v.stride(), v.dtype, v.device, v.requires_grad,
        dtype is torch.float32 and q.is_cuda and torch_private.allows_tf32(),
        _circumstances(q, k, v, options, backend),
    )  # fmt: skip
    if (
        mask is bias is slopes is sinks is None
        and seqlens is None
        and not (sparse or state or extras)
    ):
        return key
    return (
        key,
        mask is None or _signature(mask),
        bias is None or _signature(bias),
        sparse is None or (sparse.shape, sparse.block, sparse.is_on_gpu or (sparse.density,)),
        seqlens is None or _seqlens_signature(seqlens),
        slopes is None or _signature(slopes),
        sinks is None or _signature(sinks),
        state is None or (_signature(state[0]), _signature(state[1])),
        not extras or (*extras, *map(_signature, extras.values())),
    )


def _circumstances(
    q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], backend: object
) -> Hashable:
    """The part of a key that is not the tensors' layout."""
    window = options[_WINDOW]
    return (
        q.data_ptr() & 15, k.data_ptr() & 15, v.data_ptr() & 15,
        options,
        window is None or tuple(map(type, window)),  # 3.0 equals 3, but is refused
        forced_names() if backend is None else (backend, None),
        _grad_enabled(),
        deterministic(),
        transformed(),
        current_flash_attention_impl(),
        (any_autocast() or q.is_mps) and _autocast(q),  # torch 2.11 overlooks that device's
    )  # fmt: skip


def _signature(x: Tensor | None) -> Hashable:
    return x is None or (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)


def _autocast(x: Tensor) -> Hashable:
    device = x.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)


def _seqlens_signature(seqlens: SeqLens) -> object:
    first, second, third = flat.seqlens_tensors(seqlens)
    max_q, max_k = getattr(seqlens, "max_q", None), getattr(seqlens, "max_k", None)
    longest = max_q, type(max_q), max_k, type(max_k), first is second
    return type(seqlens), _signature(first), _signature(second), _signature(third), longest


def forced_by(backend: object) -> Forced | None:
    if backend is not None and (names := registry.resolve(backend, "backend")):
        return Forced(names, "backend=")
    names_or_none = forced_names()
    return Forced(names_or_none, "use_backend") if names_or_none else None


class CallPlan:
    """A checked call, its backend, and the shortest way to run it."""

    def __init__(
        self,
        x: Inputs,
        options: Options,
        forced: Forced | None,
        wanted: Wanted | None = None,
        passed_over: frozenset[Backend] = frozenset(),
        hurried: bool = False,
    ) -> None:
        self.options = options = checked_options(x, options)
        self._frame = frame = frame_of(x, options)
        self._forced, self._wanted = forced, wanted
        inputs = x if needs_nothing(frame, options, x) else arrange(frame, options, x)
        device = x.query.device
        wanted = wanted_gradients(x) if wanted is None else wanted
        call = describe(inputs, options, wanted, device.type)
        has_lengths = bool(call.seqlens or call.gated) and not call.transformed
        if has_lengths:  # before any backend is timed on them
            check_lengths(call, inputs)
        trials = can_run_trials(device) and not call.transformed
        self.choice = choice = Choice(
            call,
            machine_of(device),
            forced,
            options.is_causal,
            inputs if trials else None,
            passed_over,
            claim=True,
            hurried=hurried,
        )
        choice.log()
        if choice.backend is None:
            raise NoBackendError(choice.refusal())
        self.backend = choice.backend
        self._checks_lengths = has_lengths and not self.backend.asserts_lengths
        self.goes_first = call.device == "cpu" and not (
            (call.mask_shape and call.bias_shape) or call.operands or call.block or call.seqlens
        )
        self._in_place = Feature.IN_PLACE in call.features
        self._has_backward: bool | None = None
        self._runner: Runner | None = None
        self._direct: Runner | None = None  # the same, where a call needs nothing else
        self.fits: Any = None  # see `put_first`
        self.blanks: dict[object, list[Tensor]] = {}  # the layouts that compiled graphs expect
        self._arranged = inputs is x or (_is_untouched(x, inputs) and not frame.autocast)
        returns_pair = options.return_lse or options.returned()
        self._bare = frame.rank == 4 and not (frame.bshd or frame.shared or returns_pair)

    @property
    def has_backward(self) -> bool:
        if self._has_backward is None:
            self._has_backward = self.backend.has_backward(self.choice.call)
        return self._has_backward

    def outputs(self, x: Inputs) -> Outputs:
        """Run the backend on the caller's tensors."""
        run = self._runner
        if run is None:
            run = self._runner = self.backend.prepare(self.choice.call)
            if self._bare and self._arranged and not self._checks_lengths:
                self._direct = run
        if not self._arranged:
            x = arrange(self._frame, self.options, x)
        if self._checks_lengths:
            check_lengths(self.choice.call, x)
        if self._frame.autocast:
            with torch_private.no_autocast():
                return run(x)
        return run(x)

    def run(self, x: Inputs) -> tuple["CallPlan", Outputs]:
        """`outputs`, falling back if the backend fails. Returns the plan that served."""
        if self._in_place:
            return self._run_in_place(x)
        try:
            plan, outputs = self, self.outputs(x)
        except Exception as error:
            plan, outputs = self._fall_back(x, error, {})
        for decisions in listeners.get():
            decisions.append(plan.choice.decision)
        return plan, outputs

    def _run_in_place(self, x: Inputs) -> tuple["CallPlan", Outputs]:
        """A backend that fails may have written half a state, so falling back needs a copy.

        Only a plan's first run pays for one. A later failure is raised.
        """
        state = x.extras["state"]
        spare = state.clone() if self._runner is None and can_run_trials(state.device) else None
        try:
            plan, outputs = self, self.outputs(x)
        except Exception as error:
            if spare is None:
                raise
            self._runner = None
            plan, outputs = self._fall_back(x, error, {}, lambda: state.copy_(spare))
        _increment_version(state)  # a kernel writes behind autograd's back
        for decisions in listeners.get():
            decisions.append(plan.choice.decision)
        return plan, Outputs(outputs.output, None, state)

    def result(self, x: Inputs) -> Any:
        """What `attention()` returns."""
        if self._direct and not listeners.get():
            try:
                return self._direct(x)[0]
            except Exception as error:
                return self._fall_back(x, error, {})[1][0]
        outputs = self.run(x)[1]
        return outputs[0] if self._bare else restore(self._frame, self.options, outputs)

    def _fall_back(
        self,
        x: Inputs,
        error: Exception,
        failed: dict[Backend, Exception],
        undo: Callable[[], object] = lambda: None,
    ) -> tuple["CallPlan", Outputs]:
        undo()
        reraise_interruption(error)
        last_resort = self.backend.name == registry.REFERENCE
        if last_resort or torch_private.is_checkpoint_signal(error):
            raise error
        if not self.choice.may_fall_back(error):
            raise error
        failed[self.backend] = error
        plan = CallPlan(x, self.options, self._forced, self._wanted, frozenset(failed))
        try:
            outputs = plan.outputs(x)
        except Exception as another:
            return plan._fall_back(x, another, failed, undo)
        # Only now is it clear that the fault lay with the backend, not with the inputs.
        for backend, cause in failed.items():
            plan.choice.ledger.set_aside(backend, plan.choice.kind, cause)
        for key, kept in list(plans.items()):
            if kept.choice.ledger.failure(kept.backend, kept.choice.kind):
                plans.pop(key, None)
        return plan, outputs


def _is_untouched(given: Inputs, arranged: Inputs) -> bool:
    before, after = flat.tensors(given), flat.tensors(arranged)
    return given.sparse is arranged.sparse and all(map(operator.is_, before, after))


def keep(key: Hashable, plan: CallPlan) -> CallPlan:
    """Remember a plan, unless its backend is yet to be checked."""
    if not plan.choice.verified:
        return plan
    if len(plans) >= MOST_PLANS:
        # Rankings outlive plans, so a dropped plan comes back with the same backend.
        for old in list(plans)[: MOST_PLANS // 4]:
            plans.pop(old, None)
    return plans.setdefault(key, plan)


def new_plan(key: Hashable, x: Inputs, options: Options, forced: Forced | None) -> CallPlan:
    """A stopgap's plan is kept apart, so that only calls in a hurry find it."""
    hurried = in_a_hurry() and can_run_trials(x.query.device)
    plan = plans.get((Stopgap, key)) if hurried else None
    if plan is not None and plan.choice.stopgap and plan.choice.stopgap.is_needed():
        return plan
    plans.pop((Stopgap, key), None)
    plan = CallPlan(x, options, forced, hurried=hurried)
    return keep((Stopgap, key) if plan.choice.stopgap else key, plan)


def put_first(plan: CallPlan, x: Inputs, options: tuple[Any, ...], backend: object) -> None:
    """Have the next call in the same circumstances try this plan before it builds a key.

    Reading the tensors for a key takes a third as long as a tiny kernel on a CPU, and torch
    compares them far more quickly.
    """
    tensors = [tensor for tensor in x[:5] if tensor is not None]
    if plan.fits is None:
        plan.fits = torch_private.layout_check(tensors)
    plans[len(tensors), _circumstances(x[0], x[1], x[2], options, backend)] = plan


def first_plan(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, options: tuple[Any, ...], backend: object
) -> CallPlan | None:
    """The plan that was put first, if it fits a call that has these tensors and no other."""
    if q.is_nested or k.is_nested or v.is_nested or (mask is not None and mask.is_nested):
        return None  # torch's check of one would abort the process
    try:
        plan = plans.get((3 if mask is None else 4, _circumstances(q, k, v, options, backend)))
    except (TypeError, RuntimeError) as error:  # the slow path finds out why
        reraise_interruption(error)
        return None
    if plan is None or not (plan.fits(q, k, v) if mask is None else plan.fits(q, k, v, mask)):
        return None
    return plan
