"""Which keys the queries of a `TopK` call see, worked out on the device, a slice at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract import geometry
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged


class Picked(NamedTuple):
    """Some queries. `keys` and `seen` are (queries, 1|kv_heads, keys); the rest (queries, 1, 1)."""

    entry: Tensor  # of the batch
    row: Tensor
    sequence: Tensor
    position: Tensor
    keys: Tensor  # as a mask's columns count them; 0 where not `seen`
    seen: Tensor  # not padding, not a repeat, and left by `seqlens` and the band

    @property
    def place(self) -> tuple[Tensor, slice, Tensor]:
        """Indexes a (batch, heads, q_len, ...) tensor, and gives (queries, heads, ...)."""
        return self.entry.flatten(), slice(None), self.row.flatten()


class Picks:
    """A call's queries, numbered through the batch."""

    def __init__(self, call: Call, x: Inputs) -> None:
        self._call, self._picks = call, x.extras["picks"][..., 0].expand(call.batch, -1, -1, -1)
        sequence, origin, rows = _places(call, x)
        per_row = (sequence, origin, *(bound[:, 0, :, 0] for bound in rows))
        self._per_row = [t.expand(call.batch, call.q_len).reshape(-1, 1, 1) for t in per_row]

    def slices(self, most_keys: int) -> list[slice]:
        """Runs of queries, each with at most so many picked keys for a head, or of one query."""
        call = self._call
        count, step = call.batch * call.q_len, max(most_keys // max(call.picked_keys, 1), 1)
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def of(self, queries: slice) -> Picked:
        call, device = self._call, self._picks.device
        block = min(call.pick_block, call.kv_len)
        numbers = torch.arange(queries.start, queries.stop, device=device)
        entry, row = numbers // call.q_len, numbers % call.q_len
        sequence, origin, position, first, end = (t[queries] for t in self._per_row)
        # Clamped, so that no product overflows. Sorted, so that repeats are neighbours.
        picks = self._picks[entry, :, row].long().clamp(-1, call.kv_len // block + 1).sort().values
        is_new = picks.diff(prepend=torch.full_like(picks[..., :1], -1)) > 0
        keys = origin[..., None] + picks[..., None] * block + torch.arange(block, device=device)
        seen = is_new[..., None] & (keys >= first[..., None]) & (keys < end[..., None])
        keys, seen = keys.flatten(2), (seen & (keys < call.kv_len)).flatten(2)
        entry, row = entry[:, None, None], row[:, None, None]
        return Picked(entry, row, sequence, position, keys.where(seen, 0), seen)


def is_latent(x: Inputs) -> bool:
    """Whether the value is `key[..., :value_dim]`, so that one gather serves both."""
    key, value = ((t.data_ptr(), t.stride(), t.dtype) for t in (x.key, x.value))
    return key == value and x.value.shape[3] <= x.key.shape[3]


def _places(call: Call, x: Inputs) -> tuple[Tensor, Tensor, geometry.Rows]:
    """Each query's sequence, the key that its picks count from, and the keys that it may see."""
    seqlens, device = x.seqlens, x.query.device
    zero = torch.zeros((), dtype=torch.int64, device=device)
    if seqlens is None or isinstance(seqlens, KVLengths) or seqlens.cu_q is None:
        x = x._replace(seqlens=KVLengths(seqlens.lengths)) if isinstance(seqlens, Paged) else x
        return torch.arange(call.batch, device=device)[:, None], zero, geometry.rows_of(call, x)
    rows = torch.arange(call.q_len, device=device)[None]
    sequence, belongs = geometry.sequence_of(rows, seqlens.cu_q)
    if isinstance(seqlens, Packed):
        return sequence, seqlens.cu_k[sequence], geometry.rows_of(call, x)
    end = seqlens.lengths[sequence].where(belongs, 0)
    position = rows - seqlens.cu_q[sequence]
    if call.align == "bottom_right":
        position = rows - seqlens.cu_q[sequence + 1] + end
    return sequence, zero, geometry.within_band(call, position, zero, end)
