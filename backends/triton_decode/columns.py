"""Device code: a tile's columns, held as a tuple of the parts that matrix instructions take.

A tile in the query's dtype is one part. One in 8 bits is read as pairs of bytes, since 16-bit
elements are what Triton copies 16 bytes at a time and transposes with `ldmatrix`. Its parts are
the even and the odd columns. Beside a 16-bit query they are float16, to which one instruction
widens two bytes; bfloat16 takes four.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, assignment"

import triton
import triton.language as tl

from .._tiled.device import widen
from .._tiled.device.geometry import clamp

# Weights are at most 1. Times this, float16 keeps those down to 2^-39.
_WEIGHT_GAIN = tl.constexpr(2.0**15)
_HAS_ASSEMBLY = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def load(rows, exists, dim: tl.constexpr, width: tl.constexpr):
    column = tl.arange(0, width)[None, :]
    wanted = exists[:, None]
    if dim < width:
        wanted &= column < dim
    return tl.load(rows[:, None] + column, wanted, 0.0)


@triton.jit
def load_parts(rows, exists, dim: tl.constexpr, width: tl.constexpr, encoding: tl.constexpr, q):
    if encoding == "":
        parts = (load(rows, exists, dim, width),)
    else:
        dtype: tl.constexpr = tl.float32 if q.dtype == tl.float32 else tl.float16
        pairs = load(rows.to(tl.pointer_type(tl.uint16)), exists, dim // 2, width // 2)
        if encoding == "e4m3" and _HAS_ASSEMBLY:
            even, odd = _e4m3_by_pairs(pairs, "0x20"), _e4m3_by_pairs(pairs, "0x31")
        else:
            even = widen.widened(pairs.to(tl.uint8), dtype, encoding)
            odd = widen.widened((pairs >> 8).to(tl.uint8), dtype, encoding)
        parts = (even.to(dtype), odd.to(dtype))
    return parts


@triton.jit
def _e4m3_by_pairs(pairs, selector: tl.constexpr):
    """Widen two of a register's four bytes. Triton's own cast spends three more instructions."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 picked; .reg .b16 low, high; prmt.b32 picked, $1, 0, " + selector + "; "
        "mov.b32 {low, high}, picked; cvt.rn.f16x2.e4m3x2 $0, low; }",
        "=r,r",
        [pairs],
        tl.float16,
        is_pure=True,
        pack=2,
    )


@triton.jit
def float16_range(q, q_tail):
    """For each row, the power of two that takes its largest to 2^14 or just over, and its inverse.

    A bfloat16 within 2^31 of that largest is then exactly a float16.
    """
    largest = tl.max(tl.abs(q.to(tl.float32)), 1)
    if q_tail is not None:
        largest = tl.maximum(largest, tl.max(tl.abs(q_tail.to(tl.float32)), 1))
    shift = clamp((largest.to(tl.int32, bitcast=True) >> 23) - 127 - 14, -126, 126)
    factor = ((127 - shift) << 23).to(tl.float32, bitcast=True)
    return factor[:, None], ((127 + shift) << 23).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def query_parts(q, factor, key_encoding: tl.constexpr):
    """The query, cut as the keys are. With a `factor` it becomes float16."""
    if factor is not None:
        q = (q.to(tl.float32) * factor).to(tl.float16)
    if key_encoding == "":
        parts = (q,)
    else:
        even, odd = tl.split(tl.reshape(q, (q.shape[0], q.shape[1] // 2, 2)))
        parts = (even, odd)
    return parts


@triton.jit
def add_products(products, q, k, variant: tl.constexpr):
    for part in tl.static_range(len(k)):
        products = tl.dot(q[part], k[part].T, products, input_precision=variant.precision)
    return products  # (rows, keys)


@triton.jit
def no_sums(variant: tl.constexpr):
    if variant.value_encoding == "":
        sums = (tl.zeros((variant.rows, variant.value_width), tl.float32),)
    else:
        half = tl.zeros((variant.rows, variant.value_width // 2), tl.float32)
        sums = (half, half)
    return sums


@triton.jit
def add_values(sums, alpha, p, v, variant: tl.constexpr):
    if variant.value_encoding != "":
        p *= _WEIGHT_GAIN
    p = p.to(v[0].dtype)
    added = ()
    for part in tl.static_range(len(v)):
        before = sums[part] * alpha[:, None]
        added += (tl.dot(p, v[part], before, input_precision=variant.precision),)
    return added


@triton.jit
def joined(sums, variant: tl.constexpr):
    """The sums of `add_values` as one tile, (rows, value_width)."""
    if variant.value_encoding == "":
        out = sums[0]
    else:
        out = tl.interleave(sums[0], sums[1]) * (1 / _WEIGHT_GAIN)
    return out
