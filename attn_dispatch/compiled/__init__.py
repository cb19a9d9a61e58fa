"""`attention()` for compilers and other tools: an opaque operator that dispatches at run time.

Choosing while tracing would tie a graph to its lengths and ignore a later `use_backend`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from attn_dispatch.compiled import operators
from attn_dispatch.compiled.signature import LENGTHS, Signature
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.frontend.arguments import (
    FUNCTIONS,
    SOFTMAX_ARGUMENTS,
    GatedOptions,
    LinearOptions,
    Options,
    checked_options,
    refuse_unlisted,
)
from attn_dispatch.frontend.arrange import arrange, restore
from attn_dispatch.frontend.describe import wanted_gradients
from attn_dispatch.frontend.frame import frame_of
from attn_dispatch.settings.forcing import thread_state


def attention(
    x: Inputs, options: Options, backend: str | Sequence[str] | None, traced: bool = True
) -> Any:
    """Check and arrange the arguments, and call the operator."""
    options = checked_options(x, options)
    carried = (*SOFTMAX_ARGUMENTS, *FUNCTIONS, "sparse", "linear")  # and every operand
    refuse_unlisted(x.with_optional({}), options, carried, "a compiled graph")
    frame = frame_of(x, options)
    given, x = x.extras.get("state"), arrange(frame, options, x)
    wanted, others = wanted_gradients(x), x.optional()
    first, second, third = flat.seqlens_tensors(x.seqlens)
    second = None if second is first else second
    for name, tensor in zip(LENGTHS, (first, second, third), strict=True):
        if tensor is not None:
            others[name] = tensor
    operator = operators.attention
    if x.sparse is not None:
        others["layout"] = x.sparse.blocks.data
    if options.dropout_p > 0 and traced:
        # Without an argument that differs, the compiler would merge two like calls into one.
        # The sum gives a memory budget a node to weigh: with none, torch 2.11 fails to save ours.
        others["nonce"] = torch.rand(8, device=x.query.device).sum()
    elif options.dropout_p > 0 and not wanted:
        operator = operators.random  # with no ticket to catch up by, a policy must not save it
    if backend is None and thread_state.traced is not None:
        backend = thread_state.traced[0]
    left, right = (None, None) if options.window is None else options.window
    scale, linear = options.scale, options.linear
    gated = linear if isinstance(linear, GatedOptions) else None
    if not isinstance(linear, LinearOptions):
        linear = LinearOptions(None, False, 0.0, False)
    written = others.pop("state") if gated is not None and gated.in_place else None
    arguments = Signature(
        *x.qkv, list(others.values()), " ".join(list(others)), " ".join(wanted),
        " ".join(options.returned()), 0 if x.sparse is None else x.sparse.block,
        *flat.seqlens_sizes(x.seqlens), options.dropout_p, options.is_causal,
        scale if scale is None or scale > 0 else -scale if scale < 0 else 1.0,
        options.align, left, right, options.softcap, options.return_lse,
        options.linear is not None, linear.feature_map, linear.normalize, linear.eps,
        gated is not None, gated is not None and gated.l2norm, options.mask_mod, options.score_mod,
        _joined(backend), _joined(thread_state.mirror),
    )  # fmt: skip
    if written is not None:
        output = operators.in_place(written, *arguments)
        return restore(frame, options, Outputs(output, None, given))
    output, lse, kv, k_sum, _ = operator(*arguments)
    k_sum = k_sum if gated is None else None
    return restore(frame, options, flat.outputs((output, lse, kv, k_sum)))


def _joined(names: str | Sequence[str] | None) -> str | None:
    return names if names is None or isinstance(names, str) else ",".join(names)
