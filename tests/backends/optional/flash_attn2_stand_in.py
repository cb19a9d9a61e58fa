"""flash-attn 2's Python interface in plain PyTorch, with the quirks of its CUDA source:
an LSE of +inf for a row with no key, NaN where it writes nothing, and its argument checks."""

import math

import torch


def _scores(q, k, scale, causal, left, right, softcap, slopes):
    assert q.shape[-1] % 8 == 0
    assert softcap >= 0
    scores = torch.einsum("qhd,khd->hqk", q.double(), _repeated(k, q)) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    keys = torch.arange(len(k))
    ahead = keys - torch.arange(len(q))[:, None] - len(k) + len(q)
    right = 0 if causal else right
    if slopes is not None:
        scores = scores + slopes[:, None, None] * (keys if causal and left < 0 else -ahead.abs())
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    return scores.masked_fill(hidden, -math.inf)


def _repeated(x, q):
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _attend(q, k, v, *settings):
    assert q.shape[-1] == v.shape[-1]
    scores = _scores(q, k, *settings)
    lse = scores.logsumexp(-1)
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    out = torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), _repeated(v, q))
    return out.to(q.dtype), lse.float()


def _differentiate(dout, q, k, v, out, lse, dq, dk, dv, *settings):
    with torch.enable_grad():
        q, k, v = (x.detach().double().requires_grad_() for x in (q, k, v))
        weights = (_scores(q, k, *settings) - lse[..., None]).exp()
        spread = torch.einsum("qhd,khd->hqk", dout.double(), _repeated(v, q))
        loss = (weights * (spread - (dout.double() * out).sum(-1).T[..., None])).sum()
    for target, found in zip((dq, dk, dv), torch.autograd.grad(loss, (q, k, v)), strict=True):
        target.copy_(found)


def _window(left, right, keys):
    left, right = (-1 if side >= keys else side for side in (left, right))
    return left, keys if left >= 0 > right else right


def _own(slopes, index):
    return slopes if slopes is None or slopes.ndim == 1 else slopes[index]


def _spans(offsets):
    return [slice(a, b) for a, b in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)]


def _paged(pool, row, length):
    assert pool.shape[1] % 256 == 0
    return pool[row[: math.ceil(length / pool.shape[1])]].flatten(0, 1)[:length]


def _flash_attn_forward(
    q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, return_softmax,
):  # fmt: skip
    band = (softmax_scale, causal, *_window(window_size_left, window_size_right, k.shape[1]))
    parts = [
        _attend(q[b], k[b], v[b], *band, softcap, _own(alibi_slopes, b)) for b in range(len(q))
    ]
    return *map(torch.stack, zip(*parts, strict=True)), q.new_empty(0), torch.zeros(2).long()


def _flash_attn_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal,
    window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    band = (softmax_scale, causal, *_window(window_size_left, window_size_right, k.shape[1]))
    for b in range(len(q)):
        tensors = (x[b] for x in (dout, q, k, v, out, softmax_lse, dq, dk, dv))
        _differentiate(*tensors, *band, softcap, _own(alibi_slopes, b))


def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
    causal, window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None,
    return_softmax=False, block_table=None, leftpad_k=None, seqused_k=None, zero_tensors=False,
):  # fmt: skip
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert max_seqlen_q > 1 or q.shape[1] == k.shape[-2] or len(q) == len(cu_seqlens_q) - 1
    band = (softmax_scale, causal, *_window(window_size_left, window_size_right, max_seqlen_k))
    out, lse = torch.full_like(q, math.nan), torch.full(q.shape[1::-1], math.nan)
    for s, (rows, keys) in enumerate(zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True)):
        count = keys.stop - keys.start
        kv = (x[keys] if block_table is None else _paged(x, block_table[s], count) for x in (k, v))
        out[rows], lse[:, rows] = _attend(q[rows], *kv, *band, softcap, _own(alibi_slopes, s))
    return out, lse, q.new_empty(0), torch.zeros(2).long()


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
    max_seqlen_k, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, deterministic, rng_state=None, zero_tensors=False,
):  # fmt: skip
    band = (softmax_scale, causal, *_window(window_size_left, window_size_right, max_seqlen_k))
    for gradient in (dq, dk, dv):
        gradient.fill_(math.nan)
    for s, (rows, keys) in enumerate(zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True)):
        _differentiate(
            dout[rows], q[rows], k[keys], v[keys], out[rows], softmax_lse[:, rows],
            dq[rows], dk[keys], dv[keys], *band, softcap, _own(alibi_slopes, s),
        )  # fmt: skip


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
    return_softmax_lse=False,
):  # fmt: skip
    room = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    band, parts = (softmax_scale, causal, *_window(*window_size, room)), []
    for b, end in enumerate(cache_seqlens.tolist()):
        start = 0 if cache_leftpad is None else cache_leftpad[b]
        kv = (
            x[b, start:end] if block_table is None else _paged(x, block_table[b], end)
            for x in (k_cache, v_cache)
        )
        parts.append(_attend(q[b], *kv, *band, softcap, _own(alibi_slopes, b)))
    out, lse = map(torch.stack, zip(*parts, strict=True))
    return (out, lse) if return_softmax_lse else out
