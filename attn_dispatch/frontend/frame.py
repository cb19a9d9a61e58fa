"""Checks that a call's tensors fit together, and finds the frame that they broadcast to.

Dynamo traces this module, so it keeps to plain Python. A traced size may depend on data: what is
not `surely` wrong with it is left to the operator, which checks again when the graph runs.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import BATCH_DIMS, DECODE_QUERIES, SCALES, Shape, operand
from attn_dispatch.frontend.arguments import (
    FLOATS,
    SOFTMAX_ARGUMENTS,
    GatedOptions,
    Options,
    check_tensor,
    checked_count,
    clash,
    unlisted,
)
from attn_dispatch.options import top_k
from attn_dispatch.options.scaled import FLOAT8
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged
from attn_dispatch.torch_private import surely

_DTYPES: dict[str, tuple[torch.dtype, ...]] = {"bool": (torch.bool,), "index": top_k.INDEX_DTYPES}


class Frame(NamedTuple):
    """The sizes that a call's tensors broadcast to."""

    batch: Shape  # at least one dimension
    sequences: Shape  # the same, unless they are packed
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    value_heads: int  # `kv_heads`, but in a gated call
    rank: int  # of the output
    dtype: torch.dtype  # after autocast
    autocast: bool
    bshd: bool
    shared: Shape  # batch dimensions (beams) whose entries share keys
    as_rows: bool  # they are folded into the query's rows, which is a view; else into its heads
    lengths_shape: Shape  # how KVLengths lines up with the batch
    traced: bool  # so that a size may depend on data


def frame_of(x: Inputs, options: Options) -> Frame:
    """Check the tensors of a call whose options have been checked."""
    bshd = options.layout == "bshd"
    traced = torch.compiler.is_compiling() or type(x.query) not in torch_private.PLAIN_TENSORS
    usual = not traced and _are_usual(x)
    rank = 4 if usual else _checked_rank(x, bshd)
    q: Shape
    if usual and not bshd:
        q, k, v = tuple(x.query.shape), tuple(x.key.shape), tuple(x.value.shape)
    else:
        q, k, v = [_padded_shape(tensor, max(rank, 4), bshd) for tensor in x.qkv]
    if q[-1] != k[-1]:
        raise ValueError(f"query and key must have one head dim, got {q[-1]} and {k[-1]}")
    if surely(k[-2] != v[-2]):
        raise ValueError(f"key and value must have one length, got {k[-2]} and {v[-2]}")
    if isinstance(options.linear, GatedOptions):
        heads = kv_heads = _gated_heads(q[-3], k[-3], v[-3], options.enable_gqa)
        value_heads = v[-3]
        _check_gated(x, options.linear, q[-2], k[-2])
    else:
        heads, kv_heads = _heads(q[-3], k[-3], v[-3], options.enable_gqa)
        value_heads = kv_heads
    if options.linear is not None and isinstance(x.seqlens, (KVLengths, Paged)):
        raise ValueError(f"linear attention cannot take seqlens={type(x.seqlens).__name__}")
    batch, kv_len = q[:-3], k[-2]
    alike = usual and q[0] == k[0] == v[0]
    key_batch = batch if alike else _broadcast(x, k[:-3], v[:-3])
    if isinstance(x.seqlens, Paged):
        kv_len *= _check_paged(x, x.seqlens, batch)
    elif not alike:
        batch = _broadcast(x, batch, key_batch)
    lengths_shape = _check_seqlens(x, batch, key_batch)
    shared = () if alike else _beams(batch, key_batch, lengths_shape)
    may_fold = shared and heads and _is_decoding(q[-2]) and not isinstance(x.seqlens, Paged)
    shared = shared if may_fold and not unlisted(x, options, SOFTMAX_ARGUMENTS) else ()
    positional = options.is_causal or options.window is not None or x.alibi_slopes is not None
    as_rows = bool(shared) and not positional and surely(q[-2] == 1)
    sequences = batch
    if isinstance(x.seqlens, (Packed, Paged)) and x.seqlens.cu_q is not None:
        sequences = (*batch[:-1], x.seqlens.cu_q.shape[0] - 1)
    sizes = (batch, sequences, heads, kv_heads, q[-2], kv_len, q[-1], v[-1], value_heads)
    dtype, autocast = (x.query.dtype, False) if usual else _dtype(x)
    frame = Frame(*sizes, rank, dtype, autocast, bshd, shared, as_rows, lengths_shape, traced)
    for name, tensor in x.optional().items():
        _check_operand(x, frame, name, tensor)
    if x.sparse is not None:
        shape = x.sparse.fitted(frame.q_len, kv_len).shape
        blocks = (*batch, heads, *shape[-2:])
        _check_broadcasts("attn_mask's layout", shape, blocks, "..., heads, rows, columns")
    if options.linear is not None and x.mask is not None:
        padding = (*batch, heads if heads == kv_heads == value_heads else 1, 1, kv_len)
        name = "linear attention takes a key-padding mask only: attn_mask"
        _check_broadcasts(name, x.mask.shape, padding, "..., heads, 1, kv_len")
    return frame


def _are_usual(x: Inputs) -> bool:
    """Whether query, key and value are 4-D and of one kind. A new length then skips some checks."""
    q, k, v = x.qkv
    return (
        type(k) is type(v) is Tensor
        and q.ndim == k.ndim == v.ndim == 4
        and q.dtype is k.dtype is v.dtype in FLOATS
        and q.layout is k.layout is v.layout is torch.strided
        and q.device == k.device == v.device
        and not (x.extras and x.extras.keys() & SCALES)
        and (q.is_cuda or q.is_cpu)  # whose autocast `any_autocast` is sure to see
        and not torch_private.any_autocast()
    )


def _checked_rank(x: Inputs, bshd: bool) -> int:
    for name, tensor in (("query", x.query), ("key", x.key), ("value", x.value)):
        _check_beside(x, name, tensor, FLOAT8 if f"{name}_scale" in x.extras else FLOATS)
        if tensor.ndim < 2 + bshd:
            dims = "length, heads, dim" if bshd else "length, dim"
            raise ValueError(f"{name} must be (..., {dims}), got shape {tuple(tensor.shape)}")
    return max(x.query.ndim, x.key.ndim, x.value.ndim)


def _beams(batch: Shape, key_batch: Shape, lengths_shape: Shape) -> Shape:
    return tuple(
        i
        for i, (size, keys, own) in enumerate(zip(batch, key_batch, lengths_shape, strict=True))
        if surely(keys == 1) and surely(own == 1) and surely(size > 1)
    )


def _is_decoding(q_len: int) -> bool:
    """An export must serve every length that it was asked to. A compiler may make two graphs."""
    holds = torch_private.always if torch_private.exporting() else surely
    return holds(q_len <= DECODE_QUERIES)


def _padded_shape(x: Tensor, rank: int, bshd: bool) -> Shape:
    shape = (1,) * (rank - x.ndim) + tuple(x.shape)
    return (*shape[:-3], shape[-2], shape[-3], shape[-1]) if bshd else shape


def _check_beside(x: Inputs, name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, tensor)
    if tensor.dtype not in dtypes:
        wanted, is_cache = " or ".join(map(str, dtypes)), name in ("key", "value")
        fix = f": pass Scaled({name}, scale)" if is_cache and tensor.dtype in FLOAT8 else ""
        raise TypeError(f"{name} must be {wanted}, got {tensor.dtype}{fix}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {tensor.layout}")
    if tensor.device != x.query.device:
        raise ValueError(f"{name} is on {tensor.device}, but query is on {x.query.device}")


def _dtype(x: Inputs) -> tuple[torch.dtype, bool]:
    device = x.query.device.type
    dtypes = [x.query.dtype if t.dtype in FLOAT8 else t.dtype for t in x.qkv]
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    if autocast:
        low = torch.get_autocast_dtype(device)
        dtypes = [dtype if dtype == torch.float64 else low for dtype in dtypes]
    if not dtypes[0] == dtypes[1] == dtypes[2]:
        raise TypeError(
            "query, key and value must have one dtype, "
            f"got {x.query.dtype}, {x.key.dtype} and {x.value.dtype}"
        )
    return dtypes[0], autocast


def _heads(query: int, key: int, value: int, enable_gqa: bool) -> tuple[int, int]:
    kv_heads = key if value in (1, key) else value if key == 1 else None
    if kv_heads is not None and (kv_heads in (1, query) or query == 1):
        return kv_heads if query == 1 else query, kv_heads
    counts = f"query has {query} heads, key {key} and value {value}"
    if key == 0 or value == 0 or query % key or query % value:
        raise ValueError(f"{counts}: the key's and the value's must divide the query's")
    if not enable_gqa:
        raise ValueError(f"{counts}: pass enable_gqa=True to share them in groups")
    return query, math.lcm(key, value) if kv_heads is None else kv_heads


def _gated_heads(query: int, key: int, value: int, enable_gqa: bool) -> int:
    counts = f"query has {query} heads, key {key} and value {value}"
    if query != key or (value != key and (key == 0 or value == 0 or value % key)):
        raise ValueError(f"{counts}: gated attention needs the first two equal, dividing the third")
    if key not in (1, value) and not enable_gqa:
        raise ValueError(f"{counts}: pass enable_gqa=True to share them in groups")
    return key


def _check_gated(x: Inputs, gated: GatedOptions, q_len: int, kv_len: int) -> None:
    if surely(q_len != kv_len):
        raise ValueError(
            f"in gated attention query and key must have one length, got {q_len} and {kv_len}: "
            "earlier tokens come in through linear.state"
        )
    if not gated.in_place:
        return
    state = x.extras.get("state")
    if state is None:
        raise ValueError("linear.in_place needs a linear.state to write into")
    if torch.is_grad_enabled() and any(t.requires_grad for t in x.operands().values()):
        raise ValueError("linear.in_place takes no gradients: use torch.no_grad(), or return_state")
    steps = zip(state.shape, state.stride(), strict=True)
    if max([t.ndim for t in (*x.qkv, state)]) > 4 or any(
        size > 1 and stride == 0 for size, stride in steps
    ):
        raise ValueError(
            "linear.in_place needs a linear.state that has one batch dimension and is not "
            f"expanded, got shape {tuple(state.shape)} and strides {state.stride()}"
        )


def _broadcast(x: Inputs, first: Shape, second: Shape) -> Shape:
    if any(clash(a, b) for a, b in zip(first, second, strict=True)):
        raise ValueError(
            f"the batch dimensions of query {tuple(x.query.shape)}, key {tuple(x.key.shape)} "
            f"and value {tuple(x.value.shape)} do not broadcast"
        )
    return tuple(b if surely(a == 1) else a for a, b in zip(first, second, strict=True))


def _check_broadcasts(name: str, shape: Shape, target: Shape, meaning: str) -> None:
    if not _fits(shape, target):
        raise ValueError(
            f"{name} of shape {tuple(shape)} does not broadcast to ({meaning}) = {target}"
        )


def _check_operand(x: Inputs, frame: Frame, name: str, tensor: Tensor) -> None:
    if name in ("mask", "bias") and not frame.traced and _is_usual_mask(x, frame, name, tensor):
        return
    row = operand(name)
    own, name, dims = name, row.argument or name, row.order(frame.bshd)
    _check_beside(x, name, tensor, _DTYPES.get(row.dtype, FLOATS) if dims else (tensor.dtype,))
    if row.grad is None and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} takes no gradient: detach it")
    if own == "picks" or own in SCALES:
        cache = x.value if own == "value_scale" else x.key
        heads = _padded_shape(cache, max(cache.ndim, 3), frame.bshd)[-3]
        (_check_picks if own == "picks" else _check_scale)(name, tensor.shape, frame, heads)
        return
    shape: Shape = ()
    is_gate = dims[-1:] in (["decay_dim"], ["beta_dim"])
    for dim in dims[:-1] if is_gate else dims:
        shape += getattr(frame, dim) if dim in BATCH_DIMS else (getattr(frame, dim),)
    if is_gate:
        _check_gate(name, tensor, shape, frame.head_dim if dims[-1] == "decay_dim" else 1)
    elif row.broadcasts:
        _check_broadcasts(name, tensor.shape, shape, ", ".join(dims))
    elif dims and (1,) * (len(shape) - tensor.ndim) + tuple(tensor.shape) != shape:
        raise ValueError(f"{name} must be {shape}, got {tuple(tensor.shape)}")


def _is_usual_mask(x: Inputs, frame: Frame, name: str, mask: Tensor) -> bool:
    """Whether it is 4-D and passes, found quickly: its shape is new with each new length."""
    if type(mask) is not Tensor or mask.ndim != 4:
        return False
    batch, heads, rows, keys = mask.shape
    return (
        (mask.dtype is torch.bool if name == "mask" else mask.dtype in FLOATS)
        and mask.layout is torch.strided
        and mask.device == x.query.device
        and batch in (1, frame.batch[-1])
        and heads in (1, frame.heads)
        and rows in (1, frame.q_len)
        and keys in (1, frame.kv_len)
    )


def _fits(shape: Shape, target: Shape) -> bool:
    if len(shape) > len(target):
        return False
    for place in range(-len(shape), 0):
        if surely(shape[place] != target[place]) and surely(shape[place] != 1):
            return False
    return True


def _check_picks(name: str, shape: Shape, frame: Frame, heads: int) -> None:
    """Without its heads, (batch, Lq, picks) could broadcast, and mean something else."""
    rows, wanted = tuple(shape[:-2]), (*frame.batch, heads, frame.q_len)
    has_rank = len(rows) in (len(wanted), frame.rank - 1)
    if not (has_rank and _fits(rows, wanted)) or surely(rows[-1] != frame.q_len):
        sizes = (*frame.batch, 1 if heads == 1 else f"1 or {heads}", frame.q_len, "picks")
        raise ValueError(
            f"{name}'s indices must be {top_k.SHAPE} = ({', '.join(map(str, sizes))}), "
            f"got {tuple(shape[:-1])}"
        )


def _check_scale(name: str, shape: Shape, frame: Frame, heads: int) -> None:
    """With fewer batch dimensions than the call, its batch would pass for the beams."""
    has_rank = len(shape) < 2 or len(shape) == len(frame.sequences) + 1
    if not (has_rank and _fits(shape, (*frame.sequences, heads))):
        raise ValueError(
            f"{name}'s scale must be (), (key heads,) = {(heads,)} or (batch, key heads) = "
            f"{(*frame.sequences, heads)}, got {tuple(shape)}"
        )


def _check_gate(name: str, gate: Tensor, rows: Shape, width: int) -> None:
    given = (1,) * (len(rows) + 1 - gate.ndim) + tuple(gate.shape)
    if given != (*rows, 1) and given != (*rows, width):
        wanted = f"{rows}" if width == 1 else f"{rows} or {(*rows, width)}"
        got = tuple(gate.shape[:-1] if given[-1] == 1 else gate.shape)
        raise ValueError(f"{name} must be {wanted}, got {got}")


def _check_indices(x: Inputs, name: str, tensor: Tensor, rank: int | None = 1) -> None:
    _check_beside(x, f"seqlens.{name}", tensor, (torch.int32, torch.int64))
    if rank is not None and tensor.ndim != rank:
        raise ValueError(f"seqlens.{name} must be {rank}-D, got shape {tuple(tensor.shape)}")


def _check_batch_of_one(batch: Shape) -> None:
    if math.prod(batch) != 1:
        raise ValueError(f"seqlens packs sequences in a batch of one, got a batch of {batch}")


def _check_paged(x: Inputs, paged: Paged, batch: Shape) -> int:
    """Returns the table's width."""
    if x.key.ndim != 4 or x.key.shape[0] != x.value.shape[0] or x.query.ndim > 4:
        raise ValueError(
            "with Paged, key and value are 4-D pools with as many pages each, and query is 4-D: "
            f"got {tuple(x.key.shape)}, {tuple(x.value.shape)} and {tuple(x.query.shape)}"
        )
    _check_indices(x, "block_table", paged.block_table, 2)
    _check_indices(x, "lengths", paged.lengths)
    sequences = batch[0]
    if paged.cu_q is not None:
        _check_indices(x, "cu_q", paged.cu_q)
        _check_batch_of_one(batch)
        sequences = paged.cu_q.shape[0] - 1
        if paged.max_q is None:
            raise ValueError("seqlens.max_q must be given with seqlens.cu_q, got None")
        checked_count("seqlens.max_q", paged.max_q)
    if not paged.block_table.shape[0] == paged.lengths.shape[0] == sequences:
        raise ValueError(
            f"the query holds {sequences} sequences, but seqlens.block_table has "
            f"{paged.block_table.shape[0]} rows and seqlens.lengths {paged.lengths.shape[0]}"
        )
    return paged.block_table.shape[1] if x.key.shape[0] else 0


def _check_seqlens(x: Inputs, batch: Shape, key_batch: Shape) -> Shape:
    seqlens, shape = x.seqlens, (1,) * len(batch)
    if isinstance(seqlens, Packed):
        _check_batch_of_one(batch)
        _check_indices(x, "cu_q", seqlens.cu_q)
        _check_indices(x, "cu_k", seqlens.cu_k)
        checked_count("seqlens.max_q", seqlens.max_q)
        checked_count("seqlens.max_k", seqlens.max_k)
        if seqlens.cu_q.shape != seqlens.cu_k.shape or surely(seqlens.cu_q.shape[0] == 0):
            raise ValueError(
                "seqlens.cu_q and seqlens.cu_k must each hold sequences + 1 offsets, "
                f"got {seqlens.cu_q.shape[0]} and {seqlens.cu_k.shape[0]}"
            )
    elif isinstance(seqlens, KVLengths):
        _check_indices(x, "lengths", seqlens.lengths, None)
        given = tuple(seqlens.lengths.shape)
        if seqlens.starts is not None:
            _check_indices(x, "starts", seqlens.starts, None)
            if tuple(seqlens.starts.shape) != given:
                starts = tuple(seqlens.starts.shape)
                raise ValueError(f"seqlens.starts must be {given} like lengths, got {starts}")
        for shape in (batch, key_batch):
            if given == shape or given == (math.prod(shape),):
                return shape
        raise ValueError(f"seqlens.lengths must have an entry for each of {batch}, got {given}")
    elif seqlens is not None and not isinstance(seqlens, Paged):
        raise TypeError(f"seqlens must be Packed, KVLengths or Paged, got {type(seqlens).__name__}")
    return shape
