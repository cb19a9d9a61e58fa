"""A roofline model: the seconds that a call's launches, operations and bytes take."""

from attn_dispatch.contract.call import Call, GatedSpec
from attn_dispatch.contract.machine import Machine

TRAINING_COST = 4.0  # of a forward and a backward pass, in forward passes
TILE_SET_UP = 128  # starting and ending a tile of queries takes as long as this many keys


def all_pairs(call: Call) -> float:
    """Query-key pairs that a kernel visits if it skips nothing."""
    return call.batch * call.heads * call.q_len * call.kv_len


def live_pairs(call: Call) -> float:
    """Query-key pairs left by causality, the window, packing, picks and the block layout."""
    q_len, kv_len = float(call.q_len), float(call.kv_len)
    if call.packed_queries:
        q_len /= max(call.sequences, 1)
    if call.seqlens == "packed":
        kv_len /= max(call.sequences, 1)
    keys = kv_len
    left, right = call.band
    if call.is_causal:
        diagonal = min(q_len, kv_len) / 2
        keys = kv_len - diagonal if call.align == "bottom_right" else diagonal
    if left is not None and right is not None:
        keys = min(keys, left + right + 1)
    if call.pick_block:
        keys = min(keys, call.picked_keys)
    return call.batch * call.heads * call.q_len * keys * call.density


def tiled_pairs(call: Call, tile: int, pairs: float | None = None) -> float:
    """What `pairs`, or the live ones, cost a kernel that takes `tile` queries at a time."""
    rows = call.batch * call.heads * call.q_len
    filled = call.q_len / (-(-call.q_len // tile) * tile)
    return ((live_pairs(call) if pairs is None else pairs) + rows * TILE_SET_UP) / filled


def operations(call: Call, pairs: float | None = None) -> float:
    """Floating-point operations of the forward pass."""
    if call.gated:  # the delta rule reads the state once more, and solves a triangle
        rate = 8.0 if call.gated.has_beta else 4.0
        return rate * call.batch * call.value_heads * call.q_len * call.head_dim * call.value_dim
    if call.linear:
        return 4.0 * call.batch * call.heads * call.q_len * call.head_dim * call.value_dim
    return 2.0 * (live_pairs(call) if pairs is None else pairs) * (call.head_dim + call.value_dim)


def key_bytes(call: Call) -> float:
    """The size of the keys and values."""
    batch = call.sequences if call.seqlens == "paged" else call.batch
    width = call.head_dim * (call.key_dtype or call.dtype).itemsize
    width += call.value_dim * (call.value_dtype or call.dtype).itemsize
    keys = batch * call.kv_len
    if call.pick_block:
        keys = min(keys, call.batch * call.q_len * call.picked_keys)
    return call.kv_heads * keys * width


def least_bytes(call: Call) -> float:
    """Bytes of the forward pass, with each input read once and the output written once."""
    if call.gated:
        return _gated_bytes(call, call.gated)
    width = (call.head_dim + call.value_dim) * call.dtype.itemsize
    return call.batch * call.heads * call.q_len * width + key_bytes(call)


def _gated_bytes(call: Call, gated: GatedSpec) -> float:
    token = 2 * (call.heads * call.head_dim + call.value_heads * call.value_dim)
    gates = gated.has_beta + {None: 0, "head": 1, "feature": call.head_dim}[gated.decay]
    token = token * call.dtype.itemsize + 4 * call.value_heads * gates
    state = 4 * (call.sequences or call.batch) * call.value_heads * call.head_dim * call.value_dim
    return call.batch * call.q_len * token + state * (gated.has_state + gated.return_state)


def seconds(
    call: Call,
    machine: Machine,
    *,
    efficiency: float = 0.5,
    pairs: float | None = None,
    extra_bytes: float = 0.0,
    launches: float = 3,
) -> float:
    """Estimate a call, with its backward pass if it has one.

    The keywords describe the forward pass: the share of the peak matrix rate that it reaches,
    the pairs that it visits, the bytes that it moves beyond the least, and its host time,
    counted in operators.
    """
    peak = machine.half_flops if call.dtype.itemsize == 2 else machine.float_flops
    compute = operations(call, pairs) / (peak * efficiency)
    memory = (least_bytes(call) + extra_bytes) / machine.bandwidth
    forward = max(compute, memory) + launches * machine.launch
    return TRAINING_COST * forward if call.training else forward
