"""What the forward and backward kernels are given.

A program *owns* one tile of rows and *walks* over tiles of columns. Rows are queries and columns
are keys, except in the kernel for dK and dV, where it is the other way round. Each field below is
a Python value on the host and a Triton value in a kernel. A `tl.tensor` is a pointer, and a torch
tensor on the host. Code for a None is compiled out. Triton 3.6 fails on `is None` for a tuple that
holds a None, so a kernel asks the variant whether there is a function.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    import triton.language as tl

    from attn_dispatch.contract.call import Call
    from attn_dispatch.contract.machine import Machine

    from .._runtime.launch import View

GROUP_ROWS = 64  # of one warp group's matrix instruction on Hopper
WORD = 32  # columns in one word of `Bits`
WIDEST_STEP = 128  # `Bits` are padded to whole tiles of this many columns


class Variant(NamedTuple):
    """What a kernel is compiled for. No length, batch size or head count belongs here."""

    own: int  # rows of a tile
    step: int  # columns of a tile
    warps: int
    stages: int
    registers: int  # a cap for each thread, or 0
    tma: bool  # the walked tensors arrive as descriptors
    owns_keys: bool
    head_dim: int
    value_dim: int
    head_width: int  # `head_dim` as a power of two
    value_width: int  # likewise, or the share of it that one program writes
    precision: str  # of float32 products
    planes: bool  # or else they are made of bfloat16 products
    fast_tanh: bool
    natural: bool  # scores are kept in natural units, not in those of exp2
    bias_by_key: bool  # every query has the same bias
    shared_bias_grad: bool  # several programs add to one element of the bias's gradient
    shares_walks: bool  # see `Walk.parts`
    hopper: bool  # one of the kernels in `hopper`, which alone read the rest
    bias_tiles: bool  # TMA brings the bias
    own_stages: int
    tma_store: bool  # TMA writes the output, or dQ
    lagging: bool  # a step's sums for dK and dV end during the next step
    second_stages: int  # of the second walked tensor
    lean: bool  # shared memory has no room for the output beside dQ, or to rearrange a result
    head_columns: int  # those of `head_width` that products cover: a sum of two powers of two
    value_columns: int
    adds_queries: bool  # the kernel for dK and dV adds up dQ too
    only: str = ""  # "keys" or "values", where registers hold one of their gradients at a time
    # Generated functions. A `mask_mod` is here only if it was not written into `Bits`.
    mask_mod: Any = None
    score_mod: Any = None
    score_gradient: Any = None


class Dropout(NamedTuple):
    seed: tl.tensor  # one int64 on the device
    threshold: int  # a 31-bit draw below this is dropped
    boost: float  # 1 / (1 - p)


class Table(NamedTuple):
    """A tensor or a number that a function reads. A 0-D one has no sizes or strides."""

    pointer: tl.tensor
    gradient: tl.tensor | None  # contiguous float32
    sizes: tuple[int, ...] | None
    strides: tuple[int, ...] | None


class Captured(NamedTuple):
    tables: tuple[Table, ...] | None
    faults: tl.tensor | None  # one int32, which an index out of range sets


class Scoring(NamedTuple):
    """What `score_step` takes from a call, in every kernel."""

    scale: float
    softcap: float | None
    slopes: tl.tensor | None  # ALiBi's, (batch or 1, heads)
    slopes_stride: int
    captured: Captured | None = None  # if the call has a function


def scoring_of(call: Call, slopes: tl.tensor | None, captured: Captured | None = None) -> Scoring:
    stride = slopes.stride(0) if slopes is not None and len(slopes) > 1 else 0
    softcap = float(call.softcap) if call.softcap else None
    return Scoring(float(call.scale), softcap, slopes, stride, captured)


def encoding_of(dtype: torch.dtype | None, machine: Machine) -> str:
    """Of a Scaled tensor's bytes, as `widen.widened` names it; else ""."""
    if dtype == torch.float8_e4m3fn:  # before sm89, neither the card nor Triton has this type
        return "e4m3" if (machine.sm or 0) >= 89 else "e4m3 by bits"
    return "e5m2" if dtype else ""


class Packing(NamedTuple):
    cu_q: tl.tensor
    cu_k: tl.tensor
    sequences: int


class Problem(NamedTuple):
    """The sizes and options of a call."""

    batch: int
    heads: int
    group: int
    q_len: int
    kv_len: int
    left: int  # always finite
    right: int
    bottom_right: int  # 0 or 1
    scoring: Scoring
    padding_level: float | None  # with a bias: a row with no score above this is padding
    bias: View | None = None  # a View, with its keys padded to a multiple of 8
    dropout: Dropout | None = None
    packing: Packing | None = None
    lengths: tl.tensor | None = None
    starts: tl.tensor | None = None


class Bits(NamedTuple):
    """A bool mask as int32 words, (batch, heads, columns / 32, rows / rows_each)."""

    words: tl.tensor
    batch_stride: int
    head_stride: int
    word_stride: int
    rows_each: int  # rows that share a word


class Lists(NamedTuple):
    """The tiles that each program visits."""

    # (batch, heads, programs, 4): row tile, first entry, entries, and the slot for a partial
    # result, which is -1 when the program has the whole row.
    items: tl.tensor
    batch_stride: int  # in items
    head_stride: int
    entries: tl.tensor  # 2 * column tile + whether it is flagged. See `first_column`


class Walk(NamedTuple):
    """Which tiles are visited, in what order, and which parts of them are hidden."""

    programs: int  # for each head of each batch member
    together: int  # heads whose programs take turns
    lists: Lists | None = None  # without them, every tile in the band
    flagged_bits: Bits | None = None  # hold in flagged tiles
    bits: Bits | None = None  # hold in every tile
    heads_each: int | None = None  # query heads that share a head of `flagged_bits`
    parts: int | None = None  # programs that share each walk, and write their own sums


class Splits(NamedTuple):
    """Row tiles whose lists were shared out among several programs."""

    table: tl.tensor  # (batch, heads, count, 3): row tile, first slot, slots
    batch_stride: int  # in rows of the table
    head_stride: int
    count: int  # type: ignore[assignment]
    slots: int  # for each head of each batch member


class Route(NamedTuple):
    """A `Walk`, and what must be merged after it."""

    walk: Walk
    splits: Splits | None = None
