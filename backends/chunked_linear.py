"""Linear attention in plain PyTorch, a span of the sequence at a time.

Values get a column of ones, so the state's last column is the sum of the keys, and the last
column of an output is its denominator. The backward pass recomputes one span at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import LINEAR_FEATURES, Call, Feature, LinearSpec
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import Needs
from attn_dispatch.options.linear import LinearState

from ._shared.unpacking import unpack_sequences

CHUNK = 64  # tokens that attend to each other directly, not through the state
# The size of one temporary: a CPU wants it in cache, and a GPU wants few launches.
SPAN_ELEMENTS = {"cpu": 2**19, "cuda": 2**24}


class Span(NamedTuple):
    """Queries that read the state, keys that join it, or as many of each, causally."""

    queries: slice
    keys: slice

    def of(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [query[:, :, self.queries], key[:, :, self.keys], value[:, :, self.keys]]


@register
class ChunkedLinear(KernelBackend):
    """Linear attention in plain PyTorch, for any device, in memory linear in the length."""

    name = "chunked_linear"
    requires = (Needs(Feature.LINEAR),)
    features = LINEAR_FEATURES | {Feature.PACKED}
    repairs = (unpack_sequences,)

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        assert call.linear is not None
        output = inputs.query.new_empty(call.batch, call.heads, call.q_len, call.value_dim)
        state = _joined(call, inputs.state, output)
        with torch_private.no_autocast():
            for span in _spans(call):
                tensors, kept = span.of(*inputs.qkv), _kept(call, inputs.mask, span)
                output[:, :, span.queries], state = _attend(call.linear, [*tensors, state], kept)
        return Outputs(
            output, state=LinearState.parted(state) if call.linear.return_state else None
        )

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        assert call.linear is not None
        query, key, value = gradients = [torch.empty_like(x) for x in inputs.qkv]
        assert not isinstance(grads.state, Tensor)
        grad_state = _joined(call, grads.state, query)
        with torch_private.no_autocast():
            for span, state in reversed(list(_with_states(call, inputs))):
                with torch_private.autograd_restored():
                    leaves = [x.detach().requires_grad_() for x in (*span.of(*inputs.qkv), state)]
                    ends = _attend(call.linear, leaves, _kept(call, inputs.mask, span))
                    seeds = grads.output[:, :, span.queries], grad_state
                    *found, grad_state = torch.autograd.grad(
                        ends, leaves, seeds, materialize_grads=True
                    )
                for target, gradient in zip(span.of(*gradients), found, strict=True):
                    target.copy_(gradient)
        return Gradients(query, key, value, state=inputs.state and LinearState.parted(grad_state))

    def estimate(self, call: Call, machine: Machine) -> float:
        # All arithmetic is in float32 or wider, and most of the time goes into temporaries.
        widening = max(4 / call.dtype.itemsize, 1)
        peak = machine.half_flops if call.dtype.itemsize == 2 else machine.float_flops
        return roofline.seconds(
            call,
            machine,
            efficiency=0.25 * machine.float_flops / peak,
            extra_bytes=(12 if call.is_causal else 6) * widening * roofline.least_bytes(call),
            launches=30 * (1 + max(call.q_len, call.kv_len) // _span_length(call)),
        )


def _span_length(call: Call) -> int:
    width = max(call.head_dim, call.value_dim, CHUNK, call.head_dim * call.value_dim // CHUNK)
    elements = SPAN_ELEMENTS.get(call.device, SPAN_ELEMENTS["cuda"])
    return CHUNK * max(elements // (call.batch * call.heads * width * CHUNK), 4)


def _spans(call: Call) -> Iterator[Span]:
    """Every query and every key once, in the order in which they meet the state."""
    paired = min(call.q_len, call.kv_len) if call.is_causal else 0
    queries, keys = call.q_len - paired, call.kv_len - paired
    runs = [(0, keys), (queries, 0)]
    runs.insert(0 if call.align == "top_left" else 2, (paired, paired))
    step, query, key = _span_length(call), 0, 0
    for queries, keys in runs:
        for done in range(0, max(queries, keys), step):
            query_end = query + min(step, max(queries - done, 0))
            key_end = key + min(step, max(keys - done, 0))
            yield Span(slice(query, query_end), slice(key, key_end))
            query, key = query_end, key_end


def _with_states(call: Call, x: Inputs) -> Iterator[tuple[Span, Tensor]]:
    """Each span, with the state before it."""
    assert call.linear is not None
    state = _joined(call, x.state, x.query)
    *spans, last = _spans(call)
    for span in spans:
        yield span, state
        tensors = Span(slice(0), span.keys).of(*x.qkv)
        _, state = _attend(call.linear, [*tensors, state], _kept(call, x.mask, span))
    yield last, state


def _kept(call: Call, mask: Tensor | None, span: Span) -> Tensor | None:
    return None if mask is None else mask.expand(-1, -1, -1, call.kv_len).mT[:, :, span.keys]


def _joined(call: Call, state: LinearState | None, near: Tensor) -> Tensor:
    if state is not None:
        return state.joined()
    shape = call.batch, call.kv_heads, call.head_dim, call.value_dim + 1
    return near.new_zeros(shape, dtype=torch.promote_types(call.dtype, torch.float32))


def _features(name: str | None, x: Tensor) -> Tensor:
    if name == "elu":  # elu(x) + 1 would round small features to 0
        return x.clamp(max=0).exp() + x.relu()
    return x.relu() if name == "relu" else x


def _attend(
    linear: LinearSpec, tensors: list[Tensor], kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """From a span's query, key, value and state to its output and the next state."""
    query, key, value, state = (x.to(tensors[3].dtype) for x in tensors)
    value = F.pad(value, (0, 1), value=1.0)
    if kept is None:
        key = _features(linear.feature_map, key)
    else:  # what is hidden may be NaN, which must reach no gradient either
        key = _features(linear.feature_map, key.where(kept, 0)).where(kept, 0)
        value = value.where(kept, 0)
    query = _features(linear.feature_map, query).unflatten(1, (key.shape[1], -1))
    if query.numel() and key.numel():
        sums, state = _causal(query, key, value, state)
    else:
        sums, state = query @ state[:, :, None], state + key.mT @ value
    output, denominator = sums[..., :-1], sums[..., -1:] + linear.eps
    if linear.normalize:
        output = output / denominator.where(denominator != 0, torch.inf)
    return output.flatten(1, 2).to(tensors[0].dtype), state


def _causal(query: Tensor, key: Tensor, value: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """`query` is (batch, kv heads, group, length, features), and the sums are shaped likewise."""
    group, length = query.shape[2:4]
    chunk = min(CHUNK, length)

    def in_chunks(x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 0, -length % chunk)) if length % chunk else x
        return torch.unflatten(padded, -2, (-1, chunk))

    key, value = in_chunks(key), in_chunks(value)
    query = in_chunks(query).transpose(2, 3).flatten(3, 4)  # a group's heads share their chunk
    states = torch.cat([state[:, :, None], key.mT @ value], 2).cumsum(2)
    scores = (query @ key.mT).unflatten(3, (group, chunk)).tril().flatten(3, 4)
    sums = scores @ value + query @ states[:, :, :-1]
    sums = sums.unflatten(3, (group, chunk)).transpose(2, 3).flatten(3, 4)
    return sums[:, :, :, :length], states[:, :, -1].clone()
