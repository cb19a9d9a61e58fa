"""Plain PyTorch on a cache in 8 bits, which is widened a chunk of keys at a time."""

import functools
import math

import torch
from torch import Tensor

from attn_dispatch.contract import geometry, roofline
from attn_dispatch.contract.backend import Backend, Inputs, Outputs
from attn_dispatch.contract.call import SOFTMAX_FEATURES, Call, Feature
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.merging import Merged
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import Needs
from attn_dispatch.options.seqlens import Paged

from ._shared import plain, repairs
from ._shared.scaled import widened_cache


@register
class ChunkedScaled(Backend):
    """Plain PyTorch that never holds all of a `Scaled` cache widened, on any device."""

    name = "chunked_scaled"
    features = SOFTMAX_FEATURES - {Feature.DROPOUT, Feature.PACKED, Feature.BLOCK_SPARSE}
    features |= {Feature.SCALED}
    requires = (Needs(Feature.SCALED),)

    def run(self, call: Call, inputs: Inputs) -> Outputs:
        if not isinstance(inputs.seqlens, Paged):
            return _attend(call, None, inputs)
        table = inputs.seqlens.block_table.clamp(0, len(inputs.key) - 1)
        attend = functools.partial(_attend, repairs.padded_call(call), table)
        return repairs.run_padded(call, attend, inputs)

    def estimate(self, call: Call, machine: Machine) -> float:
        padded = repairs.padded_call(call) if call.page_size else call
        chunks = math.ceil(call.kv_len / _chunk_keys(padded, call.page_size or 1))
        copied = 24 * roofline.key_bytes(call)
        return plain.seconds(call, machine, roofline.all_pairs(padded), copied, 50 * chunks)


def _chunk_keys(call: Call, page_size: int) -> int:
    """Whole pages, and at least one. With a power of two, equal weights are exact."""
    width = call.batch * call.kv_heads * (call.head_dim + call.value_dim)
    pages = max(plain.slice_scores(call) // (width * page_size), 1)
    return page_size << (pages.bit_length() - 1)


def _attend(call: Call, table: Tensor | None, x: Inputs) -> Outputs:
    """With a `table`, key and value are pools, though `call` describes a padded batch."""
    wide = torch.promote_types(call.dtype, torch.float32)
    page_size = 1 if table is None else x.key.shape[2]
    query, rows, exists = (
        x.query.to(wide),
        geometry.rows_of(call, x),
        geometry.existing_keys(call, x),
    )

    def attend(start: int, stop: int) -> Outputs:
        key, value = (_chunk(t, table, start, stop) for t in (x.key, x.value))
        mask, bias = (
            t if t is None or t.shape[3] == 1 else t[..., start:stop] for t in (x.mask, x.bias)
        )
        part = Inputs(query, key, value, mask, bias, alibi_slopes=x.alibi_slopes, extras=x.extras)
        part = plain.widened(call, widened_cache(part, wide))
        if exists is not None:  # a weight of 0 does not stop a NaN
            own = exists[:, :, start:stop]
            part = part.with_qkv(query, part.key.where(own, 0), part.value.where(own, 0))
        places = geometry.Rows(*(bound - start for bound in rows))
        restricted = exists is not None or call.band != (None, None)
        return plain.softmax(call.but(kv_len=stop - start), part, places, restricted)

    first, end, step = 0, call.kv_len, _chunk_keys(call, page_size)
    if query.is_cpu:  # where reading the lengths waits for nothing
        first = min(int(rows.first.min()), end - 1) // page_size * page_size
        end = min(math.ceil(max(int(rows.end.max()), first + 1) / page_size) * page_size, end)
    function = attend if end - first <= step else plain.recomputed(call, attend, x)
    merged = Merged(query.new_empty(query.shape[:3]))
    if x.sinks is not None:  # a part whose output is 0
        merged.add(query.new_zeros(()), x.sinks[:, None])
    for start in range(first, end, step):
        output, lse, *_ = function(start, min(start + step, end))
        assert lse is not None
        merged.add(output, lse)
    output, lse = merged.result()
    return Outputs(output.to(call.dtype), lse)


def _chunk(cache: Tensor, table: Tensor | None, start: int, stop: int) -> Tensor:
    if table is None:
        return cache[:, :, start:stop]
    pages = table[:, start // cache.shape[2] : stop // cache.shape[2]]
    return cache[pages].transpose(1, 2).flatten(2, 3)
