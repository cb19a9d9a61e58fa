"""Attends to the latents of DeepSeek-V3 and its kin, without expanding them to heads.

Their `expand_kv` projects each cached latent to a key and a value for every head. That projection
is linear, so its key half can be applied to the query, and its value half to the output. All heads
then share one key, whose first columns are the value.

Dynamo traces this module, so it keeps to plain Python.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attn_dispatch import torch_private
from attn_dispatch.integrations.transformers.calls import NAME
from attn_dispatch.integrations.transformers.fp8 import as_cached
from attn_dispatch.integrations.transformers.stand_in import StandIn, real
from attn_dispatch.options.scaled import Scaled


class Latents:
    """The arguments of one call of `expand_kv`, each (batch, 1, length, dim)."""

    def __init__(self, expand: Callable[..., Any], layer: Any, latent: Any, rotated: Any) -> None:
        self._expand, self._layer, self.latent, self.rotated = expand, layer, latent, rotated
        self.rank, self.plain_dim = latent.shape[3], layer.qk_nope_head_dim
        self.value_dim = layer.v_head_dim
        self.heads = layer.kv_b_proj.weight.shape[0] // (self.plain_dim + self.value_dim)
        self.expanded: tuple[Tensor, Tensor] | None = None

    def expand(self) -> tuple[Tensor, Tensor]:
        if self.expanded is None:
            self.expanded = self._expand(self._layer, real(self.latent), real(self.rotated))
        return self.expanded

    def is_cheaper(self, queries: int, keys: int, keys_seen: int) -> bool:
        """By a head's products. Long prompts are cheaper expanded, as their heads are narrower."""
        width = self.plain_dim + self.value_dim
        extra = queries * keys_seen * (2 * self.rank - width)
        return bool(extra < (keys - queries) * self.rank * width)

    def absorb(self, query: Tensor) -> tuple[Tensor, Any, Any]:
        """The query, key and value of the call that has one key head."""
        plain, turned = query[..., : self.plain_dim], query[..., self.plain_dim :]
        plain = torch.einsum("bhld,hdr->bhlr", plain, self._weight()[:, : self.plain_dim])
        latent, rotated, dtype = as_cached(self.latent), as_cached(self.rotated), plain.dtype
        if isinstance(latent, Scaled) and isinstance(rotated, Scaled):
            # A key has one scale. The query takes the difference, downwards so as not to overflow.
            scale = torch.maximum(torch.as_tensor(latent.scale), torch.as_tensor(rotated.scale))
            plain, turned = plain * (latent.scale / scale), turned * (rotated.scale / scale)
            data = torch.cat((latent.data, rotated.data), 3)
            pair: Any = Scaled(data, scale), Scaled(data[..., : self.rank], latent.scale)
        else:
            key = torch.cat((real(self.latent), real(self.rotated)), 3).to(dtype)
            pair = key, key[..., : self.rank]
        return torch.cat((plain, turned), 3).to(dtype), pair[0], pair[1]

    def project(self, output: Tensor) -> Tensor:
        """From (batch, length, heads, rank) to the heads' own values."""
        return torch.einsum("blhr,hvr->blhv", output, self._weight()[:, self.plain_dim :])

    def _weight(self) -> Tensor:
        weight: Tensor = self._layer.kv_b_proj.weight
        return weight.reshape(self.heads, -1, self.rank)


class Expanded(StandIn):
    """Stands for the keys, or with `part=1` the values, that `expand_kv` would return."""

    def __init__(self, latents: Latents, part: int, dim: int) -> None:
        latent = latents.latent
        batch, _, length, _ = latent.shape
        kind = latent.device.type
        is_cast = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_cast else latent.dtype
        super().__init__((batch, latents.heads, length, dim), dtype, latent.device)
        self.latents, self.part = latents, part

    def make(self) -> Tensor:
        return self.latents.expand()[self.part]


def latents_of(query: Tensor, key: object, value: object) -> Latents | None:
    """Those that the key and the value stand for, if nothing has expanded them since."""
    if not (isinstance(key, Expanded) and isinstance(value, Expanded)):
        return None
    latents = key.latents
    is_pair = value.latents is latents and (key.part, value.part) == (0, 1)
    fits = query.shape[1] == latents.heads
    return latents if is_pair and fits and latents.expanded is None else None


def deferring(own: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a layer's `expand_kv`."""

    @functools.wraps(own)
    def expand_kv(self: Any, kv_nope: Any, k_rot: Any) -> Any:
        is_ours = self.config._attn_implementation == NAME
        if not (is_ours and _is_its_weight(self.kv_b_proj, kv_nope.device)):
            return own(self, real(kv_nope), real(k_rot))
        latents = Latents(own, self, kv_nope, k_rot)
        key_dim = latents.plain_dim + k_rot.shape[3]
        return Expanded(latents, 0, key_dim), Expanded(latents, 1, latents.value_dim)

    return expand_kv


def _is_its_weight(projection: Any, device: torch.device) -> bool:
    """Whether calling it is a product with its weight, and no more. An adapter, a quantised or
    sharded layer, offloading and hooks each show in its class, its weight's, or its hooks."""
    if type(projection) is not nn.Linear or projection.bias is not None:
        return False
    weight = projection.weight
    if type(weight) not in (nn.Parameter, Tensor) or weight.device != device:
        return False
    if torch_private.is_hooked(projection):
        return False
    return "forward" not in projection.__dict__ or _only_places_its_input(projection)


def _only_places_its_input(projection: Any) -> bool:
    """`device_map` wraps every layer, even one that lies on the same device as its neighbours."""
    hook = getattr(projection, "_hf_hook", None)
    if hook is None or type(hook).__name__ != "AlignDevicesHook" or hook.offload:
        return False
    is_hooks = getattr(projection.forward, "args", ()) == (projection,)
    return is_hooks and getattr(projection._old_forward, "__func__", None) is nn.Linear.forward
