"""Device code: keys and values in 8 bits, read as bytes and widened exactly, and their scales."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl

from .geometry import clamp


@triton.jit
def widened(tile, dtype: tl.constexpr, encoding: tl.constexpr):
    """Every 8-bit number is a float16, and a bfloat16 too."""
    if encoding == "e5m2":  # the upper byte of a float16
        tile = (tile.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(dtype)
    elif encoding == "e4m3":
        tile = tile.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)
    elif encoding == "e4m3 by bits":
        tile = _e4m3_by_bits(tile).to(dtype)
    return tile


@triton.jit
def _e4m3_by_bits(tile):
    """Under float16's exponent, whose bias is 8 more, the bits give a 256th: subnormals too."""
    bits = tile.to(tl.uint16)
    magnitude = bits & 0x7F
    bits = tl.where(magnitude == 0x7F, 0x7FFF, (magnitude << 7) | ((bits & 0x80) << 8))  # or NaN
    return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def scale_of(scales, tile, sizes):
    """Packed queries that belong to no sequence have no keys, so any scale serves them."""
    sequence = clamp(tile.sequence, 0, sizes.sequences - 1)
    offset = sequence * scales.batch_stride + tile.kv_head * scales.head_stride
    return tl.load(scales.pointer + offset)
