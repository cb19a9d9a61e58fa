"""A call on shards, checked and described as the one call on the whole sequence that it means."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attn_dispatch.api import Arguments, parted
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.dispatch.plans import forced_by
from attn_dispatch.frontend.arguments import (
    Options,
    check_tensor,
    checked_options,
    with_linear,
    with_masks,
)
from attn_dispatch.frontend.arrange import arrange
from attn_dispatch.frontend.describe import describe, wanted_gradients
from attn_dispatch.frontend.frame import Frame, frame_of
from attn_dispatch.options.linear import Gated
from attn_dispatch.options.scaled import Scaled
from attn_dispatch.options.seqlens import Paged
from attn_dispatch.parallel.job import ShardedJob

GATES = ("decay", "beta")


def length_dim(given: Arguments) -> int:
    return -3 if given["layout"] == "bshd" else -2


def sharded(given: Arguments) -> dict[str, tuple[Any, int]]:
    """Query, key, value and any gates, unchecked, each with the dimension of its length."""
    dim, linear = length_dim(given), given["linear"]
    found = {name: (given[name], dim) for name in ("query", "key", "value")}
    for name in GATES if isinstance(linear, Gated) else ():
        if (gate := getattr(linear, name)) is not None:
            has_no_width = getattr(gate, "ndim", 0) < getattr(given["value"], "ndim", 0)
            found[f"linear.{name}"] = gate, dim + has_no_width
    return found


def checked_lengths(given: Arguments) -> list[int]:
    """Those of the `sharded` arguments."""
    shards = sharded(given)
    for name, (tensor, dim) in shards.items():
        if isinstance(tensor, Scaled):
            raise TypeError(f"attention across ranks cannot take a Scaled {name}")
        check_tensor(name, tensor)
        if tensor.is_nested or hasattr(tensor, "device_mesh"):
            raise TypeError(f"{name} must be a plain tensor: neither nested nor a DTensor")
        if tensor.ndim < -dim:
            raise ValueError(f"{name} has no length in layout {given['layout']!r}: {tensor.shape}")
    return [tensor.shape[dim] for tensor, dim in shards.values()]


class Checked(NamedTuple):
    job: ShardedJob
    shards: Inputs  # 4-D. All but query, key, value and gates describe the whole sequence.
    frame: Frame  # this and `options` give a result back its caller's form
    options: Options


def checked(given: Arguments, lengths: Sequence[int], ranks: int) -> Checked:
    """`lengths` are those of the `sharded` arguments, whole. No error depends on a shard's."""
    if isinstance(given["seqlens"], Paged):
        raise ValueError("seqlens cannot be Paged here: a pool of pages has no length to shard")
    x, options = parted(given)
    if given["linear"] is not None:
        x, options = with_linear(x, options, given["linear"])
    whole = at_full_length(x, lengths, length_dim(given))
    if given["attn_mask"] is not None:
        whole, options = with_masks(whole, options, given["attn_mask"])
    options = checked_options(whole, options)
    frame = frame_of(whole, options)._replace(shared=(), as_rows=False)
    extras = {**whole.extras, **x.extras}
    shards = arrange(frame, options, whole.with_qkv(*x.qkv)._replace(extras=extras))
    whole = at_full_length(shards, lengths, 2)
    call = describe(whole, options, wanted_gradients(shards), x.query.device.type)
    plain = options._replace(
        scale=None if call.linear else call.scale, enable_gqa=True, layout="bhsd"
    )
    # The backward pass runs after a `use_backend` block has ended.
    forced = forced_by(given["backend"])
    return Checked(ShardedJob(call, plain, ranks, forced and forced.names), shards, frame, options)


def at_full_length(x: Inputs, lengths: Sequence[int], dim: int) -> Inputs:
    """Query, key, value and gates replaced by stand-ins that take no memory."""

    def stand_in(shard: Tensor, length: int) -> Tensor:
        shape = list(shard.shape)
        shape[dim] = length
        return shard.new_empty((), requires_grad=shard.requires_grad).expand(shape)

    gates = {name: x.extras[name] for name in GATES if name in x.extras}
    query, key, value, *rest = map(stand_in, (*x.qkv, *gates.values()), lengths)
    extras = {**x.extras, **dict(zip(gates, rest, strict=True))}
    return x._replace(query=query, key=key, value=value, extras=extras)
