"""Brings transformers' continuous batching to our paged attention. Other models run as before.

transformers has block tables only for flash-attn's decoding steps. Otherwise it lists every cached
key on the host, and gathers them. We tell it that no step reads the cache, and add our own tables.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.continuous_batching import cache as cache_module
from transformers.generation.continuous_batching import (
    continuous_api,
    initialization,
    input_outputs,
    model_runner,
)

from attn_dispatch.dispatch.measure import synchronize
from attn_dispatch.integrations.transformers import pages
from attn_dispatch.integrations.transformers.calls import NAME
from attn_dispatch.integrations.transformers.latent import latents_of
from attn_dispatch.integrations.transformers.paged import STEP, Cache, Step, Tables

_ALIGNMENT = 4  # in int32


@functools.cache
def hook_batching() -> None:
    manager = continuous_api.ContinuousBatchingManager
    _wrap(manager, "__init__", _init_manager)
    _wrap(manager, "switch_to_cb_friendly_attn", _keep_our_attention)
    _wrap(manager, "_build_cache_and_batch_processor", _build_processor)
    _wrap(manager, "_create_batch_processor", _build_processor)  # its name in 5.17
    _wrap(model_runner.ModelRunner, "run_one_warmup", _warm_up)
    for module in (initialization, cache_module):
        _wrap(module, "is_flash_attention_requested", _needs_no_mask)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    if (original := getattr(owner, name, None)) is not None:
        wrapped = functools.wraps(original)(lambda *args, **kw: wrapper(original, *args, **kw))
        setattr(owner, name, wrapped)


def _is_ours(config: object) -> bool:
    return getattr(config, "_attn_implementation", None) == NAME


def _needs_no_mask(original: Callable[..., bool], config: object = None, **named: Any) -> bool:
    """As for flash-attn, CUDA graphs and asynchronous batches become the default."""
    return (_is_ours(config) and not named) or original(config, **named)


def _init_manager(original: Callable[..., None], self: Any, *args: Any, **named: Any) -> None:
    original(self, *args, **named)
    if _is_ours(self.model.config) and self.model.device.type == "cpu":  # even beside a GPU
        self.continuous_batching_config.use_cuda_graph = (False, False)
        self.continuous_batching_config.use_async_batching = False


def _keep_our_attention(
    original: Callable[..., None], self: Any, model: Any, *args: Any, **named: Any
) -> None:
    if not _is_ours(model.config):
        original(self, model, *args, **named)


def _build_processor(original: Callable[..., Any], self: Any, *args: Any, **named: Any) -> Any:
    if not _is_ours(self.model.config):
        return original(self, *args, **named)
    needs_tables = self.batch_processor is None and _is_pageable(self.model)  # an old one is kept
    processor = original(self, *args, **named)
    io = processor.inputs_and_outputs
    if needs_tables:
        io.__class__ = _AsyncIOs if processor.use_async_batching else _IOs
        io.use_tables(processor)
    # Its inputs are cleared on this stream and filled on another, and 5.17 does not wait between.
    synchronize(self.model.device)
    return processor


def _warm_up(
    original: Callable[..., float], self: Any, model: Any, num_q_tokens: int, max_kv_read: Any
) -> float:
    """transformers would fill the whole cache, to size a gather that we do not make."""
    if max_kv_read is not None and isinstance(self.inputs_and_outputs, _WithTables):
        max_kv_read = 0
    return original(self, model, num_q_tokens, max_kv_read)


def _no_mask(device: torch.device) -> Tensor:
    """A model builds no mask if it is given one with four dimensions."""
    return torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)


def _on(stream: Any) -> Any:
    if stream is None:
        return contextlib.nullcontext()
    return torch.get_device_module(stream.device).stream(stream)


class _Probe:
    """Stands for both the cache and the step, to see what a model does between them."""

    def __init__(self, has_latent_rows: bool = False) -> None:
        self._has_latent_rows = has_latent_rows
        self.cached: dict[int, tuple[Tensor, Tensor]] = {}
        self.attended: list[int | None] = []
        self.is_unchanged = True

    def update(
        self, key: Tensor, value: Tensor, layer_idx: int, kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.cached[layer_idx] = key, value
        return key, value

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
        self.attended.append(layer := getattr(module, "layer_idx", None))
        latents = latents_of(query, key, value) if self._has_latent_rows else None
        read = (key, value) if latents is None else (latents.latent, latents.rotated)
        cached = self.cached.get(layer or 0, read)
        self.is_unchanged &= cached[0] is read[0] and cached[1] is read[1]
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


@torch.no_grad()
def _is_pageable(model: Any) -> bool:
    """Whether each layer attends once, to just what it caches."""
    config = model.config.get_text_config()
    # A sliding layer's cache keeps a latent and its rotated key apart.
    probe = _Probe(has_latent_rows=getattr(config, "sliding_window", None) is None)
    tokens = torch.arange(2, device=model.device)[None]
    # In 5.17 the attention writes the cache. Later the model does, and transformers can gather.
    update = inspect.signature(cache_module.PagedAttentionCache.update)
    can_gather = "kwargs" in update.parameters
    keywords = {STEP: probe, "cache": probe} if can_gather else {STEP: probe}
    mask = _no_mask(model.device)
    try:
        model(
            input_ids=tokens, position_ids=tokens, attention_mask=mask, use_cache=False, **keywords
        )
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"{type(model).__name__} does not run without a dense attention mask, which our "
            f"continuous batching never builds: use generate(), or 'sdpa'. It raised: {error}"
        ) from error
    layers = list(range(config.num_hidden_layers))
    is_pageable = probe.is_unchanged and probe.attended == layers
    if not (is_pageable or can_gather):
        raise ValueError(
            f"continuous batching needs each of the {len(layers)} layers of "
            f"{type(model).__name__} to call its attention once, with the model's keywords; "
            f"the calls came from layers {probe.attended}"
        )
    return is_pageable


class _WithTables:
    """Adds a `Step` to each batch of transformers' inputs and outputs."""

    compute_stream: Any

    def use_tables(self, processor: Any) -> None:
        self._cache = Cache(pages.groups_of(processor.cache))
        self._device = processor.model_device
        self._most_requests = processor.cb_config.max_requests_per_batch
        self._buffers: dict[int, Tensor] = {}  # by size; graphs hold their addresses
        self._cu_q: tuple[pages.Integers, ...] = ()  # empty in a decoding step
        self._tables: list[tuple[pages.Integers, ...]] = []
        self._tokens = self._max_q = 0

    def sides(self) -> tuple[Any, Any]:
        """The inputs that the host fills, and those that the model reads."""
        return self, self

    def prepare_batch_tensors(
        self,
        requests_in_batch: Sequence[Any],
        logits_processors: Any,
        _uses_its_table: bool = False,  # whose name differs between releases
        num_q_tokens: int = 0,
        max_kv_read: int = 0,
        use_padding: bool = False,
        **_: Any,
    ) -> None:
        requests = [
            pages.Request(x.state.request_id, x.state.position_offset, x.query_length)
            for x in requests_in_batch
        ]
        if all(request.new == 1 for request in requests):  # 5.17 pads past the most there can be
            num_q_tokens = min(num_q_tokens, self._most_requests)
        base: Any = super()
        base.prepare_batch_tensors(
            requests_in_batch, logits_processors, False, num_q_tokens, 0, use_padding
        )
        self._tokens = num_q_tokens
        self._describe(requests, use_padding)

    def _describe(self, requests: Sequence[pages.Request], is_padded: bool) -> None:
        news, tokens = [request.new for request in requests], self._tokens
        if set(news) == {1}:
            sequences, self._cu_q, self._max_q = tokens, (), 1
        else:
            sequences, self._max_q = len(news), max(*news, 1)
            if is_padded:
                sequences = pages.padded_sequences(sequences, self._most_requests)
                self._max_q = tokens
            self._cu_q = (pages.offsets(news, sequences),)
        self._tables = [
            pages.block_table(group, requests, sequences, is_padded)
            + pages.endangered_keys(group, requests, sequences, tokens, is_padded)
            for group in self._cache.groups
        ]

    def get_model_kwargs(self, use_padding: bool = False) -> dict[str, Any]:
        base: Any = super()
        keywords: dict[str, Any] = base.get_model_kwargs(use_padding=use_padding)
        if not self._tables:  # before the first batch
            return keywords
        sent = iter(self._send([x for part in (self._cu_q, *self._tables) for x in part]))
        cu_q = next(sent) if self._cu_q else None
        tables = [
            Tables(index, *(next(sent) for _ in part))
            for index, part in zip(keywords["write_index"], self._tables, strict=True)
        ]
        del keywords["cache"]
        keywords["attention_mask"] = _no_mask(self._device)
        keywords[STEP] = Step(self._cache, tables, cu_q, self._max_q)
        # By this, 5.17 tells a decoding step, which has its own settings for graphs and compiling.
        self.sides()[0].use_block_table = cu_q is None
        return keywords

    def _send(self, arrays: Sequence[pages.Integers]) -> list[Tensor]:
        """One copy, queued behind the last step. The same shapes always land in the same place."""
        starts = pages.offsets([-(-x.size // _ALIGNMENT) * _ALIGNMENT for x in arrays], len(arrays))
        *begins, size = starts.tolist()
        host = torch.empty(size, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        for begin, x in zip(begins, arrays, strict=True):
            np.copyto(host.numpy()[begin : begin + x.size], x.ravel())
        room = 1 << size.bit_length()
        with _on(self.compute_stream):
            if (buffer := self._buffers.get(room)) is None:
                with torch.inference_mode(False):  # it may be written outside that mode later
                    buffer = torch.empty(room, dtype=torch.int32, device=self._device)
                self._buffers[room] = buffer
            buffer[:size].copy_(host, non_blocking=self._device.type == "cuda")
        places = zip(begins, arrays, strict=True)
        return [buffer[begin : begin + x.size].view(x.shape) for begin, x in places]

    def _graph_key(self) -> Hashable:
        shapes = (tuple(x.shape for x in part) for part in (self._cu_q, *self._tables))
        return self._tokens, self._max_q, *shapes

    def get_graph(self, prefix: str = "") -> Any:
        return self.sides()[1].graphs.get_graph(self._graph_key())

    def set_graph(self, graph: Any) -> None:
        self.sides()[1].graphs.set_graph(self._graph_key(), graph)


class _IOs(_WithTables, input_outputs.ContinuousBatchingIOs):  # type: ignore[misc]
    pass


class _AsyncIOs(_WithTables, input_outputs.ContinuousBatchingAsyncIOs):  # type: ignore[misc]
    def sides(self) -> tuple[Any, Any]:
        pair = self.io_pairs[self.current_pair]
        return pair.host_io, pair.device_io
