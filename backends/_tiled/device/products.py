"""Matrix products of the portable kernels, and float32 ones at the speed of bfloat16.

A float32 is exactly the sum of three bfloat16 *planes*. Of the nine products of two numbers'
planes, six reach float32's precision. Walked tensors are cut into planes beforehand.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def as_factor(tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A tile in the form that a product takes on its left."""
    return planes_of(tile) if C.planes else tile


@triton.jit
def inner_products(own: tl.tensor, walked: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """own @ walked.T, where `own` came from `as_factor`."""
    if C.planes:
        products = _six(own, (tl.trans(walked[0]), tl.trans(walked[1]), tl.trans(walked[2])))
    else:
        products = tl.dot(own, tl.trans(walked), input_precision=C.precision)
    return products


@triton.jit
def add_product(total: tl.tensor, tile: tl.tensor, walked: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """total + tile @ walked, for a float32 tile."""
    if C.planes:  # tensor cores round their sums towards zero, which a long walk would pile up
        total += _six(planes_of(tile), walked)
    else:
        total = tl.dot(tile.to(walked.dtype), walked, total, input_precision=C.precision)
    return total


@triton.jit
def _six(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    total = tl.dot(left[2], right[0])
    total = tl.dot(left[0], right[2], total)
    total = tl.dot(left[1], right[1], total)
    total = tl.dot(left[1], right[0], total)
    total = tl.dot(left[0], right[1], total)
    return tl.dot(left[0], right[0], total)


@triton.jit
def planes_of(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    high, rest = _peel(tile)
    middle, rest = _peel(rest)
    return high, middle, _peel(rest)[0]


@triton.jit
def _peel(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The upper 16 bits of each number, and what they leave. Rounding could overflow."""
    bits = tile.to(tl.int32, bitcast=True)
    upper = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return upper, tile - (bits & -65536).to(tl.float32, bitcast=True)
