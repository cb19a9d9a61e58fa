"""A call as dense pieces that hold its live work alone, and never two sequences' rows.

Lengths are read on the host, so a call with `seqlens` is cut on the CPU only.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract import geometry, roofline
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import machine_of
from attn_dispatch.contract.strides import rows_like
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged

from .listed import refuse_unlisted
from .plain import nothing_to_attend

MERGED_ROWS = 2048  # packed sequences of one length run side by side, up to this many rows
PIECE_LAUNCHES = 40  # the host time of a piece, counted in operators
ALL = slice(None)

Place = tuple[slice, ...] | Tensor  # in a tensor: slices, or the numbers of pages


class Piece(NamedTuple):
    """Queries, and the keys that they see, of `batch` like sequences that lie side by side."""

    sequence: int
    batch: int
    row: int
    q_len: int
    key: int
    kv_len: int
    position: int  # of its first query, counted from its first key

    def hides_keys(self, call: Call) -> bool:
        left, right = call.band
        return (left is not None and self.position + self.q_len - 1 > left) or (
            right is not None and self.position + right < self.kv_len - 1
        )


Attend = Callable[[Piece, Inputs], Outputs]


def can_cut(call: Call) -> bool:
    return call.device == "cpu" or not call.seqlens


def height_of(call: Call) -> int:
    """Queries to a piece under a band. A taller one runs faster, and visits more hidden keys."""
    left, right = call.band
    reach = call.max_k or call.kv_len
    if left is not None and right is not None:
        reach = min(reach, left + right + 1)
    if reach >= 4096 or call.device != "cpu":
        return 768
    # At this height, a piece's hidden keys cost as much as starting it.
    balanced = math.sqrt(_start_in_pairs(call) / max(call.batch * call.heads, 1))
    return min(max(64 * round(balanced / 64), 192 if reach >= 256 else 64), 768)


def _start_in_pairs(call: Call) -> float:
    """The query-key pairs that a CPU's threads get through while Python starts a piece."""
    cpu = machine_of(torch.device("cpu"))
    return (
        PIECE_LAUNCHES * cpu.launch * cpu.float_flops / (2 * (call.head_dim + call.value_dim + 64))
    )


def saves_time(call: Call) -> bool:
    """Whether a CPU's fused kernel is quicker on the pieces than on the whole under a mask."""
    cpu = machine_of(torch.device("cpu"))
    # With few queries, time goes to reading keys, and each query head reads its own.
    key_bytes = call.batch * call.heads * (call.head_dim + call.value_dim) * call.dtype.itemsize
    if _unseen_keys(call) * key_bytes / cpu.bandwidth > PIECE_LAUNCHES * cpu.launch:
        return True
    start = _start_in_pairs(call)
    # Cutting costs as much as one more piece, and pasting a row as much as 64 keys.
    budget = roofline.all_pairs(call) - start - 64 * call.batch * call.heads * call.q_len
    if budget < start:
        return False
    pairs, count = work(call)
    return 1.15 * pairs + math.ceil(count) * start < budget  # short pieces run a little slower


def _unseen_keys(call: Call) -> int:
    """How many keys lie outside every query's band, in a call without `seqlens`."""
    left, right = call.band
    position = call.kv_len - call.q_len if call.align == "bottom_right" else 0
    behind = 0 if left is None else position - left
    ahead = 0 if right is None else call.kv_len - position - call.q_len - right
    return max(behind, 0) + max(ahead, 0)


def work(call: Call) -> tuple[float, float]:
    """About how many query-key pairs the pieces hold, and how many pieces there are."""
    pairs, sequences = roofline.live_pairs(call.but(density=1.0)), max(call.sequences, 1)
    queries = call.q_len / sequences if call.packed_queries else call.q_len
    if _merges(call) and queries == call.max_q <= height_of(call) and call.packed_queries:
        sequences = math.ceil(call.q_len / MERGED_ROWS)
    if call.band == (None, None):
        return pairs, sequences
    height = min(height_of(call), queries)
    edges = sum(side is not None for side in call.band)
    hidden = call.batch * call.heads * call.q_len * height * edges / 2
    whole = roofline.live_pairs(call.but(density=1.0, is_causal=False, window=None))
    return min(pairs + hidden, whole), sequences * queries / height


def cut(call: Call, x: Inputs, whole_if_causal: bool = False) -> list[Piece]:
    """`whole_if_causal` is for a kernel that skips the hidden half of a square by itself."""
    left, right = call.band
    if left is None and right is None:
        return [piece for piece in _merged(call, _sequences(call, x)) if piece.kv_len > 0]
    pieces, height = [], height_of(call)
    for whole in _merged(call, _sequences(call, x)):
        sequence, batch, row, q_len, key, kv_len, position = whole
        # Queries that see no key are left out.
        start = 0 if right is None else max(-position - right, 0)
        stop = q_len if left is None else min(kv_len + left - position, q_len)
        is_causal = right == 0 and position <= 0 and (left is None or left >= position + stop - 1)
        step = q_len if whole_if_causal and is_causal else height
        for done in range(start, stop if kv_len > 0 else 0, step):
            rows, at = min(step, stop - done), position + done
            first = 0 if left is None else max(at - left, 0)
            end = kv_len if right is None else min(at + rows + right, kv_len)
            top, first, keys, at = row + done, key + first, end - first, at - first
            if batch == 1 or not call.packed_queries or (rows, keys) == (q_len, kv_len):
                pieces.append(Piece(sequence, batch, top, rows, first, keys, at))
            else:  # parts of packed sequences do not lie side by side
                pieces += (
                    Piece(sequence + i, 1, top + i * q_len, rows, first + i * kv_len, keys, at)
                    for i in range(batch)
                )
    return pieces


def _sequences(call: Call, x: Inputs) -> Iterator[Piece]:
    seqlens, from_the_end = x.seqlens, call.align == "bottom_right"
    if seqlens is None:
        position = call.kv_len - call.q_len if from_the_end else 0
        yield Piece(0, call.batch, 0, call.q_len, 0, call.kv_len, position)
        return
    cu_q = None if isinstance(seqlens, KVLengths) else seqlens.cu_q
    rows = [(0, call.q_len)] * call.sequences if cu_q is None else itertools.pairwise(cu_q.tolist())
    if isinstance(seqlens, Packed):
        keys = list(itertools.pairwise(seqlens.cu_k.tolist()))
    else:
        starts = seqlens.starts if isinstance(seqlens, KVLengths) else None
        firsts = [0] * call.sequences if starts is None else starts.tolist()
        keys = list(zip(firsts, seqlens.lengths.tolist(), strict=True))
    for sequence, ((row, row_end), (key, end)) in enumerate(zip(rows, keys, strict=True)):
        if q_len := row_end - row:
            position = end - key - q_len if from_the_end else 0 if call.packed_queries else -key
            yield Piece(sequence, 1, row, q_len, key, end - key, position)


def _merges(call: Call) -> bool:
    """Whether like sequences are a view with a batch dimension. Pages and masks' blocks are not."""
    masked = call.mask_shape or call.bias_shape or call.block
    return not (call.page_size or (call.seqlens == "packed" and masked))


def _merged(call: Call, sequences: Iterator[Piece]) -> list[Piece]:
    if not _merges(call):
        return list(sequences)
    merged: list[Piece] = []
    for piece in sequences:
        if merged and piece.q_len == merged[-1].q_len:
            sequence, batch, row, q_len, key, kv_len, position = merged[-1]
            shift = batch if call.packed_queries else 0
            following = (row + shift * q_len, q_len, key + shift * kv_len, kv_len, position)
            if piece == (sequence + batch, 1, *following) and shift * q_len < MERGED_ROWS:
                merged[-1] = Piece(sequence, batch + 1, row, q_len, key, kv_len, position)
                continue
        merged.append(piece)
    return merged


def run(call: Call, x: Inputs, pieces: Sequence[Piece], attend: Attend) -> Outputs:
    """`attend` gets each piece's own tensors, with a block layout as part of the mask."""
    refuse_unlisted(call, "pieces", "batch", "sequences", "q_len", "kv_len")
    if not pieces:
        return nothing_to_attend(call, x)
    rows = [_place(call, piece, piece.row, piece.q_len) for piece in pieces]
    taken = zip(pieces, _inputs(call, x, pieces, rows), strict=True)
    results = (_laid_end_to_end(call, piece, attend(piece, own)) for piece, own in taken)
    output = rows_like(x.query, call.value_dim)
    if sum(piece.batch * piece.q_len for piece in pieces) < call.batch * call.q_len:
        output.zero_()
    lse = None
    if call.return_lse:
        wide = torch.promote_types(call.dtype, torch.float32)
        lse = x.query.new_full(x.query.shape[:3], -math.inf, dtype=wide)
    if call.training and torch.is_grad_enabled():
        outputs, lses = zip(*results, strict=True)
        output = _Paste.apply(output, rows, *outputs)
        lse = None if lse is None else _Paste.apply(lse, rows, *lses)
    else:
        for place, (part, part_lse) in zip(rows, results, strict=True):
            output[place] = part
            if lse is not None:
                lse[place] = part_lse
    if lse is not None and x.sinks is not None:
        lse = lse.where(lse != -math.inf, x.sinks.to(lse.dtype)[:, None])
    return Outputs(output, lse)


def _place(call: Call, piece: Piece, start: int, length: int) -> tuple[slice, ...]:
    if call.packed_queries:
        return ALL, ALL, slice(start, start + piece.batch * length)
    return slice(piece.sequence, piece.sequence + piece.batch), ALL, slice(start, start + length)


def _laid_end_to_end(call: Call, piece: Piece, outputs: Outputs) -> tuple[Tensor, Any]:
    output, lse = outputs.output, outputs.lse if call.return_lse else None
    if not call.packed_queries or piece.batch == 1:
        return output, lse
    lse = None if lse is None else lse.transpose(0, 1).flatten(1)[None]
    return output.transpose(0, 1).flatten(1, 2)[None], lse


def _inputs(
    call: Call, x: Inputs, pieces: Sequence[Piece], rows: Sequence[tuple[slice, ...]]
) -> Iterator[Inputs]:
    keys = [_key_place(call, x, piece) for piece in pieces]
    masks, biases = (_score_parts(part, pieces, rows) for part in (x.mask, x.bias))
    tensors = zip(_parts(x.query, rows), _parts(x.key, keys), _parts(x.value, keys), strict=True)
    for piece, place, qkv in zip(pieces, rows, tensors, strict=True):
        query, key, value = qkv
        if call.page_size:
            start = piece.key % call.page_size
            own = slice(start, start + piece.kv_len)
            key, value = (t.transpose(0, 1).flatten(1, 2)[None, :, own] for t in (key, value))
        elif call.packed_queries and piece.batch > 1:
            query, key, value = (t[0].unflatten(1, (piece.batch, -1)).transpose(0, 1) for t in qkv)
        mask, slopes = next(masks), x.alibi_slopes
        if x.sparse is not None:
            queries = torch.arange(piece.row, piece.row + piece.q_len, device=query.device)
            columns = torch.arange(piece.key, piece.key + piece.kv_len, device=query.device)
            live = _entries(geometry.layout_sees(x.sparse, queries, columns), place[0])
            mask = live if mask is None else mask & live
        slopes = None if slopes is None else _entries(slopes, place[0])
        yield Inputs(
            query, key, value, mask, next(biases), None, None, slopes, x.sinks, None, x.extras
        )


def _entries(x: Tensor, entries: slice) -> Tensor:
    return x if len(x) == 1 else x[entries]


def _key_place(call: Call, x: Inputs, piece: Piece) -> Place:
    if not isinstance(x.seqlens, Paged):
        return _place(call, piece, piece.key, piece.kv_len)
    last = (piece.key + piece.kv_len - 1) // call.page_size
    return x.seqlens.block_table[piece.sequence, piece.key // call.page_size : last + 1]


def _score_parts(
    x: Tensor | None, pieces: Sequence[Piece], rows: Sequence[tuple[slice, ...]]
) -> Iterator[Tensor | None]:
    if x is None:
        return itertools.repeat(None)
    wanted = ((*row, slice(p.key, p.key + p.kv_len)) for p, row in zip(pieces, rows, strict=True))
    sizes = x.shape
    return _parts(
        x, [tuple(s if n > 1 else ALL for s, n in zip(w, sizes, strict=True)) for w in wanted]
    )


def _parts(x: Tensor, places: Sequence[Place]) -> Iterator[Tensor]:
    if x.requires_grad and torch.is_grad_enabled():
        parts: tuple[Tensor, ...] = _Cut.apply(x, places)
        return iter(parts)
    return (_part(x, place) for place in places)


def _part(x: Tensor, place: Place) -> Tensor:
    return x[place] if isinstance(place, tuple) else x.index_select(0, place)


class _Cut(torch.autograd.Function):
    """Many parts of a tensor. Plain slices would each build a gradient of its whole size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Sequence[Place]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.places = x.shape, places
        return tuple(_part(x, place) for place in places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        dtype = grads[0].dtype
        total = grads[0].new_zeros(ctx.shape, dtype=torch.promote_types(dtype, torch.float32))
        for place, grad in zip(ctx.places, grads, strict=True):
            if isinstance(place, tuple):
                _narrowed(total, place).add_(grad)
            else:
                total.index_add_(0, place, grad.to(total.dtype))
        return total.to(dtype), None


class _Paste(torch.autograd.Function):
    """Writes parts into a blank tensor. Plain assignments would each copy its whole gradient."""

    @staticmethod
    def forward(ctx: Any, blank: Tensor, places: Sequence[Place], *parts: Tensor) -> Tensor:
        ctx.places = places
        ctx.mark_dirty(blank)
        for place, part in zip(places, parts, strict=True):
            blank[place] = part
        return blank

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(_narrowed(grad, place) for place in ctx.places)


def _narrowed(x: Tensor, place: tuple[slice, ...]) -> Tensor:
    """`x[place]`, which batched gradients refuse when it is all of `x`."""
    for dim, part in enumerate(place):
        if part.start is not None:
            x = x.narrow(dim, part.start, part.stop - part.start)
    return x
