"""mamba-ssm's scan and step: `C` is the query, `B` the key, `dt * x` the value, `dt * A` the decay.

Its states are (batch, heads, dim, state size), the transpose of ours.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from attn_dispatch.compat.flash import check_rank
from attn_dispatch.compat.recurrence import (
    check_shape,
    end_to_end,
    from_rows,
    recur,
    sequences,
    to_rows,
    widened,
)
from attn_dispatch.frontend.arguments import check_tensor
from attn_dispatch.options.linear import Gated
from attn_dispatch.options.seqlens import Packed


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | Packed | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """Mamba-2 on `x`, (batch, length, heads, dim). `B` and `C` are (batch, length, groups, size).

    Returns the output; then, as asked, each row's final state and each sequence's.
    """
    check_rank("batch, length, heads, dim", x=x)
    check_rank("batch, length, groups, state size", B=B)
    batch, length, heads, dim = x.shape
    _check_inputs(x, B, C, z)
    check_shape("dt", dt, (batch, length, heads))
    check_shape("A", A, (heads,))
    check_shape("D", D, (heads,), (heads, dim))
    check_shape("dt_bias", dt_bias, (heads,))
    check_shape("initial_states", initial_states, (batch, heads, dim, B.shape[3]))
    check_shape("seq_idx", seq_idx, (batch, length))
    packed = sequences(cu_seqlens, x)
    if return_varlen_states and packed is None:
        raise ValueError("return_varlen_states=True needs cu_seqlens")

    step = _step_size(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    value, decay = x * step[..., None], step * A
    if seq_idx is not None:  # to count the sequences would be to wait for the device
        begins = pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0))[:, :length]
        decay = decay.masked_fill(begins[..., None], -math.inf)
    state = None if initial_states is None else initial_states.mT
    if packed is not None:
        C, B, value, decay = end_to_end(C), end_to_end(B), end_to_end(value), end_to_end(decay)
        state = from_rows(state, packed, length)
    gated = Gated(decay, state=state, return_state=return_final_states or return_varlen_states)
    scanned, states = _scan(x.dtype, C, B, value, gated, packed)
    skip = D[:, None] if D is not None and D.ndim == 1 else D
    output = _finished(scanned.view(x.shape), x, skip, z)
    if states is None:
        return output
    results = [output]
    if return_final_states:
        results.append((states if packed is None else to_rows(states, packed, batch, length)).mT)
    if return_varlen_states:
        results.append(states.mT.to(state_dtype or C.dtype))
    return tuple(results)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token, `x` shaped (batch, [heads,] dim). `state` is advanced in place.

    Token `i` uses row `state_batch_indices[i]` of `state`. A negative one is padding.
    """
    check_tensor("state", state)
    has_heads = state.ndim != 3
    check_rank("batch, heads, dim" if has_heads else "batch, dim", x=x)
    check_tensor("B", B)
    if B.ndim == 2:  # one group
        check_shape("C", C, B.shape)
        B, C = B[:, None], C[:, None]
    check_rank("batch, groups, state size", B=B)
    batch, channels, size = x.shape[0], x.shape[1:], B.shape[2]
    rows = batch if state_batch_indices is None else state.shape[0]
    check_shape("state", state, (rows, *channels, size))
    check_shape("dt", dt, x.shape)
    check_shape("A", A, (*channels, size))
    check_shape("D", D, channels)
    check_shape("dt_bias", dt_bias, channels)
    check_shape("z", z, x.shape)
    check_shape("state_batch_indices", state_batch_indices, (batch,))
    shape = x.shape
    if not has_heads:
        state, x, dt, A = state[:, None], x[:, None], dt[:, None], A[None]
        z = None if z is None else z[:, None]
    _check_inputs(x, B, C, z)

    own = state if state_batch_indices is None else state[state_batch_indices.clamp(min=0)]
    if _is_expanded(A, 1) and _is_expanded(A, 2) and _is_expanded(dt) and _is_expanded(dt_bias):
        step = _step_size(dt[..., :1], None if dt_bias is None else dt_bias[..., :1], dt_softplus)
        scanned = _advance(x.dtype, own, C, B, x * step, step[..., 0] * A[:, 0, 0])
    else:  # Mamba-1: each channel decays in its own way, so it is a head with a dim of 1
        step = _step_size(dt, dt_bias, dt_softplus)
        value, decay = (x * step)[..., None], step[..., None] * A
        by_channel = own.contiguous()
        as_heads = by_channel.flatten(1, 2)[:, :, None]
        scanned = _advance(x.dtype, as_heads, C, B, value.flatten(1, 2), decay.flatten(1, 2))
        if not own.is_contiguous():
            own.copy_(by_channel)
    output = _finished(scanned.reshape(x.shape), x, D, z)
    if state_batch_indices is not None and batch:
        _write_rows(state, state_batch_indices, own)
        output = output.masked_fill(state_batch_indices[:, None, None] < 0, 0)
    return output.view(shape)


def _scan(
    dtype: torch.dtype,
    C: Tensor,
    B: Tensor,
    value: Tensor,
    gated: Gated,
    packed: Packed | None = None,
) -> tuple[Tensor, Tensor | None]:
    """In `dtype`, unless that is float16: `dt * x` leaves its range on either side."""
    device = "cpu" if value.is_meta else value.device.type
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    dtype = torch.float32 if dtype == torch.float16 else dtype
    with torch.autocast(device, enabled=False):
        return recur(C.to(dtype), B.to(dtype), value.to(dtype), gated, 1.0, packed)


def _advance(
    dtype: torch.dtype, state: Tensor, C: Tensor, B: Tensor, value: Tensor, decay: Tensor
) -> Tensor:
    """A step, on tensors with no length. It copies the state only for a backward pass."""
    q, k, v, decay = C[:, None], B[:, None], value[:, None], decay[:, None]
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in (state, q, k, v, decay))):
        return _scan(dtype, q, k, v, Gated(decay, state=state.mT, in_place=True))[0]
    output, after = _scan(dtype, q, k, v, Gated(decay, state=state.mT.clone(), return_state=True))
    assert after is not None
    state.copy_(after.mT)
    return output


def _write_rows(state: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Padding repeats a real token's write, since leaving it out would wait for the device."""
    real = indices >= 0
    source = torch.arange(len(indices), device=indices.device).where(real, real.int().argmax())
    state[indices[source].clamp(min=0)] = rows[source].where(real.any(), state[:1])


def _is_expanded(x: Tensor | None, dim: int = -1) -> bool:
    return x is None or x.shape[dim] == 1 or x.stride(dim) == 0


def _step_size(dt: Tensor, dt_bias: Tensor | None, dt_softplus: bool) -> Tensor:
    step = widened(dt) if dt_bias is None else widened(dt) + dt_bias
    return softplus(step) if dt_softplus else step


def _finished(scanned: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None) -> Tensor:
    output = scanned if D is None else torch.addcmul(scanned, x, D)
    output = output if z is None else output * silu(z)
    return output.to(x.dtype).contiguous()


def _check_inputs(x: Tensor, B: Tensor, C: Tensor, z: Tensor | None) -> None:
    heads, (groups, size) = x.shape[-2], B.shape[-2:]
    check_shape("B", B, (*x.shape[:-2], groups, size))
    check_shape("C", C, B.shape)
    check_shape("z", z, x.shape)
    if groups == 0 or heads % groups:
        raise ValueError(f"the {groups} groups of B and C must divide the {heads} heads of x")
