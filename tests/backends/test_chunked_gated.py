import functools
import random

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends import chunked_gated
from attn_dispatch.backends._shared import recurrence, repairs, unpacking
from attn_dispatch.contract import registry
from attn_dispatch.contract.call import GATED_FEATURES
from attn_dispatch.contract.lengths import check_lengths
from tests.backends.gated_cases import Layer, changed, map_gates
from tests.backends.test_chunked_linear import LargestTensor
from tests.oracle import assert_gated_matches
from tests.problems import on

attention = on("chunked_gated")


def random_case(seed):
    pick = random.Random(seed).choice
    layer = Layer(
        pick([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
        pick([7, 16]),
        pick([3, 20]),
        pick([None, "head", "feature"]),
        beta=pick([True, False]),
        l2norm=pick([True, False]),
        heads=pick([1, 2]),
        group=pick([1, 3]),
        state=pick([True, False]),
        packed=pick([True, False]),
        gates=pick([torch.bfloat16, torch.float32, torch.float64]),
        layout=pick(["bhsd", "bshd"]),
    )
    tensors, options = layer.arguments("cpu", [pick([3, 8, 9, 37]), pick([0, 1]), pick([5, 20])])
    if pick([True, False, False]):
        rows = tensors[0].shape[1 if layer.layout == "bshd" else 2]
        options["attn_mask"] = torch.rand(len(tensors[0]), 1, 1, rows) < 0.8
    return tensors, changed(options, return_state=pick([True, False]))


@pytest.mark.parametrize("seed", range(48))
def test_random_calls_in_short_spans(monkeypatch, seed):
    monkeypatch.setattr(chunked_gated, "CHUNK", 4)
    monkeypatch.setattr(chunked_gated, "SPAN_ELEMENTS", {"cuda": 1})
    tensors, options = random_case(seed)
    assert_gated_matches(attention, *tensors, **options)


@pytest.mark.parametrize("seed", range(8))
def test_naive_when_it_recomputes(monkeypatch, seed):
    monkeypatch.setattr(recurrence, "KEPT", 0)
    tensors, options = random_case(seed)
    assert_gated_matches(on("naive"), *tensors, **options)


@pytest.mark.parametrize("seed", range(12))
def test_padded_head_dims(seed):
    class Padded(chunked_gated.ChunkedGated):
        name, features = "padded", GATED_FEATURES
        repairs = (
            repairs.skip_padding,
            repairs.pad_head_dim(32),
            unpacking.unpack_sequences,
            repairs.realign,
        )

        def forward(self, call, inputs):
            assert call.head_dim == call.value_dim == inputs.key.shape[3] == 32
            return super().forward(call, inputs)

    ad.register(Padded)
    tensors, options = random_case(seed)
    assert_gated_matches(on("padded"), *tensors, **options)
    if options["linear"].state is not None:
        options = changed(options, in_place=True)
        assert_gated_matches(on("padded"), *tensors, backward=False, **options)


def test_lengths_that_cannot_be_read_are_bounded():
    """As on a GPU. Under `torch.func` a CPU takes the same path."""
    tensors, options = Layer(packed=True).arguments("cpu", [3, 60, 0, 21, 30, 1, 12, 2, 2])

    def transformed(query, *tensors, **options):
        return torch.func.vjp(lambda q: ad.attention(q, *tensors, **options), query)[0]

    assert_gated_matches(transformed, *tensors, backward=False, **options)


def test_nothing_reads_a_value_off_the_cpu():
    tensors, options = Layer(packed=True).arguments("meta", [3, 70, 0, 21])
    call, linear = ad.explain(*tensors, **options, gpu="sm90").call, options["linear"]
    gates = {name: getattr(linear, name).mT[..., None] for name in ("decay", "beta")}
    qkv = (x.transpose(1, 2) for x in tensors)
    x = ad.Inputs(*qkv, seqlens=options["seqlens"], extras=gates | {"state": linear.state})
    check_lengths(call, x)
    outputs = registry.backends()["chunked_gated"].run(call, x)
    assert (outputs.output.shape, outputs.state.shape) == (x.value.shape, linear.state.shape)


@pytest.mark.parametrize("decay", ["head", "feature"])
def test_second_derivatives(decay):
    layer = Layer(torch.float64, 2, 2, decay, heads=1, gates=torch.float64, packed=True)
    tensors, options = layer.arguments("cpu", [3, 1])
    linear = map_gates(options, lambda x: x * 0.9 - 0.01)["linear"]

    def attend(query, key, value, decay, beta, state):
        return attention(query, key, value, **changed(options, decay=decay, beta=beta, state=state))

    leaves = [
        x.double().requires_grad_() for x in (*tensors, linear.decay, linear.beta, linear.state)
    ]
    assert torch.autograd.gradgradcheck(attend, leaves, fast_mode=True)


@pytest.mark.parametrize("lengths", [[20_000], [2000, *[3] * 6000]], ids=["long", "many"])
def test_no_temporary_outgrows_an_input(lengths):
    layer = Layer(key_dim=32, value_dim=32, heads=1, state=False, packed=len(lengths) > 1)
    tensors, options = layer.arguments("cpu", lengths)
    step = functools.partial(attention, *(x.requires_grad_() for x in tensors), **options)
    step()
    with LargestTensor() as largest:
        step().sum().backward()
    assert largest.elements <= 1.01 * tensors[0].numel()
