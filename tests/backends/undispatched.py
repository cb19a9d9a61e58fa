"""`ad.attention` on one of our GPU backends, without the dispatcher, which would refuse the CPU."""

import functools

from attn_dispatch.contract.backend import Inputs
from attn_dispatch.frontend.arguments import (
    Options,
    checked_options,
    with_functions,
    with_masks,
    with_scales,
)
from attn_dispatch.frontend.arrange import arrange, restore
from attn_dispatch.frontend.describe import describe, wanted_gradients
from attn_dispatch.frontend.frame import frame_of


def attention_by(backend, *, for_layouts=None, trains=True):
    """A partial, since tests send it to other processes."""
    return functools.partial(_attention, backend, for_layouts or backend, trains)


def _attention(
    backend, for_layouts, trains,
    query, key, value, attn_mask=None, seqlens=None, alibi_slopes=None, sinks=None, **options,
):  # fmt: skip
    x = Inputs(query, key, value, seqlens=seqlens, alibi_slopes=alibi_slopes, sinks=sinks)
    x, options = with_functions(with_scales(x), Options(**options | {"enable_gqa": True}))
    x, options = with_masks(x, options, attn_mask)
    options = checked_options(x, options)
    frame = frame_of(x, options)
    inputs = arrange(frame, options, x)
    call = describe(inputs, options, wanted_gradients(x) if trains else (), "cuda")
    return restore(frame, options, (for_layouts if call.block else backend)().run(call, inputs))
