"""Inputs for gated attention."""

import dataclasses
import itertools
import math

import torch

import attn_dispatch as ad


@dataclasses.dataclass(frozen=True)
class Layer:
    """What a kernel is compiled for."""

    dtype: torch.dtype = torch.float32
    key_dim: int = 16
    value_dim: int = 16
    decay: str | None = "head"
    beta: bool = True
    l2norm: bool = True
    heads: int = 2
    group: int = 1
    state: bool = True
    packed: bool = False
    gates: torch.dtype = torch.float32
    layout: str = "bshd"

    def arguments(self, device="cpu", lengths=(150, 150), spare=0):
        """Query, key and value, and the keywords. Unless packed, the first length serves all."""
        generator = torch.Generator().manual_seed(0)
        batch, length = (1, sum(lengths) + spare) if self.packed else (len(lengths), lengths[0])
        value_heads = self.heads * self.group

        def normal(heads, *width):
            x = torch.randn(batch, length, heads, *width, generator=generator).to(device)
            return x if self.layout == "bshd" else x.transpose(1, 2).contiguous()

        query, key = normal(self.heads, self.key_dim), normal(self.heads, self.key_dim)
        key = key if self.l2norm else key * self.key_dim**-0.5 / 2
        value = normal(value_heads, self.value_dim)
        decay = beta = state = None
        if self.decay:
            decay = normal(value_heads, *[self.key_dim] * (self.decay == "feature"))
            decay = (-(decay**4) / 128).to(self.gates)
        if self.beta:
            beta = (2 * normal(value_heads).sigmoid()).to(self.gates)
        if self.state:
            shape = len(lengths), value_heads, self.key_dim, self.value_dim
            state = torch.randn(shape, generator=generator).to(device)
        linear = ad.Gated(decay, beta, l2norm=self.l2norm, state=state, return_state=self.state)
        options = {"linear": linear, "is_causal": True, "enable_gqa": True, "layout": self.layout}
        if self.packed:
            offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
            options["seqlens"] = ad.Packed(offsets, offsets, max(lengths), max(lengths))
        return [x.to(self.dtype) for x in (query, key, value)], options


def changed(options, **fields):
    return options | {"linear": dataclasses.replace(options["linear"], **fields)}


def map_gates(options, function):
    gates = {name: getattr(options["linear"], name) for name in ("decay", "beta")}
    return changed(options, **{name: function(x) for name, x in gates.items() if x is not None})


def poisoned(x, hidden):
    """NaN at these (batch, length) tokens of a "bshd" tensor."""
    return x.masked_fill(hidden.view(*hidden.shape, *[1] * (x.ndim - 2)), math.nan)
