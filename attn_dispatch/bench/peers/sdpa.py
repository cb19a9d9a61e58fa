"""F.scaled_dot_product_attention: its default choice, and each of its kernels."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attn_dispatch.bench.problem import Entry, Problem, UnsupportedError
from attn_dispatch.contract.call import DECODE_QUERIES

MAX_MASK_ELEMENTS = 2**32
MAX_BIAS_ELEMENTS = 2**28  # of a `score_mod` written out, with all that autograd keeps for it
KEYWORDS = {"attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"}


def default(problem: Problem) -> Entry:
    """What users run today: a dense mask where SDPA has no option, else eager code."""
    if problem.spec.beyond_keys:
        qkv, options = problem.arguments
        if options.keys() - KEYWORDS or not isinstance(options.get("attn_mask"), Tensor | None):
            raise UnsupportedError("cannot make this call")
        if {"attn_mask", "is_causal"} <= options.keys():
            raise UnsupportedError("takes a mask or is_causal, not both")
        call = partial(F.scaled_dot_product_attention, *qkv, **options)
        return Entry(call, qkv, context=problem.modes)
    if not problem.spec.uses("softcap", "sinks"):
        return _sdpa(problem, repeat_heads=False)
    return _eager_entry(problem)


def matmuls(problem: Problem) -> Entry:
    """Two products, in which the heads share a latent cache that is too wide for most kernels."""
    if not problem.spec.latent or problem.spec.shape.q_len > DECODE_QUERIES:
        raise UnsupportedError("takes part in decoding against a latent cache only")
    problem.refuse("topk", "mod", "fresh")
    return _eager_entry(problem)


def _eager_entry(problem: Problem) -> Entry:
    problem.refuse("page")
    return Entry(partial(_eager, problem, _dense_mask(problem)), problem.qkv)


def _eager(problem: Problem, visible: Tensor | None) -> Tensor:
    """A contender like any other, in the inputs' dtype. `naive` would be slower."""
    query, key, value = problem.qkv
    by_head, by_group = query.shape[:3], (*key.shape[:2], -1)
    scores = (query.reshape(*by_group, query.shape[-1]) @ key.mT).view(*by_head, -1)
    scores = scores * query.shape[-1] ** -0.5
    if cap := problem.spec.softcap:
        scores = cap * torch.tanh(scores / cap)
    if problem.bias is not None:
        scores = scores + problem.bias
    if visible is not None:
        scores = torch.where(visible, scores, torch.finfo(scores.dtype).min)
    if problem.sinks is not None:
        scores = torch.cat([scores, problem.sinks.view(-1, 1, 1).expand(*by_head, 1)], dim=-1)
    weights = scores.softmax(-1)[..., : key.shape[2]]
    return (weights.reshape(*by_group, key.shape[2]) @ value).view(*by_head, -1)


def kernel(problem: Problem, backend: SDPBackend) -> Entry:
    problem.refuse("softcap", "sinks")
    entry = _sdpa(problem, repeat_heads=backend == SDPBackend.EFFICIENT_ATTENTION)
    return replace(entry, context=partial(sdpa_kernel, backend))


def _sdpa(problem: Problem, repeat_heads: bool) -> Entry:
    problem.refuse("linear")
    spec = problem.spec
    if spec.is_fresh or spec.has_score_mod:
        return _with_new_mask(problem, problem.group_size if repeat_heads else 1)
    if spec.latent and not (spec.mask or problem.pattern.rules):
        return _with_heads_as_rows(problem)
    mask = problem.bias
    is_causal = spec.causal and (spec.align == "top_left" or spec.shape.q_len == spec.shape.kv_len)
    is_causal = is_causal and not spec.uses("window", "mask", "docs", "block", "page", "mod")
    if not is_causal and (visible := _dense_mask(problem)) is not None:
        mask = visible if mask is None else torch.where(visible, mask, -torch.inf)
    repeat_heads = repeat_heads and problem.group_size > 1
    grouped = problem.group_size > 1 and not repeat_heads
    # Only what differs from the defaults is passed, as to attention(): each keyword costs time.
    options = {"attn_mask": mask, "is_causal": is_causal or None, "enable_gqa": grouped or None}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    sdpa = partial(F.scaled_dot_product_attention, problem.qkv[0], **given)
    if not spec.page and not repeat_heads:
        return Entry(partial(sdpa, *problem.qkv[1:]), problem.qkv)
    cache = problem.paged[:2] if spec.page else problem.qkv[1:]

    def spread(tensor: Tensor) -> Tensor:
        if spec.page:
            pages = tensor.transpose(1, 2)[problem.paged[2]]
            tensor = pages.flatten(1, 2)[:, : spec.shape.kv_len].transpose(1, 2)
        return repeated(tensor, problem.group_size, dim=1) if repeat_heads else tensor

    return Entry(lambda: sdpa(*map(spread, cache)), problem.qkv)


def _with_new_mask(problem: Problem, repeats: int) -> Entry:
    """A fresh mask is written at each call, and so is the bias that a `score_mod` means."""
    spec, pattern = problem.spec, problem.pattern
    batch, heads, _, q_len, kv_len, _ = spec.shape
    planes = heads * (batch if spec.mod == "forgetting" else 1)
    if spec.has_score_mod and planes * q_len * kv_len > MAX_BIAS_ELEMENTS:
        raise UnsupportedError("would need a dense bias of over 2^28 elements")
    _require_room_for_mask(problem)
    query, *cache = problem.qkv

    def call() -> Tensor:
        mask = pattern.new_dense() if spec.is_fresh else pattern.dense
        if spec.has_score_mod:
            everywhere = pattern.indices(batch), pattern.indices(q_len)
            bias = problem.score_bias(problem.tensors, *everywhere).to(query.dtype)
            mask = bias if mask is None else bias.where(mask, -torch.inf)
        key, value = (repeated(tensor, repeats, dim=1) for tensor in cache)
        grouped = repeats < problem.group_size
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped)

    return Entry(call, problem.qkv)


def _with_heads_as_rows(problem: Problem) -> Entry:
    """Otherwise a cache too wide for its grouped kernels is copied for every query head."""
    query, key, value = problem.qkv
    rows = query.view(*key.shape[:2], -1, query.shape[3])
    call = partial(F.scaled_dot_product_attention, rows, key, value)
    return Entry(lambda: call().reshape(*query.shape[:3], -1), problem.qkv)


def repeated(tensor: Tensor, times: int, dim: int) -> Tensor:
    """Each key or value head once for each query head, for kernels that know no groups."""
    return tensor if times == 1 else tensor.repeat_interleave(times, dim)


def _dense_mask(problem: Problem) -> Tensor | None:
    if not problem.pattern.rules:
        return None
    _require_room_for_mask(problem)
    return problem.pattern.dense


def _require_room_for_mask(problem: Problem) -> None:
    spec, shape = problem.spec, problem.spec.shape
    planes = len(problem.pattern.layout) if spec.layout_block else 1
    if spec.topk:
        planes = shape.batch * (1 if spec.pick_heads == 1 else shape.heads)
    elements = planes * shape.q_len * shape.kv_len
    if elements > MAX_MASK_ELEMENTS:
        raise UnsupportedError(f"would need a dense mask of {elements / 2**30:.0f} GiB")
