"""What `FlopCounterMode` counts for the operators: the products of the pairs that are live.

Causality, the window, `seqlens`, and picks or else a block layout say which those are. A dense mask
is not read.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.compiled.signature import Signature
from attn_dispatch.contract import flat, roofline
from attn_dispatch.contract.call import Feature
from attn_dispatch.contract.picks import Picks
from attn_dispatch.frontend.describe import describe
from attn_dispatch.options import grids
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged


class _Sequence(NamedTuple):
    entry: int  # of the batch
    queries: range
    keys: range
    origin: int = 0  # the key that its first query sits at, when aligned to the top left


def forward(*arguments: Any, out_val: object = None) -> int:
    s = Signature(*arguments)
    if s.linear:
        return _linear(s)
    return 2 * _pairs(s) * int(s.query.shape[3] + s.value.shape[3])


def in_place(state: Tensor, *arguments: Any, out_val: object = None) -> int:
    return forward(*arguments)


def backward(_: object, __: object, ticket: Tensor, *arguments: Any, out_val: object = None) -> int:
    """As torch counts a fused kernel: the scores again, and two products for each forward one."""
    s = Signature(*arguments)
    if s.linear:
        return 2 * _linear(s)
    return 2 * _pairs(s) * int(3 * s.query.shape[3] + 2 * s.value.shape[3])


def _linear(s: Signature) -> int:
    return int(roofline.operations(describe(s.inputs(), s.options(), (), s.query.device.type)))


def _pairs(s: Signature) -> int:
    return _picked_pairs(s) if "picks" in s.tensors() else _unpicked_pairs(s)


def _picked_pairs(s: Signature) -> int:
    """Picks that cannot be read are taken as all live, as far as there are keys."""
    x = s.inputs()
    call = describe(x, s.options(), (), s.query.device.type)
    if Feature.EMPTY in call.features:
        return 0
    if not all(t is None or grids.is_readable(t) for t in flat.tensors(x)):
        return min(_unpicked_pairs(s), int(call.batch * call.heads * call.q_len * call.picked_keys))
    with torch_private.unobserved():
        picks = Picks(call, x)
        seen = (picks.of(queries).seen for queries in picks.slices(2**20))
        return sum(int(part.sum()) * (call.heads // part.shape[1]) for part in seen)


def _unpicked_pairs(s: Signature) -> int:
    given = [x for x in flat.seqlens_tensors(s.inputs().seqlens) if x is not None]
    layout = s.tensors().get("layout")
    has_lengths = all(map(grids.is_readable, given))
    has_layout = layout is not None and grids.is_readable(layout)
    with torch_private.unobserved():
        sequences = list(_sequences(s, has_lengths))
        if layout is not None and has_layout:
            return _pairs_in_blocks(s, sequences, grids.from_data(layout.cpu()))
    spans = ((x, x.queries.start, x.queries.stop, x.keys.start, x.keys.stop) for x in sequences)
    return int(s.query.shape[1]) * sum(_pairs_within(s, *span) for span in spans)


def _sequences(s: Signature, has_lengths: bool) -> Iterator[_Sequence]:
    """Lengths that cannot be read are taken as full, and packed sequences as equal."""
    seqlens = s.inputs().seqlens
    batch, q_len, kv_len = int(s.query.shape[0]), int(s.query.shape[2]), int(s.key.shape[2])

    def spans(offsets: Tensor, total: int) -> list[range]:
        count = len(offsets) - 1
        even = [total * i // max(count, 1) for i in range(count + 1)]
        edges = offsets.tolist() if has_lengths else even
        return list(map(range, edges, edges[1:]))

    if isinstance(seqlens, Packed):
        pairs = zip(spans(seqlens.cu_q, q_len), spans(seqlens.cu_k, kv_len), strict=True)
        yield from (_Sequence(0, queries, keys, keys.start) for queries, keys in pairs)
        return
    rows = [(entry, range(q_len)) for entry in range(batch)]
    if isinstance(seqlens, Paged):
        kv_len *= int(seqlens.block_table.shape[1])
        rows = rows if seqlens.cu_q is None else [(0, x) for x in spans(seqlens.cu_q, q_len)]
    starts, ends = [0] * len(rows), [kv_len] * len(rows)
    if seqlens is not None and has_lengths:
        ends = seqlens.lengths.tolist()
        if isinstance(seqlens, KVLengths) and seqlens.starts is not None:
            starts = seqlens.starts.tolist()
    for (entry, queries), start, end in zip(rows, starts, ends, strict=True):
        yield _Sequence(entry, queries, range(start, end))


def _pairs_in_blocks(s: Signature, sequences: list[_Sequence], grid: grids.Grid) -> int:
    places = (x.numpy() for x in grids.coordinates(grid.cells(), grid.sizes))
    entry, _, row, column = places
    total = 0
    for sequence in sequences:
        own = entry == (sequence.entry if grid.sizes[0] > 1 else 0)
        edges = [
            np.clip((index[own] + side) * s.block, span.start, span.stop)
            for index, span in ((row, sequence.queries), (column, sequence.keys))
            for side in (0, 1)
        ]
        total += _pairs_within(s, sequence, *edges)
    return total * (int(s.query.shape[1]) if grid.sizes[1] == 1 else 1)


def _pairs_within(
    s: Signature, sequence: _Sequence, top: Any, bottom: Any, first: Any, end: Any
) -> int:
    """Those of the band that lie in a rectangle of a sequence, or in arrays of rectangles."""
    queries, keys = sequence.queries, sequence.keys
    is_top_left = s.align == "top_left"
    shift = sequence.origin - queries.start if is_top_left else keys.stop - queries.stop
    height, width = bottom - top, np.maximum(end - first, 0)

    def seen_by_rows(count: Any) -> Any:
        """The sum for rows that see 1, 2, ... `count` keys, but no more than there are."""
        growing = np.clip(count, 0, width)
        return growing * (growing + 1) // 2 + width * np.maximum(count - width, 0)

    def up_to(reach: int) -> Any:
        """The pairs whose key is at most `reach` after the query's position."""
        before = top + shift + reach - first
        return seen_by_rows(before + height) - seen_by_rows(before)

    far = queries.stop + keys.stop + abs(shift)  # a wider window hides no less, and may overflow
    right = 0 if s.is_causal else far if s.right is None else min(int(s.right), far)
    left = far if s.left is None else min(int(s.left), far)
    return int(np.sum(up_to(right) - up_to(-left - 1)))
