"""What the host hands to the decode kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import triton.language as tl

    from .._runtime.launch import Strided
    from .._tiled.arguments import Scoring


class Variant(NamedTuple):
    """Everything that the kernel is compiled for. No length is among it."""

    rows: int  # in a tile: at least the 16 of a matrix instruction
    live_rows: int  # the leading ones that can hold a query
    keys: int  # in one step of the loop
    head_dim: int
    value_dim: int
    head_width: int  # powers of two: a key's leading columns, the rest of them or 0, and a value
    tail_width: int
    value_width: int
    latent: bool  # the key's leading columns are the value
    page_size: int  # 0 without pages
    sequences: int  # the width of the plan made on the device; 0 if the host's plan is used
    packed: bool
    bottom_right: bool
    banded: bool
    mask_rows: int  # 1 if the rows of a tile share one row of the mask and the bias
    scan_keys: int  # of the mask, looked at in one step
    slot_size: int
    merged_rows: int  # whose splits one program merges
    merge_step: int
    key_encoding: str  # of a Scaled one's bytes, as `widen.widened` names it; else ""
    value_encoding: str
    precision: str
    warps: int
    stages: int
    natural: bool = True  # these four are as in the tiled kernels
    fast_tanh: bool = False
    mask_mod: Any = None
    score_mod: Any = None


class Sizes(NamedTuple):
    sequences: int
    q_len: int
    kv_len: int
    kv_heads: int
    group: int
    row_tiles: int
    splits: int  # of each row tile; or of the whole batch, if the plan is made on the device
    left: int  # how far a query sees
    right: int


class Cache(NamedTuple):
    lengths: tl.tensor | None = None
    starts: tl.tensor | None = None
    cu_q: tl.tensor | None = None
    table: tl.tensor | None = None
    pages: int | None = None


class Options(NamedTuple):
    scoring: Scoring
    mask: Strided | None
    bias: Strided | None
    sinks: tl.tensor | None
    key_scale: Strided | None  # by sequence and key head
    value_scale: Strided | None
