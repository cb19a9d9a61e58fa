"""Host code: allocate the results of a forward or backward pass and launch its kernels."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.strides import rows_like
from attn_dispatch.options.block_sparse import BlockSparse

from ..._runtime import launch, replay
from ..._runtime.launch import View, view
from ..._runtime.replay import Recordings
from ..._shared.repairs import round_up
from ..arguments import Dropout, Packing, Problem, Route, Splits, Variant, scoring_of
from ..device.backward import Statistics
from ..device.forward import MergeVariant, Results, merge
from ..device.query_sums import begin_query_sums, end_query_sums
from . import bias, shared_walks, tiles
from .kernel import Kernel, Role
from .lengths import assert_lengths
from .readable import Operands, readable
from .sinks import sinks_gradient
from .tiles import Tile, Tiles, width_of

_new = tuple.__new__  # a third of the cost of calling a NamedTuple
_Body = Callable[[Tiles, Operands, BlockSparse | None], flat.Tensors]


class TiledPlan(abc.ABC):
    """The three kernels of one call, with what can be worked out before the tensors arrive."""

    learned: tuple[str, ...] = ()  # the extras whose gradients follow the usual five

    def __init__(
        self,
        call: Call,
        machine: Machine,
        largest_side: int | None = None,
        like: Call | None = None,
    ) -> None:
        """`like` is the call whose tiles to take, if the kernels see this one as another."""
        self.call, self._machine, self.largest_side = call, machine, largest_side
        self._like = like or call
        self._tiles = tiles.choose(self._like, machine, largest_side)
        everything = call.q_len + call.kv_len
        left, right = (everything if side is None else min(side, everything) for side in call.band)
        self.problem = Problem(
            *(call.batch, call.heads, call.group, call.q_len, call.kv_len),
            *(left, right, int(call.align == "bottom_right"), scoring_of(call, None)),
            padding_level=None if call.bias_dtype is None else _padding_level(call.bias_dtype),
        )
        self._recordings = Recordings()  # the two passes differ in how many tensors they have

    @abc.abstractmethod
    def routes(
        self, x: Operands, sparse: BlockSparse | None, kernels: Sequence[Kernel]
    ) -> list[Route]:
        """The tiles that each of these kernels visits. Part of a body of `replay`."""

    def extras(self, inputs: Inputs) -> Mapping[str, Tensor]:
        """Further tensors for the body."""
        return inputs.extras

    def kernel(self, role: Role, tile: Tile, x: Operands) -> Kernel:
        return Kernel(role, self.call, self._machine, tile)

    def forward(self, inputs: Inputs) -> Outputs:
        # Drawn on the device, so that a captured graph gets a new seed at each replay.
        seed = torch.randint(2**62, (1,), device=inputs[0].device) if self.call.dropout_p else None
        out, lse = self._run(self._attend, inputs, (seed,))
        return _new(Outputs, (out, lse, None, () if seed is None else (seed,)))

    def backward(self, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        seed = outputs.saved[0] if self.call.dropout_p else None
        rest = (seed, outputs[0], outputs[1], grads[0], grads[1])
        dq, dk, dv, bias_grad, sinks_grad, *sums = self._run(self._differentiate, inputs, rest)
        learned = dict(zip(self.learned, sums, strict=True)) if sums else {}
        if bias_grad is not None:
            bias_grad = bias.summed_gradient(self.call, bias_grad)
        return _new(Gradients, (dq, dk, dv, bias_grad, sinks_grad, None, None, learned))

    def compile_ahead(self, inputs: Inputs) -> list[Future[Any]]:
        seed = inputs.query.new_empty(1, dtype=torch.int64) if self.call.dropout_p else None
        usual = _tensors_of(inputs, (seed,))
        tensors, body = self._bound(self._attend, usual, self.extras(inputs), inputs.sparse)
        return launch.compile_ahead(tensors, functools.partial(body, self._tiles))

    def _run(self, body: _Body, x: Inputs, rest: flat.Tensors) -> Any:
        tensors, extras = _tensors_of(x, rest), self.extras(x)
        if found := self._recordings.run((*tensors, *extras.values()) if extras else tensors):
            return found
        tensors, bound = self._bound(body, tensors, extras, x.sparse)

        def run_with(chosen: Tiles) -> Any:
            return launch.run(self._recordings, tensors, functools.partial(bound, chosen))

        portable = tiles.portable(self._like, self._machine, self.largest_side)
        return launch.stepping_down(run_with, self._tiles, portable)

    def _bound(
        self, body: _Body, usual: Any, extras: Mapping[str, Tensor], sparse: BlockSparse | None
    ) -> tuple[flat.Tensors, replay.Body]:
        """Tensors that the kernels can read, and the body as a function of its tiles and those."""
        count = len(usual)

        def bound(chosen: Tiles, *given: Any) -> flat.Tensors:
            own = Operands(*given[:count])
            padded = None if own.bias is None else bias.padded(own.bias, self.call.kv_len)
            named = dict(zip(extras, given[count:], strict=True))
            return body(chosen, own._replace(bias=padded, extras=named), sparse)

        tensors: Any = readable(Operands(*usual))[:count]
        return (*tensors, *extras.values()), bound

    def _attend(self, chosen: Tiles, x: Operands, sparse: BlockSparse | None) -> flat.Tensors:
        if self.call.seqlens:
            assert_lengths(self.call, (x.first_seqlens, x.second_seqlens, None), 0)
        count = launch.compiled_count()
        results = self._attend_by(chosen.forward, x, sparse)
        if launch.compiled_count() > count:  # compile its rivals too, so that no later length waits
            for tile in tiles.rivals(self.call, chosen.forward):
                with launch.only_compiling(replay.device()):
                    self._attend_by(tile, x, sparse)
        return results

    def _attend_by(self, tile: Tile, x: Operands, sparse: BlockSparse | None) -> flat.Tensors:
        kernel = self.kernel("forward", tile, x)
        call, variant = self.call, kernel.variant
        ((walk, splits),) = self.routes(x, sparse, (kernel,))
        out = rows_like(x.query, call.value_dim)
        lse = None
        if call.training or call.return_lse:
            lse = out.new_empty((call.batch, call.heads, call.q_len), dtype=torch.float32)
        width = variant.value_dim  # less than the call's where a Hopper kernel takes half
        for first in range(0, call.value_dim, width):
            value, part = (
                whole if width == call.value_dim else whole[..., first : first + width]
                for whole in (x.value, out)
            )
            results = _results(part, splits, variant, lse, x.sinks, weighted=True)
            kernel.run(
                *(self._problem(x), walk, part),
                kernel.owned(x.query, variant.head_width),
                kernel.walked(x.key, variant.head_width),
                kernel.walked(value, variant.value_width),
                results,
            )
            _merge(results, splits, variant)
        return out, lse

    def _differentiate(
        self, chosen: Tiles, x: Operands, sparse: BlockSparse | None
    ) -> flat.Tensors:
        count = launch.compiled_count()
        results = self._differentiate_by(chosen, x, sparse)
        if launch.compiled_count() > count:  # as in `_attend`
            for rival in tiles.backward_rivals(
                self._like, self._machine, self.largest_side, chosen
            ):
                with launch.only_compiling(replay.device()):
                    self._differentiate_by(rival, x, sparse)
        return results

    def _differentiate_by(
        self, chosen: Tiles, x: Operands, sparse: BlockSparse | None
    ) -> flat.Tensors:
        call, problem = self.call, self._problem(x)
        for_keys = self.kernel("key_grad", chosen.key_grad, x)
        prepared = x.lse.new_empty((call.batch, call.heads, 2, round_up(call.q_len, 4)))
        statistics = Statistics(x.lse, x.lse_grad, view(prepared))
        bias_grad = bias.zero_gradient(call, x.query) if call.bias_grad else None
        dq = rows_like(x.query, call.head_dim)

        if chosen.key_grad.adds_queries:
            (by_key,) = self.routes(x, sparse, (for_keys,))
            by_rows = Kernel("query_grad", call, self._machine, tiles.ROW_BY_ROW)
            sums = dq.new_empty(dq.shape, dtype=torch.float32)
            by_rows.sweep(
                begin_query_sums, problem, view(x.out), view(x.out_grad), statistics, view(sums)
            )
            dk, dv = self._key_gradients(for_keys, problem, by_key, x, statistics, sums)
            by_rows.sweep(end_query_sums, problem, view(sums), view(dq))
        else:
            for_queries = self.kernel("query_grad", chosen.query_grad, x)
            by_query, by_key = self.routes(x, sparse, (for_queries, for_keys))
            self._query_gradient(for_queries, problem, by_query, x, statistics, dq, bias_grad)
            dk, dv = self._key_gradients(for_keys, problem, by_key, x, statistics, None)

        if bias_grad is not None:
            bias_grad = bias.rounded_gradient(call, bias_grad)
        sinks_grad = (
            sinks_gradient(x.sinks, x.lse, statistics.prepared) if call.sinks_grad else None
        )
        return dq, dk, dv, bias_grad, sinks_grad

    def _query_gradient(
        self,
        kernel: Kernel,
        problem: Problem,
        route: Route,
        x: Operands,
        statistics: Statistics,
        dq: Tensor,
        bias_grad: Tensor | None,
    ) -> None:
        variant = kernel.variant
        results = _results(dq, route.splits, variant)
        kernel.run(
            *(problem, route.walk, dq),
            kernel.owned(x.query, variant.head_width),
            kernel.walked(x.key, variant.head_width),
            kernel.walked(x.value, variant.value_width),
            kernel.read_once(x.out, variant.value_width),
            kernel.owned(x.out_grad, variant.value_width),
            *(statistics, results, _broadcast_view(bias_grad)),
        )
        _merge(results, route.splits, variant)

    def _key_gradients(
        self,
        kernel: Kernel,
        problem: Problem,
        route: Route,
        x: Operands,
        statistics: Statistics,
        query_sums: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        call, variant = self.call, kernel.variant
        dk, dv = rows_like(x.key, call.head_dim), rows_like(x.value, call.value_dim)
        walk, results = route.walk, [_results(grad, route.splits, variant) for grad in (dk, dv)]
        if variant.shares_walks:
            parts = shared_walks.parts_for(call, self._machine, variant.own, variant.step)
            walk = walk._replace(programs=parts * walk.programs, parts=parts)
            results = [shared_walks.with_room(each, parts) for each in results]
        kernel.run(
            *(problem, walk, query_sums),
            kernel.walked(x.query, variant.head_width),
            kernel.owned(x.key, variant.head_width),
            kernel.owned(x.value, variant.value_width),
            kernel.walked(x.out_grad, variant.value_width),
            *(statistics.prepared, *results),
        )
        for each in results:
            _merge(each, route.splits, variant)
            if variant.shares_walks:
                shared_walks.add_up(each)
        return dk, dv

    def _problem(self, x: Operands) -> Problem:
        call = self.call
        given: dict[str, Any] = {"bias": _broadcast_view(x.bias)}
        given["scoring"] = scoring_of(call, x.slopes, x.captured)
        if x.seed is not None:
            share = call.dropout_p
            boost = 1 / (1 - share) if share < 1 else 0.0
            given["dropout"] = Dropout(x.seed, min(round(share * 2**31), 2**31 - 1), boost)
        if call.seqlens == "packed":
            given["packing"] = Packing(x.first_seqlens, x.second_seqlens, call.sequences)
        else:
            given |= {"lengths": x.first_seqlens, "starts": x.second_seqlens}
        return self.problem._replace(**given)


def _tensors_of(x: Inputs, rest: flat.Tensors) -> Any:
    query, key, value, mask, added, _, seqlens, slopes, sinks, _, _ = x
    first, second, _ = flat.seqlens_tensors(seqlens)
    return query, key, value, mask, added, slopes, sinks, first, second, *rest


def _padding_level(dtype: torch.dtype) -> float:
    """The lowest bias, and a margin for the score that is added to it."""
    return max(torch.finfo(dtype).min, torch.finfo(torch.bfloat16).min) + 256.0


def _broadcast_view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else View(tensor, *launch.broadcast_strides(tensor)[:3])


def _results(
    whole: Tensor,
    splits: Splits | None,
    variant: Variant,
    lse: Tensor | None = None,
    sinks: Tensor | None = None,
    weighted: bool = False,
) -> Results:
    if splits is None:
        return Results(view(whole), lse=lse, sinks=sinks)
    rows = (*whole.shape[:2], splits.slots * variant.own)
    partial = whole.new_empty((*rows, whole.shape[3]), dtype=torch.float32)
    partial_lse = partial.new_empty(rows) if weighted else None
    return Results(view(whole), view(partial), lse, partial_lse, rows[2], sinks)


def _merge(results: Results, splits: Splits | None, variant: Variant) -> None:
    if splits is None:
        return
    whole = results.whole.pointer
    batch, heads, length, dim = whole.shape
    merging = MergeVariant(variant.own, dim, width_of(dim))
    grid = (batch * heads * splits.count, variant.own // merging.rows, 1)
    launch.launch(merge, grid, merging, results, splits, heads, length)
