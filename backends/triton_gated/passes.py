"""Host code: allocate a pass's results and launch its kernels. Each is a body of `replay`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract.flat import Tensors
from attn_dispatch.contract.strides import rows_like

from .._runtime import launch
from .._runtime.launch import strided, view
from . import gradients, scan
from .arguments import FACTORS, BothWays, Forward, Problem, Terms, Tokens, Trail, Variant, Work
from .feature_gradients import by_feature
from .finish import finish
from .levels import write_segments
from .prepare import assert_gates, prepare, square_features
from .spare import clear_spare_rows
from .step import step
from .tiles import HOPPER_ROWS, Kernels


class _Small(NamedTuple):
    chunk: int
    asserts: bool = False
    warps: int = 4
    stages: int = 1


def take_steps(
    variant: Variant, problem: Problem, x: Tokens, state: Tensor | None, final: Tensor | None
) -> Tensor:
    out = _output(x, problem)
    states = (None if s is None else view(s.mT if variant.flipped else s) for s in (state, final))
    grid = (_lanes(problem, variant), 1, 1)
    launch.launch(step, grid, variant, _passed(x, variant), view(out), *states, problem)
    return out


def forward(
    kernels: Kernels, problem: Problem, x: Tokens, state: Tensor | None, final: Tensor | None
) -> Tensor:
    terms, out = _prepare(kernels, problem, x, asserts=True), _output(x, problem)
    passing = _Scan(kernels.scan, kernels.hopper, problem)
    ends = Forward(passing.values(out), *_strided(state, final))
    passing.run(scan.scan, 1 + kernels.relay, terms, x.value, ends)
    return out


def backward(
    kernels: Kernels,
    problem: Problem,
    x: Tokens,
    state: Tensor | None,
    out_grad: Tensor,
    final_grad: Tensor | None,
) -> Tensors:
    """The gradients of `x`, where query and key have a head for each program, then the state's."""
    variant = kernels.by_feature if kernels.prepare.per_feature else kernels.across_chunks
    terms = _prepare(kernels, problem, x, asserts=False)
    slots, dtype = len(terms.scores), terms.scores.dtype
    shape = (slots, problem.heads, variant.value_dim, variant.key_dim)
    trail = Trail(
        x.value.new_empty(shape, dtype=dtype),
        x.value.new_empty(shape, dtype=dtype),
        None if x.beta is None else x.value.new_empty(x.value.shape, dtype=dtype),
        rows_like(x.value, variant.value_dim),
    )
    state_grad = None if state is None else state.new_empty(state.shape)
    passing = _Scan(kernels.scan_both_ways, kernels.hopper, problem)
    passed_trail = Trail(*map(passing.states, trail[:2]), *map(passing.values, trail[2:]))
    states = _strided(state, final_grad, state_grad)
    ends = BothWays(passing.values(out_grad), passed_trail, *states)
    passing.run(scan.scan_both_ways, 2, terms, x.value, ends)

    parts = problem.heads // variant.members
    dq, dk = (_key_gradient(tensor, parts) for tensor in (x.query, x.key))
    gates = (None if gate is None else rows_like(gate, gate.shape[3]) for gate in (x.decay, x.beta))
    grads = Tokens(dq, dk, trail.value_grad, *gates)
    rows = 3 * (2 + _key_steps(variant))
    shares = x.key.new_empty((slots, problem.heads, rows, variant.chunk), dtype=torch.float32)
    errors = x.value if trail.errors is None else trail.errors
    work = Work(
        *(_passed(x, variant), _views(terms), view(out_grad), view(errors)),
        *(view(trail.states), view(trail.state_grads), _passed(grads, variant), view(shares)),
    )

    def run(kernel: Any, variant: Variant, programs: int) -> None:
        launch.launch(kernel, (slots * parts * programs, 1, 1), variant, work, problem)

    run(gradients.within_chunks, kernels.within_chunks, 1 if x.beta is None else 2)
    run(gradients.across_chunks, kernels.across_chunks, _key_steps(kernels.across_chunks))
    if variant.per_feature:
        run(by_feature, variant, _key_steps(variant))
    run(finish, variant._replace(warps=4, stages=1, registers=None, value_step=0), 1)
    if problem.offsets is not None:
        for grad in grads:
            if grad is not None:
                clear_spare_rows(grad, problem)
    return (*grads, state_grad)


def _key_gradient(tensor: Tensor, parts: int) -> Tensor:
    batch, heads, length, dim = tensor.shape
    if parts == heads:
        return rows_like(tensor, dim)
    return tensor.new_empty((batch, parts, length, dim), dtype=torch.float32)


def _output(x: Tokens, problem: Problem) -> Tensor:
    out = rows_like(x.value, x.value.shape[3])
    if problem.offsets is not None:
        clear_spare_rows(out, problem)
    return out


def _prepare(kernels: Kernels, problem: Problem, x: Tokens, asserts: bool) -> Terms:
    variant = kernels.prepare
    chunk, heads, has_beta = variant.chunk, problem.heads, x.beta is not None
    slots = problem.sequences * -(-problem.length // chunk)
    if problem.offsets is not None:
        slots = problem.length // chunk + problem.sequences
    dtype = torch.bfloat16 if variant.precision == "bf16" else torch.float32
    key: Tensor = x.key

    def decayed() -> Tensor:
        return key.new_empty(x.decay.shape, dtype=dtype)

    def for_each_chunk(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return key.new_empty((slots, heads, rows, columns), dtype=dtype)

    terms = Terms(
        decayed() if variant.per_feature else x.query,
        decayed() if variant.per_feature and has_beta else None,
        decayed() if variant.per_feature else x.key,
        for_each_chunk(chunk, chunk, dtype),
        for_each_chunk(chunk, chunk, dtype) if has_beta else None,
        for_each_chunk(FACTORS, chunk, torch.float32),
        for_each_chunk(2, variant.key_dim, torch.float32),
        *(_segments(variant, x.key, dtype) if variant.per_feature else (None, None)),
    )
    programs = slots * heads // variant.members
    faults = x.key.new_empty(programs, dtype=torch.int32)
    passed = _passed(x, variant), _views(terms)
    launch.launch(prepare, (programs, 1, 1), variant, *passed, faults, problem)
    if variant.per_feature:
        launch.launch(square_features, (programs, 1, 1), kernels.square_features, *passed, problem)
    if asserts:
        small = _Small(1024, asserts=True)
        launch.launch(assert_gates, (-(-programs // small.chunk), 1, 1), small, faults, programs)
    return terms


def _segments(variant: Variant, like: Tensor, dtype: torch.dtype) -> list[Tensor]:
    count = variant.chunk.bit_length() + 1
    shape = (1, count, variant.chunk, variant.chunk)
    for_gates = torch.float16 if dtype == torch.bfloat16 else dtype
    tables = [like.new_empty(shape, dtype=each) for each in (for_gates, dtype)]
    launch.launch(write_segments, (count, 1, 1), _Small(variant.chunk), *map(view, tables))
    return tables


def _key_steps(variant: Variant) -> int:
    return -(-variant.key_dim // variant.key_step)


def _lanes(problem: Problem, variant: Variant) -> int:
    return problem.sequences * problem.heads * -(-variant.value_dim // variant.value_step)


def _views(tensors: Any) -> Any:
    return tensors._make(None if tensor is None else view(tensor) for tensor in tensors)


def _strided(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else strided(tensor) for tensor in tensors]


def _passed(x: Tokens, variant: Variant) -> Tokens:
    decay = None if x.decay is None else (view if variant.per_feature else strided)(x.decay)
    return Tokens(view(x.query), view(x.key), view(x.value), decay, *_strided(x.beta))


class _Scan(NamedTuple):
    """Passes a scan its tensors: as views, or on Hopper as descriptors."""

    variant: Variant
    hopper: bool
    problem: Problem

    def run(
        self, kernel: Any, ways: int, terms: Terms, value: Tensor, ends: Forward | BothWays
    ) -> None:
        width, is_packed = self.variant.key_step, self.problem.offsets is not None
        passed = Terms(
            queries=self._tiles(terms.queries, width, is_packed),
            readers=self._tiles(terms.readers, width, is_packed),
            writers=self._tiles(terms.writers, width, is_packed),
            scores=self._tiles(terms.scores, HOPPER_ROWS, False),
            solvers=self._tiles(terms.solvers, HOPPER_ROWS, False),
            factors=view(terms.factors),
            chunk_decays=view(terms.chunk_decays),
            segments=None,
            spreads=None,
        )
        if self.hopper:
            kernel = launch.gluon_kernel(kernel.__name__, ".hopper", __package__)
        grid = (_lanes(self.problem, self.variant), ways, 1)
        launch.launch(kernel, grid, self.variant, passed, self.values(value), ends, self.problem)

    def values(self, tensor: Tensor | None) -> Any:
        return self._tiles(tensor, HOPPER_ROWS, self.problem.offsets is not None)

    def states(self, tensor: Tensor) -> Any:
        return self._tiles(tensor, self.variant.key_step, False)

    def _tiles(self, tensor: Tensor | None, width: int, is_packed: bool) -> Any:
        if tensor is None:
            return None
        if not self.hopper:
            return view(tensor)
        return launch.tiles_of(tensor, HOPPER_ROWS, width, is_packed)
