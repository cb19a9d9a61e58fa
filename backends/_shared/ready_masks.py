"""The dense masks of `torch_sdpa`. A CPU keeps small ones, so that a repeat builds nothing.

A mask of a float dtype is additive. Nothing may write to one.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import DECODE_QUERIES, Call, Window
from attn_dispatch.options.block_sparse import BlockSparse

from .repairs import round_up
from .torch_kernel import additive_mask, for_later_calls

# With fewer keys than its vectors are wide, the CPU kernel turns a NaN row to zeros.
VECTOR_WIDTH = 16
KEPT_BANDS = 8
KEPT_BAND_ELEMENTS = 2**21
KEPT_LAYOUT_ELEMENTS = 2**22  # which live as long as their `BlockSparse`
BAND_STEP = 64  # sizes that round up to the same multiple share a band

CPU = torch.device("cpu")


def _in_dtype(visible: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return visible
    return torch.full_like(visible, -math.inf, dtype=dtype).masked_fill_(visible, 0)


def _new_band(
    band: Window, height: int, origin: int, width: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    left, right = band
    mask = torch.ones(1, 1, height, width, dtype=torch.bool, device=device)
    mask = mask if left is None else mask.triu_(origin - left)
    return _in_dtype(mask if right is None else mask.tril_(origin + right), dtype)


@functools.lru_cache(KEPT_BANDS)
@for_later_calls()
def _kept_band(band: Window, height: int, origin: int, width: int, dtype: torch.dtype) -> Tensor:
    return _new_band(band, height, origin, width, dtype, CPU)


def band_mask(
    band: Window, height: int, behind: int, ahead: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, int]:
    """A mask of at least `height` queries, and the column at which the first one sits.

    At least `behind` columns lie before that, and `ahead` from it on.
    """
    if device == CPU:
        rows, origin, rest = [round_up(max(n, 0), BAND_STEP) for n in (height, behind, ahead)]
        rows = height if height <= DECODE_QUERIES else rows  # a step's band is wide, and soon stale
        if rows * (origin + rest) <= KEPT_BAND_ELEMENTS:
            return _kept_band(band, rows, origin, origin + rest, dtype), origin
    return _new_band(band, height, behind, behind + ahead, dtype, device), behind


def band_part(mask: Tensor, first_column: int, q_len: int, kv_len: int) -> Tensor:
    return mask.as_strided((1, 1, q_len, kv_len), mask.stride(), first_column)


def _layout_mask(sparse: BlockSparse, q_len: int, kv_len: int, dtype: torch.dtype) -> Tensor:
    """(batch|1, heads|1, q_len|1, kv_len), on the CPU."""
    *_, rows, columns = shape = sparse.shape
    height = 1 if rows == 1 else sparse.block
    width = kv_len if columns == 1 else sparse.block

    def build() -> Tensor:
        grid = _in_dtype(sparse.grid(CPU), dtype)
        lines = grid[..., None].expand(-1, -1, -1, -1, width).contiguous().flatten(3)
        return lines[:, :, :, None].expand(-1, -1, -1, height, -1).contiguous().flatten(2, 3)

    def build_to_keep() -> Tensor:
        with for_later_calls():
            return build()

    is_kept = columns > 1 and math.prod(shape) * height * width <= KEPT_LAYOUT_ELEMENTS
    mask = sparse.derived(("dense mask", dtype), build_to_keep) if is_kept else build()
    if rows * height > q_len or columns * width > kv_len:
        return mask[:, :, :q_len, :kv_len]
    return mask


def skips_by_itself(call: Call) -> bool:
    """Whether the CPU kernel's own `is_causal` may stand for the call's."""
    hides_more = call.window or call.mask_shape or call.bias_shape or call.block
    return call.is_causal and call.align == "top_left" and not (hides_more and call.return_lse)


def causal_and_mask(call: Call) -> tuple[bool, Callable[[Inputs], Tensor | None] | None]:
    """The CPU kernel's `is_causal`, and what makes its additive mask if it needs one."""
    causal, is_masked = skips_by_itself(call), call.mask_shape or call.bias_shape
    has_band = call.window or call.is_causal != causal
    if not (has_band or call.block):
        if is_masked:
            return causal, functools.partial(additive_mask, call)
        if call.kv_len >= VECTOR_WIDTH:
            return causal, None
        # The kernel's path for masks keeps NaN, so few keys get a mask of zeros.
        zeros = _zeros(call.kv_len, torch.promote_types(call.dtype, torch.float32))
        return causal, lambda _: zeros
    q_len, kv_len, band = call.q_len, call.kv_len, call.band
    position = kv_len - q_len if call.align == "bottom_right" else 0
    dtype = torch.bool if is_masked else call.dtype

    def mask_of(x: Inputs) -> Tensor | None:
        parts = [] if x.mask is None else [x.mask]
        if has_band:
            ahead = kv_len - position
            mask, origin = band_mask(band, q_len, position, ahead, dtype, CPU)
            parts.append(band_part(mask, origin - position, q_len, kv_len))
        if x.sparse is not None:
            parts.append(_layout_mask(x.sparse, q_len, kv_len, dtype))
        if not is_masked:
            return functools.reduce(torch.add, parts)
        return additive_mask(call, x._replace(mask=functools.reduce(torch.logical_and, parts)))

    return causal, mask_of


@functools.cache
@for_later_calls()
def _zeros(keys: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(1, 1, 1, keys, dtype=dtype, device=CPU)
