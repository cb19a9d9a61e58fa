"""The functions of flash-attn 2 and xformers, with their signatures, run by the dispatcher."""

from attn_dispatch.compat.biases import (
    BlockDiagonalCausalMask,
    BlockDiagonalMask,
    LowerTriangularFromBottomRightMask,
    LowerTriangularMask,
)
from attn_dispatch.compat.flash import flash_attn_func, flash_attn_varlen_func
from attn_dispatch.compat.kv_cache import flash_attn_with_kvcache
from attn_dispatch.compat.memory_efficient import memory_efficient_attention

__all__ = [
    "BlockDiagonalCausalMask",
    "BlockDiagonalMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "memory_efficient_attention",
]
