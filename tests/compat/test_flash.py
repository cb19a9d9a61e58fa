import math

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.compat import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.oracle import formula

RIGHT = {"layout": "bshd", "align": "bottom_right"}


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def close(got, expected):
    torch.testing.assert_close(got, expected, check_stride=False)


@pytest.mark.parametrize(
    ("lengths", "options", "counts"),
    [
        ((2, 5), {"causal": True}, [4, 5]),
        ((5, 2), {"causal": True}, [0, 0, 0, 1, 2]),
        ((3, 5), {"window_size": (-1, -1)}, [5, 5, 5]),
        ((3, 5), {"window_size": (1, -1)}, [4, 3, 2]),
        ((3, 5), {"window_size": [None, 1]}, [4, 5, 5]),
        ((3, 5), {"window_size": (1, 9), "causal": True}, [2, 2, 2]),
        ((3, 5), {"window_size": (0, 0)}, [1, 1, 1]),
    ],
)
def test_how_many_keys_each_query_sees(lengths, options, counts):
    q, k = (torch.zeros(1, length, 1, 8) for length in lengths)
    _, lse, mask = flash_attn_func(q, k, k, return_attn_probs=True, **options)
    assert (lse.exp().round().flatten().tolist(), mask.numel()) == (counts, 0)


def test_every_argument_by_position():
    q, k, v, slopes = normal(2, 5, 4, 8), normal(2, 9, 2, 8), normal(2, 9, 2, 8), torch.rand(2, 4)
    options = {"scale": 0.3, "window": (3, 1), "softcap": 2.0, "alibi_slopes": slopes, **RIGHT}
    out = flash_attn_func(q.requires_grad_(), k, v, 0.0, 0.3, False, (3, 1), 2.0, slopes)
    expected = formula(q, k, v, **options)
    close(out, expected)
    close(*(torch.autograd.grad(x.square().sum(), q) for x in (out, expected)))
    assert out.is_contiguous()


def test_varlen_is_each_sequence_alone():
    q, k, v = normal(7, 4, 8), normal(12, 2, 8), normal(12, 2, 8)
    cu_q, cu_k = ints(0, 3, 3, 7), ints(0, 5, 6, 12)
    out, lse, _ = flash_attn_varlen_func(
        q, k, v, cu_q, cu_k, torch.tensor(4), 6, causal=True, return_attn_probs=True
    )
    for rows, keys in ((slice(0, 3), slice(0, 5)), (slice(3, 7), slice(6, 12))):
        alone = (q[None, rows], k[None, keys], v[None, keys])
        expected = formula(*alone, is_causal=True, return_lse=True, **RIGHT)
        close((out[rows], lse[:, rows]), (expected[0][0], expected[1][0]))


def test_varlen_reads_pages():
    q, k, v, table = normal(5, 2, 8), normal(4, 4, 2, 8), normal(4, 4, 2, 8), ints([3, 1], [0, -1])
    offsets = (ints(0, 4, 5), ints(0, 6, 9), 4, 6)
    flat = (torch.cat([x[3], x[1, :2], x[0, :3]]) for x in (k, v))
    expected = flash_attn_varlen_func(q, *flat, *offsets, causal=True)
    close(flash_attn_varlen_func(q, k, v, *offsets, causal=True, block_table=table), expected)


def rotated(x, angles, interleaved):
    """As multiplication of complex numbers. `angles` is (length, pairs)."""
    pairs = torch.arange(angles.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[:, None]).exp()
    x = x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("storage", ["plain", "larger", "leftpad", "rows", "rows leftpad", "paged"])
@pytest.mark.parametrize(
    ("rotary", "causal"), [(None, True), ("interleaved", True), ("halves", False)]
)
def test_the_cache_is_appended_in_place_then_attended(storage, rotary, causal):
    q, k, v, angles = normal(2, 3, 4, 8), normal(2, 3, 2, 8), normal(2, 3, 2, 8), normal(12, 2)
    lengths, starts = ints(7, 2), ints(3, 1) if "leftpad" in storage else ints(0, 0)
    rows = [2, 0] if "rows" in storage else [0, 1]
    options = {"cache_seqlens": lengths, "causal": causal, "return_softmax_lse": True}
    caches = torch.full(
        (2, 2 if storage in ("plain", "leftpad") else 3, 12, 2, 8), math.nan
    ).double()
    for b, row in enumerate(rows):
        caches[:, row, starts[b] : lengths[b]] = normal(2, lengths[b] - starts[b], 2, 8)
    given, wanted = caches, caches.clone()
    if "leftpad" in storage:
        options["cache_leftpad"] = starts
    if "rows" in storage:
        options["cache_batch_idx"] = ints(*rows)
    if storage == "paged":
        order = torch.randperm(9)
        given = torch.empty_like(caches).view(2, 9, 4, 2, 8)
        given[:, order] = caches.view(2, 9, 4, 2, 8)
        options["block_table"] = order.view(3, 3)[:2].int()
    if rotary:
        options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        options["rotary_interleaved"] = rotary == "interleaved"

    out, lse = flash_attn_with_kvcache(q, given[0], given[1], k, v, **options)

    for b, (row, start, at) in enumerate(zip(rows, starts.tolist(), [7, 2], strict=True)):
        query, key = q[b], k[b]
        if rotary:
            query = rotated(query, angles[at : at + (3 if causal else 1)], rotary == "interleaved")
            key = rotated(key, angles[at : at + 3], rotary == "interleaved")
        wanted[0, row, at : at + 3], wanted[1, row, at : at + 3] = key, v[b]
        kv = wanted[:, None, row, start : at + 3]
        expected = formula(query[None], *kv, is_causal=causal, return_lse=True, **RIGHT)
        close((out[b], lse[b]), (expected[0][0], expected[1][0]))
    after = given[:, order].view_as(caches) if storage == "paged" else given
    torch.testing.assert_close(after, wanted, equal_nan=True)
    assert lengths.tolist() == [7, 2]


@pytest.mark.parametrize("length", [None, 4])
def test_a_cache_without_new_keys(length):
    q, k, v = normal(2, 1, 2, 8), normal(2, 6, 2, 8), normal(2, 6, 2, 8)
    expected = formula(q, k[:, :length], v[:, :length], **RIGHT)
    close(flash_attn_with_kvcache(q, k, v, cache_seqlens=length), expected)


def test_calls_are_dispatched_and_can_be_forced():
    q = normal(1, 4, 2, 8)
    with ad.use_backend("naive"), ad.record() as decisions:
        flash_attn_func(q, q, q)
    assert [decision.chosen for decision in decisions] == ["naive"]


def test_deterministic_gradients_need_torchs_switch():
    q = normal(1, 4, 2, 8).requires_grad_()
    with pytest.raises(NotImplementedError, match="use_deterministic_algorithms"):
        flash_attn_func(q, q, q, deterministic=True)
    torch.use_deterministic_algorithms(True)
    try:
        with ad.record() as decisions:
            flash_attn_func(q, q, q, deterministic=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert decisions[0].call.deterministic


@pytest.mark.parametrize("leftpad", [None, ints(0)])
def test_a_negative_row_of_the_cache_is_not_counted_from_the_end(leftpad):
    q, cache = normal(1, 1, 2, 8), normal(2, 4, 2, 8)
    with pytest.raises((ValueError, IndexError, RuntimeError), match=r"from 0 to 1|out of"):
        flash_attn_with_kvcache(q, cache, cache, cache_batch_idx=ints(-1), cache_leftpad=leftpad)


def test_a_negative_length_that_the_host_cannot_read_is_asserted_before_appending(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    q, cache = normal(1, 1, 2, 8), torch.zeros(1, 4, 2, 8, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="cache_seqlens must not be negative"):
        flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=ints(-1))
    assert not cache.any()


X, CU = torch.zeros(2, 4, 2, 8), ints(0, 2, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flash_attn_func(X[0], X, X), r"q must be \(batch, length, heads, dim\)"),
        (lambda: flash_attn_func(X, X, X, 0.1, return_attn_probs=True), "dropout mask"),
        (lambda: flash_attn_func(X, X, X, window_size=4), "window_size must be"),
        (lambda: flash_attn_func(X, X, X, softcap=-1.0), "softcap must be positive"),
        (lambda: flash_attn_varlen_func(X, X, X, CU, CU, 2, 2), r"q must be \(tokens"),
        (
            lambda: flash_attn_varlen_func(
                *[X[0]] * 3, CU, CU, 2, 2, alibi_slopes=torch.ones(2, 2)
            ),
            "a set for each",
        ),
        (lambda: flash_attn_with_kvcache(X, X, X, X), "given together"),
        (lambda: flash_attn_with_kvcache(X, X, X, X, X), "needs cache_seqlens"),
        (lambda: flash_attn_with_kvcache(X, X, X, X, X, cache_seqlens=1), "does not fit"),
        (lambda: flash_attn_with_kvcache(X, X, X, cache_seqlens=ints(1, 5)), "does not fit"),
        (lambda: flash_attn_with_kvcache(X, X, X, cache_seqlens=ints(1)), "batch of 2"),
        (lambda: flash_attn_with_kvcache(X, X[:1], X[:1]), "k_cache has only 1"),
        (lambda: flash_attn_with_kvcache(X, X, X, X, X[:, :1], cache_seqlens=0), "v must be"),
        (lambda: flash_attn_with_kvcache(X, X, X, None, None, X, X), "need k and v"),
        (
            lambda: flash_attn_with_kvcache(
                X, X, X, block_table=CU[:2, None], cache_leftpad=CU[:2]
            ),
            "cannot go with",
        ),
    ],
)
def test_what_cannot_be_honoured_raises(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()
