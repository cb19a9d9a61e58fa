"""Tile sizes, by kind of call and card. Lengths matter only as "short" or "long"."""

from typing import NamedTuple

from attn_dispatch.call import Call
from attn_dispatch.machine import Machine

SHORT = 64  # a length that one tile covers


class Tile(NamedTuple):
    own: int  # rows that a program keeps
    step: int  # columns that it takes at a time
    warps: int
    stages: int
    tma: bool = False
    registers: int = 0  # a cap for each thread, to fit more programs on a multiprocessor
    value_parts: int = 1  # programs that share a row's output, each computing all its scores
    planes: bool = False
    hopper: bool = False
    own_stages: int = 1
    held: bool = False
    alternate: bool = False


class Tiles(NamedTuple):
    forward: Tile
    query_grad: Tile
    key_grad: Tile


def _same(own: int, step: int, warps: int, stages: int) -> Tiles:
    return Tiles(*[Tile(own, step, warps, stages)] * 3)


# Each table is keyed by the widest head dim that an entry serves.
_HOPPER = {
    64: Tiles(Tile(128, 64, 8, 3, True), Tile(64, 64, 4, 3, True), Tile(64, 64, 4, 3, True)),
    128: Tiles(Tile(128, 128, 8, 3, True), Tile(128, 64, 8, 3, True), Tile(128, 64, 8, 3, True)),
    256: Tiles(Tile(128, 64, 8, 2, True), Tile(128, 32, 8, 2, True), Tile(64, 32, 8, 2, True)),
    512: Tiles(Tile(128, 32, 8, 2, value_parts=2), Tile(32, 32, 8, 1), Tile(32, 32, 8, 1)),
}
# These fit the 99 KB of sm86, sm89 and sm120.
_HALF = {
    64: Tiles(Tile(128, 64, 4, 2), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2)),
    128: Tiles(Tile(128, 32, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 2)),
    256: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 1), Tile(32, 32, 8, 1)),
    512: Tiles(Tile(32, 16, 4, 1, value_parts=2), Tile(16, 16, 4, 1), Tile(16, 16, 8, 1)),
}
_FLOAT = {
    64: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1)),
    128: Tiles(Tile(32, 32, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
    512: _same(16, 16, 8, 1),
}
# Before sm80 Triton multiplies without tensor cores, in float32.
_NO_TENSOR_CORES = {64: _same(32, 32, 4, 1), 512: _same(16, 16, 8, 1)}


def width_of(dim: int) -> int:
    """A head dim as kernels hold it: a power of two that a matrix instruction takes."""
    return max(16, 1 << (dim - 1).bit_length())


def choose(call: Call, machine: Machine, largest: int | None = None) -> Tiles:
    """The tiles of the three kernels, with no side over `largest`."""
    width = max(call.head_dim, call.value_dim)
    table = _table(call, machine)
    tiles = table[min(widest for widest in table if widest >= width)]
    if max(call.q_len, call.kv_len) <= SHORT:
        tiles = Tiles(*(_shrink(tile, SHORT)._replace(stages=1, tma=False) for tile in tiles))
    if call.bias_shape:  # its tiles need shared memory too
        tiles = Tiles(*(tile._replace(step=min(tile.step, 64)) for tile in tiles))
    return Tiles(*(_shrink(tile, largest) for tile in tiles)) if largest else tiles


def _table(call: Call, machine: Machine) -> dict[int, Tiles]:
    if (machine.sm or 0) < 80:
        return _NO_TENSOR_CORES
    if call.dtype.itemsize == 4:
        return _FLOAT
    return _HOPPER if machine.sm == 90 else _HALF


def _shrink(tile: Tile, side: int) -> Tile:
    own = min(tile.own, side)
    warps = max(tile.warps * own // tile.own, min(tile.warps, own // 16))
    return tile._replace(
        own=own, step=min(tile.step, side), warps=warps, tma=tile.tma and own >= 64
    )
