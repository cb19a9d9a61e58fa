"""Host code: allocate the results of a forward or backward pass, and launch its kernels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import SCALES, Call
from attn_dispatch.contract.machine import Machine, machine_of
from attn_dispatch.contract.picks import is_latent
from attn_dispatch.contract.strides import rows_like

from .._runtime import launch
from .._runtime.launch import view
from .._runtime.replay import Recordings
from .._shared.repairs import round_up
from .._tiled.arguments import scoring_of
from .._tiled.device.backward import Statistics
from .._tiled.host.lengths import assert_lengths
from .._tiled.host.readable import by_sequence_and_head, readable, with_plain_rows
from .._tiled.host.sinks import sinks_gradient
from .._tiled.host.tiles import width_of
from .._tiled.latent.plan import serves
from . import latent, plan
from .arguments import Cache, LatentGradients, Problem, Sizes, Totals, Variant
from .backward import gradients_by_query
from .by_key import gradients_by_key
from .forward import MergeVariant, Results, attend_picked, merge_splits
from .lists import lists_of
from .pickers import counters_for, pickers_of
from .tiles import Kernel


class _Tensors(NamedTuple):
    """Each is a tensor, or None where the call has none. From `out` on they are for backward."""

    query: Any
    key: Any
    value: Any  # None if it is latent
    picks: Any
    slopes: Any
    sinks: Any
    key_scale: Any
    value_scale: Any
    first_seqlens: Any
    second_seqlens: Any
    third_seqlens: Any
    out: Any = None
    out_grad: Any = None
    lse: Any = None
    lse_grad: Any = None
    key_total: Any = None
    value_total: Any = None
    counters: Any = None

    @property
    def seqlens(self) -> flat.Tensors:
        return self.first_seqlens, self.second_seqlens, self.third_seqlens


_Body = Callable[[_Tensors, bool], flat.Tensors]  # and whether it may use Gluon


@functools.lru_cache(maxsize=256)
def passes_for(call: Call, device: torch.device) -> "Passes":
    return Passes(call, machine_of(device))


class Passes:
    def __init__(self, call: Call, machine: Machine) -> None:
        self._call, self._machine = call, machine
        sequences = call.sequences or call.batch
        self._sizes = Sizes(
            sequences, call.q_len, call.kv_len, call.kv_heads, plan.pick_heads_of(call)
        )
        self._backward_kernels = plan.backward_kernels(call)
        self._recordings = Recordings()  # the two passes differ in how many tensors they have

    def forward(self, inputs: Inputs) -> Outputs:
        return Outputs(*self._run(self._attend, inputs, ()))

    def backward(self, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        call = self._call
        totals = [
            None if narrow else x.new_zeros(x.shape, dtype=torch.float32)
            for x, narrow in ((inputs.key, call.key_dtype), (inputs.value, call.value_dtype))
        ]
        counters = None
        if "by_key" in self._backward_kernels:
            counters = counters_for(call, self._sizes, inputs.query)
        rest = (outputs.output, grads.output, outputs.lse, grads.lse, *totals, counters)
        dq, sinks_grad = self._run(self._differentiate, inputs, rest)
        rounded: list[Any] = [None if x is None else x.to(call.dtype) for x in totals]
        return Gradients(dq, rounded[0], rounded[1], sinks=sinks_grad)

    def _run(self, body: _Body, x: Inputs, rest: flat.Tensors) -> Any:
        picks, recordings = x.extras["picks"], self._recordings
        tensors = (
            *(x.query, x.key, None if is_latent(x) else x.value, picks),
            *(x.alibi_slopes, x.sinks, *map(x.extras.get, SCALES)),
            *(*flat.seqlens_tensors(x.seqlens), *rest),
        )
        if found := recordings.run(tensors):
            return found
        tensors = readable(_Tensors(*tensors), with_plain_rows)[: len(tensors)]

        def run_with(gluon: bool) -> Any:
            return launch.run(recordings, tensors, lambda *given: body(_Tensors(*given), gluon))

        gluon = tensors[2] is None and serves(self._call, self._machine, self._call.group)
        return launch.stepping_down(run_with, gluon, False)

    def _attend(self, x: _Tensors, gluon: bool) -> flat.Tensors:
        call = self._call
        if call.seqlens:
            assert_lengths(call, x.seqlens, len(x.key))
        out, rows = rows_like(x.query, call.value_dim), (call.batch, call.heads, call.q_len)
        lse = out.new_empty(rows, dtype=torch.float32) if call.training or call.return_lse else None
        if gluon:
            latent.attend(call, self._machine, self._problem(x), x.sinks, out, lse)
            return out, lse
        variant = self._variant("forward", x)
        splits = plan.splits_for(call, self._machine, variant)
        merged = call.batch * call.heads * call.q_len if splits > 1 else 0
        partial = out.new_empty((merged or 1, splits, 1, call.value_dim), dtype=torch.float32)
        partial_lse = partial.new_empty(partial.shape[:2])
        results = Results(view(out), lse, x.sinks, splits, view(partial), partial_lse)
        grid = (plan.programs_for(call, variant.rows), splits, 1)
        launch.launch(attend_picked, grid, variant, self._problem(x), results)
        # Compiled even for an empty grid, so that no later length waits.
        merging = MergeVariant(call.value_dim, width_of(call.value_dim))
        launch.launch(merge_splits, (merged, 1, 1), merging, results, call.heads, self._sizes)
        return out, lse

    def _differentiate(self, x: _Tensors, gluon: bool) -> flat.Tensors:
        call, problem = self._call, self._problem(x)
        prepared = view(x.lse.new_empty((call.batch, call.heads, 2, round_up(call.q_len, 4))))
        totals = Totals._make(None if t is None else view(t) for t in (x.key_total, x.value_total))
        dq = rows_like(x.query, call.head_dim)
        rows = view(x.out), view(x.out_grad), Statistics(x.lse, x.lse_grad, prepared), view(dq)
        if gluon and x.counters is None:
            grads = LatentGradients._make((*rows, *totals))
            latent.differentiate(call, self._machine, problem, grads, dq)
        else:
            variant = self._variant(self._backward_kernels[0], x)
            launch.launch(
                *(gradients_by_query, (plan.programs_for(call, variant.rows), 1, 1), variant),
                *(problem, *rows, totals if x.counters is None else Totals(None, None)),
            )
        if x.counters is not None:
            variant = self._variant("by_key", x)
            pickers, runs = pickers_of(call, self._sizes, problem.lists, x.counters)
            tiles = -(-min(call.pick_block, call.max_k or call.kv_len) // variant.keys)
            programs = runs * (call.kv_heads // self._sizes.pick_heads) * tiles
            launch.launch(
                *(gradients_by_key, (programs, 1, 1), variant, problem),
                *(view(x.out_grad), prepared, pickers, tiles, totals),
            )
        return dq, sinks_gradient(x.sinks, x.lse, prepared) if call.sinks_grad else None

    def _variant(self, kernel: Kernel, x: _Tensors) -> Variant:
        return plan.variant_for(self._call, self._machine, kernel, x.value is None)

    def _problem(self, x: _Tensors) -> Problem:
        """It launches the kernel that makes the lists."""
        call, sizes = self._call, self._sizes
        lists = lists_of(call, sizes, x.picks[..., 0], x.seqlens, self._machine.multiprocessors)
        cache = Cache(
            view(x.key),
            None if x.value is None else view(x.value),
            x.first_seqlens if call.page_size else None,
            len(x.key),
            *map(by_sequence_and_head, (x.key_scale, x.value_scale)),
        )
        return Problem(view(x.query), cache, lists, scoring_of(call, x.slopes), sizes)
