"""What a search takes in memory, and its limits. Importing this imports no Triton."""

import functools
import math

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.program import parse

from ..._shared.repairs import round_up
from ..arguments import WIDEST_STEP
from ..host import tiles

MOST_ENTRIES = 2**30  # in the lists of one kernel, at four bytes each
MOST_PICKED_PAIRS = 2**34  # at a bit each
LEAST_ROOM = 2**26  # bytes that a function's bits may take, however small the query is


def side_for(block: int) -> int:
    """The tiles' largest side for a layout that is not read: one that divides its blocks if any."""
    if block % 64 == 0:
        return 64 if block % 128 else 128
    if block < 64 and block % 16 == 0:
        return 16 if block % 32 else 32
    return 32 if 8 < block < 64 else 64


def members_of_mask(call: Call) -> tuple[int, int]:
    """The batch entries and heads for which the band or a `mask_mod` may differ."""
    by_entry, by_head = (call.mask_mod and parse(call.mask_mod).uses(x) for x in "bh")
    return call.batch if by_entry or call.seqlens else 1, call.heads if by_head else 1


def mask_fits(call: Call) -> bool:
    """Whether a `mask_mod` may be written as bits, which come in whole tiles."""
    pairs = math.prod(round_up(length, WIDEST_STEP) for length in (call.q_len, call.kv_len))
    return math.prod(members_of_mask(call)) * pairs <= 8 * room_for(call)


def room_for(call: Call) -> int:
    """Bytes that a function's bits or lists may take: as many as the query has in 16 bits."""
    return max(LEAST_ROOM, 2 * call.batch * call.heads * call.q_len * call.head_dim)


@functools.lru_cache(maxsize=256)
def layout_fits(call: Call, machine: Machine, members: int) -> bool:
    """Whether lists can have room for every tile of so many batch entries and heads."""
    side, spare = side_for(call.block or 1), call.sequences + 2 if call.packed_queries else 0
    longest = max(call.q_len, call.kv_len)
    return all(
        members * ((call.q_len + 128) * (call.kv_len + 128) + spare * x.own * longest)
        <= MOST_ENTRIES * x.own * x.step
        for x in (*tiles.portable(call, machine, side), *tiles.choose(call, machine, side))
    )


def picked_pairs(call: Call) -> int:
    if not call.pick_block:
        return 0
    batch, heads, *_ = dict(call.operands)["picks"]
    entries = 1 if batch == 1 and not call.seqlens else call.batch
    return entries * (1 if heads == 1 else call.kv_heads) * call.q_len * call.kv_len
