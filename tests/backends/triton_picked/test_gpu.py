"""The kernels for picked keys on a GPU."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import attn_dispatch as ad
from tests.backends.test_properties import check_shard
from tests.backends.triton_picked import cases
from tests.backends.triton_picked.cases import CASES, CAUSAL, E4M3, Case
from tests.oracle import assert_matches
from tests.problems import on, qkv, serving_problem
from tests.refusals import skip_if_refused

pytestmark = pytest.mark.gpu

picked = on("triton_picked")
HALF = {"device": "cuda", "dtype": torch.float16}
LATENT = Case((1, 128, 1, 200, 700, 576), 300, options=CAUSAL, value_dim=512, latent=True)
# The tiles of real models.
MODELS = {
    "NSA": Case((1, 32, 2, 1500, 1500, 128), 16, 64, CAUSAL),
    "wide blocks": Case((1, 64, 1, 300, 300, 256), 4, 64, CAUSAL),
    "shared picks": Case((1, 16, 2, 600, 600, 256), 256, options=CAUSAL, shared=True),
    "latent 512": replace(LATENT, shape=(1, 64, 1, 300, 300, 512), sinks=True),
    "latent 576": LATENT,
    "latent 256, packed": replace(
        LATENT,
        shape=(3, 48, 1, 90, 200, 256),
        value_dim=256,
        cu_q=(2, 40, 40, 88),
        cu_k=(5, 90, 99, 190),
        sinks=True,
    ),
    "latent 256, blocks": replace(
        LATENT, shape=(1, 64, 1, 200, 700, 256), picks=5, block=32, value_dim=256
    ),
    "decoding in e4m3": replace(
        LATENT,
        shape=(3, 128, 1, 1, 8192, 576),
        picks=2048,
        options={},
        lengths=(8192, 0, 700),
        page=64,
        narrow=(E4M3, E4M3),
        trains=False,
    ),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CASES | MODELS)
def test_matches_the_formula(name, dtype):
    case = (CASES | MODELS)[name]
    case = replace(case, dtype=dtype) if case.dtype == torch.float16 else case
    tensors, options = case.build("cuda")
    skip_if_refused("triton_picked", *tensors, backward=case.trains, **options)
    for _ in range(2):  # the second replays the launches
        cases.check(case, "cuda", picked)


@pytest.mark.parametrize("shard", range(8))
def test_random_calls(shard):
    check_shard("triton_picked", "cuda", shard, 2, serving_problem, on)


@pytest.mark.parametrize("block", [2, 16])
@pytest.mark.parametrize("isolation", [cases.check_unseen_nan, cases.check_strangers])
def test_nan_reaches_no_query_that_does_not_see_it(isolation, block):
    isolation(block, "cuda")


def test_order_repeats_and_dtype_of_picks_change_no_bit():
    cases.check_any_order("cuda")


def test_rows_beyond_two_billion_elements():
    cases.check_far_rows("cuda")


def test_scaled_sums_131072_keys_exactly():
    cache = ad.Scaled(torch.full((1, 1, 131072, 128), 1.5, **HALF).to(E4M3), 0.5)
    top = ad.TopK(torch.arange(131072, device="cuda").view(1, 1, 1, -1))
    found = picked(torch.zeros(1, 1, 1, 128, **HALF), cache, cache, attn_mask=top)
    assert (found == 0.75).all()


def test_a_graph_replays_with_new_picks():
    tensors = qkv((2, 8, 3, 64), 900, 1, **HALF)
    top = ad.TopK(torch.zeros(2, 1, 3, 300, dtype=torch.int32, device="cuda"))
    picked(*tensors, attn_mask=top)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = picked(*tensors, attn_mask=top)
    for _ in range(2):
        top.indices.random_(-1, 901)
        graph.replay()
        assert_matches(lambda *_, **__: output, *tensors, backward=False, attn_mask=top)


def test_new_lengths_and_counts_of_picks_compile_nothing():
    import triton

    def attend(length, count):
        top = ad.TopK(torch.randint(length, (1, 1, 3, count), device="cuda"))
        assert_matches(picked, *qkv((1, 8, 3, 64), length, 1, **HALF), attn_mask=top)

    attend(50, 5)
    with mock.patch.object(triton, "compile", side_effect=AssertionError("compiled again")):
        for length in range(17, 3400, 171):
            attend(length, length // 2)
