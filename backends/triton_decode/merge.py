"""Join the splits of a row tile inside the launch that computed them.

Each program leaves its partial softmax in a slot of the scratch buffer, and the last to arrive
merges them all, in a fixed order. A slot holds float32: (live_rows, value_width) sums, then the
row maxes and row sums, then a 64-bit counter in a cache line of its own.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, assignment"

import triton
import triton.language as tl

from .._tiled.device.scores import NEG_INF
from .._tiled.device.softmax import merge_parts

# The scratch buffer is uninitialised: clearing it would take a second launch, and keeping one
# between calls would tie streams and graphs together. So a counter is valid only while its upper
# 52 bits hold this tag (NaNs that no arithmetic produces, in any float format), and the last
# program to arrive wipes it.
TAG = tl.constexpr(0x7FB5_FFD3_7FE9_B000)
COUNT_BITS = tl.constexpr(0xFFF)


@triton.jit
def counter_of(slot, variant: tl.constexpr):
    return (slot + variant.slot_size - 32).to(tl.pointer_type(tl.int64))


@triton.jit
def open_counter(counter, found):
    """Make a counter in which this program `found` some value valid, unless another has."""
    # A valid counter is never 0, so the exchange then does nothing.
    expected = tl.where((found & ~COUNT_BITS) == TAG, 0, found)
    tl.atomic_cas(counter, expected, tl.full((), TAG, tl.int64), sem="relaxed")


@triton.jit
def arrive(slot, counter, splits, out, row_max, row_sum, variant: tl.constexpr):
    """Leave a partial result in `slot`. Returns whether all the splits have now done so."""
    row = tl.arange(0, variant.rows)
    live = row < variant.live_rows
    cell = row[:, None] * variant.value_width + tl.arange(0, variant.value_width)[None, :]
    statistics = slot + variant.live_rows * variant.value_width + row
    tl.store(slot + cell, out, live[:, None])
    tl.store(statistics, row_max, live)
    tl.store(statistics + variant.live_rows, row_sum, live)
    tl.debug_barrier()  # one thread releases what all have stored
    arrived = (tl.atomic_add(counter, 1, sem="acq_rel") & COUNT_BITS) + 1
    return arrived == splits


@triton.jit
def merged(slots, counter, splits, variant: tl.constexpr):
    """The unnormalised output, row max and row sum of `splits` consecutive slots together."""
    tl.store(counter, 0)
    row = tl.arange(0, variant.live_rows)
    cell = row[:, None] * variant.value_width + tl.arange(0, variant.value_width)[None, :]
    out = tl.zeros((variant.live_rows, variant.value_width), tl.float32)
    row_max = tl.full((variant.live_rows,), NEG_INF, tl.float32)
    row_sum = tl.zeros((variant.live_rows,), tl.float32)
    for start in range(0, splits, variant.merge_step):
        # Unrolled: as an axis of one tile, the splits would be summed across warps.
        parts, maxes, sums = (), (row_max,), (row_sum,)
        for index in tl.static_range(variant.merge_step):
            slot = slots + (start + index) * variant.slot_size
            live = row * 0 + start + index < splits  # Triton 3.9's interpreter takes no scalar
            statistics = slot + variant.live_rows * variant.value_width + row
            parts += (tl.load(slot + cell, live[:, None], 0.0, cache_modifier=".cg"),)
            maxes += (tl.load(statistics, live, NEG_INF, cache_modifier=".cg"),)
            sums += (tl.load(statistics + variant.live_rows, live, 0.0, cache_modifier=".cg"),)
        shares, row_max, row_sum = merge_parts(maxes, sums)
        out *= shares[0][:, None]
        for index in tl.static_range(variant.merge_step):
            out += parts[index] * shares[index + 1][:, None]
    return out, row_max, row_sum
