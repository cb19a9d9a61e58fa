"""The operators' arguments, and the layouts that tracing is promised for their results."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.contract import flat

ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? slopes, "
    "Tensor? kv, Tensor? k_sum, Tensor? mask, Tensor? lengths0, Tensor? lengths1, "
    "Tensor? lengths2, Tensor? layout, Tensor? nonce, "
    "int block, str? seqlens, SymInt max_q, SymInt max_k, "
    "float dropout_p, bool is_causal, float? scale, str align, SymInt? left, SymInt? right, "
    "float? softcap, bool return_lse, bool linear, str? feature_map, bool normalize, float eps, "
    "bool return_state, bool[] wanted, str? backend, str? enclosing"
)
TENSORS = flat.INPUTS + 2


class Static(NamedTuple):
    """The operators' arguments after the tensors."""

    block: int
    seqlens: str | None
    max_q: int
    max_k: int
    dropout_p: float
    is_causal: bool
    scale: float | None
    align: str
    left: int | None
    right: int | None
    softcap: float | None
    return_lse: bool
    linear: bool
    feature_map: Any
    normalize: bool
    eps: float
    return_state: bool
    wanted: Sequence[bool]
    backend: str | None
    enclosing: str | None  # only so that each `use_backend` block gets a graph of its own


def blank_results(arguments: Sequence[Any], device: torch.device | str) -> list[Tensor]:
    """The forward operator's results, with the shapes and strides that tracing is promised."""
    query, key, value = arguments[:3]
    s = Static(*arguments[TENSORS:])
    batch, heads, q_len, features = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    order = (0, 2, 1, 3) if query.stride(1) < query.stride(2) else (0, 1, 2, 3)
    shape = (batch, heads, q_len, value.shape[3])
    state = (batch, key.shape[1], features, value.shape[3])
    rest = (
        shape[:3] if s.return_lse or s.wanted[0] else (0,),
        state if s.return_state else (0,),
        state[:3] if s.return_state else (0,),
    )
    output = torch.empty_permuted(shape, order, dtype=query.dtype, device=device)
    return [output, *(torch.empty(size, dtype=wide, device=device) for size in rest)]


def blank_gradients(arguments: Sequence[Any], device: torch.device | str) -> list[Tensor]:
    wanted = Static(*arguments[TENSORS:]).wanted
    needed = (True, True, True, *wanted[1:], True, True)
    return [
        torch.empty_like(x, device=device)
        if x is not None and need
        else torch.empty(0, dtype=arguments[0].dtype, device=device)
        for x, need in zip(arguments, needed, strict=False)
    ]


def conformed(x: Tensor | None, blank: Tensor, device: torch.device) -> Tensor:
    """`x` laid out as `blank`, a meta tensor; zeros if there is none."""
    shape, strides = blank.shape, blank.stride()
    given = x if x is not None and x.shape == shape else None
    if given is not None and given.dtype == blank.dtype and not given.storage_offset():
        dims = zip(shape, given.stride(), strides, strict=True)
        if given.stride() == strides or all(size == 1 or a == b for size, a, b in dims):
            return given
    fresh = torch.empty_strided(shape, strides, dtype=blank.dtype, device=device)
    if given is not None:
        return fresh.copy_(given)
    return fresh if 0 in shape else fresh.zero_()


def unshared(results: list[Tensor], given: Iterable[Any]) -> list[Tensor]:
    """An operator's results may share memory neither with its arguments nor with each other."""
    taken = {x.untyped_storage() for x in given if isinstance(x, Tensor)}
    for place, x in enumerate(results):
        if x.untyped_storage() in taken:
            results[place] = x.clone()
        taken.add(x.untyped_storage())
    return results
