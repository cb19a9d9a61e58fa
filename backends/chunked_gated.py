"""Gated linear attention in plain PyTorch, a span of the sequence at a time.

Within a chunk, with S the state before it and D[i, j] the decay from token j to token i:

    written = (I + beta * strictly_lower(k k' * D))^-1 beta (v - decayed(k) S)
    output = decayed(q) S + lower(q k' * D) written

Each decay is made from the gates of its own segment, never as a ratio of two longer ones. So
none exceeds 1, and a strong gate costs its neighbours no precision. The backward pass recomputes
one span at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import flat, roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import GATED_FEATURES, Call, Feature
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import Needs
from attn_dispatch.contract.strides import rows_like

from ._shared.recurrence import Tokens, finished, first_state, prepared, tokens_of
from ._shared.repairs import skip_padding
from ._shared.unpacking import unpack_sequences

CHUNK = 64  # tokens that attend to each other directly, not through the state; a power of two
STEP_TOKENS = 2  # up to this many, the recurrence itself is quicker
# The size of one temporary: a CPU wants it in cache, and a GPU wants few launches.
SPAN_ELEMENTS = {"cpu": 2**19, "cuda": 2**24}


class Span(NamedTuple):
    entries: slice  # of the batch
    rows: slice
    is_last: bool  # of its entries

    def of(self, tokens: Tokens) -> Tokens:
        return {name: x[self.entries, :, self.rows] for name, x in tokens.items()}


class Decayed(NamedTuple):
    """What the gates make of each chunk's queries and keys."""

    readers: list[Tensor]  # queries, and with beta keys, decayed from the chunk's start
    scores: list[Tensor]  # their products with the keys up to their own, decayed
    writers: Tensor  # keys, decayed to the chunk's end
    total: Tensor | None  # the whole chunk's decay, as a column


@register
class ChunkedGated(KernelBackend):
    """Gated linear attention in plain PyTorch, for any device, in memory linear in the length."""

    name = "chunked_gated"
    requires = (Needs(Feature.GATED),)
    features = GATED_FEATURES
    repairs = (skip_padding, unpack_sequences)

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        with torch_private.no_autocast():
            return (_by_steps if _takes_steps(call) else _by_spans)(call, inputs)

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        assert not isinstance(grads.state, tuple)
        tokens = tokens_of(inputs)
        found = {name: torch.empty_like(x) for name, x in inputs.operands().items()}
        targets = {name: found[name] for name in tokens}
        with torch_private.no_autocast():
            states = outputs.saved or _by_spans(call, inputs).saved
            carried = None  # the gradient of the state after the span
            for span, state in reversed(list(zip(_spans(call), states, strict=True))):
                if span.is_last:
                    carried = None if grads.state is None else grads.state[span.entries]
                seeds = grads.output[span.entries, :, span.rows], carried
                part = _span_gradients(call, span.of(tokens), state, seeds)
                for name, target in span.of(targets).items():
                    target.copy_(part[name])
                carried = part.get("state")
                if span.rows.start == 0 and carried is not None:
                    found["state"][span.entries] = carried
        return Gradients(found.pop("query"), found.pop("key"), found.pop("value"), extras=found)

    def estimate(self, call: Call, machine: Machine) -> float:
        # All arithmetic is in float32 or wider, and most of the time goes into temporaries.
        peak = machine.half_flops if call.dtype.itemsize == 2 else machine.float_flops
        passes = 24 if Feature.FEATURE_DECAY in call.features else 8
        return roofline.seconds(
            call,
            machine,
            efficiency=0.25 * machine.float_flops / peak,
            extra_bytes=passes * max(4 / call.dtype.itemsize, 1) * roofline.least_bytes(call),
            launches=20 if _takes_steps(call) else 60 + 10 * call.q_len // CHUNK,
        )


def _takes_steps(call: Call) -> bool:
    return call.q_len <= STEP_TOKENS and Feature.LINEAR_STATE in call.features


def _by_steps(call: Call, x: Inputs) -> Outputs:
    """The recurrence on one buffer, which is the caller's if the state is written in place."""
    state = first_state(call, x)
    is_borrowed = state is x.extras.get("state") and Feature.IN_PLACE not in call.features
    tokens = prepared(call, tokens_of(x), state.dtype)
    if call.heads not in (1, call.value_heads):
        for name in ("query", "key"):
            tokens[name] = tokens[name].repeat_interleave(call.value_heads // call.heads, 1)
    outputs = []
    for row in range(call.q_len):
        token = (
            tokens if call.q_len == 1 else Span(slice(None), slice(row, row + 1), True).of(tokens)
        )
        key, written = token["key"], token["value"]
        if "decay" in token:
            factor = token["decay"].exp().mT
            state = state * factor if is_borrowed else state.mul_(factor)
        elif is_borrowed:
            state = state.clone()
        is_borrowed = False
        if "beta" in token:
            written = token["beta"] * (written - key @ state)
        outputs.append(token["query"] @ state.addcmul_(key.mT, written))
    output = outputs[0] if call.q_len == 1 else torch.cat(outputs, 2)
    return finished(call, x, output.to(call.dtype), state)


def _by_spans(call: Call, x: Inputs) -> Outputs:
    """When training, `saved` has the state before each span. None stands for zeros."""
    tokens, first = tokens_of(x), x.extras.get("state")
    output = rows_like(x.value, call.value_dim)
    saved, finals, state = [], [], None
    for span in _spans(call):
        if span.rows.start == 0:
            state = None if first is None else first[span.entries]
        if call.training:
            saved.append(state)
        wants_state = call.returns_state or not span.is_last
        found, state = _attend(call, span.of(tokens), state, wants_state)
        output[span.entries, :, span.rows] = found
        if span.is_last and state is not None:
            finals.append(state)
    if not finals:
        return Outputs(output, saved=tuple(saved))
    return finished(call, x, output, torch.cat(finals))._replace(saved=tuple(saved))


def _spans(call: Call) -> Iterator[Span]:
    elements = SPAN_ELEMENTS.get(call.device, SPAN_ELEMENTS["cuda"])
    token = call.value_heads * max(call.head_dim, call.value_dim, CHUNK)
    # Each chunk is a turn of a loop in Python, so a span is wide before it is long.
    entries = min(max(elements // (token * min(call.q_len, 2 * CHUNK)), 1), call.batch)
    length = CHUNK * max(elements // (token * entries * CHUNK), 2)
    for entry in range(0, call.batch, entries):
        for row in range(0, call.q_len, length):
            is_last = row + length >= call.q_len
            yield Span(slice(entry, entry + entries), slice(row, row + length), is_last)


def _span_gradients(
    call: Call, tokens: Tokens, state: Tensor | None, seeds: tuple[Tensor, Tensor | None]
) -> Tokens:
    with torch_private.autograd_restored():
        tokens = {name: x.detach().requires_grad_() for name, x in tokens.items()}
        state = None if state is None else state.detach().requires_grad_()
        ends = _attend(call, tokens, state, seeds[1] is not None)
        return flat.gradients(ends, tokens if state is None else tokens | {"state": state}, seeds)


def _attend(
    call: Call, tokens: Tokens, state: Tensor | None, wants_state: bool
) -> tuple[Tensor, Tensor | None]:
    """From a span's tokens and the state before them, to its output and the next state."""
    batch, heads, length, _ = tokens["value"].shape
    wide = torch.promote_types(call.dtype, torch.float32)
    by_feature = Feature.FEATURE_DECAY in call.features
    chunk = min(CHUNK, 1 << (length - 1).bit_length() if by_feature else length)

    def in_chunks(x: Tensor) -> Tensor:  # (chunks, batch, heads, group or 1, chunk, width)
        x = F.pad(x, (0, 0, 0, -length % chunk)) if length % chunk else x
        x = x.unflatten(2, (-1, chunk)).unflatten(1, (call.heads, -1)).movedim(3, 0)
        return x.to(wide, memory_format=torch.contiguous_format).contiguous()

    x = prepared(call, {name: in_chunks(tensor) for name, tensor in tokens.items()}, wide)
    key, value, beta = x["key"], x["value"], x.get("beta")
    readers = [x["query"]] if beta is None else [x["query"], key]
    decayed = (_by_feature if by_feature else _by_head)(readers, key, x.get("decay"))

    def each_chunk(x: Tensor) -> tuple[Tensor, ...]:  # (batch * value heads, rows, columns)
        return x.expand(*value.shape[:4], -1, -1).flatten(1, 3).unbind()

    solver = None
    if beta is not None:
        triangle = beta * decayed.scores[1]
        identity = torch.eye(chunk, dtype=wide, device=key.device)
        inverse = torch.linalg.solve_triangular(triangle, identity, upper=False, unitriangular=True)
        solver = each_chunk(inverse * beta.mT)
    queries, *keys = map(each_chunk, decayed.readers)
    scores, writers = each_chunk(decayed.scores[0]), each_chunk(decayed.writers)
    totals = None if decayed.total is None else each_chunk(decayed.total)
    state = None if state is None else state.to(wide).flatten(0, 1)
    outputs = []
    for i, written in enumerate(each_chunk(value)):
        if solver is not None:
            if state is not None:
                written = written.baddbmm(keys[0][i], state, alpha=-1)
            written = solver[i].bmm(written)
        output = scores[i].bmm(written)
        outputs.append(output if state is None else output.baddbmm_(queries[i], state))
        if i + 1 == len(scores) and not wants_state:
            state = None
        elif state is None:
            state = writers[i].mT.bmm(written)
        elif totals is None:
            state = state.baddbmm(writers[i].mT, written)
        else:
            state = (state * totals[i]).baddbmm_(writers[i].mT, written)
    output = torch.cat(outputs, 1).unflatten(0, (batch, heads))[:, :, :length]
    return output, None if state is None else state.unflatten(0, (batch, heads))


def _by_head(readers: list[Tensor], key: Tensor, decay: Tensor | None) -> Decayed:
    scores = [x @ key.mT for x in readers]
    if decay is None:
        return Decayed(readers, [x.tril() for x in scores], key, None)
    chunk = key.shape[-2]
    between = decay.expand(*decay.shape[:-1], chunk).tril(-1).cumsum(-2).exp().tril()
    from_start = decay.cumsum(-2).exp()
    return Decayed(
        [x * from_start for x in readers],
        [x * between for x in scores],
        key * between[..., -1, :, None],
        from_start[..., -1:, :],
    )


def _by_feature(readers: list[Tensor], key: Tensor, decay: Tensor | None) -> Decayed:
    """Blocks of 1, 2, 4... tokens join in pairs. Where they meet, the decay splits in two factors.

    `left` holds the readers decayed from their block's start, and `right` the keys to its end.
    """
    assert decay is not None
    *outer, chunk, width = decay.shape
    kinds, total = len(readers), decay.exp()
    left = torch.stack(readers, -2)
    scores = (left * key[..., None, :]).sum(-1).expand(*outer, chunk, kinds)
    left, right = left * total[..., None, :], key.expand(decay.shape)
    size = 1
    while size < chunk:
        left = left.reshape(-1, 2, size * kinds, width)
        right = right.reshape(-1, 2, size, width)
        first, second = total.reshape(-1, 2, 1, width).unbind(1)
        upper, lower = scores.reshape(-1, 2, size * kinds, size).unbind(1)
        lower = torch.cat([left[:, 1] @ right[:, 0].mT, lower], 2)
        scores = torch.cat([F.pad(upper, (0, size)), lower], 1)
        one = torch.ones_like(first)
        left, right = left * torch.stack([one, first], 1), right * torch.stack([second, one], 1)
        total, size = first * second, 2 * size
    return Decayed(
        list(left.reshape(*outer, chunk, kinds, width).unbind(-2)),
        list(scores.reshape(*outer, chunk, kinds, chunk).unbind(-2)),
        right.reshape(decay.shape),
        total.reshape(*outer, width, 1),
    )
