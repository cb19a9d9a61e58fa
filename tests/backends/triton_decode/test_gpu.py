"""The decode kernel on a GPU."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

import attn_dispatch as ad
from tests.backends.triton_decode import cases
from tests.backends.triton_decode.cases import CASES, FROM_THE_END, LATENT, SCALED, Case
from tests.oracle import assert_matches
from tests.problems import on, qkv

pytestmark = pytest.mark.gpu

decode = on("triton_decode")
HALF = {"device": "cuda", "dtype": torch.float16}
PAGED = Case((5, 8, 2, 1, 4096, 128), lengths=(4096, 0, 17, 2500, 1), page=16)
LONG = {
    "long": Case((1, 8, 2, 1, 20001, 128), dtype=torch.bfloat16),
    "long and paged": PAGED,
    "long and padded": Case((6, 8, 2, 1, 3000, 128), mask="left"),
    "many sequences": replace(PAGED, shape=(1100, 4, 1, 1, 32, 128), lengths=(32, 5) * 550),
}


@pytest.mark.parametrize("name", CASES | LONG)
def test_matches_the_formula(name):
    cases.check(_fitting((CASES | LONG)[name]), "cuda")


def _fitting(case):
    if case.shape[5] > 512 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this head dim needs sm80")
    return case


LONG_LATENT = {
    "many splits": replace(cases.MLA, shape=(1, 128, 1, 1, 20001, 576)),
    "ragged pages": replace(
        cases.MLA,
        shape=(5, 40, 1, 2, 4096, 576),
        options=FROM_THE_END,
        lengths=PAGED.lengths,
        page=64,
    ),
    "more jobs than programs": replace(
        cases.MLA, shape=(2, 16, 1, 700, 700, 512), options=FROM_THE_END
    ),
}


@pytest.mark.parametrize("name", LATENT | LONG_LATENT)
def test_latent_matches_the_formula(name):
    case = _fitting((LATENT | LONG_LATENT)[name])
    if case.dtype == torch.float16 and torch.cuda.get_device_capability() >= (8, 0):
        cases.check(replace(case, dtype=torch.bfloat16), "cuda")
    cases.check(case, "cuda")


def test_a_kept_plan_tells_a_latent_view_from_its_twin():
    _fitting(cases.MLA)
    cases.check_latent_and_its_twin(decode, "cuda")


def test_scaled_keeps_the_range_of_bfloat16():
    _fitting(cases.MLA)
    cases.check_range_of_bfloat16("cuda")


@pytest.mark.parametrize("name", SCALED)
def test_scaled_matches_the_formula(name):
    has_bfloat16 = name == "pages in e4m3" and torch.cuda.get_device_capability() >= (8, 0)
    case = replace(SCALED[name], dtype=torch.bfloat16) if has_bfloat16 else _fitting(SCALED[name])
    tensors, options = case.build("cuda")
    for _ in range(2):  # the second replays the launch
        assert_matches(decode, *tensors, backward=False, **options)


@pytest.mark.parametrize("by_bits", [True, False])
def test_scaled_widens_every_byte_exactly(by_bits):
    major, minor = torch.cuda.get_device_capability()
    cases.check_every_byte(75 if by_bits else 10 * major + minor, "cuda")


def test_scaled_sums_131072_keys_exactly():
    cases.check_sums_of_131072_keys("cuda", 256)


def test_splits_merge_alike_every_time_whatever_the_scratch_held(nan_before_kernels):
    nan_before_kernels.undo()
    tensors, options = PAGED.build("cuda")
    first = decode(*tensors, **options)
    for attempt in range(100):
        if attempt % 2:
            # Freed at once, for the next call to be given.
            [torch.randint(-(2**62), 2**62, (2**size,), device="cuda") for size in range(12, 20)]
        assert torch.equal(decode(*tensors, **options), first)


def test_a_nan_query_reaches_its_own_row_only():
    query, key, value = qkv((1, 8, 1, 128), 3000, 2, **HALF)
    query[0, 5, 0, 7] = math.nan
    is_nan = decode(query, key, value, enable_gqa=True).isnan()
    assert is_nan[0, 5].all() and is_nan.sum() == 128


def test_a_graph_replays_with_new_lengths_and_pages():
    tensors, options = PAGED.build("cuda")
    decode(*tensors, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = decode(*tensors, **options)

    def replay(*_, **__):
        graph.replay()
        return output

    for seed, lengths in enumerate([(1, 4096, 4096, 0, 333), (0,) * 5, (4096,) * 5], 1):
        new_tensors, new_options = replace(PAGED, lengths=lengths, seed=seed).build("cuda")
        for held, new in zip(tensors, new_tensors, strict=True):
            held.copy_(new)
        options["seqlens"].lengths.copy_(new_options["seqlens"].lengths)
        options["seqlens"].block_table.copy_(new_options["seqlens"].block_table)
        assert_matches(replay, *new_tensors, backward=False, **new_options)


def test_new_lengths_compile_nothing():
    import triton

    query, key, value = qkv((2, 8, 1, 128), 4000, 2, **HALF)
    decode(query, key, value, enable_gqa=True)
    with mock.patch.object(triton, "compile", side_effect=AssertionError("compiled again")):
        for length in range(1, 3400, 17):
            cache = key[:, :, :length].contiguous(), value[:, :, :length]
            assert_matches(decode, query, *cache, backward=False, enable_gqa=True)


def test_beams_share_the_cache_without_a_copy():
    query = torch.randn(2, 4, 8, 1, 128, **HALF)
    key, value = torch.randn(2, 2, 1, 2, 16384, 128, **HALF)
    decode(query, key, value, enable_gqa=True)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    output = decode(query, key, value, enable_gqa=True)
    assert torch.cuda.max_memory_allocated() - held < key.nbytes / 4
    as_rows = query[:, :, :, 0].transpose(1, 2)
    found = output[:, :, :, 0].transpose(1, 2)
    assert_matches(lambda *_: found, as_rows, key[:, 0], value[:, 0], backward=False)


def test_pages_beyond_two_billion_elements():
    pool = torch.empty(2**20 + 8, 1, 16, 128, **HALF)
    pool[-8:].normal_()
    query, lengths = torch.randn(1, 4, 1, 128, **HALF), torch.tensor([128], device="cuda")
    table = torch.arange(8, device="cuda")[None]
    far = decode(query, pool, pool, seqlens=ad.Paged(table + 2**20, lengths))
    assert torch.equal(far, decode(query, pool[-8:], pool[-8:], seqlens=ad.Paged(table, lengths)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_very_large_scores(dtype):
    query, key, value = qkv((1, 2, 3, 128), 300, 2, device="cuda", dtype=dtype)
    assert_matches(decode, query * 12000, key * 12000, value, backward=False, **FROM_THE_END)


def test_runs_on_the_current_stream():
    query, key, value = qkv((2, 4, 4, 128), 333, 1, **HALF)
    expected = decode(query, key, value, **FROM_THE_END)
    late = torch.zeros_like(query)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        found = decode(late.copy_(query), key, value, **FROM_THE_END)
    torch.cuda.synchronize()
    assert torch.equal(found, expected)
