"""FlexAttention's `BlockMask` as a `mask_mod`.

Dynamo traces this module, so it keeps to plain Python.
"""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.options.mask_mods import MaskMod
from attn_dispatch.torch_private import surely


def is_block_mask(x: object) -> bool:
    return torch_private.is_instance(x, "torch.nn.attention.flex_attention", "BlockMask")


def as_mask_mod(block_mask: Any, x: Inputs, layout: str, align: str) -> MaskMod:
    """A full block shows everything, and a partial one what its own function does."""
    if x.seqlens is not None:
        raise ValueError("a BlockMask attn_mask cannot take seqlens: pass its mask_mod= instead")
    batch, heads, q_len, kv_len = _sizes(x, layout)
    made_for = block_mask.seq_lengths
    if surely(made_for[0] != q_len) or surely(made_for[1] != kv_len):
        raise ValueError(
            f"attn_mask is a BlockMask for {made_for[0]} queries and {made_for[1]} keys, "
            f"but the call has {q_len} and {kv_len}"
        )
    height, width = block_mask.BLOCK_SIZE
    columns = (kv_len + width - 1) // width
    partial = _grid(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
    full = None
    if block_mask.full_kv_num_blocks is not None:
        full = _grid(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)
    by_entry, by_head = partial.shape[0] != 1, partial.shape[1] != 1
    if (by_entry and partial.shape[0] != batch) or (by_head and partial.shape[1] != heads):
        raise ValueError(
            f"attn_mask is a BlockMask for a batch of {partial.shape[0]} and {partial.shape[1]} "
            f"heads, but the call has {batch} and {heads}"
        )

    def mask_mod(b: Tensor, h: Tensor, p: Tensor, j: Tensor) -> Tensor:
        row = p - (kv_len - q_len) if align == "bottom_right" else p
        block = (b if by_entry else 0, h if by_head else 0, row // height, j // width)
        shown: Tensor = partial[block] & block_mask.mask_mod(b, h, row, j)
        return shown if full is None else shown | full[block]

    return mask_mod


def _sizes(x: Inputs, layout: str) -> tuple[int, int, int, int]:
    if x.query.ndim != 4 or x.key.ndim != 4:
        ranks = f"{x.query.ndim}-D and {x.key.ndim}-D"
        raise ValueError(f"a BlockMask attn_mask needs a 4-D query and key, got {ranks}")
    heads, length = (2, 1) if layout == "bshd" else (1, 2)
    query, key = x.query.shape, x.key.shape
    return max(query[0], key[0]), max(query[heads], key[heads]), query[length], key[length]


def _grid(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Bool (batch|1, heads|1, rows, columns): the first `counts` of each row's `indices`."""
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    blank = torch.zeros((*counts.shape, columns + 1), dtype=torch.bool, device=indices.device)
    grid = blank.scatter(-1, indices.long().clamp_max(columns).where(listed, columns), True)
    return grid[(None,) * (4 - grid.ndim)][..., :columns]
