"""The tiles that need neither Gluon nor TMA, for each family of cards.

Only `_HALF`, `_FLOAT` and `_SM90` have run on a GPU. The others are the largest that were found to
fit and not to spill registers. A few spill some bytes, where a smaller tile would add much work.
`python -m tools.compile_for_cards` shows what each takes.
"""

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.program import parse

from ..arguments import GROUP_ROWS
from .tile import Tile, Tiles

Table = dict[int, Tiles]  # by the widest head dim that an entry serves
_ROOMY = 160 * 1024  # bytes of shared memory

# Every card's where a layout needs small tiles, and Hopper's with a bias. They fit 99 KB.
_HALF = {
    64: Tiles(Tile(128, 64, 4, 2), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2)),
    128: Tiles(Tile(128, 32, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 2)),
    256: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 1), Tile(32, 32, 8, 1)),
    512: Tiles(Tile(32, 16, 4, 1, value_parts=2), Tile(16, 16, 4, 1), Tile(16, 16, 8, 1)),
}
_FLOAT = {
    64: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1)),
    128: Tiles(Tile(32, 32, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
    512: Tiles(Tile(16, 16, 8, 1), Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}

# Before sm80 Triton multiplies without tensor cores, in float32. Past 128, the gradients spill.
_SM75 = {
    64: Tiles(Tile(64, 32, 8, 1), Tile(32, 32, 8, 1), Tile(32, 32, 8, 1)),
    128: _FLOAT[512]._replace(forward=Tile(32, 32, 8, 1)),
    256: _FLOAT[512]._replace(forward=Tile(32, 16, 8, 1)),
    512: _FLOAT[512],
}

# For the 99 KB of sm86, sm89 and sm120.
_SM86 = {
    64: Tiles(Tile(128, 64, 8, 2), Tile(128, 64, 8, 2), Tile(128, 32, 8, 2)),
    128: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 2), Tile(64, 32, 8, 2)),
    256: Tiles(Tile(128, 16, 8, 2), Tile(32, 32, 4, 1), Tile(64, 16, 8, 1)),
    512: _HALF[512]._replace(forward=Tile(32, 32, 4, 1, value_parts=2)),
}
_SM86_BIASED = _HALF | {
    64: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 2), Tile(128, 32, 8, 2)),
    128: Tiles(Tile(128, 32, 8, 2), Tile(64, 32, 4, 2), Tile(64, 32, 8, 2)),
}
_SM86_FLOAT = _FLOAT | {64: Tiles(Tile(128, 32, 8, 1), Tile(64, 16, 4, 1), Tile(64, 16, 4, 1))}

# The same registers, and shared memory for another stage.
_SM80 = {
    64: Tiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(128, 32, 8, 3)),
    128: Tiles(Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(64, 64, 8, 3)),
    256: Tiles(Tile(128, 16, 8, 3), Tile(32, 32, 4, 2), Tile(64, 32, 8, 2)),
    512: _HALF[512]._replace(forward=Tile(32, 32, 4, 2, value_parts=2)),
}

_SM90 = _HALF | {
    64: Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2)),
    128: Tiles(Tile(128, 128, 8, 2), Tile(128, 64, 8, 3), Tile(128, 64, 8, 2)),
    256: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 2), Tile(64, 64, 8, 2)),
}

# From 64 rows up, sums lie in tensor memory, and 128 rows fill its instruction.
_SM100 = {
    64: Tiles(Tile(128, 128, 8, 2), Tile(128, 128, 8, 2), Tile(128, 64, 8, 2)),
    128: Tiles(Tile(128, 64, 8, 2), Tile(128, 64, 8, 2), Tile(128, 64, 8, 1)),
    256: Tiles(Tile(128, 32, 8, 2), Tile(128, 32, 8, 2), Tile(32, 32, 8, 1)),
    512: _HALF[512]._replace(forward=Tile(64, 32, 8, 1, value_parts=2)),
}
_SM100_BIASED = _HALF | {
    64: Tiles(Tile(128, 64, 8, 2), Tile(128, 64, 8, 2), Tile(128, 64, 8, 2)),
    128: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 2), Tile(128, 32, 8, 1)),
}
# For sm120 too, whose assembler spills on sm86's.
_SM100_FLOAT = _FLOAT | {64: Tiles(Tile(128, 32, 8, 1), Tile(32, 16, 4, 1), Tile(32, 16, 4, 1))}


def table_for(call: Call, machine: Machine, side: int) -> Table:
    """`side` is the most that a tile's sides may be."""
    sm, is_float = machine.sm or 0, call.dtype.itemsize == 4
    if sm < 80:
        return _SM75
    is_biased = call.bias_shape or call.score_mod
    if sm == 90 or side < GROUP_ROWS:
        return _FLOAT if is_float else _HALF if is_biased or side < GROUP_ROWS else _SM90
    if is_float:
        return _SM100_FLOAT if sm >= 100 else _SM86_FLOAT
    if _has_tensor_memory(machine):
        return _SM100_BIASED if is_biased else _SM100
    if is_biased:
        return _SM86_BIASED
    return _SM80 if machine.shared_memory >= _ROOMY else _SM86


def cannot_pipeline(call: Call, machine: Machine, side: int) -> bool:
    """With tensor memory, Triton's pipeliner fails on walks that have flagged tiles.

    On any card it would buffer a tile of each table that a `score_mod` reads for every pair.
    """
    by_pair = parse(call.score_mod).steps_on("p", "j") if call.score_mod else ()
    if any(step.operation == "index" for step in by_pair):
        return True
    has_flags = call.mask_shape or call.mask_mod or (call.block or 0) % side
    return _has_tensor_memory(machine) and side >= GROUP_ROWS and bool(has_flags)


def _has_tensor_memory(machine: Machine) -> bool:
    return 100 <= (machine.sm or 0) < 120
