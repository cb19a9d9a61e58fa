"""Hopper's latent kernel in plain Triton, so that the interpreter runs its jobs and merge."""

from unittest import mock

import triton
import triton.language as tl

from attn_dispatch.backends._runtime import launch
from attn_dispatch.backends._tiled.device.memory import row_pointers
from attn_dispatch.backends._tiled.device.softmax import in_natural_units, normalize, online_softmax
from attn_dispatch.backends._tiled.latent import jobs


def standing_in():
    """The backward kernel has none, so that pass steps down."""

    def find(name, *_):
        if name != "attend_latent":
            raise launch.CompileError("the interpreter runs no Gluon")
        return attend_latent

    return mock.patch.object(launch, "gluon_kernel", find)


@triton.jit
def attend_latent(problem, results, C: tl.constexpr):
    for item in range(tl.program_id(0), problem.count, tl.num_programs(0)):
        job = jobs.read_job(problem, tl.cast(item, tl.int32))
        if job.first_row <= job.last_row:
            _attend(job, problem, results, C)


@triton.jit
def _attend(job, problem, results, C: tl.constexpr):
    rows, columns = tl.arange(0, 64), tl.arange(0, 4 * C.half)[None, :]
    queries = jobs.own_rows(problem.query, problem, job, rows)[:, None]
    q = tl.load(queries + columns, columns < C.head_dim, 0.0)
    out = tl.zeros(q.shape, tl.float32)
    row_max, row_sum = tl.full([64], float("-inf"), tl.float32), tl.zeros([64], tl.float32)
    for step in range(tl.cdiv(job.end - job.first, 64)):
        start = job.first + 64 * step
        keys = jobs.key_rows(problem.cache.key, problem.cache, job, start + rows, C)[:, None]
        k = tl.load(keys + columns, (start + rows < job.end)[:, None] & (columns < C.head_dim), 0.0)
        scores = jobs.scores_of(tl.dot(q, k.T), start, job, problem, C)[0]
        p, alpha, row_max, row_sum = online_softmax(scores, row_max, row_sum, problem.scoring, C)
        out = tl.dot(p.to(k.dtype), k, out * alpha[:, None])
    row_max = in_natural_units(row_max, problem.scoring, C)
    heads = jobs.heads_and_tokens(problem, job, rows)[0]
    if job.splits > 1:
        factor, lse = normalize(row_max, row_sum, None, heads)
        place = job.partial + job.split
        tl.store(results.partial_lse + place * 64 + rows, lse)
        cells = row_pointers(results.partial, place, place * 0, rows)[:, None] + columns
        tl.store(cells, out * factor[:, None], columns < 2 * C.half)
    else:
        factor, lse = normalize(row_max, row_sum, results.sinks, heads)
        jobs.store_lse(results, problem, job, rows, lse)
        cells = jobs.own_rows(results.output, problem, job, rows)[:, None] + columns
        wanted = (job.first_row + rows <= job.last_row)[:, None] & (columns < C.value_dim)
        tl.store(cells, out * factor[:, None], wanted)
