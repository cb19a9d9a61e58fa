"""Tile sizes, by the kind of call and the card. They follow from registers and shared memory.

A program keeps one side of its scores, its *own*, and takes the other a *step* at a time. Its own
are rows of queries, except in the kernel that goes by key.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

from .._tiled.arguments import GROUP_ROWS
from .._tiled.host.tiles import width_of

# The backward kernel that goes by query is "scatter" when it adds up dK and dV too.
Kernel = Literal["forward", "by_query", "scatter", "by_key"]
_ONLY_GATHER = ("forward", "by_query")
_ROOMY = 160_000  # bytes of shared memory


class Tiles(NamedTuple):
    own: int
    step: int
    warps: int
    ahead: int  # steps whose loads are in flight
    part: int


class _Needs(NamedTuple):
    """A kernel on a card. Widths are in columns, with the padding of their parts."""

    kernel: Kernel
    sm: int
    itemsize: int
    part: int
    own: int  # the widths of what is kept for each own row, and of what is read for each other
    walked: int
    narrow: int  # of the walked, in 8 bits
    summed: int  # in registers

    @property
    def has_tensor_cores(self) -> bool:
        return self.itemsize == 2 and self.sm >= 80

    def is_grouped(self, own: int) -> bool:
        """Whether its products are those of Hopper's warp groups."""
        return self.sm == 90 and self.itemsize == 2 and own == GROUP_ROWS


def tiles_for(call: Call, machine: Machine, kernel: Kernel, is_latent: bool) -> Tiles | None:
    """The tallest that fit, if any do: what is walked over is read again for each own tile."""
    needs = _needs(call, machine, kernel, is_latent)
    tallest = width_of(call.pick_block if kernel == "by_key" else call.group)
    if needs.sm != 90 and max(call.head_dim, call.value_dim) > 128:
        tallest = min(tallest, 32)
    most_sums = 4096 if not needs.has_tensor_cores else 64 * 576 if needs.sm == 90 else 32 * 512
    step_bytes = 40960 if machine.shared_memory > _ROOMY else 20480
    for own in [*(n for n in (64, 32) if n <= tallest and n * needs.summed <= most_sums), 16]:
        for tiles in _with_steps(needs, own, step_bytes):
            if _shared_bytes(needs, tiles) <= machine.shared_memory:
                return tiles
    return None


def _needs(call: Call, machine: Machine, kernel: Kernel, is_latent: bool) -> _Needs:
    part = max(width_of(max(call.head_dim, call.value_dim) + 1) // 2, 16)
    part = min(part, 128) if kernel == "scatter" else part  # or its products take the registers

    def held(dim: int, whole: int) -> int:
        return sum(min(part, width_of(whole - first)) for first in range(0, dim, part))

    head = held(call.head_dim, call.head_dim)
    value = held(call.value_dim, call.head_dim if is_latent else call.value_dim)
    apart = 0 if is_latent else value
    narrow = head * bool(call.key_dtype) + apart * bool(call.value_dtype)
    widths = {
        "forward": (head, head + apart, narrow, value),
        "by_key": (head + apart, head + value, 0, head + value),
    }.get(kernel, (head + value, head + apart, narrow, head))
    return _Needs(kernel, machine.sm or 0, call.dtype.itemsize, part, *widths)


def _with_steps(needs: _Needs, own: int, step_bytes: int) -> Iterator[Tiles]:
    """The longest step first."""
    is_grouped, scatters = needs.is_grouped(own), needs.kernel == "scatter"
    sums_of_four = 16384 if is_grouped and not scatters else 8192
    warps = 4 if needs.has_tensor_cores and own * needs.summed <= sums_of_four else 8
    is_small = own == 16 and max(needs.summed, needs.walked // 2) <= 128 and not needs.narrow
    if is_small and needs.sm == 90 and needs.itemsize == 2 and needs.kernel in _ONLY_GATHER:
        # A warp by itself waits at no barrier, and many of them keep the second-level cache busy.
        yield Tiles(own, 32, 1, 1, needs.part)
    step_bytes *= 2 if is_grouped and warps == 8 else 1  # such a program runs alone
    is_crowded = scatters or (needs.kernel == "by_key" and own == 64)
    longest = 64 if needs.has_tensor_cores and not is_crowded else 32
    shortest = 32 if is_grouped else 16
    for step in (64, 32, 16):
        is_short = step <= longest and step * needs.walked * needs.itemsize <= step_bytes
        if step == shortest or (step > shortest and is_short):
            for ahead in (0,) if needs.sm < 80 else (2, 1, 0) if step == shortest else (2, 1):
                yield Tiles(own, step, warps, ahead, needs.part)


def _shared_bytes(needs: _Needs, tiles: Tiles) -> int:
    """An upper bound on what Triton 3.6 and 3.9 allot."""
    own, step, _, ahead, part = tiles
    size = needs.itemsize
    # From sm90 on, a tall product still reads its operands while the next are being loaded.
    buffers = max(ahead + (own == 64 and 90 <= needs.sm < 120), 1)
    walked = (needs.walked - needs.narrow) * buffers * size + needs.narrow * (ahead + size)
    if needs.sm < 80 and size == 2:  # operands pass through as float32, a part at a time
        size, walked = 4, 4 * part
    scores = own * step * size * (1 if needs.kernel == "forward" else 2)
    scores *= 2 if 100 <= needs.sm < 120 else 1  # on their way out of tensor memory
    scattered = step * part * 4 if needs.kernel == "scatter" else 0
    indices = 1024 * (ahead + 1) * (4 if needs.kernel == "by_key" else 1)
    return own * needs.own * size + step * walked + scores + scattered + indices
