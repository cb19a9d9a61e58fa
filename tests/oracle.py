"""The formula, one sequence at a time, and the tolerance. It shares no code with `naive`."""

import dataclasses
import functools
import itertools
import math

import torch

from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.linear import Gated, LinearState
from attn_dispatch.options.scaled import Scaled
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged
from attn_dispatch.options.top_k import TopK


def formula(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None,
    enable_gqa=False, layout="bhsd", align="top_left", window=None, seqlens=None, softcap=None,
    alibi_slopes=None, sinks=None, mask_mod=None, score_mod=None, linear=None, return_lse=False,
):  # fmt: skip
    """`attention()` on 4-D tensors, computed in their own dtype."""
    assert dropout_p == 0
    scales = [x.scale if isinstance(x, Scaled) else None for x in (key, value)]
    key, value = (x.data.to(query.dtype) if isinstance(x, Scaled) else x for x in (key, value))
    if layout == "bshd":
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    batch, heads, q_len, dim = query.shape
    kv_len = key.shape[2] * (seqlens.block_table.shape[1] if isinstance(seqlens, Paged) else 1)
    shape, device = (batch, heads, q_len, kv_len), query.device
    allowed = torch.ones((), dtype=torch.bool, device=device)
    added, picks = query.new_zeros(()), []
    for part in attn_mask if isinstance(attn_mask, tuple) else (attn_mask,):
        if isinstance(part, BlockSparse):
            blocks = part.layout.to(device)
            rows = torch.arange(q_len, device=device) // part.block
            columns = torch.arange(kv_len, device=device) // part.block
            allowed = allowed & blocks[..., rows, :][..., columns]
        elif isinstance(part, TopK):
            picks.append(part)
        elif part is not None and part.dtype == torch.bool:
            allowed = allowed & part
        elif part is not None:
            added = added + part
    allowed, added = allowed.expand(shape), added.expand(shape)

    if isinstance(linear, Gated):
        kept = allowed[:, :, :1].any(2)
        out, extra = _gated(query, key, value, kept, linear, scale, layout, seqlens)
        wants_extra = linear.return_state or linear.in_place
    elif linear is not None and seqlens is not None:
        out, extra = _packed_linear(query, key, value, allowed, is_causal, align, linear, seqlens)
        wants_extra = linear.return_state
    elif linear is not None:
        out, extra = _linear(query, key, value, allowed, is_causal, align, linear)
        wants_extra = linear.return_state
    else:
        out = query.new_zeros(batch, heads, q_len, value.shape[3])
        extra = query.new_full((batch, heads, q_len), -math.inf)
        if sinks is not None:
            extra = sinks.to(query.dtype)[:, None].expand_as(extra).clone()
        sequences = enumerate(_sequences(query, key, value, seqlens))
        for s, (b, rows, columns, k, v, first, length) in sequences:
            q = query[b, :, rows]
            k, v = _scaled(k, scales[0], s), _scaled(v, scales[1], s)
            k, v = (x.repeat_interleave(heads // x.shape[0], 0) for x in (k, v))
            p = torch.arange(q.shape[1], device=device)[:, None]
            p = p + (length - q.shape[1] if align == "bottom_right" else 0)
            j = first + torch.arange(k.shape[1], device=device)
            score = q @ k.mT * (dim**-0.5 if scale is None else scale)
            if softcap is not None:
                score = softcap * torch.tanh(score / softcap)
            if alibi_slopes is not None:
                slopes = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[b]
                score = score - (slopes[:, None, None] * (p - j).abs()).to(score.dtype)
            score = (score + added[b, :, rows, columns]).to(score.dtype)
            seen = allowed[b, :, rows, columns] & (added[b, :, rows, columns] != -math.inf)
            for top in picks:
                own = top.indices[b % len(top.indices), :, rows]
                listed = (own[..., None] == j // top.block).any(2)
                seen = seen & listed.repeat_interleave(heads // len(listed), 0)
            left, right = window or (None, None)
            if is_causal:
                seen = seen & (j <= p)
            if left is not None:
                seen = seen & (j >= p - left)
            if right is not None:
                seen = seen & (j <= p + right)
            at = p.new_full((1, 1, 1), s), torch.arange(heads, device=device)[:, None, None], p, j
            if mask_mod is not None and seen.numel():
                seen = seen & mask_mod(*at)
            if score_mod is not None and seen.numel():
                score = score_mod(score.masked_fill(~seen, 0), *at).to(score.dtype).expand_as(seen)
                seen = seen & (score != -math.inf)
            out[b, :, rows], extra[b, :, rows] = _softmax(score, seen, v, sinks)
        wants_extra = return_lse
    out = out.transpose(1, 2) if layout == "bshd" else out
    return (out, extra) if wants_extra else out


def _scaled(rows, scale, sequence):
    """One sequence's keys or values, (heads, length, dim), times their scale."""
    if scale is None:
        return rows
    scale = torch.atleast_2d(torch.as_tensor(scale, dtype=torch.float32, device=rows.device))
    return (rows.double() * scale[sequence % len(scale), :, None, None]).to(rows.dtype)


def _sequences(query, key, value, seqlens):
    """Yield (batch entry, query rows, mask columns, keys, values, first key, length)."""
    if isinstance(seqlens, Packed):
        cu_q, cu_k = seqlens.cu_q.tolist(), seqlens.cu_k.tolist()
        for s in range(len(cu_q) - 1):
            keys, length = slice(cu_k[s], cu_k[s + 1]), cu_k[s + 1] - cu_k[s]
            yield (
                0,
                slice(cu_q[s], cu_q[s + 1]),
                keys,
                key[0, :, keys],
                value[0, :, keys],
                0,
                length,
            )
    elif isinstance(seqlens, Paged):
        cu_q = None if seqlens.cu_q is None else seqlens.cu_q.tolist()
        for s, length in enumerate(seqlens.lengths.tolist()):
            pages = seqlens.block_table[s, : math.ceil(length / key.shape[2])].long()
            k, v = (x[pages].transpose(0, 1).flatten(1, 2)[:, :length] for x in (key, value))
            b, rows = (s, slice(None)) if cu_q is None else (0, slice(cu_q[s], cu_q[s + 1]))
            yield b, rows, slice(0, length), k, v, 0, length
    else:
        for b in range(query.shape[0]):
            first, length = 0, key.shape[2]
            if isinstance(seqlens, KVLengths):
                length = int(seqlens.lengths[b])
                first = 0 if seqlens.starts is None else int(seqlens.starts[b])
            keys = slice(first, length)
            k, v = (x[b % x.shape[0], :, keys] for x in (key, value))
            yield b, slice(None), keys, k, v, first, length


def _softmax(score, seen, value, sinks):
    live = seen.any(-1, keepdim=True)
    score = score.masked_fill(~seen, -math.inf)
    # The last column is the sink. In a row with no key it keeps the softmax defined.
    last = score.new_zeros(live.shape).masked_fill(live, -math.inf)
    if sinks is not None:
        last = sinks.to(score.dtype)[:, None, None].expand_as(last)
    score = torch.cat([score, last], -1)
    lse = score.logsumexp(-1)
    if sinks is None:
        lse = lse.masked_fill(~live[..., 0], -math.inf)
    return score.softmax(-1)[..., :-1] @ value, lse


def _linear(query, key, value, allowed, is_causal, align, linear):
    maps = {"elu": lambda x: torch.nn.functional.elu(x) + 1, "relu": torch.relu, None: lambda x: x}
    phi = maps.get(linear.feature_map, linear.feature_map)
    group = query.shape[1] // key.shape[1]
    kept = allowed[:, ::group, :1].any(2)[..., None]
    q, k, v = phi(query), phi(key.where(kept, 0)).where(kept, 0), value.where(kept, 0)
    kv, k_sum = k.mT @ v, k.sum(2)
    weights = q @ k.repeat_interleave(group, 1).mT
    if is_causal:
        weights = weights.tril(k.shape[2] - q.shape[2] if align == "bottom_right" else 0)
    top, bottom = weights @ v.repeat_interleave(group, 1), weights.sum(-1, keepdim=True)
    if linear.state is not None:
        old_kv, old_sum = (x.to(q.dtype) for x in linear.state)
        top = top + q @ old_kv.repeat_interleave(group, 1)
        bottom = bottom + q @ old_sum.repeat_interleave(group, 1)[..., None]
        kv, k_sum = kv + old_kv, k_sum + old_sum
    return top / (bottom + linear.eps) if linear.normalize else top, LinearState(kv, k_sum)


def _packed_linear(query, key, value, allowed, is_causal, align, linear, seqlens):
    out, states = query.new_zeros(*query.shape[:3], value.shape[3]), []
    for s, (_, rows, keys, k, v, _, _) in enumerate(_sequences(query, key, value, seqlens)):
        state = linear.state and LinearState(*(x[s : s + 1] for x in linear.state))
        own = dataclasses.replace(linear, state=state)
        tensors = query[:, :, rows], k[None], v[None], allowed[..., keys]
        out[:, :, rows], state = _linear(*tensors, is_causal, align, own)
        states.append(state)
    return out, LinearState(*map(torch.cat, zip(*states, strict=True)))


def _gated(query, key, value, kept, gated, scale, layout, seqlens):
    """The recurrence, for one sequence at a time. `kept` is (batch, heads, length)."""
    decay, beta = (
        x if x is None else (x.transpose(1, 2) if layout == "bshd" else x).to(query.dtype)
        for x in (gated.decay, gated.beta)
    )
    batch, heads, length, _ = value.shape
    reads = torch.arange(heads) // (heads // key.shape[1])
    query, key, kept = query[:, reads], key[:, reads], kept[:, reads].cpu()
    spans = [(b, 0, length) for b in range(batch)]
    if seqlens is not None:
        spans = [(0, *ends) for ends in itertools.pairwise(seqlens.cu_q.tolist())]

    def unit(x):
        return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() if gated.l2norm else x

    out, finals = torch.zeros_like(value), []
    for s, (b, first, end) in enumerate(spans):
        state = query.new_zeros(heads, key.shape[3], value.shape[3])
        state = state if gated.state is None else gated.state[s].to(query.dtype)
        for t in range(first, end):
            assert (kept[b, :, t] == kept[b, 0, t]).all()
            if kept[b, 0, t]:
                k, v = unit(key[b, :, t]), value[b, :, t]
                if decay is not None:
                    state = decay[b, :, t].exp().reshape(heads, -1, 1) * state
                if beta is not None:
                    v = beta[b, :, t, None] * (v - (k[:, :, None] * state).sum(1))
                state = state + k[:, :, None] * v[:, None, :]
            out[b, :, t] = (unit(query[b, :, t])[:, :, None] * state).sum(1)
        finals.append(state)
    return out * (key.shape[3] ** -0.5 if scale is None else scale), torch.stack(finals)


def assert_close(got, exact, plain, dtype, what="output"):
    """The contract's tolerance. `exact` is the float64 result, `plain` the one in `dtype`."""
    assert got.shape == exact.shape, f"{what}: shape {tuple(got.shape)}, not {tuple(exact.shape)}"
    got, exact, plain = (x.detach().double() for x in (got, exact, plain))
    finite = exact.isfinite()
    assert torch.equal(got[~finite], exact[~finite]), f"{what}: differs where it is infinite"
    if not finite.any():
        return
    error = (got - exact)[finite].abs().max().item()
    plain_error = (plain - exact)[finite].nan_to_num(0, 0, 0).abs().max().item()
    floor = max(torch.finfo(dtype).eps, 16 * torch.finfo(torch.float32).eps)
    limit = 2 * plain_error + floor * max(1, exact[finite].abs().max().item())
    assert error <= limit, f"{what}: error {error:.3g} over the limit of {limit:.3g}"


def _evaluate(function, tensors, options, convert, backward):
    """Run on fresh leaves. Returns the results and the gradients, by name."""
    leaves = {}

    def leaf(name, x, always=False):
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return x
        fresh = convert(x.detach())
        if backward and (always or x.requires_grad):
            leaves[f"gradient of {name}"] = fresh.requires_grad_()
        return fresh

    qkv = [leaf(name, x, True) for name, x in zip("qkv", tensors, strict=True)]
    options = {name: leaf(name, x) for name, x in options.items()}
    if isinstance(options.get("attn_mask"), tuple):
        options["attn_mask"] = tuple(
            leaf(f"mask {i}", x) for i, x in enumerate(options["attn_mask"])
        )
    if isinstance(score_mod := options.get("score_mod"), functools.partial):  # of captured tensors
        captured = {name: leaf(name, x) for name, x in score_mod.keywords.items()}
        options["score_mod"] = functools.partial(score_mod.func, **captured)
    if isinstance(linear := options.get("linear"), Gated):
        own = {name: leaf(name, getattr(linear, name), True) for name in ("decay", "beta", "state")}
        if linear.in_place:
            own["state"] = own["state"].clone()
        options["linear"] = dataclasses.replace(linear, **own)
    elif linear and linear.state is not None:
        state = LinearState(*(leaf(name, x, True) for name, x in linear.state._asdict().items()))
        options["linear"] = dataclasses.replace(linear, state=state)
    result = function(*qkv, **options)
    out, extra = result if isinstance(result, tuple) else (result, None)
    found = {"output": out}
    if extra is not None:
        found |= (
            extra._asdict() if isinstance(extra, tuple) else {"state" if linear else "lse": extra}
        )
    if backward:
        generator = torch.Generator().manual_seed(1)
        ends = [x for x in found.values() if x.requires_grad]
        # Rounded to 8 bits, so that every dtype is handed the very same gradients.
        seeds = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in ends]
        grads = torch.autograd.grad(ends, list(leaves.values()), seeds, materialize_grads=True)
        found |= dict(zip(leaves, grads, strict=True))
    return found


def relative_error(got, exact):
    """In the L2 norm. It is NaN or infinite if `got` is anywhere."""
    got, exact = got.detach().double().cpu(), exact.detach().cpu()
    return float((got - exact).norm() / exact.norm().clamp_min(1e-30))


def gated_bound(dtype):
    """The relative L2 error allowed to gated attention on tensors of this dtype.

    A chunked kernel rounds the operands of its products to a 16-bit dtype. No path from an input
    to a gradient has more than 16 such roundings, each of at most eps / 2. They are independent,
    so they add in squares, to 2 eps. In wider dtypes the sums round too, over up to 256 terms and
    as many tokens, for 16 times that.
    """
    return (2 if dtype.itemsize == 2 else 32) * torch.finfo(dtype).eps


def assert_gated_matches(function, query, key, value, *, backward=True, **options):
    """`assert_matches` for `linear=Gated(...)`. The formula runs on the CPU."""
    tensors = (query, key, value)
    got = _evaluate(function, tensors, options, lambda x: x, backward)
    if options.get("attn_mask") is not None:
        options["attn_mask"] = options["attn_mask"].cpu()
    exact = _evaluate(formula, tensors, options, lambda x: x.double().cpu(), backward)
    assert got.keys() == exact.keys()
    assert got["output"].dtype == query.dtype
    if "state" in got and not options["linear"].in_place:
        assert got["state"].dtype == torch.promote_types(query.dtype, torch.float32)
    for what, x in got.items():
        assert x.shape == exact[what].shape, what
        limit = max(gated_bound(query.dtype), torch.finfo(x.dtype).eps)
        error = relative_error(x, exact[what])
        assert error <= limit, f"{what}: error {error:.3g} over the limit of {limit:.3g}"


def assert_matches(function, query, key, value, *, backward=True, reference=formula, **options):
    """Check `function(query, key, value, **options)` against the formula.

    It covers the LSE, the state, and the gradients of query, key, value, the state and any
    option that requires one. `function` is typically `partial(ad.attention, backend=...)`.
    `reference` is for a `function` that rearranges its arguments: the formula, wrapped alike.
    """
    tensors = (query, key, value)
    got = _evaluate(function, tensors, options, lambda x: x, backward)
    exact = _evaluate(reference, tensors, options, lambda x: x.double(), backward)
    plain = _evaluate(reference, tensors, options, lambda x: x, backward)
    assert got.keys() == exact.keys()
    assert got["output"].dtype == query.dtype
    for what in exact:
        assert_close(got[what], exact[what], plain[what], query.dtype, what)
