"""`attention()` in compiled graphs: opaque operators that dispatch at run time.

Choosing while tracing would tie a graph to its lengths and ignore a later `use_backend`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from attn_dispatch.compiled import operators
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.frontend.arguments import LinearOptions, Options, checked_options
from attn_dispatch.frontend.arrange import arrange, restore
from attn_dispatch.frontend.describe import wanted_gradients
from attn_dispatch.frontend.frame import frame_of
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged
from attn_dispatch.settings.forcing import thread_state


def attention(x: Inputs, options: Options, backend: str | Sequence[str] | None) -> Any:
    """The traced side: check and arrange the arguments, and call the operator."""
    options = checked_options(x, options)
    frame = frame_of(x, options)
    x = arrange(frame, options, x)
    seqlens, linear = x.seqlens, options.linear or LinearOptions(None, False, 0.0, False)
    mask, first, second, third = flat.constant(x)
    kind, max_q, max_k = None, 0, 0
    if isinstance(seqlens, Packed):
        kind, max_q, max_k = "packed", seqlens.max_q, seqlens.max_k
        second = None if second is first else second
    elif isinstance(seqlens, Paged):
        kind, max_q = "paged", 0 if seqlens.max_q is None else seqlens.max_q
    elif isinstance(seqlens, KVLengths):
        kind = "kv_lengths"
    if backend is None and thread_state.traced is not None:
        backend = thread_state.traced[0]
    left, right = (None, None) if options.window is None else options.window
    scale = options.scale
    wanted = wanted_gradients(x)
    operator = operators.training if wanted.training else operators.inference
    nonce = None
    if x.sparse is not None:
        operator = operators.uncaptured
    if options.dropout_p > 0:
        operator = operators.with_dropout
        # Without an argument that differs, the compiler would merge two like calls into one.
        # The sum gives a memory budget a node to weigh: with none, torch 2.11 fails to save ours.
        nonce = torch.rand(8, device=x.query.device).sum()
    output, lse, kv, k_sum, _ = operator(
        *flat.differentiable(x), mask, first, second, third,
        None if x.sparse is None else x.sparse.blocks.data, nonce,
        0 if x.sparse is None else x.sparse.block,
        kind, max_q, max_k, options.dropout_p, options.is_causal,
        scale if scale is None or scale > 0 else -scale if scale < 0 else 1.0,
        options.align, left, right, options.softcap, options.return_lse,
        options.linear is not None, *linear, list(wanted),
        _joined(backend), _joined(thread_state.mirror),
    )  # fmt: skip
    return restore(frame, options, flat.outputs((output, lse, kv, k_sum)))


def _joined(names: str | Sequence[str] | None) -> str | None:
    return names if names is None or isinstance(names, str) else ",".join(names)
