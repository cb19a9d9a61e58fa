"""A call on shards, checked and described as the one call on the whole sequence that it means."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from attn_dispatch.api import Names
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Window
from attn_dispatch.dispatch.plans import forced_by
from attn_dispatch.frontend.arguments import (
    Masks,
    Options,
    check_tensor,
    checked_options,
    with_linear,
    with_masks,
)
from attn_dispatch.frontend.arrange import arrange
from attn_dispatch.frontend.describe import describe, wanted_gradients
from attn_dispatch.frontend.frame import Frame, frame_of
from attn_dispatch.options.linear import Linear
from attn_dispatch.options.seqlens import Paged, SeqLens
from attn_dispatch.parallel.job import ShardedJob


class Arguments(NamedTuple):
    """Those of `attention()`, unchecked."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Masks = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    layout: str = "bhsd"
    align: str = "top_left"
    window: Window | None = None
    seqlens: SeqLens | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    linear: Linear | None = None
    return_lse: bool = False
    backend: Names = None

    @property
    def length_dim(self) -> int:
        return -3 if self.layout == "bshd" else -2

    def check_tensors(self) -> None:
        for name, tensor in zip(self._fields, self[:3], strict=False):
            check_tensor(name, tensor)
            if tensor.is_nested or hasattr(tensor, "device_mesh"):
                raise TypeError(f"{name} must be a plain tensor: neither nested nor a DTensor")
            if tensor.ndim < -self.length_dim:
                raise ValueError(f"{name} has no length in layout {self.layout!r}: {tensor.shape}")


class Checked(NamedTuple):
    job: ShardedJob
    shards: Inputs  # 4-D. All but query, key and value describe the whole sequence.
    frame: Frame  # this and `options` give a result back its caller's form
    options: Options


def checked(given: Arguments, lengths: Sequence[int], ranks: int) -> Checked:
    """`lengths` are those of the whole query, key and value. No error depends on a shard's own."""
    if isinstance(given.seqlens, Paged):
        raise ValueError("seqlens cannot be Paged here: a pool of pages has no length to shard")
    x = Inputs(
        *given[:3], seqlens=given.seqlens, alibi_slopes=given.alibi_slopes, sinks=given.sinks
    )
    options = Options(*(getattr(given, name) for name in Options._fields[:-1]))
    if given.linear is not None:
        x, options = with_linear(x, options, given.linear)
    whole = _at_full_length(x, lengths, given.length_dim)
    if given.attn_mask is not None:
        whole, options = with_masks(whole, options, given.attn_mask)
    options = checked_options(whole, options)
    frame = frame_of(whole, options)._replace(shared=())
    shards = arrange(frame, options, Inputs(x.query, x.key, x.value, *whole[3:]))
    whole = _at_full_length(shards, lengths, 2)
    call = describe(whole, options, wanted_gradients(shards), x.query.device.type)
    plain = options._replace(
        scale=None if call.linear else call.scale, enable_gqa=True, layout="bhsd"
    )
    # The backward pass runs after a `use_backend` block has ended.
    forced = forced_by(given.backend)
    return Checked(ShardedJob(call, plain, ranks, forced and forced.names), shards, frame, options)


def _at_full_length(x: Inputs, lengths: Sequence[int], dim: int) -> Inputs:
    """Query, key and value replaced by stand-ins that take no memory."""

    def stand_in(shard: Tensor, length: int) -> Tensor:
        shape = list(shard.shape)
        shape[dim] = length
        return shard.new_empty(()).expand(shape)

    query, key, value = map(stand_in, x[:3], lengths)
    return Inputs(query, key, value, *x[3:])
