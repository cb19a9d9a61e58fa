"""The tensors of a case, and the attention() call that they make."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.api import attention, explain
from attn_dispatch.bench import functions
from attn_dispatch.bench.pattern import Pattern, seeded
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.linear import Linear
from attn_dispatch.options.scaled import Scaled
from attn_dispatch.options.seqlens import Packed, Paged
from attn_dispatch.options.top_k import TopK

QKV = ("q", "k", "v")
FORGETTING_OFFSET = 4  # of the gates' logits, so that a head remembers tens of tokens
Arguments = tuple[tuple[Any, Any, Any], dict[str, Any]]  # a key or a value may be `Scaled`


class UnsupportedError(Exception):
    """A contender has no way to compute this case."""


@dataclass(frozen=True)
class Entry:
    """A contender, set up for one problem. Whatever it may build beforehand is built."""

    call: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]  # its own forms of the first leaves: where the timed backward ends
    restore: Callable[[Tensor], Tensor] = lambda out: out  # a view of its output as (B, H, L, D)
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # entered off the clock
    with_state: Callable[[], tuple[Tensor, Tensor | None]] | None = None  # `call`, and its state


class Problem:
    """Seeded inputs, all (batch, heads, length, dim). Other forms derive from them through
    autograd, so that any contender's gradients can be checked on the same leaves."""

    def __init__(self, pattern: Pattern, training: bool) -> None:
        self.pattern, self.spec, self.device = pattern, pattern.spec, pattern.device
        self.training = training
        self._generator = seeded(self.device)
        self.tensors = found = self._tensors()
        self.bias, self.sinks = found.get("bias"), found.get("sinks")
        self.leaves = {n: t.requires_grad_(training) for n, t in found.items() if self._learns(n)}
        self.qkv = self.qkv_of(found)

    def _tensors(self) -> dict[str, Tensor]:
        """All that can have a gradient; query, key and value first. A latent cache has no value,
        and one in 8 bits is held widened."""
        spec = self.spec
        batch, heads, kv_heads, q_len, kv_len, head_dim = spec.shape
        query = self.normal(batch, heads, spec.rows, head_dim)
        key = self.normal(batch, kv_heads, kv_len, head_dim)
        if spec.linear:
            query, key = F.elu(query) + 1, F.elu(key) + 1
        found = {"q": query, "k": key}
        if not spec.latent:
            found["v"] = self.normal(batch, kv_heads, kv_len, spec.value_dim)
        if spec.cache:
            found |= {name: self._rounded(name, found[name]) for name in list(found)[1:]}
        if spec.mod == "relative_bias":
            found["captured"] = self.normal(heads, 2 * q_len - 1, dtype=torch.float32)
        if spec.mod == "forgetting":
            gates = self.normal(batch, heads, q_len, dtype=torch.float32) + FORGETTING_OFFSET
            found["captured"] = F.logsigmoid(gates).cumsum(2)
        if spec.mask in ("bias", "trainable_bias"):
            found["bias"] = self.normal(1, heads, q_len, kv_len)
        return found | ({"sinks": self.normal(heads)} if spec.sinks else {})

    def qkv_of(self, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        key = tensors["k"]
        value = key[..., : self.spec.value_dim] if self.spec.latent else tensors["v"]
        return tensors["q"], key, value

    def but(self, **keys: Any) -> "Problem":
        """The same tensors and pattern, passed to attention() in another way."""
        other = copy.copy(self)
        other.spec = self.spec.model_copy(update=keys)
        vars(other).pop("arguments", None)
        return other

    @cached_property
    def _scales(self) -> dict[str, Tensor]:
        drawn = 0.3 + torch.rand(2, self.spec.shape.kv_heads, generator=seeded())
        return dict(zip(QKV[1:], drawn.to(self.device), strict=True))

    def _narrowed(self, name: str, widened: Tensor) -> Scaled:
        scale = self._scales[name]
        data = (widened / scale[:, None, None]).to(getattr(torch, str(self.spec.cache)))
        return Scaled(data, scale)

    def _rounded(self, name: str, tensor: Tensor) -> Tensor:
        """To the nearest values that the cache can hold."""
        data = self._narrowed(name, tensor).data
        return data.float().mul_(self._scales[name][:, None, None]).to(tensor.dtype)

    @property
    def held_bytes(self) -> int:
        """Of the query and the cache."""
        query, *cache = (self.tensors[name] for name in QKV if name in self.tensors)
        return query.nbytes + sum(x.numel() if self.spec.cache else x.nbytes for x in cache)

    def score_bias(self, tensors: dict[str, Tensor], batches: Tensor, rows: Tensor) -> Tensor:
        """What the case's `score_mod` adds to these rows."""
        captured = tensors["captured"]
        add = functions.score_mod(self.spec, captured)
        return add(captured.new_zeros(()), *self.pattern.grid(batches, rows))

    def _learns(self, name: str) -> bool:
        return name != "bias" or self.spec.mask == "trainable_bias"

    @property
    def group_size(self) -> int:
        return self.spec.shape.heads // self.spec.shape.kv_heads

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.spec.torch_dtype
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype)

    @cached_property
    def grad_out(self) -> Tensor:
        batch, heads, rows, _ = self.qkv[0].shape
        return self.normal(batch, max(heads, self.qkv[2].shape[1]), rows, self.spec.value_dim)

    @cached_property
    def length_major(self) -> tuple[Tensor, ...]:
        """Query, key and value as contiguous (batch, length, heads, dim)."""
        return tuple(swap_heads(tensor).contiguous() for tensor in self.qkv)

    @cached_property
    def cumulative_lengths(self) -> tuple[Tensor, int]:
        """The packed sequences' boundaries, and the longest one's length."""
        boundaries = torch.tensor(self.pattern.boundaries, dtype=torch.int32)
        return boundaries.to(self.device), int(boundaries.diff().max())

    @cached_property
    def paged(self) -> tuple[Tensor, Tensor, Tensor]:
        """Key and value pools, (pages, kv heads, page, dim), and the table that orders them."""
        page, shape = self.spec.page, self.spec.shape
        assert page is not None
        pages = shape.batch * -(-shape.kv_len // page)
        order = torch.randperm(pages, generator=seeded()).to(self.device)

        def pool(tensor: Tensor) -> Tensor:
            padded = F.pad(tensor, (0, 0, 0, -shape.kv_len % page))
            in_order = torch.unflatten(padded, 2, (-1, page)).transpose(1, 2).flatten(0, 1)
            return in_order[order].contiguous()

        keys = pool(self.qkv[1])
        values = keys[..., : self.spec.value_dim] if self.spec.latent else pool(self.qkv[2])
        return keys, values, order.argsort().view(shape.batch, -1).int()

    @cached_property
    def arguments(self) -> Arguments:
        return self.arguments_from(self.tensors)

    def arguments_from(self, tensors: dict[str, Tensor]) -> Arguments:
        """attention()'s tensors, and the options that differ from its defaults."""
        spec = self.spec
        query, key, value = self.qkv_of(tensors)
        options = {
            "attn_mask": self._attn_mask(),
            "is_causal": spec.causal or spec.linear or None,
            "enable_gqa": self.group_size > 1 or None,
            "align": spec.align if spec.align != "top_left" else None,
            "window": spec.window,
            "softcap": spec.softcap,
            "sinks": tensors.get("sinks"),
            "linear": Linear(feature_map=None) if spec.linear else None,
            "mask_mod": spec.mod and self.pattern.mask_mod,
        }
        if spec.has_score_mod:
            options["score_mod"] = functions.score_mod(spec, tensors["captured"])
        if spec.packed:
            boundaries, longest = self.cumulative_lengths
            options["seqlens"] = Packed(boundaries, boundaries, longest, longest)
        if spec.page:
            key, value, table = self.paged
            options["seqlens"] = Paged(table, self.pattern.lengths)
        if spec.beams:
            query = swap_heads(query).contiguous().unsqueeze(3)
            key, value = key.unsqueeze(1), value.unsqueeze(1)
        given = {name: option for name, option in options.items() if option is not None}
        return (query, *self._cache(key, value)), given

    def _cache(self, key: Tensor, value: Tensor) -> tuple[Any, Any]:
        if not self.spec.cache:
            return key, value
        keys = self._narrowed("k", key)
        if self.spec.latent:
            return keys, Scaled(keys.data[..., : self.spec.value_dim], keys.scale)
        return keys, self._narrowed("v", value)

    def _attn_mask(self) -> object:
        spec, pattern = self.spec, self.pattern
        if spec.topk:
            return TopK(pattern.picks.indices, pattern.picks.block)
        if spec.fresh and spec.block:
            return BlockSparse(pattern.layout, spec.block)
        tensor = self.bias
        keys, lengths = pattern.indices(spec.shape.kv_len), pattern.lengths.view(-1, 1, 1, 1)
        if spec.mask == "key_padding":
            tensor = keys < lengths
        elif spec.mask == "causal_padded":
            tensor = (keys >= spec.shape.kv_len - lengths) & (keys <= keys[:, None])
        if not spec.block:
            return tensor
        return pattern.sparse if tensor is None else (pattern.sparse, tensor)

    def explain(self, **extra: Any) -> Decision:
        tensors, options = self.arguments
        return explain(*tensors, **options, **extra)

    def dispatched(self, **extra: Any) -> Entry:
        """The call through attention()."""
        tensors, options = self.arguments
        call = partial(attention, *tensors, **options, **extra)
        if self.spec.is_fresh and "attn_mask" in options:
            return Entry(lambda: call(attn_mask=self._attn_mask()), tensors)
        if self.spec.beams:
            return Entry(call, tensors, lambda out: swap_heads(out.squeeze(3)))
        return Entry(call, tensors)

    def modes(self) -> AbstractContextManager[object]:
        """torch's global switches, as the call needs them."""
        return nullcontext()

    def refuse(self, *options: str) -> None:
        """Sit out a case that uses any of these options."""
        if used := self.spec.uses(*options):
            raise UnsupportedError(f"has no {used[0]} option")


def swap_heads(tensor: Tensor) -> Tensor:
    """Between (batch, heads, length, dim) and (batch, length, heads, dim)."""
    return tensor.transpose(1, 2)
