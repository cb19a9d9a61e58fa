"""The gradient of the sinks. A sink is one more score, whose value is zero."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime import launch
from ..._runtime.launch import View
from ..device.scores import NEG_INF


class _Variant(NamedTuple):
    rows: int = 4096
    warps: int = 8
    stages: int = 1


def sinks_gradient(sinks: Tensor, lse: Tensor, prepared: View) -> Tensor:
    """Part of a body, after the kernel that writes `prepared`."""
    batch, heads, q_len = lse.shape
    gradient = sinks.new_empty(heads)
    launch.launch(
        _sum_over_rows, (heads, 1, 1), _Variant(), gradient, sinks, lse, prepared, batch, q_len
    )
    return gradient


@triton.jit
def _sum_over_rows(
    gradient: tl.tensor,
    sinks: tl.tensor,
    lse: tl.tensor,
    prepared: View,
    batch: tl.tensor,
    q_len: tl.tensor,
    C: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    sink = tl.load(sinks + head).to(tl.float32)
    deltas = prepared.pointer + head * prepared.head_stride + prepared.row_stride
    total = tl.zeros([C.rows], tl.float32)
    for start in range(0, batch.to(tl.int64) * q_len, C.rows):
        # Counted from a member's first row, so that the divisions take 32 bits.
        places = (start % q_len).to(tl.int32) + tl.arange(0, C.rows)
        members, rows = start // q_len + places // q_len, places % q_len
        exists = members < batch
        lses = lse + (members * tl.num_programs(0) + head) * q_len
        row_lse = tl.load(lses + rows, exists, NEG_INF)
        delta = tl.load(deltas + members * prepared.batch_stride + rows, exists, 0.0)
        total += tl.exp(sink - tl.where(row_lse == NEG_INF, -NEG_INF, row_lse)) * delta
    tl.store(gradient + head, -tl.sum(total))
