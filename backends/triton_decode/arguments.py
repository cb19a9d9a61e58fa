"""What the host hands to the decode kernel."""

from typing import Any, NamedTuple


class Variant(NamedTuple):
    """Everything that the kernel is compiled for. No length is among it."""

    rows: int  # in a tile: at least the 16 of a matrix instruction
    live_rows: int  # the leading ones that can hold a query
    keys: int  # in one step of the loop
    head_dim: int
    value_dim: int
    head_width: int  # the dims, rounded up to a power of two
    value_width: int
    page_size: int  # 0 without pages
    sequences: int  # the width of the plan made on the device; 0 if the host's plan is used
    packed: bool
    bottom_right: bool
    banded: bool
    mask_rows: int  # 1 if the rows of a tile share one row of the mask and the bias
    scan_keys: int  # of the mask, looked at in one step
    slot_size: int
    merge_step: int
    precision: str
    fast_tanh: bool
    warps: int
    stages: int


class Sizes(NamedTuple):
    sequences: Any
    q_len: Any
    kv_len: Any
    kv_heads: Any
    group: Any
    row_tiles: Any
    splits: Any  # of each row tile; or of the whole batch, if the plan is made on the device
    left: Any  # how far a query sees
    right: Any
    scale: Any
    softcap: Any


class Cache(NamedTuple):
    lengths: Any = None
    starts: Any = None
    cu_q: Any = None
    table: Any = None
    pages: Any = None


class Options(NamedTuple):
    mask: Any = None
    bias: Any = None
    slopes: Any = None
    sinks: Any = None
