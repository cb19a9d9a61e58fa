"""Packed sequences as a batch of tiles, each holding one sequence's rows and zeros.

A weight of 0 does not stop a NaN, so no mask can keep packed sequences apart. Every size here
follows from the `Call`, and the offsets stay on the device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract import geometry
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.call import Call
from attn_dispatch.options.seqlens import Packed

from .listed import refuse_unlisted

WINDOW_HEIGHT = 256


class Size(NamedTuple):
    """At most `tiles` tiles, of `height` queries by `width` keys."""

    tiles: int
    height: int
    width: int


def size_of(call: Call, least: int = 1) -> Size:
    """Sequences of like length get a tile each. Otherwise the long ones get several."""
    mean = math.ceil(call.q_len / max(call.sequences, 1))
    height, width = call.max_q if call.max_q <= 2 * mean else mean, call.max_k
    left, right = call.band
    if left is not None and right is not None:
        height = min(height, max(left + right, WINDOW_HEIGHT))
        width = min(width, max(height, least) + left + right)
    height, width = max(height, least), max(width, least)
    return Size(
        call.sequences + (call.q_len // height if height < call.max_q else 0), height, width
    )


def tiled_call(call: Call, size: Size) -> Call:
    """The call on a batch of tiles, less the restrictions that `Tiles.take` gives as rows."""
    mask, bias = (
        shape and (size.tiles, shape[1], size.height, size.width)
        for shape in (call.mask_shape, call.bias_shape)
    )
    return geometry.unrestricted(call).but(
        batch=size.tiles,
        q_len=size.height,
        kv_len=size.width,
        mask_shape=mask,
        bias_shape=bias,
        aligned=False,
    )


class Tiles:
    """Where one call's rows go."""

    def __init__(self, call: Call, x: Inputs, size: Size) -> None:
        assert isinstance(x.seqlens, Packed)
        refuse_unlisted(call, "tiles", "batch", "sequences", "q_len", "kv_len")
        self._call, self._x, self._size = call, x, size
        self._cu_q = cu_q = x.seqlens.cu_q
        counts = (cu_q.diff() + size.height - 1) // size.height
        ends = counts.cumsum(0)
        self._first_tile = ends - counts
        self._sequence = torch.searchsorted(ends, self._range(size.tiles), right=True)
        self._sequence = self._sequence.clamp_max(call.sequences - 1)
        self._bounds = [bound[0, 0, :, 0] for bound in geometry.rows_of(call, x)]

    def _range(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self._cu_q.device)

    def take(self, start: int, stop: int) -> tuple[Inputs, geometry.Rows]:
        """These tiles' tensors, and what each of their queries sees."""
        call, x, (_, height, width) = self._call, self._x, self._size
        sequence = self._sequence[start:stop, None]
        place = start + self._range(stop - start)[:, None] - self._first_tile[sequence]
        rows = self._cu_q[sequence] + place * height + self._range(height)
        own_rows = rows < self._cu_q[sequence + 1]
        rows = rows % call.q_len
        position, first, end = (bound[rows] for bound in self._bounds)
        origin, end = first[:, :1], end.where(own_rows, 0)
        keys = origin + self._range(width)
        own_keys = keys < end.amax(1, keepdim=True)
        keys = keys % call.kv_len
        mask = None if x.mask is None else _scores(x.mask, rows, keys)
        if x.sparse is not None:
            block = x.sparse.block
            live = _scores(x.sparse.grid(rows.device), rows // block, keys // block)
            mask = live if mask is None else mask & live
        bias = None
        if x.bias is not None:
            own = own_rows[:, None, :, None] & own_keys[:, None, None]
            bias = _scores(x.bias, rows, keys).where(own, 0)
        query = _rows(x.query, rows, own_rows)
        key, value = (self._keys(part, keys, own_keys) for part in (x.key, x.value))
        bounds = ((bound - origin)[:, None, :, None] for bound in (position, first, end))
        taken = x.with_qkv(query, key, value)._replace(
            mask=mask, bias=bias, sparse=None, seqlens=None
        )
        return taken, geometry.Rows(*bounds)

    def _keys(self, x: Tensor, keys: Tensor, own: Tensor) -> Tensor:
        if not self._call.training or self._size.tiles == self._call.sequences:
            return _rows(x, keys, own)
        # Tiles share keys, whose gradients are summed in float32.
        return _rows(x.to(torch.promote_types(x.dtype, torch.float32)), keys, own).to(x.dtype)

    def packed(self, outputs: Outputs) -> Outputs:
        """Every tile's results, back in their rows."""
        rows = self._range(self._call.q_len)
        sequence, belongs = geometry.sequence_of(rows, self._cu_q)
        place = (rows - self._cu_q[sequence]).where(belongs, 0)
        tile = (self._first_tile[sequence] + place // self._size.height) % self._size.tiles
        return in_packed_rows(
            self._call, self._x, outputs, tile, place % self._size.height, belongs
        )


def in_packed_rows(
    call: Call, x: Inputs, outputs: Outputs, entry: Tensor, slot: Tensor, belongs: Tensor
) -> Outputs:
    """Each packed row's results, from its `slot` in an `entry` of a padded batch."""
    output = outputs.output[entry, :, slot].where(belongs[:, None, None], 0).transpose(0, 1)
    if outputs.lse is None or not call.return_lse:
        return Outputs(output[None])
    lse = outputs.lse[entry, :, slot]
    no_keys = lse.new_full((), -math.inf) if x.sinks is None else x.sinks.to(lse.dtype)
    return Outputs(output[None], lse.where(belongs[:, None], no_keys).T[None])


def _rows(x: Tensor, index: Tensor, own: Tensor) -> Tensor:
    return x[0].transpose(0, 1)[index].where(own[..., None, None], 0).transpose(1, 2)


def _scores(x: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """A mask's entries, (tiles, heads|1, height, width). The remainder serves a size of 1."""
    return x[0][:, rows[:, :, None] % x.shape[2], keys[:, None] % x.shape[3]].transpose(0, 1)
