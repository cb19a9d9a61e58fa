"""8-bit keys and values, widened for code that reads only the query's dtype."""

import torch
from torch import Tensor

from attn_dispatch.contract import geometry
from attn_dispatch.contract.backend import Inputs, Runner
from attn_dispatch.contract.call import SCALES, Call, Feature
from attn_dispatch.options.seqlens import Packed

from .repairs import Inner


def unscaled(call: Call) -> Call:
    operands = tuple(row for row in call.operands if row[0] not in SCALES)
    return call.but(key_dtype=None, value_dtype=None, operands=operands)


def widened_cache(x: Inputs, dtype: torch.dtype) -> Inputs:
    """Keys and values that are not in pages, times their scales."""

    def widened(data: Tensor, scale: Tensor | None) -> Tensor:
        if scale is None:
            return data
        factor = scale[:, :, None, None]
        if isinstance(x.seqlens, Packed) and scale.shape[0] > 1:
            keys = torch.arange(data.shape[2], device=data.device)
            factor = scale[geometry.sequence_of(keys, x.seqlens.cu_k)[0]].T[None, :, :, None]
        if dtype == scale.dtype:
            return data.to(dtype) * factor
        # 8 bits fit exactly in 16, and the product is taken in float32: this rounds once.
        return data.to(dtype, copy=True).mul_(factor)

    extras = dict(x.extras)
    key, value = (widened(t, extras.pop(n, None)) for t, n in zip(x.qkv[1:], SCALES, strict=True))
    return x._replace(key=key, value=value, extras=extras)


def widen_cache(call: Call, inner: Inner) -> Runner:
    """A repair that copies all of the cache, in `call.dtype`. `gather_pages` comes before it."""
    if Feature.SCALED not in call.features:
        return inner(call)
    if call.page_size:
        raise NotImplementedError("widen_cache cannot take paged")
    run = inner(unscaled(call).but(aligned=False))
    return lambda x: run(widened_cache(x, call.dtype))
