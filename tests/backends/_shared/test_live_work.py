"""On a CPU, the cost of packed and windowed calls follows the live work."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn_dispatch as ad
from attn_dispatch.backends._shared import pieces, plain
from attn_dispatch.contract import registry
from tests.oracle import assert_matches
from tests.problems import on, qkv

EXTRAS = {
    "torch_sdpa": {},
    "chunked_softmax": {
        "softcap": 5.0,
        "sinks": torch.tensor([0.5, -1.0]),
        "alibi_slopes": torch.tensor([0.25, 0.125]),
    },
}
KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class Work(TorchDispatchMode):
    """Counts the elements that operators make, and the scores that the fused kernel is given."""

    total = launches = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.total += sum(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
        if operator is KERNEL:
            self.total += args[0].shape[:3].numel() * args[1].shape[2]
            self.launches += 1
        return result


def packed(lengths):
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return ad.Packed(offsets, offsets, max(lengths), max(lengths))


def work_of(backend, tokens, training, seqlens=None, **options):
    tensors, extras = qkv((1, 2, tokens, 8), requires_grad=training), EXTRAS.get(backend, {})
    call = ad.explain(*tensors, seqlens=seqlens, **options, **extras).call
    slopes = extras["alibi_slopes"][None] if extras else None
    inputs = ad.Inputs(*tensors, seqlens=seqlens, alibi_slopes=slopes, sinks=extras.get("sinks"))
    with Work() as work:
        output = registry.backends()[backend].run(call, inputs).output
        if training:
            output.sum().backward()
    return work


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("backend", "form"), [*itertools.product(EXTRAS, ["packed", "window"]), ("naive", "packed")]
)
def test_ten_times_the_tokens_take_at_most_twelve_times_the_work(backend, form, training):
    def work(times):
        if form == "window":
            return work_of(backend, 640 * times, training, window=(31, 0))
        return work_of(backend, 512 * times, training, packed([200, 312] * times), is_causal=True)

    assert work(10).total < 12 * work(1).total


def test_sequences_of_one_length_share_the_kernels_launches():
    work = work_of("torch_sdpa", 16_000, False, packed([16] * 1000), is_causal=True)
    assert work.launches == 8


@pytest.mark.parametrize("backend", EXTRAS)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (20_480, {"seqlens": packed([128] * 160), "is_causal": True}),
        (160_000, {"seqlens": packed([16] * 10_000)}),
        (20_480, {"window": (255, 0)}),
        (2**20, {"window": (128, 128)}),
    ],
)
def test_estimates_alone_pick_a_backend_that_cuts(backend, training, tokens, options):
    ad.configure(tune="off")
    row = qkv((1, 2, 1, 64), requires_grad=training)
    tensors = [x.expand(-1, -1, tokens, -1) for x in row]
    assert ad.explain(*tensors, **options, **EXTRAS[backend]).chosen == backend


@pytest.mark.parametrize("backend", [*EXTRAS, "naive"])
@pytest.mark.parametrize("window", [None, (None, 0), (5, 0), (4, 9), (6, None)])
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_many_small_pieces_make_the_whole(backend, window, align, monkeypatch):
    monkeypatch.setattr(pieces, "height_of", lambda _: 7)
    monkeypatch.setattr(pieces, "saves_time", lambda _: True)
    monkeypatch.setattr(pieces, "MERGED_ROWS", 18)
    options = {"window": window, "align": align, "return_lse": True, **EXTRAS.get(backend, {})}
    cu_q = torch.tensor([1, 10, 19, 28, 28, 58, 61, 64])
    cu_k = torch.tensor([0, 12, 24, 36, 40, 55, 55, 80])
    tensors = qkv((1, 2, 66, 8), kv_len=83, dtype=torch.float64)
    assert_matches(on(backend), *tensors, seqlens=ad.Packed(cu_q, cu_k, 30, 25), **options)
    if window:
        assert_matches(on(backend), *tensors, attn_mask=torch.rand(66, 83) < 0.8, **options)


@pytest.mark.parametrize("backend", ["chunked_softmax", "naive"])
def test_pieces_that_are_recomputed_keep_their_dropout(backend, monkeypatch):
    monkeypatch.setitem(plain.SLICE_SCORES, "cpu", 500)
    query, key, _ = qkv((1, 2, 40, 8))
    value = torch.eye(40).repeat(1, 2, 1, 1).requires_grad_()  # so the output is the weights
    options = {"seqlens": packed([9, 20, 11]), "softcap": 5.0, "dropout_p": 0.5}
    weights = on(backend)(query, key, value, **options)
    seed = torch.randn_like(weights)
    torch.testing.assert_close(torch.autograd.grad(weights, value, seed)[0], weights.mT @ seed)


def test_a_sequence_of_one_key_gives_it_no_gradient():
    query, key, value = qkv((2, 2, 200, 128), kv_len=40, requires_grad=True)
    output = on("torch_sdpa")(query, key, value, seqlens=ad.KVLengths(torch.tensor([1, 40])))
    found = torch.autograd.grad(output, key, torch.randn_like(output))[0]
    assert found[1].all() and not found[0].any()
