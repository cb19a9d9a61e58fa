"""Gated linear attention by its definition, a token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.call import Call

from .plain import recomputed

L2NORM_EPS = 1e-6
KEPT = 2**26  # the most elements of states that are kept for the backward pass
STEPS = 32  # past that, it recomputes this many tokens at a time

Tokens = dict[str, Tensor]  # query, key, value and any gates, each (batch, heads, length, width)


def tokens_of(x: Inputs) -> Tokens:
    return {name: tensor for name, tensor in x.operands().items() if name != "state"}


def first_state(call: Call, x: Inputs) -> Tensor:
    """In float32 or float64. It may be the caller's own tensor."""
    wide = torch.promote_types(call.dtype, torch.float32)
    if "state" in x.extras:
        return x.extras["state"].to(wide)
    return x.query.new_zeros(
        call.batch, call.value_heads, call.head_dim, call.value_dim, dtype=wide
    )


def finished(call: Call, x: Inputs, output: Tensor, state: Tensor) -> Outputs:
    assert call.gated is not None
    if call.gated.in_place:
        return Outputs(output, state=x.extras["state"].copy_(state))
    return Outputs(output, state=state if call.gated.return_state else None)


def prepared(call: Call, tokens: Tokens, dtype: torch.dtype) -> Tokens:
    """Widened, with queries and keys normalised if asked, and queries scaled."""
    assert call.gated is not None
    found = {name: x.to(dtype) for name, x in tokens.items()}
    for name in ("query", "key") if call.gated.l2norm else ():
        x = found[name]
        found[name] = x * ((x * x).sum(-1, keepdim=True) + L2NORM_EPS).rsqrt()
    return found | {"query": found["query"] * call.scale}


def _advance(call: Call, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of these tokens, and the state after them."""
    assert call.gated is not None
    x = prepared(call, tokens, state.dtype)
    for name in ("query", "key") if call.gated.group > 1 else ():
        x[name] = x[name].repeat_interleave(call.gated.group, 1)
    outputs = []
    for token in _cut(x, 1):
        key, written = token["key"], token["value"]
        if "decay" in token:
            state = token["decay"].exp().mT * state
        if "beta" in token:
            written = token["beta"] * (written - key @ state)
        state = state.addcmul(key.mT, written)
        outputs.append(token["query"] @ state)
    return torch.cat(outputs, 2), state


def recurrence(call: Call, x: Inputs) -> Outputs:
    """A gated call with neither a mask nor `seqlens`."""
    tokens, state = tokens_of(x), first_state(call, x)
    # Sums of empty slices are exact zeros that keep every input in the graph.
    zero = sum(part[None][:0].sum().to(state.dtype) for part in x.operands().values())
    outputs, state = [state.new_zeros(x.value[:, :, :0].shape) + zero], state + zero
    advance = recomputed(call, _advance, x) if call.q_len * state.numel() > KEPT else _advance
    for parts in _cut(tokens, STEPS) if call.q_len else ():
        output, state = advance(call, parts, state)
        outputs.append(output)
    return finished(call, x, torch.cat(outputs, 2).to(call.dtype), state)


def _cut(tokens: Tokens, size: int) -> Iterator[Tokens]:
    for parts in zip(*(x.split(size, 2) for x in tokens.values()), strict=True):
        yield dict(zip(tokens, parts, strict=True))
