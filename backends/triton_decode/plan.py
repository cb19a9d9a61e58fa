"""Tile sizes and the grid for a call: arithmetic on its description, with nothing measured."""

import math
from typing import NamedTuple

import torch

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

from .._tiled.arguments import GROUP_ROWS, encoding_of
from .._tiled.latent.plan import STEP
from .arguments import Sizes, Variant
from .tiles import Tiles, Widths, tiles_for, widths_for

# Positions and the distances between them stay within int32.
MAX_LENGTH = 2**29
# Widths of the plan that the kernel makes for a ragged batch. Two places are for packed queries.
PLAN_WIDTHS = (128, 1024, 4096)
MAX_PACKED_SEQUENCES = PLAN_WIDTHS[-1] - 2
# A larger batch fills the GPU without splits, so it needs a plan only to find packed queries.
_MAX_BALANCED_SEQUENCES = PLAN_WIDTHS[1] - 2
_LATENT_JOBS = Tiles(GROUP_ROWS, 2 * STEP, 4, 1, 1)


class DecodePlan(NamedTuple):
    variant: Variant
    sizes: Sizes
    programs: int
    slots: int  # of scratch, for each key head


def rows_of(call: Call) -> int:
    """The most queries that share a sequence's keys."""
    return call.group * (call.max_q if call.packed_queries else call.q_len)


def plan_for(call: Call, machine: Machine, is_latent: bool, gluon: bool = False) -> DecodePlan:
    """With `gluon`, the jobs of Hopper's latent kernel."""
    widths, rows = widths_for(call, is_latent), _power_of_two(rows_of(call))
    tiles = _LATENT_JOBS if gluon else tiles_for(call, machine, widths, min(rows, 128))
    variant = _variant(call, machine, widths, tiles, min(rows, tiles.rows))
    variant = variant._replace(merged_rows=1) if gluon else variant
    sequences = call.sequences if call.packed_queries else call.batch
    row_tiles = _ceil(call.group * call.q_len, tiles.rows)
    wave = max(machine.multiprocessors * tiles.residents // call.kv_heads, 1)
    if variant.sequences:
        splits = wave if gluon else pieces_for(wave)  # whose partial results are large
        units = row_tiles + sequences + 2 if call.packed_queries else row_tiles * sequences
        items, slots = units + splits, 2 * splits
    else:
        splits = splits_for(call, variant, sequences * row_tiles, wave)
        items = sequences * row_tiles * splits
        slots = items if splits > 1 else 0
    band = (2 * MAX_LENGTH if side is None else min(side, 2 * MAX_LENGTH) for side in call.band)
    sizes = Sizes(
        sequences, call.q_len, call.kv_len, call.kv_heads, call.group, row_tiles, splits, *band
    )
    return DecodePlan(variant, sizes, items * call.kv_heads, slots)


def pieces_for(wave: int) -> int:
    """How many like pieces a ragged batch is cut into, for each key head."""
    return 4 * wave


def splits_for(call: Call, variant: Variant, units: int, wave: int) -> int:
    """How many programs share the keys of a row tile, when all tiles are cut alike."""
    keys = call.kv_len
    left, right = call.band
    if left is not None and right is not None:
        keys = min(keys, left + right + call.q_len)
    # What a mask hides is unknown here. Smaller pieces let the GPU even the work out.
    is_masked = call.mask_shape or call.bias_shape or call.mask_mod
    wanted = (8 * wave if is_masked else wave) // units
    # One program merges the splits, so past the root they cost more than they save.
    return max(min(wanted, math.isqrt(keys // variant.merged_rows), keys // variant.keys, 1024), 1)


def _variant(call: Call, machine: Machine, widths: Widths, tiles: Tiles, live_rows: int) -> Variant:
    value_width = widths.value
    shapes = (call.mask_shape, call.bias_shape)
    by_row = call.mask_mod or any(shape and shape[1:3] != (1, 1) for shape in shapes)
    mask_rows = live_rows if by_row else 1
    balanced = call.packed_queries or (call.seqlens and call.sequences <= _MAX_BALANCED_SEQUENCES)
    threads = 32 * tiles.warps
    return Variant(
        rows=tiles.rows,
        live_rows=live_rows,
        keys=tiles.keys,
        head_dim=call.head_dim,
        value_dim=call.value_dim,
        head_width=widths.head,
        tail_width=widths.tail,
        value_width=value_width,
        latent=widths.latent,
        page_size=call.page_size,
        sequences=next(w for w in PLAN_WIDTHS if w >= call.sequences + 2) if balanced else 0,
        packed=call.packed_queries,
        bottom_right=call.align == "bottom_right",
        banded=call.band != (None, None),
        mask_rows=mask_rows,
        scan_keys=min(8 * threads, 32 * threads // mask_rows),
        slot_size=_ceil(live_rows * (value_width + 2), 32) * 32 + 32,
        merged_rows=live_rows,
        merge_step=min(max(64 * threads // (live_rows * value_width), 1), 8),
        key_encoding=encoding_of(call.key_dtype, machine),
        value_encoding=encoding_of(call.value_dtype, machine),
        precision="tf32" if call.allow_tf32 or call.dtype != torch.float32 else "ieee",
        warps=tiles.warps,
        stages=tiles.stages,
    )


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _ceil(size: int, step: int) -> int:
    return -(-size // step)
