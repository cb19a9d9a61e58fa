"""Attention in a step of transformers' continuous batching, on its cache where it lies."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.api import attention, explain
from attn_dispatch.errors import reraise_interruption
from attn_dispatch.integrations.transformers.latent import latents_of
from attn_dispatch.integrations.transformers.pages import Group
from attn_dispatch.integrations.transformers.stand_in import real
from attn_dispatch.options.seqlens import Packed, Paged

STEP = "attn_dispatch_step"
_IN_PLACE = "triton_decode"
_BATCHING_KEYWORDS = (
    "block_table",
    "logits_indices",
    "logits_processor_args",
    "max_seqlen_k",
    "max_seqlen_q",
    "read_index",
    "write_index",
)


class Tables(NamedTuple):
    """One group's part of a step. See `block_table` and `endangered_keys`."""

    write_index: Tensor
    table: Tensor
    lengths: Tensor
    copied_slots: Tensor | None = None
    order: Tensor | None = None
    cu_k: Tensor | None = None


class Cache:
    """transformers' cache, as our calls need it."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.group_of = {layer: n for n, group in enumerate(groups) for layer in group.pools}
        self._backends: dict[Hashable, str | None] = {}

    def read(self, kind: Hashable, *tensors: Any, **options: Any) -> Any:
        """A paged call, with no race. Timing a backend that gathers pages would take memory that
        the cache has been given. Overrides still apply."""
        if kind not in self._backends:
            decision = explain(*tensors, **options)
            is_open = decision.because in ("estimated", "measured")
            self._backends[kind] = _IN_PLACE if is_open and _IN_PLACE in decision.eligible else None
        if backend := self._backends[kind]:
            try:
                return attention(*tensors, backend=backend, **options)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # left to choose, the dispatcher reports it and falls back
                reraise_interruption(error)
                self._backends[kind] = None
        return attention(*tensors, **options)


class Step:
    """A CUDA graph keeps `max_q` and the tensors' addresses, and nothing else of this."""

    def __init__(
        self, cache: Cache, tables: Sequence[Tables], cu_q: Tensor | None, max_q: int
    ) -> None:
        self._cache, self._tables = cache, tables
        self._cu_q, self._max_q = cu_q, max_q  # no offsets if each sequence has one query

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, module: Any, query: Tensor, key: Any, value: Any, **options: Any) -> Tensor:
        """Takes (1, heads, tokens, dim), writes the cache, and returns (1, tokens, heads, dim)."""
        number = self._cache.group_of[module.layer_idx]
        group, tables = self._cache.groups[number], self._tables[number]
        pools = group.pools[module.layer_idx]
        latents = latents_of(query, key, value) if len(pools) == 1 else None
        if latents is not None:
            query, key, _ = latents.absorb(query)
        elif len(pools) == 1:
            raise RuntimeError(
                f"{type(module).__name__}'s kv_b_proj has been wrapped or hooked since its "
                "continuous batching began: start a new manager"
            )
        query = query.transpose(1, 2)
        news = [real(x)[0].transpose(0, 1) for x in (key, value)[: len(pools)]]
        window = None if group.window is None else (group.window - 1, 0)
        options.update(
            is_causal=True, align="bottom_right", window=window, enable_gqa=True, layout="bshd"
        )
        overwriting = self._attend_to_copies(query, pools, news, tables, options)
        for pool, new in zip(pools, news, strict=True):
            pool.index_copy_(0, tables.write_index, new)
        if self._cu_q is None:
            rows, paged = query.transpose(0, 1), Paged(tables.table, tables.lengths)
        else:
            rows, paged = query, Paged(tables.table, tables.lengths, self._cu_q, self._max_q)
        pages = [pool.unflatten(0, (-1, group.page_size)) for pool in pools]
        if latents is not None:
            pages.append(pages[0][..., : latents.rank])
        kind = number, self._cu_q is None
        output: Tensor = self._cache.read(kind, rows, *pages, seqlens=paged, **options)
        output = output.reshape(*query.shape[:3], -1)
        if latents is not None:
            return latents.project(output)
        # A sequence has keys in one of the two calls, and gets zeros from the other.
        return output if overwriting is None else output + overwriting

    def _attend_to_copies(
        self,
        query: Tensor,
        pools: Sequence[Tensor],
        news: Sequence[Tensor],
        tables: Tables,
        options: dict[str, Any],
    ) -> Tensor | None:
        """A chunk of a prompt that wraps round its ring is never all there at once."""
        *_, slots, order, cu_k = tables
        if slots is None or order is None or cu_k is None or self._cu_q is None:
            return None
        key, value = (
            torch.cat((pool.index_select(0, slots), new)).index_select(0, order)[None]
            for pool, new in zip(pools, news, strict=True)
        )
        max_k = min(self._max_q + options["window"][0], len(order))
        packed = Packed(self._cu_q, cu_k, self._max_q, max_k)
        output: Tensor = attention(query, key, value, seqlens=packed, **options)
        return output


def take_step(keywords: dict[str, Any]) -> Any:
    """Remove continuous batching's keywords. Without a step, transformers has gathered the keys."""
    if "write_index" in keywords:
        for name in _BATCHING_KEYWORDS:
            keywords.pop(name, None)
    return keywords.pop(STEP, None)


def attend_in_step(
    step: Any,
    module: torch.nn.Module,
    tensors: Sequence[Any],
    dense: dict[str, Tensor | None],
    options: dict[str, Any],
) -> Tensor:
    """`dense` holds the arguments that know nothing of the requests in a batch."""
    for name, given in dense.items():
        if given is not None:
            raise ValueError(
                f"{type(module).__name__} passed its attention {name!r}, which continuous "
                "batching cannot serve. Use generate()"
            )
    output: Tensor = step.attend(module, *tensors, **options)
    return output
