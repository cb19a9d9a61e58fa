"""What a call can ask for, and `Call`: everything about one call but its tensors' values."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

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
    TOP_K = "top_k"
    SCALED = "scaled"  # keys or values are in 8 bits
    PACKED = "packed"
    KV_LENGTHS = "kv_lengths"
    PAGED = "paged"
    SOFTCAP = "softcap"
    ALIBI = "alibi"
    SINKS = "sinks"
    MASK_MOD = "mask_mod"
    SCORE_MOD = "score_mod"
    DROPOUT = "dropout"
    LSE = "lse"
    GQA = "gqa"  # fewer key and value heads than query heads
    VALUE_DIM = "value_dim"  # values are wider or narrower than keys
    LINEAR = "linear"
    LINEAR_STATE = "linear_state"  # a state goes in or comes out
    GATED = "gated"
    HEAD_DECAY = "head_decay"
    FEATURE_DECAY = "feature_decay"
    BETA = "beta"
    L2NORM = "l2norm"
    VALUE_HEADS = "value_heads"  # more value heads than query and key heads
    IN_PLACE = "in_place"  # the final state is written over the first
    BACKWARD = "backward"
    BIAS_GRAD = "bias_grad"
    SINKS_GRAD = "sinks_grad"
    ALIBI_GRAD = "alibi_grad"
    CAPTURED_GRAD = "captured_grad"  # of a tensor that `score_mod` captures
    LSE_GRAD = "lse_grad"
    DETERMINISTIC = "deterministic"  # torch.use_deterministic_algorithms is on
    EMPTY = "empty"  # some dimension is 0
    TRANSFORM = "transform"  # under torch.func or forward-mode AD


# These lists are closed. A new feature joins none: whatever serves it lists it by itself.
SOFTMAX_FEATURES = frozenset(
    {Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW, Feature.MASK, Feature.BIAS}
    | {Feature.BLOCK_SPARSE, Feature.PACKED, Feature.KV_LENGTHS, Feature.PAGED}
    | {Feature.SOFTCAP, Feature.ALIBI, Feature.SINKS, Feature.DROPOUT, Feature.LSE}
    | {Feature.GQA, Feature.VALUE_DIM, Feature.DETERMINISTIC, Feature.BACKWARD}
    | {Feature.BIAS_GRAD, Feature.SINKS_GRAD, Feature.ALIBI_GRAD, Feature.LSE_GRAD}
)
LINEAR_FEATURES = frozenset(
    {Feature.LINEAR, Feature.LINEAR_STATE, Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.MASK}
    | {Feature.GQA, Feature.VALUE_DIM, Feature.DETERMINISTIC, Feature.BACKWARD}
)
GATED_FEATURES = frozenset(
    {Feature.GATED, Feature.HEAD_DECAY, Feature.FEATURE_DECAY, Feature.BETA, Feature.L2NORM}
    | {Feature.VALUE_HEADS, Feature.LINEAR_STATE, Feature.IN_PLACE, Feature.CAUSAL, Feature.MASK}
    | {Feature.PACKED, Feature.VALUE_DIM, Feature.DETERMINISTIC, Feature.BACKWARD}
)
FUNCTION_FEATURES = frozenset({Feature.MASK_MOD, Feature.SCORE_MOD, Feature.CAPTURED_GRAD})


class Operand(NamedTuple):
    """A kind of tensor. Its checks, its arrangement and its slices follow from this."""

    # Sizes of a `Call`: "batch" or "sequences" if any, then heads, then the rest. "sequences" is
    # the batch, unless they are packed. With no dims, a tensor of any shape passes as it is.
    dims: str
    feature: Feature | None = None  # what a call asks for by having it
    grad: Feature | None = None  # and by wanting its gradient. With None, it takes none
    broadcasts: bool = False  # any size may be 1, and the first ones may be left out
    follows_layout: bool = False  # in "bshd", the length comes before the heads
    # "float" follows autocast, "wide" arrives as float32 or float64, and the rest as passed.
    dtype: Literal["bool", "index", "float", "wide", "own"] = "wide"
    contiguous: bool = False  # it arrives so, and with all its heads
    argument: str | None = None  # its name in errors, if that is not its own
    sample: Callable[[torch.Tensor], torch.Tensor] = torch.clone  # normal draws as likely values

    def order(self, bshd: bool = False) -> list[str]:
        dims = self.dims.split()
        return [dims[0], dims[2], dims[1], *dims[3:]] if bshd and self.follows_layout else dims


_ROWS = Operand("", grad=Feature.BACKWARD, follows_layout=True, dtype="float")
_SCORES = Operand("batch heads q_len kv_len", broadcasts=True)
_PER_HEAD = Operand("heads", broadcasts=True, contiguous=True)
_STATE = Operand("", Feature.LINEAR_STATE, Feature.BACKWARD)
_GATE = _ROWS._replace(dtype="own")
_SCALE = Operand(
    "sequences kv_heads", Feature.SCALED, broadcasts=True, sample=lambda x: 0.25 + x.sigmoid()
)
SCALES = ("key_scale", "value_scale")


def _decays(normal: torch.Tensor) -> torch.Tensor:
    """Most remember for long. Once a feature forgets all, which kernels treat apart."""
    decays = -(normal**4) / 128
    decays[:, :, decays.shape[2] // 2 :, 1:2][:, :, :1] = -100
    return decays


OPERANDS = {
    "query": _ROWS._replace(dims="batch heads q_len head_dim"),
    "key": _ROWS._replace(dims="batch kv_heads kv_len head_dim"),
    "value": _ROWS._replace(dims="batch value_heads kv_len value_dim"),
    "mask": _SCORES._replace(feature=Feature.MASK, dtype="bool", argument="attn_mask"),
    "bias": _SCORES._replace(
        feature=Feature.BIAS, grad=Feature.BIAS_GRAD, dtype="float", argument="a float attn_mask"
    ),
    "alibi_slopes": _PER_HEAD._replace(
        dims="batch heads",
        feature=Feature.ALIBI,
        grad=Feature.ALIBI_GRAD,
        sample=lambda x: abs(x) / 8,
    ),
    "sinks": _PER_HEAD._replace(feature=Feature.SINKS, grad=Feature.SINKS_GRAD),
    # The last dimension only repeats each pick, with a stride of 0. Its size is `TopK.block`.
    "picks": Operand(
        "batch kv_heads q_len picks pick_block",
        Feature.TOP_K,
        broadcasts=True,
        dtype="index",
        argument="a TopK attn_mask",
    ),
    "key_scale": _SCALE._replace(argument="a Scaled key"),
    "value_scale": _SCALE._replace(argument="a Scaled value"),
    "kv": _STATE._replace(dims="sequences kv_heads head_dim value_dim", argument="linear.state.kv"),
    "k_sum": _STATE._replace(
        dims="sequences kv_heads head_dim", argument="linear.state.k_sum", sample=abs
    ),
    "decay": _GATE._replace(
        dims="batch value_heads kv_len decay_dim",
        argument="linear.decay",
        sample=_decays,
    ),
    "beta": _GATE._replace(
        dims="batch value_heads kv_len beta_dim", argument="linear.beta", sample=torch.sigmoid
    ),
    "state": _STATE._replace(
        dims="sequences value_heads head_dim value_dim", dtype="own", argument="linear.state"
    ),
    # What functions read, of any dtype: see `program`.
    "captured": Operand("", grad=Feature.CAPTURED_GRAD, argument="score_mod"),
    "fixed": Operand("", argument="a function's tensor"),
    "number": Operand("", argument="a function's number", sample=lambda x: 100 + x),
    "number_small": Operand("", argument="a function's number"),
}
BATCH_DIMS = ("batch", "sequences")


def operand(name: str) -> Operand:
    """One row serves any number of tensors, if they are named "row:0", "row:1" and so on."""
    return OPERANDS[name.partition(":")[0]]


@dataclass(frozen=True)
class LinearSpec:
    """`Linear` without its tensors. A callable feature map has been applied already."""

    feature_map: Literal["elu", "relu"] | None
    normalize: bool
    eps: float
    has_state: bool
    return_state: bool


@dataclass(frozen=True, kw_only=True)
class GatedSpec:
    """`Gated` without its tensors. The dtype of one that is absent is None."""

    decay: Literal["head", "feature"] | None = None
    decay_dtype: torch.dtype | None = None
    beta_dtype: torch.dtype | None = None
    state_dtype: torch.dtype | None = None
    group: int = 1  # value heads for each query and key head
    l2norm: bool = False
    return_state: bool = False  # set with `in_place` too
    in_place: bool = False

    @property
    def has_beta(self) -> bool:
        return self.beta_dtype is not None

    @property
    def has_state(self) -> bool:
        return self.state_dtype is not None

    def features(self) -> list[Feature]:
        asked = {
            Feature.GATED: True,
            Feature.HEAD_DECAY: self.decay == "head",
            Feature.FEATURE_DECAY: self.decay == "feature",
            Feature.BETA: self.has_beta,
            Feature.L2NORM: self.l2norm,
            Feature.VALUE_HEADS: self.group != 1,
            Feature.LINEAR_STATE: self.has_state or self.return_state,
            Feature.IN_PLACE: self.in_place,
        }
        return [feature for feature, is_asked in asked.items() if is_asked]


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
    mask_mod: str | None = None  # the text of a `program`
    score_mod: str | None = None
    mask_shape: Shape | None = None  # 4-D, with 1 where it broadcasts
    bias_shape: Shape | None = None
    bias_dtype: torch.dtype | None = None
    block: int | None = None  # of the BlockSparse
    density: float = 1.0  # a guess, if the layout is on a GPU
    layout_on_gpu: bool = False  # so the host must not read it
    picks: int = 0  # for each query, under a TopK
    pick_block: int = 0  # keys in a pick; 0 without a TopK
    key_dtype: torch.dtype | None = None  # of a Scaled key's data
    value_dtype: torch.dtype | None = None
    seqlens: Literal["packed", "kv_lengths", "paged"] | None = None
    sequences: int = 0  # how many `seqlens` describes
    max_q: int = 0  # the longest sequence, with `seqlens`
    max_k: int = 0
    page_size: int = 0
    packed_queries: bool = False  # Packed, or Paged with cu_q
    square: bool = False  # each sequence is known to have as many queries as keys
    has_starts: bool = False  # KVLengths with starts
    # The other operands' names and shapes. A size that follows the call's is given by its name.
    operands: tuple[tuple[str, tuple[str | int, ...]], ...] = ()
    linear: LinearSpec | None = None
    gated: GatedSpec | None = None
    return_lse: bool = False
    training: bool = False  # a backward pass may follow
    gradients: frozenset[Feature] = frozenset()  # the `grad` of each operand that wants one
    frozen: tuple[str, ...] = ()  # captured tensors that want none, though others do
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
            self.mask_mod and Feature.MASK_MOD,
            self.score_mod and Feature.SCORE_MOD,
            self.dropout_p and Feature.DROPOUT,
            self.return_lse and Feature.LSE,
            self.heads != self.kv_heads and Feature.GQA,
            self.head_dim != self.value_dim and Feature.VALUE_DIM,
            linear and Feature.LINEAR,
            linear and (linear.has_state or linear.return_state) and Feature.LINEAR_STATE,
            self.training and Feature.BACKWARD,
            self.training and self.return_lse and Feature.LSE_GRAD,
            self.deterministic and Feature.DETERMINISTIC,
            (0 in sizes or (self.seqlens and not self.max_q * self.max_k)) and Feature.EMPTY,
            self.pick_block and not self.picks and Feature.EMPTY,
            self.transformed and Feature.TRANSFORM,
            *(self.gated.features() if self.gated else ()),
            *([operand(name).feature for name, _ in self.operands] if self.operands else ()),
        )
        object.__setattr__(self, "features", self.gradients.union(filter(None, asked)))

    def but(self, **changes: object) -> "Call":
        """`dataclasses.replace` at a quarter of the cost, which each new length pays."""
        return Call.of(self.__dict__ | changes)

    @staticmethod
    def of(fields: dict[str, object]) -> "Call":
        """A call that takes over this dict, which has every field."""
        call = object.__new__(Call)
        object.__setattr__(call, "__dict__", fields)
        call.__post_init__()
        return call

    def resized(self, **changes: object) -> "Call":
        """`but`, where the masks follow the new sizes in each dimension that they span."""
        call = self.but(**changes)
        sizes = (call.batch, call.heads, call.q_len, call.kv_len)
        mask, bias = (
            shape and tuple(1 if old == 1 else new for old, new in zip(shape, sizes, strict=True))
            for shape in (self.mask_shape, self.bias_shape)
        )
        return call.but(mask_shape=mask, bias_shape=bias) if mask or bias else call

    @property
    def has_alibi(self) -> bool:
        return Feature.ALIBI in self.features

    @property
    def has_sinks(self) -> bool:
        return Feature.SINKS in self.features

    @property
    def bias_grad(self) -> bool:
        return Feature.BIAS_GRAD in self.features

    @property
    def sinks_grad(self) -> bool:
        return Feature.SINKS_GRAD in self.features

    @property
    def kind(self) -> Literal["softmax", "sparse", "linear", "gated"]:
        if self.gated:
            return "gated"
        return "linear" if self.linear else "sparse" if self.block else "softmax"

    @property
    def group(self) -> int:
        """Query heads for each key and value head."""
        return self.heads // max(self.kv_heads, 1)

    @property
    def value_heads(self) -> int:
        """As many as `kv_heads`, but in a gated call, whose output has these heads too."""
        return self.kv_heads * self.gated.group if self.gated else self.kv_heads

    @property
    def picked_keys(self) -> int:
        """The keys that a query's picks stand for, padding and repeats included."""
        return self.picks * min(self.pick_block, self.kv_len)

    @property
    def returns_state(self) -> bool:
        spec = self.linear or self.gated
        return spec is not None and spec.return_state

    @property
    def band(self) -> Window:
        """How far a query sees to the left and to the right, causality included."""
        return self.window or (None, 0 if self.is_causal else None)

    def text(self, batch: object, q_len: object, kv_len: object) -> str:
        """The call in one line, with these in place of its sizes."""
        shown = sorted(self.features - {Feature.GQA, Feature.VALUE_DIM, Feature.VALUE_HEADS})
        return (
            f"{self.device} {dtype_name(self.dtype)}"
            f" q=({batch},{self.heads},{q_len},{self.head_dim})"
            f" kv=({batch},{self.value_heads},{kv_len},{self.value_dim})"
            + "".join(f" {feature}" for feature in shown)
        )

    def __str__(self) -> str:
        return self.text(self.batch, self.q_len, self.kv_len)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
