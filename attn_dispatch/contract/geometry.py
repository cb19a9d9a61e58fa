"""Where each query sits and which keys it can see, worked out on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.seqlens import KVLengths, Packed


class Rows(NamedTuple):
    """For each query, shaped (batch|1, 1, q_len, 1), in the key tensor's own indices."""

    position: Tensor
    first: Tensor  # the first key it sees
    end: Tensor  # one past the last

    def sees(self, keys: Tensor) -> Tensor:
        return (keys >= self.first) & (keys < self.end)


def sequence_of(rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """For each packed row: its sequence, and whether it belongs to one at all."""
    index = torch.searchsorted(offsets[1:], rows.to(offsets.dtype), right=True)
    return index.clamp_max(offsets.numel() - 2), (rows >= offsets[0]) & (rows < offsets[-1])


def rows_of(call: Call, inputs: Inputs) -> Rows:
    """Apply `seqlens`, alignment, causality and the window. Pages must be gathered first."""
    seqlens = inputs.seqlens
    position = torch.arange(call.q_len, device=inputs.query.device)[None]
    first, end = torch.zeros_like(position), torch.full_like(position, call.kv_len)
    from_the_end = call.align == "bottom_right"
    if isinstance(seqlens, Packed):
        index, belongs = sequence_of(position, seqlens.cu_q)
        first, end = seqlens.cu_k[index], seqlens.cu_k[index + 1]
        anchor = index + from_the_end
        position = position - seqlens.cu_q[anchor] + seqlens.cu_k[anchor]
        end = end.where(belongs, 0)
    else:
        if isinstance(seqlens, KVLengths):
            end = seqlens.lengths.clamp(0, call.kv_len)[:, None]
            first = first if seqlens.starts is None else seqlens.starts[:, None]
        if from_the_end:
            position = position + end - call.q_len
    return within_band(call, position, first, end)


def within_band(call: Call, position: Tensor, first: Tensor, end: Tensor) -> Rows:
    """Narrow each query's keys to its band. The three broadcast to (batch|1, q_len)."""
    left, right = call.band
    if left is not None:
        first = torch.maximum(first, position - left)
    if right is not None:
        end = torch.minimum(end, position + right + 1)
    return Rows(*(x[:, None, :, None] for x in torch.broadcast_tensors(position, first, end)))


def unrestricted(call: Call) -> Call:
    """The call without `seqlens`, the band and a layout, once something else stands for them."""
    return call.but(
        is_causal=False,
        window=None,
        align="top_left",
        block=None,
        seqlens=None,
        packed_queries=False,
        page_size=0,
    )


def existing_keys(call: Call, inputs: Inputs) -> Tensor | None:
    """Bool (batch, 1, kv_len, 1): the keys that `seqlens` says exist. The rest may be garbage."""
    seqlens = inputs.seqlens
    if seqlens is None:
        return None
    keys = torch.arange(call.kv_len, device=inputs.key.device)[None]
    if isinstance(seqlens, Packed):
        exists = (keys >= seqlens.cu_k[0]) & (keys < seqlens.cu_k[-1])
    else:
        exists = keys < seqlens.lengths[:, None]
        if isinstance(seqlens, KVLengths) and seqlens.starts is not None:
            exists = exists & (keys >= seqlens.starts[:, None])
    return exists[:, None, :, None]


def layout_sees(sparse: BlockSparse, queries: Tensor, keys: Tensor) -> Tensor:
    """The 4-D dense mask of a block layout, at these query and key indices."""
    return sparse.grid(keys.device)[:, :, queries // sparse.block][..., keys // sparse.block]


def facing_rows(total: int, own: Tensor, other: Tensor) -> Tensor:
    """Which packed rows belong to a sequence whose other side is not empty."""
    rows = torch.arange(total, device=own.device, dtype=own.dtype)
    if own is other:
        return (rows >= own[0]) & (rows < own[-1])
    index, belongs = sequence_of(rows, own)
    return belongs & (other.diff() > 0)[index]
