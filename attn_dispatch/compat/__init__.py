"""Functions of flash-attn 2, xformers, FlexAttention, flash-linear-attention and mamba-ssm, with
their signatures, run by the dispatcher."""

from attn_dispatch.compat.biases import (
    BlockDiagonalCausalMask,
    BlockDiagonalMask,
    LowerTriangularFromBottomRightMask,
    LowerTriangularMask,
)
from attn_dispatch.compat.delta_rule import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from attn_dispatch.compat.flash import flash_attn_func, flash_attn_varlen_func
from attn_dispatch.compat.flex import flex_attention
from attn_dispatch.compat.kv_cache import flash_attn_with_kvcache
from attn_dispatch.compat.mamba import mamba_chunk_scan_combined, selective_state_update
from attn_dispatch.compat.memory_efficient import memory_efficient_attention
from attn_dispatch.options.mask_mods import and_masks, or_masks

__all__ = [
    "BlockDiagonalCausalMask",
    "BlockDiagonalMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "and_masks",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "mamba_chunk_scan_combined",
    "memory_efficient_attention",
    "or_masks",
    "selective_state_update",
]
