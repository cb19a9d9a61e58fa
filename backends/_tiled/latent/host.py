"""Host code: run the latent kernel on a backend's jobs. Parts of a body of `replay`."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract.call import Call

from ..._runtime import launch
from ..._runtime.launch import View, view
from ..arguments import GROUP_ROWS, Scoring
from ..host.tiles import width_of
from .jobs import Cache, Job, Problem, Results, Variant
from .merge import MergeVariant, merge_latent

_UNBOUNDED = 2**30
_MERGERS = 8  # programs for each split


class Schedule(NamedTuple):
    jobs: Tensor
    programs: int  # which take the jobs in turns
    places: int  # for partial results


def room_for_jobs(like: Tensor, count: int) -> Tensor:
    return like.new_empty((count, len(Job._fields)), dtype=torch.int32)


def variant_of(call: Call) -> Variant:
    half, block = width_of(call.value_dim) // 2, min(call.pick_block, _UNBOUNDED // 2)
    banded = call.band != (None, None) and not block  # lists hold the band already
    return Variant(
        call.head_dim, call.value_dim, half, block, call.page_size, banded, call.has_alibi
    )


def problem_of(call: Call, jobs: Tensor, query: View, cache: Cache, scoring: Scoring) -> Problem:
    left, right = (_UNBOUNDED if side is None else min(side, _UNBOUNDED) for side in call.band)
    sizes = call.heads, call.group, call.q_len
    return Problem(query, cache, scoring, jobs, len(jobs), *sizes, left, right)


def attend(
    call: Call,
    schedule: Schedule,
    query: View,
    cache: Cache,
    scoring: Scoring,
    sinks: Tensor | None,
    output: Tensor,
    lse: Tensor | None,
) -> None:
    (jobs, programs, places), width = schedule, width_of(call.value_dim)
    variant, problem = variant_of(call), problem_of(call, jobs, query, cache, scoring)
    partial = output.new_empty((places or 1, 1, GROUP_ROWS, width), dtype=torch.float32)
    results = Results(view(output), lse, sinks, view(partial), partial.new_empty(partial.shape[:3]))
    kernel = launch.gluon_kernel("attend_latent", ".kernel", __package__)
    launch.launch(kernel, (min(programs, len(jobs)), 1, 1), variant, problem, results)
    # Compiled even for an empty grid, so that no later length waits.
    grid = (len(jobs) if places else 0, _MERGERS, 1)
    launch.launch(merge_latent, grid, MergeVariant(call.value_dim, width), problem, results)
