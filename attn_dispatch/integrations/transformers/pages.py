"""Describes a step of continuous batching on the host, as block tables over transformers' cache.

A sliding layer's cache is a ring, with position `p` in slot `p % window`. Its table goes round
the ring from the oldest key that is still seen.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int32]

# With its own two, these fill the plans that the decode kernel is compiled for.
_PADDED_SEQUENCES = (126, 1022)
_LEAST_PADDED_KEYS = 8192  # a table is cheap, and each width needs a graph of its own
_LEAST_PADDED_COPIES = 256


class Request(NamedTuple):
    name: str
    cached: int
    new: int


class Group(NamedTuple):
    """Layers that share their blocks."""

    allocator: Any
    block_size: int
    block_stride: int  # in slots
    # Each layer's keys and values, or its latents alone: (slots, heads, dim).
    pools: dict[int, tuple[Tensor, ...]]

    @property
    def window(self) -> int | None:
        return getattr(self.allocator, "sliding_window", None)

    @property
    def page_size(self) -> int:
        """A ring must be a whole number of pages."""
        return math.gcd(self.block_size, self.window or 0)

    def overwrites(self, request: Request) -> bool:
        """Whether the request's new keys would replace some that its own queries see."""
        window = self.window
        return window is not None and request.new > 1 and request.cached + request.new > window


def groups_of(cache: Any) -> list[Group]:
    """In the order of `write_index`."""
    if hasattr(cache, "cache_allocators"):
        return [_group_of(allocator) for allocator in cache.cache_allocators.values()]
    groups = [Group(x, cache.block_size, cache.block_size, {}) for x in cache.group_cache_managers]
    for layer, (group, place) in cache.layer_index_to_group_indices.items():  # as in 5.17
        groups[group].pools[layer] = cache.key_cache[place], cache.value_cache[place]
    return groups


def _group_of(allocator: Any) -> Group:
    # The views are one tensor from different starts. Cut alike, all layers make the same call.
    if hasattr(allocator, "kv_lora_rank"):  # a row holds a latent, and then its rotated key
        rows, page = allocator.cache_tensor[:, None], allocator.tokens_per_page
        views = {layer: (rows[n * page :],) for n, layer in enumerate(allocator.layer_indices)}
    else:
        views = allocator._kv_token_views
    slots = min(len(parts[-1]) for parts in views.values())
    pools = {layer: tuple(x[:slots] for x in parts) for layer, parts in views.items()}
    return Group(allocator, allocator.tokens_per_page, allocator.block_physical_stride, pools)


def padded_sequences(count: int, most: int) -> int:
    return min(next((size for size in _PADDED_SEQUENCES if size >= count), most), most)


def offsets(lengths: Sequence[int], sequences: int) -> Integers:
    """The sequences past those given are empty."""
    steps = np.zeros(sequences + 1, np.int32)
    steps[1 : len(lengths) + 1] = lengths
    return steps.cumsum(dtype=np.int32)


def block_table(
    group: Group, requests: Sequence[Request], sequences: int, is_padded: bool
) -> tuple[Integers, Integers]:
    """The table and the lengths, once the new keys are written. Overwriting requests get none."""
    window, page = group.window, group.page_size
    ends, firsts = np.zeros((2, sequences), np.int32)
    for row, request in enumerate(requests):
        if not group.overwrites(request):
            ends[row] = request.cached + request.new
            firsts[row] = 0 if window is None else max(request.cached - window + 1, 0) // page
    lengths = ends - firsts * np.int32(page)
    keys = max(int(lengths.max()), _LEAST_PADDED_KEYS if is_padded else 1)
    width = _power_of_two(-(-keys // page))
    if window is None:
        return _blocks(group, requests, sequences, width) * (group.block_stride // page), lengths
    ring = window // page
    pages = firsts[:, None] + np.arange(min(width, ring + 1))
    places = (pages % ring * page).astype(np.int32)
    blocks = _blocks(group, requests, sequences, -(-window // group.block_size))
    return _slots(group, blocks, places) // page, lengths


def endangered_keys(
    group: Group, requests: Sequence[Request], sequences: int, tokens: int, is_padded: bool
) -> tuple[Integers, ...]:
    """What the overwriting requests see, end to end. Empty if there is no such request.

    Returns the slots to copy, the order of those followed by the step's new keys, and offsets.
    """
    window = group.window
    if window is None or not any(map(group.overwrites, requests)):
        return ()
    kept = [min(x.cached, window - 1) if group.overwrites(x) else 0 for x in requests]
    copies = _power_of_two(max(sum(kept), _LEAST_PADDED_COPIES)) if is_padded else sum(kept)
    slots, order = np.zeros(copies, np.int32), np.zeros(copies + tokens, np.int32)
    lengths, copied, token, filled = [], 0, copies, 0
    for request, count in zip(requests, kept, strict=True):
        lengths.append(length := count + request.new if group.overwrites(request) else 0)
        if length:
            blocks = np.array([group.allocator.block_table[request.name]], np.int32)
            places = np.arange(request.cached - count, request.cached, dtype=np.int32) % window
            slots[copied : copied + count] = _slots(group, blocks, places[None])[0]
            old, new = np.arange(count) + copied, np.arange(request.new) + token
            order[filled : filled + length] = np.concatenate((old, new))
        copied, token, filled = copied + count, token + request.new, filled + length
    return slots, order, offsets(lengths, sequences)


def _blocks(group: Group, requests: Sequence[Request], sequences: int, width: int) -> Integers:
    blocks, allocated = np.zeros((sequences, width), np.int32), group.allocator.block_table
    for row, request in enumerate(requests):
        own = allocated.get(request.name, ())[:width]
        blocks[row, : len(own)] = own
    return blocks


def _slots(group: Group, blocks: Integers, places: Integers) -> Integers:
    index, within = np.divmod(places, group.block_size)
    slots: Integers = np.take_along_axis(blocks, index, 1) * group.block_stride + within
    return slots


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
