"""The hardware's floor: the least time in which any kernel could do a case's live work."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch

from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.results import Ceilings
from attn_dispatch.bench.workloads import CallSpec
from attn_dispatch.contract import roofline
from attn_dispatch.dispatch.measure import sample

MAX_FLOOR_SECONDS = 0.25


class Work(NamedTuple):
    operations: float
    bytes: float

    def seconds(self, ceilings: Ceilings, dtype: str) -> float:
        return max(self.operations / ceilings.matmul[dtype], self.bytes / ceilings.copy_bandwidth)

    def is_memory_bound(self, ceilings: Ceilings, dtype: str) -> bool:
        return self.bytes / ceilings.copy_bandwidth > self.operations / ceilings.matmul[dtype]


def count_work(pattern: Pattern, training: bool) -> Work:
    """Each pass reads its inputs and writes its outputs once. Hidden pairs and keys are free."""
    spec = pattern.spec
    if spec.beyond_keys:  # its masks are not counted
        call, passes = spec.call(pattern.device.type), 3 if training else 1
        return Work(passes * roofline.operations(call), passes * roofline.least_bytes(call))
    if spec.gated:
        return _gated_work(spec, training)
    batch, heads, kv_heads, q_len, kv_len, d = spec.shape
    dv, rows = spec.value_dim, batch * heads * spec.rows
    if spec.linear:
        forward = 2 * d * dv * (rows + batch * kv_heads * kv_len)  # build the state, and read it
        backward = 2 * forward
    else:
        pairs = pattern.live_pairs()
        forward = 2 * pairs * (d + dv)
        backward = 2 * pairs * (3 * d + 2 * dv)  # the scores again, then dp, dq, dk and dv
    bias = heads * q_len * kv_len if spec.mask in ("bias", "trainable_bias") else 0
    size, width = spec.torch_dtype.itemsize, d if spec.latent else d + dv
    cache = pattern.live_keys() * kv_heads * width * (1 if spec.cache else size)
    a_pass = cache + (rows * (d + dv) + bias) * size
    if not training:
        return Work(forward, a_pass)
    gradients = rows * (d + dv) + batch * kv_heads * kv_len * width + bias * (spec.mask != "bias")
    return Work(forward + backward, 2 * a_pass + gradients * size)


def _gated_work(spec: CallSpec, training: bool) -> Work:
    """That of the recurrence, which chunks only add to."""
    batch, heads, _, length, _, d = spec.shape
    tokens, state = batch * length, spec.value_heads * d * spec.value_dim
    # Each token writes to the state and reads it, and under the delta rule reads it once more.
    operations = 2 * (2 + spec.delta) * tokens * state
    rows = 2 * tokens * (heads * d + spec.value_heads * spec.value_dim)
    gates = tokens * spec.value_heads * (spec.decays_a_head + spec.delta)
    states = 2 * spec.state * (spec.docs or batch) * state
    size, passes = spec.torch_dtype.itemsize, 3 if training else 1
    return Work(passes * operations, passes * (rows * size + (gates + states) * max(size, 4)))


def too_large(floor: float) -> str | None:
    """Why a case with this floor is not run, if it is not."""
    if floor <= MAX_FLOOR_SECONDS:
        return None
    return f"too large for this device: at least {floor:.2f} s a call, over {MAX_FLOOR_SECONDS} s"


def measure_ceilings(device: torch.device, dtypes: Iterable[str]) -> Ceilings:
    source = torch.rand(2**23 if device.type == "cpu" else 2**27, device=device)
    copy = _least_seconds(partial(torch.empty_like(source).copy_, source), device)
    rates = {dtype: _matmul_rate(device, getattr(torch, dtype)) for dtype in dtypes}
    return Ceilings(copy_bandwidth=2 * source.nbytes / copy, matmul=rates)


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, on the first size that keeps the device busy for a millisecond."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        left, right = torch.randn(2, size, size, device=device, dtype=dtype)
        seconds = _least_seconds(partial(torch.mm, left, right.T), device)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 1e-3:
            break
    return best


def _least_seconds(step: Callable[[], object], device: torch.device) -> float:
    return min(sample(step, 5, device) for _ in range(4))
