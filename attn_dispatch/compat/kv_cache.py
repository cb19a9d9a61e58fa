"""flash-attn 2's `flash_attn_with_kvcache`."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.api import attention
from attn_dispatch.compat.flash import WindowSize, check_rank, translated
from attn_dispatch.options.seqlens import KVLengths, Paged, SeqLens


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches at `cache_seqlens`, in place, then attend to the caches.

    `cache_seqlens` itself is not advanced. There are no gradients. `num_splits` changes no
    result, and is left to the backend.
    """
    check_rank("batch, length, heads, dim", q=q, k_cache=k_cache, v_cache=v_cache)
    options = translated(softmax_scale, causal, window_size, softcap, alibi_slopes)
    batch = q.shape[0]
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k and v, like rotary_cos and rotary_sin, must be given together")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos and rotary_sin need k and v to append, got k=None")
    if k is not None and cache_seqlens is None:
        raise ValueError("appending k and v needs cache_seqlens, got None")
    table = _table(batch, k_cache, block_table, cache_batch_idx, cache_leftpad)
    room = k_cache.shape[1] * (1 if table is None else table.shape[1])
    lengths = _lengths(q, room if cache_seqlens is None else cache_seqlens, k, room)
    if k is not None and v is not None:
        _check_new(batch, k=(k, k_cache), v=(v, v_cache))
        positions = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            # Without a mask, flash-attn puts every query at the first new position.
            steps = q.shape[1] if causal or options["window"] else 1
            places = lengths[:, None] + torch.arange(steps, device=q.device)
            q = _rotated(q, rotary_cos[places], rotary_sin[places], rotary_interleaved)
            k = _rotated(k, rotary_cos[positions], rotary_sin[positions], rotary_interleaved)
        slots = _slots(positions, table, k_cache.shape[1])
        k_cache[slots], v_cache[slots] = k, v
        lengths = lengths + k.shape[1]

    seqlens: SeqLens | None
    if table is not None and cache_leftpad is None:
        seqlens = Paged(table, lengths)
    else:
        k_cache, v_cache = (
            # Plain indexing would count a negative row from the end.
            cache[:batch] if table is None else cache.index_select(0, table[:, 0])
            for cache in (k_cache, v_cache)
        )
        whole = cache_seqlens is None and cache_leftpad is None
        seqlens = None if whole else KVLengths(lengths, cache_leftpad)
    return attention(q, k_cache, v_cache, seqlens=seqlens, return_lse=return_softmax_lse, **options)


def _table(
    batch: int, cache: Tensor, pages: Tensor | None, rows: Tensor | None, leftpad: Tensor | None
) -> Tensor | None:
    """Where each sequence lies. A row of the cache is a page, so picking rows copies nothing."""
    if pages is not None:
        if rows is not None or leftpad is not None:
            raise ValueError("block_table cannot go with cache_batch_idx or cache_leftpad")
        check_rank("batch, pages", block_table=pages)
        return _one_each("block_table", pages, batch)
    if rows is not None:
        check_rank("batch", cache_batch_idx=rows)
        return _one_each("cache_batch_idx", rows, batch)[:, None]
    if cache.shape[0] < batch:
        raise ValueError(f"q has a batch of {batch}, but k_cache has only {cache.shape[0]}")
    return None


def _one_each(name: str, tensor: Tensor, batch: int) -> Tensor:
    if tensor.shape[0] != batch:
        raise ValueError(f"q has a batch of {batch}, but {name} has shape {tuple(tensor.shape)}")
    return tensor


def _lengths(q: Tensor, given: int | Tensor, new: Tensor | None, room: int) -> Tensor:
    """The lengths before appending. A GPU checks its own, so there is no sync."""
    if isinstance(given, int):
        lengths = torch.full(q.shape[:1], given, dtype=torch.int32, device=q.device)
        known = [given]
    else:
        check_rank("batch", cache_seqlens=given)
        lengths = _one_each("cache_seqlens", given, q.shape[0])
        known = given.tolist() if given.is_cpu and not torch.compiler.is_compiling() else []
    added = 0 if new is None else new.shape[1]
    for length in known:
        if not 0 <= length <= room - added:
            raise ValueError(
                f"cache_seqlens of {length}, with {added} new, does not fit a cache of {room}"
            )
    if new is not None and not known:  # a negative length would write at the cache's end
        torch._assert_async((lengths >= 0).all(), "cache_seqlens must not be negative")
    return lengths


def _check_new(batch: int, **pairs: tuple[Tensor, Tensor]) -> None:
    count = pairs["k"][0].shape[1:2]
    for name, (new, cache) in pairs.items():
        shape = (batch, *count, *cache.shape[2:])
        if new.shape != shape or new.dtype != cache.dtype:
            raise ValueError(
                f"{name} must be {shape} in {cache.dtype} to fit its cache, "
                f"got {tuple(new.shape)} in {new.dtype}"
            )


def _slots(positions: Tensor, table: Tensor | None, page_size: int) -> tuple[Tensor, Tensor]:
    if table is None:
        return torch.arange(positions.shape[0], device=positions.device)[:, None], positions
    return table.gather(1, positions // page_size), positions % page_size


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the leading dims of `x` in pairs. `cos` and `sin` are (batch, length|1, pairs)."""
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1] or sin.shape != cos.shape:
        raise ValueError(
            f"rotary_cos and rotary_sin must each have at most {x.shape[-1] // 2} columns, "
            f"and as many, got {pairs} and {sin.shape[-1]}"
        )
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos[:, :, None].to(wide), sin[:, :, None].to(wide)
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    first, second = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)
