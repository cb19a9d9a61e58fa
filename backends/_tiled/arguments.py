"""What the forward and backward kernels are given.

A program *owns* one tile of rows and *walks* over tiles of columns. Rows are queries and columns
are keys, except in the kernel for dK and dV, where it is the other way round. Each field below is
a Python value on the host and a Triton value in a kernel. Code for a None is compiled out.
"""

from typing import Any, NamedTuple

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
    hopper: bool  # one of the kernels in `hopper`, which alone read the rest
    bias_tiles: bool  # TMA brings the bias
    own_stages: int
    tma_store: bool  # TMA writes the output, or dQ
    lagging: bool  # a step's sums for dK and dV end during the next step


class Dropout(NamedTuple):
    seed: Any  # one int64 on the device
    threshold: Any  # a 31-bit draw below this is dropped
    boost: Any  # 1 / (1 - p)


class Slopes(NamedTuple):
    pointer: Any
    batch_stride: Any


class Packing(NamedTuple):
    cu_q: Any
    cu_k: Any
    sequences: Any


class Problem(NamedTuple):
    """The sizes and options of a call."""

    batch: Any
    heads: Any
    group: Any
    q_len: Any
    kv_len: Any
    left: Any  # always finite
    right: Any
    bottom_right: Any  # 0 or 1
    scale: Any
    softcap: Any
    padding_level: Any  # with a bias: a row with no score above this is padding
    bias: Any = None  # a View, with its keys padded to a multiple of 8
    slopes: Any = None
    dropout: Any = None
    packing: Any = None
    lengths: Any = None
    starts: Any = None


class Bits(NamedTuple):
    """A bool mask as int32 words, (batch, heads, columns / 32, rows / rows_each)."""

    words: Any
    batch_stride: Any
    head_stride: Any
    word_stride: Any
    rows_each: Any  # rows that share a word


class Lists(NamedTuple):
    """The tiles that each program visits."""

    # (batch, heads, programs, 4): row tile, first entry, entries, and the slot for a partial
    # result, which is -1 when the program has the whole row.
    items: Any
    batch_stride: Any  # in items
    head_stride: Any
    entries: Any  # 2 * column tile + whether it is flagged


class Walk(NamedTuple):
    """Which tiles are visited, in what order, and which parts of them are hidden."""

    programs: Any  # for each head of each batch member
    together: Any  # heads whose programs take turns
    lists: Any = None  # without them, every tile in the band
    flagged_bits: Any = None  # hold in flagged tiles
    bits: Any = None  # hold in every tile


class Splits(NamedTuple):
    """Row tiles whose lists were shared out among several programs."""

    table: Any  # (batch, heads, count, 3): row tile, first slot, slots
    batch_stride: Any  # in rows of the table
    head_stride: Any
    count: Any
    slots: Any  # for each head of each batch member


class Route(NamedTuple):
    """A `Walk`, and what must be merged after it."""

    walk: Walk
    splits: Splits | None = None
