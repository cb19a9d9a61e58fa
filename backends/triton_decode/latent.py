"""Many rows on a latent cache, through Hopper's latent kernel. Part of a body."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.contract.call import Call

from .._runtime import launch
from .._runtime.launch import View
from .._tiled.latent import host, jobs
from . import schedule
from .arguments import Cache, Options
from .plan import DecodePlan


def attend(
    call: Call,
    plan: DecodePlan,
    query: View,
    key: View,
    cache: Cache,
    options: Options,
    output: Tensor,
    lse: Tensor | None,
) -> None:
    variant, sizes, programs, slots = plan
    found = host.room_for_jobs(output, programs)
    launch.launch(_write_jobs, (programs, 1, 1), variant, cache, sizes, slots, found)
    keys = jobs.Cache(key, cache.table, call.kv_len // (call.page_size or 1), cache.pages or 0)
    # Jobs differ in length, so each has a program, which the GPU starts when there is room.
    each = host.Schedule(found, programs, call.kv_heads * slots)
    host.attend(call, each, query, keys, options.scoring, options.sinks, output, lse)


@triton.jit
def _write_jobs(cache, sizes, slots, found, variant: tl.constexpr):
    share = schedule.share_of_program(cache, sizes, variant)
    tile, first, end = schedule.work_of(share, cache, sizes, variant)
    job = jobs.Job(
        tile.batch, tile.kv_head, tile.sequence, 0, tile.q_begin, tile.origin - tile.q_begin,
        tile.first_row, tl.where(share.splits > 0, tile.last_row, -1), first, end,
        0, share.split, share.splits, tile.kv_head * slots + share.slot,
    )  # fmt: skip
    jobs.write_job(found, tl.program_id(0), job)
