"""What the functions of flash-linear-attention and mamba-ssm share."""

import torch
from torch import Tensor

from attn_dispatch.api import attention
from attn_dispatch.compat.flash import check_rank
from attn_dispatch.frontend.arguments import check_tensor
from attn_dispatch.options.linear import Gated
from attn_dispatch.options.seqlens import Packed


def recur(
    q: Tensor, k: Tensor, v: Tensor, gated: Gated, scale: float | None, packed: Packed | None = None
) -> tuple[Tensor, Tensor | None]:
    """The output, (batch, length, heads, dim), and the final state if `gated` asks for it."""
    result = attention(
        q, k, v, is_causal=True, scale=scale, enable_gqa=True, layout="bshd", seqlens=packed,
        linear=gated,
    )  # fmt: skip
    return (result, None) if isinstance(result, Tensor) else (result[0], result[1])


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def check_shape(name: str, x: Tensor | None, *allowed: tuple[int, ...]) -> None:
    """Arithmetic would broadcast another shape, and `attention()` knows it by another name."""
    if x is not None:
        check_tensor(name, x)
        if not any(x.shape == shape for shape in allowed):
            wanted = " or ".join([str(tuple(shape)) for shape in allowed])
            raise ValueError(f"{name} must have shape {wanted}, got {tuple(x.shape)}")


def sequences(cu_seqlens: Tensor | Packed | None, tokens: Tensor) -> Packed | None:
    """The offsets are not read, so the longest sequence may be all of `tokens`."""
    if cu_seqlens is None or isinstance(cu_seqlens, Packed):
        return cu_seqlens
    check_rank("sequences + 1", cu_seqlens=cu_seqlens)
    batch, length = tokens.shape[:2]
    if batch != 1:
        raise ValueError(f"cu_seqlens needs the sequences end to end in a batch of 1, got {batch}")
    return Packed(cu_seqlens, cu_seqlens, length, length)


def end_to_end(x: Tensor) -> Tensor:
    """(batch, length, ...) as one row."""
    return x.flatten(0, 1)[None]


def from_rows(states: Tensor | None, packed: Packed, length: int) -> Tensor | None:
    """A state for each sequence: the first of a row continues that row's, and the rest are new."""
    if states is None:
        return None
    first = _sequence_at(0, packed, len(states), length)
    return states.new_zeros(packed.cu_q.shape[0] - 1, *states.shape[1:]).index_put((first,), states)


def to_rows(states: Tensor, packed: Packed, batch: int, length: int) -> Tensor:
    """The state of each row's last sequence."""
    return states[_sequence_at(length - 1, packed, batch, length)]


def _sequence_at(column: int, packed: Packed, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch, device=packed.cu_q.device) * length + column
    return (packed.cu_q[1:-1] <= tokens[:, None]).sum(1)
