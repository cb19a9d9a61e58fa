"""Kernels, variants and grids for a call: arithmetic on its description, with nothing measured."""

import torch

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

from .._tiled.arguments import GROUP_ROWS, encoding_of
from .arguments import Variant
from .tiles import Kernel, tiles_for

MAX_LENGTH = 2**29  # positions, slots and the distances between them stay within int32
LONGEST_RUN = 1024  # tokens
_LEAST_SPLIT = 64  # keys: one step, and few enough that the first-use check meets a split
_MOST_SPLITS = 64  # one program merges a row's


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
    """The tokens that one program of `gradients_by_key` walks over."""
    return min(max(4096 // call.group, 16), LONGEST_RUN)


def has_key_gradients(call: Call) -> bool:
    return call.training and not (call.key_dtype and call.value_dtype)


def backward_kernels(call: Call) -> tuple[Kernel, ...]:
    """Going by key reads the queries again for each pick, which pays when a pick is a block."""
    if not has_key_gradients(call):
        return ("by_query",)
    slots = call.batch * call.kv_heads * call.q_len * call.picked_keys
    fits_int32 = slots <= 2**33 and call.kv_heads * buckets_of(call) <= 2**29
    fits_registers = call.head_dim + call.value_dim <= 512
    goes_by_key = call.pick_block >= 16 and fits_registers and fits_int32
    return ("by_query", "by_key") if goes_by_key else ("scatter",)


def programs_for(call: Call, rows: int) -> int:
    return call.batch * call.kv_heads * call.q_len * -(-call.group // rows)


def splits_for(call: Call, machine: Machine, variant: Variant) -> int:
    """How many programs share a query's slots, so that few queries still fill the GPU."""
    wave = machine.multiprocessors * 8 // variant.warps
    return splits_among(call, wave // programs_for(call, variant.rows), _LEAST_SPLIT)


def splits_among(call: Call, programs: int, least_keys: int) -> int:
    worthwhile = min(call.picked_keys, call.kv_len) // least_keys
    return max(min(programs, worthwhile, _MOST_SPLITS), 1)


def variant_for(call: Call, machine: Machine, kernel: Kernel, is_latent: bool) -> Variant:
    tiles = tiles_for(call, machine, kernel, is_latent)
    assert tiles is not None
    rows, keys = (tiles.step, tiles.own) if kernel == "by_key" else (tiles.own, tiles.step)
    # Triton shares the stages among the loads of a chain: the list, any page table, the rows.
    chain = 3 if call.page_size and kernel != "by_key" else 2
    is_float = call.dtype == torch.float32
    return Variant(
        rows=rows,
        keys=keys,
        warps=tiles.warps,
        stages=tiles.ahead * chain + 1,
        part=tiles.part,
        halves=machine.sm == 90 and tiles.own == GROUP_ROWS and tiles.warps == 8,
        group=call.group,
        block=block_of(call),
        page_size=call.page_size,
        head_dim=call.head_dim,
        value_dim=call.value_dim,
        value_held=call.head_dim if is_latent else call.value_dim,
        key_encoding=encoding_of(call.key_dtype, machine),
        value_encoding=encoding_of(call.value_dtype, machine),
        precision="ieee" if is_float and not call.allow_tf32 else "tf32",
        natural=is_float or call.has_alibi,
    )
