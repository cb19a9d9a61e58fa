"""The tensors of a case, and the attention() call that they make."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.api import attention, explain
from attn_dispatch.bench.pattern import Pattern, seeded
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.options.linear import Linear
from attn_dispatch.options.seqlens import Packed, Paged

QKV = ("q", "k", "v")
Arguments = tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any]]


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
        self._generator = torch.Generator("cpu" if self.device.type == "meta" else self.device)
        self._generator.manual_seed(0)
        self.tensors = found = self._tensors()
        self.qkv = (found["q"], found["k"], found["v"])
        self.bias, self.sinks = found.get("bias"), found.get("sinks")
        self.leaves = {n: t.requires_grad_(training) for n, t in found.items() if self._learns(n)}

    def _tensors(self) -> dict[str, Tensor]:
        """All that can have a gradient; query, key and value first."""
        spec = self.spec
        batch, heads, kv_heads, q_len, kv_len, head_dim = spec.shape
        query = self.normal(batch, heads, spec.rows, head_dim)
        key = self.normal(batch, kv_heads, kv_len, head_dim)
        if spec.linear:
            query, key = F.elu(query) + 1, F.elu(key) + 1
        found = {"q": query, "k": key, "v": self.normal(batch, kv_heads, kv_len, spec.value_dim)}
        if spec.mask in ("bias", "trainable_bias"):
            found["bias"] = self.normal(1, heads, q_len, kv_len)
        return found | ({"sinks": self.normal(heads)} if spec.sinks else {})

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

        return pool(self.qkv[1]), pool(self.qkv[2]), order.argsort().view(shape.batch, -1).int()

    @cached_property
    def arguments(self) -> Arguments:
        return self.arguments_from(self.tensors)

    def arguments_from(self, tensors: dict[str, Tensor]) -> Arguments:
        """attention()'s tensors, and the options that differ from its defaults."""
        spec = self.spec
        query, key, value = tensors["q"], tensors["k"], tensors["v"]
        options = {
            "attn_mask": self._attn_mask(),
            "is_causal": spec.causal or spec.linear or None,
            "enable_gqa": self.group_size > 1 or None,
            "align": spec.align if spec.align != "top_left" else None,
            "window": spec.window,
            "softcap": spec.softcap,
            "sinks": tensors.get("sinks"),
            "linear": Linear(feature_map=None) if spec.linear else None,
        }
        if spec.docs:
            boundaries, longest = self.cumulative_lengths
            options["seqlens"] = Packed(boundaries, boundaries, longest, longest)
        if spec.page:
            key, value, table = self.paged
            options["seqlens"] = Paged(table, self.pattern.lengths)
        if spec.beams:
            query = swap_heads(query).contiguous().unsqueeze(3)
            key, value = key.unsqueeze(1), value.unsqueeze(1)
        return (query, key, value), {name: v for name, v in options.items() if v is not None}

    def _attn_mask(self) -> object:
        spec, pattern = self.spec, self.pattern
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
