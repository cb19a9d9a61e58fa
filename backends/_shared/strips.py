"""A call with functions as strips: a run of one sequence's queries, and keys of that sequence.

Everything is worked out on the device. A slot that holds no query or key borrows the indices of one
that does, so a function is never evaluated outside the call.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call
from attn_dispatch.options.seqlens import KVLengths, Packed

TILE = 128  # queries in a strip, and keys in a tile of it
LEAST_SCORES = {"cpu": 2**20, "cuda": 2**23}  # in a slice
MOST_SCORES = {"cpu": 2**20, "cuda": 2**25}


class Sequences(NamedTuple):
    """An int64 for each sequence. One with no query or no key has another's indices."""

    queries: Tensor  # how many; 0 if it has no key
    row: Tensor  # of its first query, in its batch entry
    origin: Tensor  # the index along `kv_len` of its key 0
    number: Tensor  # b
    position: Tensor  # p of its first query
    first: Tensor  # j of its first key
    end: Tensor  # and one past its last

    def at(self, index: Tensor) -> "Sequences":
        return Sequences(*torch.stack(self)[:, index])

    def p(self, place: Tensor) -> Tensor:
        """Of the queries at these places in their sequences, or of the nearest that exist."""
        return self.position + place.minimum(self.queries - 1).clamp_min(0)

    def j(self, wanted: Tensor) -> Tensor:
        return wanted.clamp(self.first, self.end - 1)

    def reach(self, call: Call, top: Tensor, height: int) -> tuple[Tensor, Tensor]:
        """The first key, and one past the last, that the band shows to a strip."""
        left, right = call.band
        low, high = self.first, self.end
        if left is not None:
            low = low.maximum(self.p(top) - left)
        if right is not None:
            high = high.minimum(self.p(top + height - 1) + right + 1)
        return low, high.where(top < self.queries, low)


class Slice(NamedTuple):
    """Strips that are worked on at once."""

    sequence: Tensor  # (strips,)
    top: Tensor  # (strips,): the place of the first query in its sequence
    height: int
    keys: Tensor  # (strips, width): j, where any that does not exist is padding


def sequences_of(call: Call, x: Inputs) -> Sequences:
    seqlens = x.seqlens
    number = torch.arange(call.sequences or call.batch, device=x.query.device)
    row = origin = first = torch.zeros_like(number)
    queries, end = row + call.q_len, row + call.kv_len
    if seqlens is None:
        shift = call.kv_len - call.q_len if call.align == "bottom_right" else 0
        return Sequences(queries, row, origin, number, row + shift, first, end)
    if isinstance(seqlens, Packed):
        origin, end = seqlens.cu_k[:-1].long(), seqlens.cu_k.diff().long()
    else:
        end = seqlens.lengths.long()
    if isinstance(seqlens, KVLengths):
        first = first if seqlens.starts is None else seqlens.starts.long()
    elif seqlens.cu_q is not None:
        row, queries = seqlens.cu_q[:-1].long(), seqlens.cu_q.diff().long()
    position = end - queries if call.align == "bottom_right" else torch.zeros_like(end)
    is_real = (queries > 0) & (first < end)
    indices = torch.stack([number, position, first, end - 1]) * is_real
    lender = indices.index_select(1, is_real.int().argmax(0, keepdim=True))
    number, position, first, last = indices.where(is_real, lender)
    return Sequences(queries * is_real, row, origin, number, position, first, last + 1)


def height_of(call: Call) -> int:
    return min(TILE, call.max_q or call.q_len)


def strips_of(call: Call, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Each strip's `sequence` and `top`. Their number follows from the call, so some are empty."""
    height, count = height_of(call), len(sequences.queries)
    each = math.ceil((call.max_q or call.q_len) / height)
    device = sequences.queries.device
    if not call.packed_queries or each == 1:
        strip = torch.arange(count * each, device=device)
        return strip // each, strip % each * height
    counts = (sequences.queries + height - 1) // height
    ends = counts.cumsum(0)
    strip = torch.arange(count + call.q_len // height, device=device)
    sequence = torch.searchsorted(ends, strip, right=True).clamp_max(count - 1)
    return sequence, (strip - (ends - counts)[sequence]) * height


def slice_scores(call: Call) -> int:
    """How many scores are held at once: a share of what the inputs hold."""
    least, most = (sizes.get(call.device, sizes["cpu"]) for sizes in (LEAST_SCORES, MOST_SCORES))
    return min(max(call.batch * call.heads * call.q_len * call.head_dim // 8, least), most)


def strips_at_once(call: Call, width: int) -> int:
    held = max(call.heads * height_of(call), call.kv_heads * (call.head_dim + call.value_dim))
    return max(1, slice_scores(call) // (held * width))  # for each key: its scores, or its copy


def fitted(call: Call, whole: Slice) -> Iterator[Slice]:
    """A strip with too many keys goes a few rows at a time."""
    rows = max(16, slice_scores(call) // (call.heads * whole.keys.numel()))
    for done in range(0, whole.height, rows):
        yield whole._replace(top=whole.top + done, height=min(rows, whole.height - done))


def band_width(call: Call) -> int:
    """The most keys that a strip sees."""
    left, right = call.band
    longest = call.max_k or call.kv_len
    return longest if left is None or right is None else min(longest, TILE + left + right)


def every_slice(call: Call, sequences: Sequences) -> Iterator[Slice]:
    """All that the band and `seqlens` may show, with nothing read on the host."""
    sequence, top = strips_of(call, sequences)
    height, width = height_of(call), band_width(call)
    low, _ = sequences.at(sequence).reach(call, top, height)
    offsets, step = torch.arange(width, device=top.device), strips_at_once(call, width)
    for part in (slice(start, start + step) for start in range(0, len(top), step)):
        yield from fitted(call, Slice(sequence[part], top[part], height, low[part, None] + offsets))
