"""Both passes through Hopper's latent kernels. Parts of a body."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

from .._runtime import launch
from .._tiled.arguments import GROUP_ROWS
from .._tiled.latent import host, jobs
from .._tiled.latent.plan import STEP
from . import plan
from .arguments import LatentGradients, Lists, Problem, Sizes
from .gather import list_row
from .lists import record_of


class _Variant(NamedTuple):
    items: int = 128  # of one program
    rows: int = GROUP_ROWS
    keys: int = 2 * STEP  # a split has a multiple
    warps: int = 4
    stages: int = 1


def attend(
    call: Call,
    machine: Machine,
    problem: Problem,
    sinks: Tensor | None,
    output: Tensor,
    lse: Tensor | None,
) -> None:
    tiles = plan.programs_for(call, GROUP_ROWS)
    splits = plan.splits_among(call, machine.multiprocessors // tiles, _Variant().keys)
    found = _jobs(call, problem, splits, output)
    schedule = host.Schedule(found, machine.multiprocessors, len(found) if splits > 1 else 0)
    cache = _cache(call, problem)
    host.attend(call, schedule, problem.query, cache, problem.scoring, sinks, output, lse)


def differentiate(
    call: Call, machine: Machine, problem: Problem, grads: LatentGradients, like: Tensor
) -> None:
    found, cache = _jobs(call, problem, 1, like), _cache(call, problem)
    launch.launch(
        launch.gluon_kernel("latent_gradients", ".hopper", __package__),
        *((min(machine.multiprocessors, len(found)), 1, 1), host.variant_of(call)),
        *(host.problem_of(call, found, problem.query, cache, problem.scoring), grads),
    )


def _cache(call: Call, problem: Problem) -> jobs.Cache:
    cache, lists, pages = problem.cache, problem.lists, call.kv_len // (call.page_size or 1)
    return jobs.Cache(cache.key, cache.table, pages, cache.pages, lists.blocks, lists.width)


def _jobs(call: Call, problem: Problem, splits: int, like: Tensor) -> Tensor:
    variant, count = _Variant(), plan.programs_for(call, GROUP_ROWS) * splits
    found = host.room_for_jobs(like, count)
    launch.launch(
        *(_write_jobs, (-(-count // variant.items), 1, 1), variant),
        *(problem.lists, problem.sizes, call.group, splits, found, count),
    )
    return found


@triton.jit
def _write_jobs(
    lists: Lists,
    sizes: Sizes,
    group: tl.tensor,
    splits: tl.tensor,
    found: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
) -> None:
    """In the order of `gather.find_job`, with each tile's splits side by side."""
    item = tl.minimum(tl.program_id(0) * C.items + tl.arange(0, C.items), count - 1)
    unit, split, tiles = item // splits, item % splits, tl.cdiv(group, C.rows)
    token, member = unit // tiles % sizes.q_len, unit // tiles // sizes.q_len
    batch, kv_head = member // sizes.kv_heads, member % sizes.kv_heads
    row = list_row(batch, kv_head, token, sizes)
    record, first_row = record_of(lists, row), unit % tiles * C.rows
    share = tl.cdiv(record.end_slot - record.first_slot, splits * C.keys) * C.keys
    first = record.first_slot + split * share
    job = jobs.Job(
        batch, kv_head, record.sequence, record.origin, token, record.position - token,
        first_row, tl.minimum(first_row + C.rows, group) - 1,
        first, tl.minimum(first + share, record.end_slot),
        row, split, splits, item - split,
    )  # fmt: skip
    jobs.write_job(found, item, job)
