"""Gated linear attention by its definition, a token at a time."""

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.call import Call
from attn_dispatch.options.seqlens import Packed

from .plain import recomputed

L2NORM_EPS = 1e-6
STEPS = 32  # the backward pass holds the states of this many tokens at once

Tokens = dict[str, Tensor]  # query, key, value and any gates, each (batch, heads, length, width)


def tokens_of(x: Inputs) -> Tokens:
    return {name: tensor for name, tensor in x.operands().items() if name != "state"}


def first_state(call: Call, x: Inputs) -> Tensor:
    """In float32 or float64. It may be the caller's own tensor."""
    wide = torch.promote_types(call.dtype, torch.float32)
    if "state" in x.extras:
        return x.extras["state"].to(wide)
    sequences = call.sequences if call.seqlens else call.batch
    return x.query.new_zeros(sequences, call.value_heads, call.head_dim, call.value_dim, dtype=wide)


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


def recur(call: Call, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of these tokens, and the state after them."""
    assert call.gated is not None
    x = prepared(call, tokens, state.dtype)
    for name in ("query", "key") if call.gated.group > 1 else ():
        x[name] = x[name].repeat_interleave(call.gated.group, 1)
    outputs = []
    for parts in zip(*(tensor.split(1, 2) for tensor in x.values()), strict=True):
        token = dict(zip(x, parts, strict=True))
        key, written = token["key"], token["value"]
        if "decay" in token:
            state = token["decay"].exp().mT * state
        if "beta" in token:
            written = token["beta"] * (written - key @ state)
        state = state + key.mT * written
        outputs.append(token["query"] @ state)
    return torch.cat(outputs, 2), state


def recurrence(call: Call, x: Inputs) -> Outputs:
    """A gated call without a mask. Packed sequences advance side by side."""
    tokens, state = tokens_of(x), first_state(call, x)
    advance = recomputed(call, recur) if call.q_len > STEPS else recur
    # Sums of empty slices are exact zeros that keep every input in the graph.
    zero = sum(part[None][:0].sum().to(state.dtype) for part in x.operands().values())
    output, state = state.new_zeros(x.value.shape) + zero, state + zero
    if isinstance(x.seqlens, Packed):
        offsets = x.seqlens.cu_q.long()
        for start in range(0, call.max_q, STEPS):
            steps = torch.arange(start, min(start + STEPS, call.max_q), device=offsets.device)
            rows = offsets[:-1, None] + steps
            own, rows = (rows < offsets[1:, None])[:, None, :, None], rows.clamp(0, call.q_len - 1)
            part = {n: t[0][:, rows].transpose(0, 1).where(own, 0) for n, t in tokens.items()}
            found, state = advance(call, part, state)
            found = found.where(own, 0).transpose(0, 1).flatten(1, 2)
            output = output.index_add(2, rows.flatten(), found[None])
    elif call.q_len:
        outputs = []
        for parts in zip(*(tensor.split(STEPS, 2) for tensor in tokens.values()), strict=True):
            found, state = advance(call, dict(zip(tokens, parts, strict=True)), state)
            outputs.append(found)
        output = torch.cat(outputs, 2)
    return finished(call, x, output.to(call.dtype), state)
