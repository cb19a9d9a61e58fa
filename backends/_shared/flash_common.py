"""What the kernels of FlashAttention's family share, whichever package they come in."""

from torch import Tensor

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.requirements import Rule

from .torch_kernel import GRID_LIMIT


def to_kernel(call: Call, x: Tensor) -> Tensor:
    """(batch, length, heads, dim); without the batch when sequences are packed."""
    return x[0].transpose(0, 1) if call.seqlens == "packed" else x.transpose(1, 2)


def from_kernel(call: Call, x: Tensor) -> Tensor:
    return (x[None] if call.packed_queries else x).transpose(1, 2)


def kernel_qkv(call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """As `to_kernel`, where queries alone may be packed."""
    rows = query[0].transpose(0, 1) if call.packed_queries else query.transpose(1, 2)
    return rows, to_kernel(call, key), to_kernel(call, value)


def is_cached(call: Call) -> bool:
    return call.seqlens in ("kv_lengths", "paged")


def left_aligned(call: Call) -> str | None:
    """These kernels put the last query at the last key. Says how a call departs from that."""
    positional = call.band != (None, None) or call.has_alibi
    if not positional or call.square or call.align == "bottom_right":
        return None
    if call.seqlens == "packed":
        return "cu_q and cu_k as two tensors"
    return "a cache" if call.seqlens else f"{call.q_len} by {call.kv_len}"


def overhanging_window(call: Call) -> str | None:
    """FlashAttention 2 takes a reach of the key length for no limit, which needs Lq <= Lk."""
    queries, keys = (call.max_q, call.max_k) if call.seqlens else (call.q_len, call.kv_len)
    return f"{queries} by {keys}" if call.window and not call.is_causal and queries > keys else None


RIGHT_ALIGNED = Rule(
    "feature",
    'equal lengths or align="bottom_right" wherever position matters',
    lambda call, _: left_aligned(call),
)
WINDOW_WITHIN_KEYS = Rule(
    "feature",
    "no more queries than keys for a two-sided window",
    lambda call, _: overhanging_window(call),
)
SEQUENCES_FIT_THE_GRID = Rule(
    "seqlen",
    f"at most {GRID_LIMIT} sequences",
    lambda call, _: (
        max(call.sequences, call.batch) > GRID_LIMIT and f"{call.sequences or call.batch}"
    ),
)
