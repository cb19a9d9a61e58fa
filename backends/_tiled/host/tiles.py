"""Tile sizes, by kind of call and card. Lengths choose among a few, so little is compiled."""

import math

from attn_dispatch.contract import roofline
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.program import parse

from ..arguments import GROUP_ROWS
from ..functions.lines import is_light
from . import portable_tiles
from .tile import Tile as Tile
from .tile import Tiles as Tiles

SHORT = 64  # a length that one tile covers
_PLAIN = {Feature.BLOCK_SPARSE, Feature.CAUSAL, Feature.GQA, Feature.BACKWARD}
_BARE = {
    *(Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.GQA, Feature.SINKS, Feature.SINKS_GRAD),
    *(Feature.BACKWARD, Feature.LSE, Feature.LSE_GRAD, Feature.DETERMINISTIC),
}
_MAY_ADD = _BARE | {Feature.WINDOW, Feature.BLOCK_SPARSE, Feature.VALUE_DIM}


def _groups(
    own: int, step: int, stages: int, residents: int = 1, own_stages: int = 1, store: bool = False
) -> Tile:
    """One of the kernels in `hopper`, with registers for this many on a multiprocessor."""
    registers = 512 // (residents * (own // GROUP_ROWS + 1)) // 8 * 8
    tile = Tile(own, step, 4, stages, registers=registers, hopper=True)
    return tile._replace(own_stages=own_stages, tma_store=store)


def _tma(own: int, step: int, warps: int, stages: int, value_parts: int = 1) -> Tile:
    return Tile(own, step, warps, stages, tma=True, value_parts=value_parts)


_LEAN = _groups(128, 64, 2)._replace(lean=True, second_stages=1)
# Each table is keyed by the widest head dim that an entry serves. Hopper's were measured.
_HOPPER = {
    32: Tiles(_groups(64, 64, 3, 3, 2), _groups(64, 64, 2, 3, 2), _groups(64, 64, 2, 3, 2)),
    64: Tiles(
        _groups(64, 64, 2, 3, 2, store=True),
        _groups(64, 64, 2, 3, store=True),
        _groups(64, 64, 3, 2, 2),
    ),
    128: Tiles(
        _groups(128, 128, 2, 1, 2, store=True), _groups(128, 64, 3), _groups(128, 64, 2, 1, 2)
    ),
    256: Tiles(_groups(128, 64, 2), _LEAN, _LEAN),
    512: Tiles(_tma(64, 32, 4, 3, 2), Tile(32, 32, 8, 1), Tile(32, 32, 8, 1)),
}
# No side is over 64.
_HOPPER_SQUARE = _HOPPER | {
    128: Tiles(_groups(64, 64, 2, 2), _tma(64, 64, 4, 2), _groups(64, 64, 2, 2)),
    256: Tiles(_tma(64, 64, 4, 2), _tma(64, 64, 4, 2), _tma(64, 64, 8, 2)),
}
# With room for the tiles of a bias.
_HOPPER_BIASED = {
    32: _HOPPER[32]._replace(forward=_groups(64, 64, 2, 3, 2)),
    64: Tiles(_groups(64, 64, 2, 3), _groups(64, 64, 2, 2, 2), _groups(64, 64, 3, 2)),
    128: Tiles(_groups(128, 64, 2), _tma(64, 64, 4, 2), _groups(128, 64, 2)),
    256: Tiles(_tma(128, 32, 8, 2), _tma(64, 32, 4, 2), _tma(64, 32, 8, 2)),
    512: _HOPPER[512]._replace(forward=_tma(64, 32, 4, 2, 2)),
}
# With registers for a function that the kernels evaluate.
_ROOMY = _groups(64, 64, 2, 2, 2)
_HOPPER_FUNCTIONS = _HOPPER | {
    32: Tiles(_ROOMY, _ROOMY, _ROOMY),
    64: Tiles(_ROOMY, _ROOMY, _ROOMY),
    128: Tiles(_groups(128, 64, 3, 1, 2, store=True), _groups(128, 64, 3), _groups(128, 64, 3)),
}
_HOPPER_PLANES = {
    64: Tiles(_tma(128, 64, 8, 2), _tma(128, 64, 8, 2), _tma(64, 64, 4, 2)),
    128: Tiles(_tma(128, 32, 8, 2), _tma(64, 32, 4, 2), _tma(64, 32, 4, 2)),
}
# Forward at head dims 33 to 64, with no mask but a causal one. The softmax is the bottleneck there,
# and more warp groups hide more of it. The times are for calls where every query sees every key.
_OPEN = _groups(64, 128, 2, 2, 2, store=True)
_THREE_GROUPS = _groups(192, 128, 3, 1, 2, store=True)
_THREE_WIDE_GROUPS = _groups(192, 128, 2, store=True)  # likewise at head dims 65 to 80
_THREE_GROUPS_KEYS = 1024  # with fewer, its long steps do not fill the pipeline
_TIME_BY_ROW = {_OPEN: 1.0, _THREE_GROUPS: 0.85, _groups(256, 64, 4, 1, 2, store=True): 0.92}
_THREE_GROUPS_CAUSAL = 1536  # on shorter sides, too much of a tall tile lies past the diagonal
# dK and dV at those head dims. With more warp groups, or with a mask or a bias to read, ptxas
# answers a product that outlasts its step by running every product by itself.
_LAGGING = _groups(64, 64, 4, 2, 2)._replace(lagging=True)
# Keys of up to 192 with values of up to 128 leave room for dK and dV in one kernel.
_NARROW_VALUES = Tiles(_groups(128, 64, 3), _LEAN, _groups(128, 32, 3))
# By a head's columns: the tile that adds up dQ too, and the keys that a query must see to repay it.
_ADDING = {
    48: (_groups(128, 64, 4, 1, 2), 700),  # which spares its widened copies too
    64: (_groups(128, 64, 4, 1, 2), 4000),
    80: (_groups(128, 64, 2), 3000),
    96: (_groups(128, 64, 2), 3000),
    128: (_groups(128, 64, 2), 1800),
}
MOST_ADDING_KEYS = max(keys for _, keys in _ADDING.values())
ROW_BY_ROW = Tile(32, 32, 4, 1)  # for the kernels around one that adds up dQ


def width_of(dim: int) -> int:
    """A head dim as kernels hold it: a power of two that a matrix instruction takes."""
    return max(16, 1 << (dim - 1).bit_length())


def columns_of(dim: int) -> int:
    """Those of `width_of(dim)` that Hopper's products cover."""
    half = width_of(dim) // 2
    return width_of(dim) if dim <= 16 else half + width_of(dim - half)


def has_shifted_keys(call: Call) -> bool:
    """Whether a sequence's keys may begin anywhere."""
    return call.seqlens == "packed" or call.has_starts


def choose(call: Call, machine: Machine, largest: int | None = None) -> Tiles:
    """The tiles of the three kernels, with no side over `largest`."""
    width, side = max(call.head_dim, call.value_dim), _side(call, largest)
    if machine.sm == 90 and side >= GROUP_ROWS and (tiles := _for_hopper(call, width, side)):
        choices = rivals(call, tiles.forward)
        return tiles._replace(forward=_fastest(call, machine, choices)) if choices else tiles
    tiles = portable(call, machine, largest)
    if machine.sm == 90 and side == 32 and 64 < width < 128 and call.dtype.itemsize == 2:
        return tiles._replace(forward=tiles.forward._replace(tma=True))  # it masks the padding
    return tiles


def _side(call: Call, largest: int | None) -> int:
    return min(largest or 128, SHORT if max(call.q_len, call.kv_len) <= SHORT else 128)


def portable(call: Call, machine: Machine, largest: int | None = None) -> Tiles:
    """As `choose`, among the tiles that need neither Gluon nor TMA."""
    width, side = max(call.head_dim, call.value_dim), _side(call, largest)
    sm, table = machine.sm or 0, portable_tiles.table_for(call, machine, side)
    tiles = Tiles(*(_shrink(tile, side) for tile in _entry(table, width)))
    if max(call.q_len, call.kv_len) <= SHORT or portable_tiles.cannot_pipeline(call, machine, side):
        return Tiles(*(tile._replace(stages=1) for tile in tiles))
    if sm < 80 or call.dtype.itemsize == 4 or side >= GROUP_ROWS or width > 128:
        return tiles
    # Small tiles wait on the L2 cache: they need more loads in flight, and no barrier.
    forward, query_grad, key_grad = (tile._replace(stages=3) for tile in tiles)
    if width <= 64:
        forward, query_grad = forward._replace(warps=1), query_grad._replace(warps=1)
        if sm == 90 and side == 16 and call.features <= _PLAIN:  # elsewhere the cap spills
            forward = forward._replace(registers=96)
    elif side == 32:
        forward = forward._replace(warps=1, stages=2)
    return Tiles(forward, query_grad, key_grad)


def _for_hopper(call: Call, width: int, side: int) -> Tiles | None:
    has_bias_tiles = call.bias_shape is not None and call.bias_shape[2] > 1
    if call.dtype.itemsize == 4:
        # Cutting keys into planes is a pass of its own, which a few queries do not repay.
        if call.allow_tf32 or width > max(_HOPPER_PLANES) or call.q_len <= SHORT:
            return None
        side = min(side, 64) if has_bias_tiles else side
        planes = _entry(_HOPPER_PLANES, width)
        return Tiles(*(_shrink(tile, side)._replace(planes=True) for tile in planes))
    # Masks are read in aligned tiles, so a walk may begin before its first key, which TMA would
    # not skip. Nor can TMA begin a tile of the bias at any key.
    if (call.mask_shape or call.bias_shape) and has_shifted_keys(call):
        return None
    if (call.mask_mod or call.score_mod) and not has_bias_tiles and (width <= 64 or side > 64):
        tiles = _entry(_HOPPER_FUNCTIONS, width)
        if side > 64 and all(is_light(parse(x)) for x in (call.mask_mod, call.score_mod) if x):
            usual = _entry(_HOPPER, width).forward
            tiles = tiles._replace(forward=_special_forward(call, width) or usual)
    elif has_bias_tiles or side == GROUP_ROWS:
        tiles = _entry(_HOPPER_BIASED if has_bias_tiles else _HOPPER_SQUARE, width)
    else:
        tiles = _entry(_HOPPER, width)
        tiles = tiles._replace(forward=_special_forward(call, width) or tiles.forward)
        if adding := _adding_queries(call):
            tiles = tiles._replace(key_grad=adding)
        elif 32 < width <= 64 and not (call.mask_shape or call.bias_shape or call.block):
            tiles = tiles._replace(key_grad=_LAGGING)
        elif call.value_dim <= 128 < call.head_dim <= 192:
            tiles = _NARROW_VALUES
    if call.bias_grad and tiles.query_grad.hopper:  # Triton's own layout makes wider atomic adds
        tiles = tiles._replace(query_grad=_tma(64, 64, 4, 3 if width <= 64 else 2))
    return Tiles(*(_shrink(tile, side) for tile in tiles))


def _adding_queries(call: Call) -> Tile | None:
    """Two products fewer, for two more passes over dQ. Its sums then come in any order."""
    columns = columns_of(call.head_dim)
    if not call.training or call.deterministic or call.layout_on_gpu:
        return None
    if columns not in _ADDING or call.value_dim > call.head_dim or call.features - _MAY_ADD:
        return None
    tile, least_keys = _ADDING[columns]
    keys = roofline.live_pairs(call) / (call.batch * call.heads * call.q_len)
    return tile._replace(adds_queries=True) if keys >= least_keys else None


def _special_forward(call: Call, width: int) -> Tile | None:
    is_open = not (
        call.is_causal or call.window or call.mask_shape or call.mask_mod or call.seqlens
    )
    if 32 < width <= 64 and is_open:
        return _OPEN
    if call.value_dim == 512:
        return _groups(128, 32, 2)._replace(value_parts=2)
    return None


def rivals(call: Call, forward: Tile) -> list[Tile]:
    """The forward tiles among which the lengths and the batch choose, if this is one of them."""
    if call.features - _BARE - {Feature.PACKED}:
        return []
    if columns_of(max(call.head_dim, call.value_dim)) == 80:
        choices = [_HOPPER[128].forward, _THREE_WIDE_GROUPS]
    elif call.is_causal or call.seqlens:
        choices = [_HOPPER[64].forward, _THREE_GROUPS]
    else:
        choices = list(_TIME_BY_ROW)
    return choices if forward in choices else []


def backward_rivals(
    call: Call, machine: Machine, largest: int | None, chosen: Tiles
) -> list[Tiles]:
    """What other lengths may choose: to add up dQ beside dK and dV, or not to."""
    if chosen.key_grad.adds_queries:
        return [choose(call.but(deterministic=True), machine, largest)]
    if not chosen.key_grad.hopper or _side(call, largest) <= SHORT:
        return []
    rival = choose(call.resized(q_len=2**20, kv_len=2**20), machine, largest)
    return [rival] if rival.key_grad.adds_queries else []


def _fastest(call: Call, machine: Machine, choices: list[Tile]) -> Tile:
    if _OPEN in choices:
        return min(choices, key=lambda tile: _duration(call, machine, tile))
    short, tall = choices
    fills = call.batch * call.heads * (call.q_len // tall.own) >= machine.multiprocessors
    side = min(call.q_len, call.kv_len) // max(call.sequences, 1)
    least = _THREE_GROUPS_CAUSAL if call.is_causal else _THREE_GROUPS_KEYS
    return tall if fills and side >= least else short


def _duration(call: Call, machine: Machine, tile: Tile) -> float:
    """Taller tiles are faster by the row, but leave more of the last wave of programs idle."""
    if tile == _THREE_GROUPS and call.kv_len < _THREE_GROUPS_KEYS:
        return math.inf
    residents = 2 if tile == _OPEN else 1
    jobs = call.batch * call.heads * -(-call.q_len // tile.own)
    waves = -(-jobs // (residents * machine.multiprocessors))
    return waves * residents * tile.own * _TIME_BY_ROW[tile]


def _entry(table: dict[int, Tiles], width: int) -> Tiles:
    return table[min(widest for widest in table if widest >= width)]


def _shrink(tile: Tile, side: int) -> Tile:
    own, step = min(tile.own, side), min(tile.step, side)
    if tile.hopper:
        return tile._replace(
            own=own, step=step, registers=tile.registers if own == tile.own else 128
        )
    warps = max(tile.warps * own // tile.own, min(tile.warps, own // 16))
    return tile._replace(own=own, step=step, warps=warps)
