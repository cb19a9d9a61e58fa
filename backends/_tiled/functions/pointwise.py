"""Device code that generated functions call, where Triton's own operation is not torch's."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

INF = tl.constexpr(math.inf)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b) if a.dtype.is_floating() else tl.minimum(a, b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b) if a.dtype.is_floating() else tl.maximum(a, b)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return libdevice.div_rn(tl.cast(1, x.dtype), x)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """With the sign of `b`."""
    rest = libdevice.fmod(a, b) if a.dtype.is_floating() else a % b
    return tl.where(_overshoots(rest, b), rest + b, rest)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        rest = libdevice.fmod(a, b)
        whole = libdevice.rint(libdevice.div_rn(a - rest, b)) - _overshoots(rest, b).to(a.dtype)
        quotient = tl.where(b == 0, a / b, whole)
    else:
        quotient = a // b
        quotient -= _overshoots(a - quotient * b, b).to(a.dtype)
    return quotient


@triton.jit
def _overshoots(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Whether a quotient that was rounded towards zero lies above its floor."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Of integers. A negative exponent gives 0, unless the base is 1 or -1."""
    result = ((exponent >= 0) | (tl.abs(base) == 1)).to(base.dtype)
    factor, bits = base, exponent
    for _ in range(exponent.dtype.primitive_bitwidth - 1):
        result = tl.where((bits & 1) != 0, result * factor, result)
        factor *= factor
        bits >>= 1
    return result


@triton.jit
def left_shift(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    width: tl.constexpr = x.dtype.primitive_bitwidth
    return tl.where((bits >= 0) & (bits < width), x << (bits & (width - 1)), 0)


@triton.jit
def right_shift(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    width: tl.constexpr = x.dtype.primitive_bitwidth
    return x >> tl.where((bits >= 0) & (bits < width), bits, width - 1)


@triton.jit
def place(index: tl.tensor, size: tl.tensor, faults: tl.tensor) -> tl.tensor:
    """A negative index counts from the end. One that is out of range is noted, and never used.

    An assertion here would be a call, across which ptxas lets no matrix product run.
    """
    index = index.to(tl.int32)
    index = tl.where(index < 0, index + size, index)
    safe = tl.minimum(index.to(tl.uint32), tl.cast(size - 1, tl.uint32)).to(tl.int32)
    if faults is not None:
        if len(index.shape) > 0:
            tl.store(faults + index * 0, 1, mask=safe != index)
        elif safe != index:
            tl.store(faults, 1)
    return safe


@triton.jit
def add_gradient(total: tl.tensor, offsets: tl.tensor, tile: tl.tensor, seen: tl.tensor) -> None:
    """`offsets` are one for the tile, one for each of its rows, or one for each element."""
    pointers, tile = total + offsets, tl.where(seen, tile, 0.0).to(tl.float32)
    if len(pointers.shape) == 0:
        tl.atomic_add(pointers, tl.sum(tl.sum(tile, 1), 0), sem="relaxed")
    elif pointers.shape[1] == 1:
        # As a vector. A product's layout holds a lone column in many registers, and Triton 3.6
        # would add each of them.
        tl.atomic_add(total + tl.max(offsets, 1), tl.sum(tile, 1), sem="relaxed")
    else:
        pointers, tile = tl.broadcast(pointers, tile)
        tl.atomic_add(pointers, tile, mask=seen, sem="relaxed")


@triton.jit
def least(x: tl.tensor) -> tl.tensor:
    """Along each row, as float64. A NaN makes it infinite."""
    if x.dtype.is_floating():
        x = tl.where(x != x, -INF, x)
    return (tl.min(x, 1) if len(x.shape) > 0 else x).to(tl.float64)


@triton.jit
def greatest(x: tl.tensor) -> tl.tensor:
    return (tl.max(x, 1) if len(x.shape) > 0 else x).to(tl.float64)
