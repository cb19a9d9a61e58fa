"""DTensors that are sharded over batch or heads: each rank attends to its own shard.

Dynamo traces this module, so it keeps to plain Python.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import BATCH_DIMS, Operand
from attn_dispatch.contract.parts import kv_heads_of, part_of, regrouped, sparse_part
from attn_dispatch.frontend.arguments import (
    SOFTMAX_ARGUMENTS,
    GatedOptions,
    Options,
    checked_options,
    refuse_unlisted,
)
from attn_dispatch.frontend.frame import frame_of
from attn_dispatch.options.linear import LinearState
from attn_dispatch.options.seqlens import KVLengths, Paged, SeqLens

ARGUMENTS = (*SOFTMAX_ARGUMENTS, "sparse", "linear", "kv", "k_sum")


def splits_cleanly(x: Inputs, options: Options) -> bool:
    """Whether no rank needs another's rows: the query is whole but for its batch and heads."""
    if not all(isinstance(tensor, DTensor) and tensor.ndim == 4 for tensor in x.qkv):
        return False
    assert isinstance(x.query, DTensor)
    heads_dim = 2 if options.layout == "bshd" else 1
    return all(
        place.is_replicate() or (type(place) is Shard and place.dim in (0, heads_dim))
        for place in x.query.placements
    )


def attention(x: Inputs, options: Options, attend: Callable[[Inputs, Options], Any]) -> Any:
    """The results are sharded as the query is. Any other plain tensor is the same on all ranks."""
    options = checked_options(x, options)
    if isinstance(options.linear, GatedOptions):
        raise ValueError("DTensors cannot take linear=Gated: pass each one's to_local()")
    refuse_unlisted(x, options, ARGUMENTS, "DTensors")
    frame = frame_of(x, options)
    heads_dim = 2 if frame.bshd else 1
    shape = list(x.query.shape)
    shape[0], shape[heads_dim] = frame.batch[0], frame.heads
    if shape != list(x.query.shape):
        x = x._replace(query=x.query.expand(shape))
    assert isinstance(x.query, DTensor)
    split = _Split(x.query, heads_dim)

    def local(row: Operand, tensor: Tensor) -> Tensor:
        dims = row.order(frame.bshd)
        dims = ["kv_heads" if dim == "value_heads" else dim for dim in dims]
        if "kv_heads" in dims:
            batch_dim = None if isinstance(x.seqlens, Paged) else 0
            return split.keys(tensor, batch_dim, dims.index("kv_heads"))
        batch_dim = -len(dims) if dims[0] in BATCH_DIMS else None
        return split.own(tensor, batch_dim, dims.index("heads") - len(dims))

    shards = x.map(local)._replace(
        sparse=None if x.sparse is None else sparse_part(x.sparse, split.batch, split.heads),
        seqlens=None if x.seqlens is None else split.seqlens(x.seqlens),
    )
    if options.returned() and not split.keeps_groups(frame.kv_heads):
        raise ValueError(
            f"linear.return_state needs whole key heads on each rank, but {frame.kv_heads} "
            f"of them do not divide among {split.head_shards} ranks"
        )
    result = attend(shards, options)
    if not isinstance(result, tuple):
        return split.whole(result, heads_dim, frame.heads)
    output, extra = split.whole(result[0], heads_dim, frame.heads), result[1]
    if options.returned():
        return output, LinearState(*(split.whole(part, 1, frame.kv_heads) for part in extra))
    return output, split.whole(extra, 1, frame.heads)


class _Split:
    """How a query is spread over its mesh."""

    def __init__(self, query: DTensor, heads_dim: int) -> None:
        self._mesh = mesh = query.device_mesh
        self._sizes = query.shape[0], query.shape[heads_dim]
        # For each dimension of the mesh: 0 if it splits the batch, 1 if the heads, else None.
        self._axes = [min(p.dim, 1) if isinstance(p, Shard) else None for p in query.placements]
        counts = [1, 1]
        own = [range(size) for size in self._sizes]
        for index, axis in enumerate(self._axes):
            if axis is not None:
                counts[axis] *= mesh.size(index)
                step = -(-len(own[axis]) // mesh.size(index))  # as torch.chunk cuts
                start = min(own[axis].start + step * mesh.get_local_rank(index), own[axis].stop)
                own[axis] = range(start, min(start + step, own[axis].stop))
        self.batch, self.heads = own
        self._batch_shards, self.head_shards = counts

    def keeps_groups(self, kv_heads: int) -> bool:
        """Whether key heads can be sharded as the query's are."""
        return kv_heads == self._sizes[1] or kv_heads % self.head_shards == 0

    def own(self, x: Tensor, batch_dim: int | None, heads_dim: int | None) -> Tensor:
        """This rank's part. What it broadcasts over is kept whole, and its gradient summed."""
        dims = [
            dim % x.ndim if dim is not None and -dim <= x.ndim and x.shape[dim] == size else None
            for dim, size in zip((batch_dim, heads_dim), self._sizes, strict=True)
        ]
        return self._local(x, dims)

    def keys(self, x: Tensor, batch_dim: int | None, heads_dim: int) -> Tensor:
        """`own`, for a tensor with key heads."""
        batch_dim = batch_dim if x.shape[0] == self._sizes[0] else None
        if self.keeps_groups(x.shape[heads_dim]):
            return self._local(x, [batch_dim, heads_dim])
        group = self._sizes[1] // x.shape[heads_dim]
        heads = kv_heads_of(self.heads, group) if len(self.heads) else range(0)
        needed = part_of(self._local(x, [batch_dim, None]), heads_dim, heads)
        return regrouped(needed, heads_dim, self.heads, group)

    def seqlens(self, given: SeqLens) -> SeqLens | None:
        if isinstance(given, KVLengths) or given.cu_q is None:
            return flat.map_seqlens(given, lambda x: self.own(x, 0, None))
        if self._batch_shards > 1:
            raise ValueError("seqlens packs sequences in a batch of one, which cannot be sharded")
        return flat.map_seqlens(given, lambda x: x.full_tensor() if isinstance(x, DTensor) else x)

    def whole(self, result: Tensor, heads_dim: int, heads: int) -> DTensor:
        places = self._places([0, heads_dim], Replicate())
        if self._sizes[0] % self._batch_shards == 0 and heads % self.head_shards == 0:
            return DTensor.from_local(result, self._mesh, places)
        shape = list(result.shape)
        shape[0], shape[heads_dim] = self._sizes[0], heads
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(
            result.contiguous(), self._mesh, places, shape=torch.Size(shape), stride=strides
        )

    def _local(self, x: Tensor, dims: list[int | None]) -> Tensor:
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self._mesh, [Replicate()] * self._mesh.ndim)
        places = self._places(dims, Replicate())
        if tuple(places) != tuple(x.placements):
            x = x.redistribute(self._mesh, places)
        return x.to_local(grad_placements=self._places(dims, Partial()))

    def _places(self, dims: list[int | None], unsplit: Placement) -> list[Placement]:
        """Shards of `dims` where the query is split; `unsplit` if a tensor has no such dim."""
        by_axis = [unsplit if dim is None else Shard(dim) for dim in dims]
        return [Replicate() if axis is None else by_axis[axis] for axis in self._axes]
