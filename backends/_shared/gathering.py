"""Attention on picked keys in plain PyTorch: each query becomes a sequence of its own.

A key that a query does not see is replaced by zeros, since a weight of 0 does not stop a NaN.
"""

import torch
from torch import Tensor

from attn_dispatch.contract import geometry
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.picks import Picked, Picks
from attn_dispatch.options.seqlens import Paged

from . import plain

Index = tuple[Tensor, ...]


def _keys_at_once(call: Call) -> int:
    held = max(call.kv_heads * (call.head_dim + call.value_dim), call.heads, 1)  # for each key
    return max(plain.slice_scores(call) // held, 1)


def slices(call: Call, picks: Picks) -> list[slice]:
    return picks.slices(_keys_at_once(call))


def seconds(call: Call, machine: Machine) -> float:
    keys = call.batch * call.q_len * call.picked_keys  # for each head
    copied = 20 * keys * call.kv_heads * (call.head_dim + call.value_dim)
    launches = 70 * (1 + keys // _keys_at_once(call))
    return plain.seconds(call, machine, keys * call.heads, copied, launches)


def key_index(call: Call, x: Inputs, picked: Picked) -> Index:
    """Into the first three dimensions of key or value. It gives (queries, kv_heads, keys)."""
    heads = torch.arange(call.kv_heads, device=picked.keys.device)[:, None]
    if not isinstance(x.seqlens, Paged):
        return picked.entry, heads, picked.keys
    pages = x.seqlens.block_table[picked.sequence, picked.keys // call.page_size]
    return pages.long().clamp(0, x.key.shape[0] - 1), heads, picked.keys % call.page_size


def score_index(call: Call, shape: torch.Size, picked: Picked, block: int = 1) -> Index:
    """Into a mask or a bias. It gives (queries, heads, keys). The remainders serve a size of 1."""
    heads = torch.arange(call.heads, device=picked.keys.device)[:, None]
    index = picked.entry, heads, picked.row // block, _by_head(call, picked.keys) // block
    return tuple(place % size for place, size in zip(index, shape, strict=True))


def _by_head(call: Call, x: Tensor) -> Tensor:
    """From (queries, 1|kv_heads, keys) to (queries, 1|heads, keys)."""
    return x if x.shape[1] == 1 else x[:, :, None].expand(-1, -1, call.group, -1).flatten(1, 2)


def taken(call: Call, x: Inputs, picked: Picked, is_latent: bool = False) -> Inputs:
    """A widened batch with one query in each entry. With `is_latent`, values are part of keys."""
    wide, index = torch.promote_types(call.dtype, torch.float32), key_index(call, x, picked)
    key = x.key[index].to(wide)  # (queries, kv_heads, keys, head_dim)
    value = key[..., : call.value_dim] if is_latent else x.value[index].to(wide)
    mask = _by_head(call, picked.seen)
    if x.mask is not None:
        mask = mask & x.mask[score_index(call, x.mask.shape, picked)]
    if x.sparse is not None:
        grid = x.sparse.grid(mask.device)
        mask = mask & grid[score_index(call, grid.shape, picked, x.sparse.block)]
    bias = None if x.bias is None else x.bias[score_index(call, x.bias.shape, picked)].to(wide)
    slopes = x.alibi_slopes
    return Inputs(
        x.query[picked.place][:, :, None].to(wide),
        key,
        value,
        mask[:, :, None],
        bias,
        alibi_slopes=None if slopes is None else slopes[picked.entry.flatten() % len(slopes)],
        sinks=x.sinks,
        extras={
            name: scale[picked.sequence.flatten() % len(scale), :, None, None]
            for name, scale in x.extras.items()
            if name != "picks"
        },
    )


def attend(call: Call, x: Inputs, picked: Picked, is_latent: bool = False) -> tuple[Tensor, Tensor]:
    """For `taken` tensors: the output, (queries, heads, value_dim), and the LSE."""

    def visible(rows: Tensor, scale: str) -> Tensor:
        rows = rows * x.extras[scale] if scale in x.extras else rows
        return rows.where(picked.seen[..., None], 0)

    key = visible(x.key, "key_scale")
    is_shared = is_latent and not x.extras
    value = key[..., : call.value_dim] if is_shared else visible(x.value, "value_scale")
    bias = x.bias
    if x.alibi_slopes is not None:
        distance = _by_head(call, (picked.position - picked.keys).abs())
        bias = (0 if bias is None else bias) - x.alibi_slopes[..., None] * distance
    bias = None if bias is None else bias[:, :, None]
    assert x.mask is not None
    has_key = x.mask.any(3, keepdim=True)  # a spare row, and its gradient, may hold anything
    own = Inputs(x.query.where(has_key, 0), key, value, x.mask, bias, sinks=x.sinks)
    part = call.but(batch=key.shape[0], q_len=1, kv_len=key.shape[2])
    unused = geometry.Rows(*[picked.position[..., None]] * 3)
    output, lse, *_ = plain.softmax(part, own, unused, restricted=False)
    assert lse is not None
    return output.where(has_key, 0)[:, :, 0], lse[:, :, 0]


def _in_batch(call: Call, rows: Tensor) -> Tensor:
    """From (batch * q_len, heads, ...) to (batch, heads, q_len, ...)."""
    return rows.view(call.batch, call.q_len, *rows.shape[1:]).transpose(1, 2)


def by_autograd(call: Call, x: Inputs) -> Outputs:
    """The whole call. In the backward pass, each slice builds a gradient for all of the keys."""
    picks = Picks(call, x)
    if call.training:  # so that a key's gradient is summed in float32
        x = x.map(lambda _, t: t.float() if t.dtype.itemsize == 2 else t)

    def run(queries: slice) -> tuple[Tensor, Tensor]:
        picked = picks.of(queries)
        return attend(call, taken(call, x, picked), picked)

    runs = slices(call, picks)
    parts = map(run if len(runs) == 1 else plain.recomputed(call, run, x), runs)
    output, lse = (_in_batch(call, torch.cat(pieces)) for pieces in zip(*parts, strict=True))
    return Outputs(output.to(call.dtype), lse)
