"""Softmax attention with `mask_mod` and `score_mod`, on one slice of strips at a time."""

import functools
import math

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.call import SCALES, Call
from attn_dispatch.contract.program import parse
from attn_dispatch.options.seqlens import Paged

from . import plain, programs
from .finite import finite_keys
from .strips import Sequences, Slice, every_slice, sequences_of

_WORD = 2**32 - 1


class Places:
    """Where a slice's queries and keys lie. Its scores are (strips, heads, rows, keys)."""

    def __init__(self, call: Call, x: Inputs, sequences: Sequences, part: Slice) -> None:
        self.call, device = call, part.top.device
        self._wide = torch.promote_types(call.dtype, torch.float32)
        own, top = sequences.at(part.sequence[:, None]), part.top[:, None]
        place = top + torch.arange(part.height, device=device)
        low, high = own.reach(call, top, part.height)
        self.has_row, self.has_key = place < own.queries, (part.keys >= low) & (part.keys < high)
        p, j = own.p(place), own.j(part.keys)
        self.indices = {
            "b": own.number[:, None, None],
            "h": torch.arange(call.heads, device=device).view(1, -1, 1, 1),
            "p": p[:, None, :, None],
            "j": j[:, None, None],
        }
        self.entry = own.number * (not call.packed_queries)
        self.rows = (own.row + place).clamp_max(call.q_len - 1)
        self.columns = (own.origin + j).clamp_max(call.kv_len - 1)
        self.stored = self.entry, self.columns  # a key's place in its tensor
        if isinstance(x.seqlens, Paged):
            pages = x.seqlens.block_table[own.number, self.columns // call.page_size].long()
            self.stored = pages.clamp(0, x.key.shape[0] - 1), self.columns % call.page_size

    def flat_rows(self) -> Tensor:
        """Among all entries' queries. An empty slot gets the row after the last."""
        rows = self.entry * self.call.q_len + self.rows
        return rows.where(self.has_row, self.call.batch * self.call.q_len).flatten()

    def flat_keys(self, key: Tensor) -> Tensor:
        """Likewise among the keys."""
        keys = self.stored[0] * key.shape[2] + self.stored[1]
        return keys.where(self.has_key, key.shape[0] * key.shape[2]).flatten()

    def in_scores(self, shape: torch.Size, block: int = 1) -> tuple[Tensor, ...]:
        """The index into a tensor shaped as a mask. The remainder serves a size of 1."""
        rows, columns = self.rows[:, None, :, None] // block, self.columns[:, None, None] // block
        index = self.entry[:, None, None], self.indices["h"][:, : shape[1]], rows, columns
        return tuple(each % size for each, size in zip(index, shape, strict=True))

    def queries_of(self, x: Tensor) -> Tensor:
        return self._taken(x, self.entry, self.rows, self.has_row)

    def taken(self, x: Inputs) -> Inputs:
        """Widened copies of the slice's queries, keys, values and bias."""
        cache = []
        for name, data in zip(SCALES, (x.key, x.value), strict=True):
            rows = self._taken(data, *self.stored, self.has_key)
            if (scale := x.extras.get(name)) is not None:
                factor = scale[self.indices["b"].flatten() % len(scale)][..., None, None]
                rows = rows * factor
            cache.append(rows)
        bias = None if x.bias is None else x.bias[self.in_scores(x.bias.shape)].to(self._wide)
        return x.with_qkv(self.queries_of(x.query), *cache)._replace(bias=bias)

    def _taken(self, x: Tensor, entry: Tensor, index: Tensor, exists: Tensor) -> Tensor:
        """Rows that do not exist are zeros: a weight of 0 does not stop a NaN."""
        rows = x.transpose(1, 2)[entry, index].to(self._wide)
        return rows.where(exists[..., None, None], 0).transpose(1, 2)

    def seen(self, x: Inputs) -> Tensor:
        """The pairs that no restriction hides, but for a bias and `score_mod`."""
        call, p, j = self.call, self.indices["p"], self.indices["j"]
        parts = [self.has_row[:, None, :, None], self.has_key[:, None, None]]
        left, right = call.band
        if left is not None:
            parts.append(j >= p - left)
        if right is not None:
            parts.append(j <= p + right)
        if x.mask is not None:
            parts.append(x.mask[self.in_scores(x.mask.shape)])
        if x.sparse is not None:
            grid = x.sparse.grid(p.device)
            parts.append(grid[self.in_scores(grid.shape, x.sparse.block)])
        if call.pick_block:
            parts.append(self._picked(x.extras["picks"][..., 0]))
        if call.mask_mod:
            parts.append(programs.evaluate(parse(call.mask_mod), self.indices, x.extras))
        return functools.reduce(torch.logical_and, parts)

    def _picked(self, picks: Tensor) -> Tensor:
        own = picks.transpose(1, 2)[self.entry % len(picks), self.rows].transpose(1, 2)
        own = own.long().contiguous().sort().values
        wanted = (self.indices["j"] // self.call.pick_block).expand(*own.shape[:3], -1).contiguous()
        found = own.gather(3, torch.searchsorted(own, wanted).clamp_max(own.shape[3] - 1)) == wanted
        return found if own.shape[1] == 1 else found.repeat_interleave(self.call.group, 1)

    def kept(self, seed: Tensor) -> Tensor:
        """Dropout's mask: a hash of the pair, so that it can be found again in any slice."""
        call = self.call
        row = (self.entry * call.q_len + self.rows)[:, None, :, None] * call.heads
        row = row + self.indices["h"]
        row = _mixed(_mixed(row + seed[0]) + (row >> 32))
        draw = _mixed(row + _mixed(self.columns[:, None, None] + seed[1]))
        return draw >= round(call.dropout_p * 2**32)


def _mixed(x: Tensor) -> Tensor:
    """32 well-stirred bits. The factors are small enough that no product overflows."""
    x = x & _WORD
    for factor in (0x7FEB352D, 0x2C1B3C6D):
        x = ((x ^ (x >> 16)) * factor) & _WORD
    return x ^ (x >> 15)


def seed_for(call: Call, device: torch.device) -> Tensor | None:
    return torch.randint(2**32, (2,), device=device) if call.dropout_p else None


def with_summable_operands(call: Call, x: Inputs) -> Inputs:
    if not (call.score_mod and call.training):
        return x
    return x._replace(extras={**x.extras, **programs.summable(parse(call.score_mod), x.extras)})


def attend(at: Places, x: Inputs, seed: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and the LSE of inputs that `at` has taken."""
    call, seen = at.call, at.seen(x)
    if call.pick_block:  # a key that is not finite reaches only the scores that pick it
        is_finite = finite_keys(x)
        x = x.with_qkv(x.query, *(t.where(is_finite, 0) for t in (x.key, x.value)))
    scores = plain.grouped(x.query * call.scale, x.key.mT)
    if call.pick_block:
        spoilt = torch.where(is_finite.mT, 0, math.nan).repeat_interleave(call.group, 1)
        scores = scores + spoilt.where(seen, 0)
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if x.alibi_slopes is not None:
        slopes = x.alibi_slopes.to(scores.dtype)[at.entry[:, 0] % len(x.alibi_slopes)]
        scores = scores - slopes[..., None, None] * (at.indices["p"] - at.indices["j"]).abs()
    if x.bias is not None:
        scores, seen = scores + x.bias, seen & (x.bias != -math.inf)
    if call.score_mod:
        given = {**at.indices, "score": scores}
        if torch.is_grad_enabled():
            given |= {"score": scores.where(seen, 0), "seen": seen}
        scores = programs.evaluate(parse(call.score_mod), given, x.extras).expand_as(scores)
    kept = None if seed is None else at.kept(seed)
    return plain.weighted_sum(call, scores.where(seen, -math.inf), x, kept)


def blank_rows(call: Call, x: Inputs) -> tuple[Tensor, Tensor]:
    """The output and the LSE of queries that see no key, with a row for each of `flat_rows`."""
    rows, wide = call.batch * call.q_len + 1, torch.promote_types(call.dtype, torch.float32)
    lse = x.query.new_full((rows, call.heads), -math.inf, dtype=wide)
    if x.sinks is not None:
        lse = x.sinks.to(wide).repeat(rows, 1)
    return x.query.new_zeros(rows, call.heads, call.value_dim, dtype=call.dtype), lse


def as_rows(x: Tensor) -> Tensor:
    """(strips, heads, rows, ...) as (strips * rows, heads, ...)."""
    return x.transpose(1, 2).flatten(0, 1)


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    """Flat rows, less the last, with the batch and length of `like`."""
    return rows[:-1].view(like.shape[0], like.shape[2], *rows.shape[1:]).transpose(1, 2)


def by_formula(call: Call, x: Inputs) -> Outputs:
    """The whole call, with nothing skipped, differentiated by autograd."""
    longest = call.max_q * call.max_k if call.seqlens else call.q_len * call.kv_len
    if not call.batch * call.heads * longest or (call.pick_block and not call.picks):
        return plain.nothing_to_attend(call, x)
    sequences, seed = sequences_of(call, x), seed_for(call, x.query.device)
    x = with_summable_operands(call, x)
    if call.training:  # strips share keys, whose gradients are summed in float32
        wide = torch.promote_types(call.dtype, torch.float32)
        x = x.map(lambda row, t: t.to(wide) if row.dtype == "float" and t.requires_grad else t)

    def rows_of(part: Slice) -> tuple[Tensor, Tensor, Tensor]:
        at = Places(call, x, sequences, part)
        output, lse = attend(at, at.taken(x), seed)
        return at.flat_rows(), as_rows(output).to(call.dtype), as_rows(lse)

    slices = list(every_slice(call, sequences))
    function = plain.recomputed(call.but(dropout_p=0.0), rows_of, x) if slices[1:] else rows_of
    rows, *found = (torch.cat(parts) for parts in zip(*map(function, slices), strict=True))
    output, lse = (
        from_rows(blank.index_put((rows,), part), x.query)
        for blank, part in zip(blank_rows(call, x), found, strict=True)
    )
    return Outputs(output, lse)
