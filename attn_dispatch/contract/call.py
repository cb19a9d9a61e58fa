"""`Call`: everything about one attention call but its tensors."""

import enum
from dataclasses import dataclass, field
from typing import Literal

import torch

Shape = tuple[int, ...]
Window = tuple[int | None, int | None]

# Up to this many queries, a call is bound by reading its keys.
DECODE_QUERIES = 16


class Feature(enum.StrEnum):
    """Something a call asks for. A backend serves only the features that it lists."""

    CAUSAL = "causal"
    BOTTOM_RIGHT = "bottom_right"
    WINDOW = "window"
    MASK = "mask"
    BIAS = "bias"
    BLOCK_SPARSE = "block_sparse"
    PACKED = "packed"
    KV_LENGTHS = "kv_lengths"
    PAGED = "paged"
    SOFTCAP = "softcap"
    ALIBI = "alibi"
    SINKS = "sinks"
    DROPOUT = "dropout"
    LSE = "lse"
    GQA = "gqa"  # fewer key and value heads than query heads
    VALUE_DIM = "value_dim"  # values are wider or narrower than keys
    LINEAR = "linear"
    LINEAR_STATE = "linear_state"  # a state goes in or comes out
    BACKWARD = "backward"
    BIAS_GRAD = "bias_grad"
    SINKS_GRAD = "sinks_grad"
    ALIBI_GRAD = "alibi_grad"
    LSE_GRAD = "lse_grad"
    DETERMINISTIC = "deterministic"  # torch.use_deterministic_algorithms is on
    EMPTY = "empty"  # some dimension is 0
    TRANSFORM = "transform"  # under torch.func or forward-mode AD


@dataclass(frozen=True)
class LinearSpec:
    """`Linear` without its tensors. A callable feature map has been applied already."""

    feature_map: Literal["elu", "relu"] | None
    normalize: bool
    eps: float
    has_state: bool
    return_state: bool


@dataclass(frozen=True, kw_only=True)
class Call:
    """A frozen, hashable description of a call on 4-D tensors.

    Options arrive in their plainest form: `scale` is positive, `is_causal` is set exactly when
    no query sees to its right, and a window side or an alignment that changes nothing is gone.
    """

    device: str
    dtype: torch.dtype
    batch: int  # of the query: 1 when queries are packed
    heads: int
    kv_heads: int
    q_len: int  # of the tensor: the total when packed
    kv_len: int  # likewise; table width times page size when paged
    head_dim: int
    value_dim: int
    scale: float = 1.0
    is_causal: bool = False
    align: Literal["top_left", "bottom_right"] = "top_left"
    window: Window | None = None  # its right side is 0 when causal
    dropout_p: float = 0.0
    softcap: float | None = None
    mask_shape: Shape | None = None  # 4-D, with 1 where it broadcasts
    bias_shape: Shape | None = None
    bias_dtype: torch.dtype | None = None
    block: int | None = None  # of the BlockSparse
    density: float = 1.0
    seqlens: Literal["packed", "kv_lengths", "paged"] | None = None
    sequences: int = 0  # how many `seqlens` describes
    max_q: int = 0  # the longest sequence, with `seqlens`
    max_k: int = 0
    page_size: int = 0
    packed_queries: bool = False  # Packed, or Paged with cu_q
    square: bool = False  # each sequence is known to have as many queries as keys
    has_starts: bool = False  # KVLengths with starts
    has_alibi: bool = False
    has_sinks: bool = False
    linear: LinearSpec | None = None
    return_lse: bool = False
    training: bool = False  # a backward pass may follow
    bias_grad: bool = False
    sinks_grad: bool = False
    alibi_grad: bool = False
    deterministic: bool = False
    allow_tf32: bool = False
    transformed: bool = False
    # Query, key and value have dense rows that start on 16 bytes, and no zero stride.
    aligned: bool = True
    strides: tuple[Shape, ...] = ()  # of query, key and value as they were passed
    features: frozenset[Feature] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        linear = self.linear
        sizes = (self.batch, self.heads, self.q_len, self.kv_len, self.head_dim, self.value_dim)
        asked = (
            self.is_causal and Feature.CAUSAL,
            self.align == "bottom_right" and Feature.BOTTOM_RIGHT,
            self.window and Feature.WINDOW,
            self.mask_shape and Feature.MASK,
            self.bias_shape and Feature.BIAS,
            self.block and Feature.BLOCK_SPARSE,
            self.seqlens and Feature(self.seqlens),
            self.softcap and Feature.SOFTCAP,
            self.has_alibi and Feature.ALIBI,
            self.has_sinks and Feature.SINKS,
            self.dropout_p and Feature.DROPOUT,
            self.return_lse and Feature.LSE,
            self.heads != self.kv_heads and Feature.GQA,
            self.head_dim != self.value_dim and Feature.VALUE_DIM,
            linear and Feature.LINEAR,
            linear and (linear.has_state or linear.return_state) and Feature.LINEAR_STATE,
            self.training and Feature.BACKWARD,
            self.bias_grad and Feature.BIAS_GRAD,
            self.sinks_grad and Feature.SINKS_GRAD,
            self.alibi_grad and Feature.ALIBI_GRAD,
            self.training and self.return_lse and Feature.LSE_GRAD,
            self.deterministic and Feature.DETERMINISTIC,
            (0 in sizes or (self.seqlens and not self.max_q * self.max_k)) and Feature.EMPTY,
            self.transformed and Feature.TRANSFORM,
        )
        object.__setattr__(self, "features", frozenset(filter(None, asked)))

    def but(self, **changes: object) -> "Call":
        """`dataclasses.replace` at a quarter of the cost, which each new length pays."""
        changed = object.__new__(Call)
        changed.__dict__.update(self.__dict__, **changes)
        changed.__post_init__()
        return changed

    @property
    def kind(self) -> Literal["softmax", "sparse", "linear"]:
        return "linear" if self.linear else "sparse" if self.block else "softmax"

    @property
    def group(self) -> int:
        """Query heads for each key and value head."""
        return self.heads // max(self.kv_heads, 1)

    @property
    def band(self) -> Window:
        """How far a query sees to the left and to the right, causality included."""
        return self.window or (None, 0 if self.is_causal else None)

    def __str__(self) -> str:
        shown = sorted(self.features - {Feature.GQA, Feature.VALUE_DIM})
        return (
            f"{self.device} {dtype_name(self.dtype)}"
            f" q=({self.batch},{self.heads},{self.q_len},{self.head_dim})"
            f" kv=({self.batch},{self.kv_heads},{self.kv_len},{self.value_dim})"
            + "".join(f" {feature}" for feature in shown)
        )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
