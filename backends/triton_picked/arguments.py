"""What the kernels for picked keys are given. A `tl.tensor` is a pointer; a None is compiled out.

Each query has a *list*: the blocks that it has picked and can see, in order and once each. Laid end
to end, the keys of those blocks are its *slots*. Only the first block and the last can be partly
hidden, so the slots that it sees are one run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import triton.language as tl

    from .._runtime.launch import Strided, View
    from .._tiled.arguments import Scoring
    from .._tiled.device.backward import Statistics


class Variant(NamedTuple):
    """What a kernel is compiled for. No length and no count of picks is among it."""

    rows: int  # of queries in a tile, each one head of one token
    keys: int
    warps: int
    stages: int
    part: int  # a row is held in tiles of at most this many columns
    # Two warp groups share a tile of scores. Their sums leave no registers for addresses that are
    # hoisted out of a loop.
    halves: bool
    group: int
    block: int
    page_size: int  # 0 without pages
    head_dim: int
    value_dim: int
    value_held: int  # the dim whose parts a value has: the key's, if it is latent
    key_encoding: str  # of a Scaled one's bytes, as `widen.widened` names it; else ""
    value_encoding: str
    precision: str
    natural: bool  # these three are as in the tiled kernels
    fast_tanh: bool = False
    score_mod: None = None


class Sizes(NamedTuple):
    sequences: int
    q_len: int
    kv_len: int
    kv_heads: int
    pick_heads: int  # 1, or as many


class Lists(NamedTuple):
    """With a row for each (batch, pick_heads, q_len)."""

    blocks: tl.tensor  # int32 (rows, width)
    width: int
    records: tl.tensor  # int32 (rows, fields of a `Record`)


class Record(NamedTuple):
    """One query. Keys count from the start of its sequence."""

    listed: tl.tensor  # blocks
    first_slot: tl.tensor
    end_slot: tl.tensor
    sequence: tl.tensor
    origin: tl.tensor  # the row of key 0, among packed keys
    position: tl.tensor
    first_key: tl.tensor  # these two bound what it could see, had it picked everything
    end_key: tl.tensor


class Cache(NamedTuple):
    key: View
    value: View | None  # None if it is the key's first columns
    table: tl.tensor | None
    pages: int
    key_scale: Strided | None  # by sequence and key head
    value_scale: Strided | None


class Problem(NamedTuple):
    query: View
    cache: Cache
    lists: Lists
    scoring: Scoring
    sizes: Sizes


class Totals(NamedTuple):
    """Float32 gradients that start as zeros, and that programs add to. A Scaled takes none."""

    key: View | None
    value: View | None


class LatentGradients(NamedTuple):
    """Of Hopper's backward kernel."""

    out: View
    out_grad: View
    statistics: Statistics
    query: View
    key: View  # these two are `Totals`
    value: View
