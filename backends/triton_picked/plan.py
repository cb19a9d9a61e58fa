"""Tiles and splits for a call: arithmetic on its description. Importing this imports no Triton."""

from typing import Literal, NamedTuple

import torch

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

from .._tiled.host.tiles import width_of
from .arguments import Variant

MAX_LENGTH = 2**29  # positions, slots and the distances between them stay within int32
LONGEST_RUN = 1024  # tokens
Kernel = Literal["forward", "by_query", "by_key"]


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    part: int


def block_of(call: Call) -> int:
    return min(call.pick_block, MAX_LENGTH)


def pick_heads_of(call: Call) -> int:
    return 1 if dict(call.operands)["picks"][1] == 1 else call.kv_heads


def buckets_of(call: Call) -> int:
    """The blocks of all the sequences."""
    if call.seqlens == "packed":
        return call.kv_len // block_of(call) + call.sequences
    return (call.sequences or call.batch) * -(-call.kv_len // block_of(call))


def run_length(call: Call) -> int:
    return min(max(4096 // call.group, 16), LONGEST_RUN)


def has_key_gradients(call: Call) -> bool:
    return call.training and not (call.key_dtype and call.value_dtype)


def goes_by_key(call: Call) -> bool:
    return has_key_gradients(call) and call.pick_block >= 16 and call.head_dim + call.value_dim <= 512


def tiles_for(call: Call, machine: Machine, kernel: Kernel, is_latent: bool) -> Tiles:
    return Tiles(16, 32, 4, 3, max(width_of(max(call.head_dim, call.value_dim) + 1) // 2, 16))


def splits_for(call: Call, machine: Machine, variant: Variant) -> int:
    programs = call.batch * call.kv_heads * call.q_len * -(-call.group // variant.rows)
    return max(min(machine.multiprocessors // programs, call.picked_keys // 128), 1)


def variant_for(call: Call, machine: Machine, kernel: Kernel, is_latent: bool) -> Variant:
    tiles = tiles_for(call, machine, kernel, is_latent)
    own = tiles.keys if kernel == "by_key" else tiles.rows
    is_float = call.dtype == torch.float32
    return Variant(
        *tiles,
        halves=machine.sm == 90 and own == 64 and tiles.warps == 8,
        group=call.group,
        block=block_of(call),
        page_size=call.page_size,
        head_dim=call.head_dim,
        value_dim=call.value_dim,
        value_held=call.head_dim if is_latent else call.value_dim,
        key_encoding=_encoding(call.key_dtype, machine),
        value_encoding=_encoding(call.value_dtype, machine),
        precision="ieee" if is_float and not call.allow_tf32 else "tf32",
        natural=is_float or call.has_alibi,
    )


def _encoding(dtype: torch.dtype | None, machine: Machine) -> str:
    if dtype == torch.float8_e4m3fn:  # before sm89, neither the card nor Triton has this type
        return "e4m3" if (machine.sm or 0) >= 89 else "e4m3 by bits"
    return "e5m2" if dtype else ""


def programs_for(call: Call, variant: Variant) -> int:
    return call.batch * call.kv_heads * call.q_len * -(-call.group // variant.rows)
