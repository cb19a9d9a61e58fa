"""Under `torch.fx.symbolic_trace` a call becomes one node, which dispatches when it runs."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.fx import Proxy, has_side_effect

from attn_dispatch.frontend.arguments import FUNCTIONS
from attn_dispatch.frontend.block_masks import is_block_mask
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.linear import Gated, Linear


def tracer_of(values: Iterable[object]) -> Any:
    """None unless a proxy is among them."""
    return next((x.tracer for x in values if isinstance(x, Proxy)), None)


def recorded(tracer: Any, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    masks = keywords.get("attn_mask")
    parts = masks if isinstance(masks, (tuple, list)) else (masks,)
    refused = [name for name in FUNCTIONS if keywords.get(name) is not None]
    for name in refused + ["a BlockMask"] * any(map(is_block_mask, parts)):
        # What it captures would stay the original module's, or a proxy.
        raise ValueError(f"torch.fx.symbolic_trace cannot take {name}: use torch.export")
    named = {name: _spelled(tracer, value) for name, value in keywords.items()}
    result = tracer.create_proxy("call_function", function, _spelled(tracer, arguments), named)
    linear = keywords.get("linear")
    if isinstance(linear, Gated) and linear.in_place:
        tracer.create_proxy("call_function", keep_alive, (result,), {})
    return result


@has_side_effect
def keep_alive(result: object) -> None:
    """Keeps a call that writes its state from being dropped as dead code."""


def _spelled(tracer: Any, value: Any) -> Any:
    """What a graph's code cannot spell becomes an attribute of the traced module."""
    if type(value) in (tuple, list):
        return tuple(_spelled(tracer, part) for part in value)
    if isinstance(value, Linear):
        return dataclasses.replace(value, feature_map=_spelled(tracer, value.feature_map))
    if isinstance(value, (Proxy, Tensor)) or not (
        isinstance(value, BlockSparse) or callable(value)
    ):
        return value
    name = tracer.get_fresh_qualname("_attention_option")
    setattr(tracer.root, name, value)
    return tracer.create_proxy("get_attr", name, (), {})
