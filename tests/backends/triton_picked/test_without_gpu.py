"""The kernels for picked keys, interpreted and compiled for each card."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends.triton_picked import TritonPicked, plan
from attn_dispatch.dispatch.check import DisagreementError, check
from attn_dispatch.dispatch.problem import shrunk
from tests.backends.triton_picked import cases
from tests.backends.triton_picked.cases import CASES, E4M3, Case
from tests.backends.triton_workers import SHARED_MEMORY, interpreted

pytest.importorskip("triton")

import triton

any_torch = pytest.mark.any_torch
ON_EACH_TRITON = ("blocks across pages",)
# Compiling takes seconds, so the releases share the cards. Each compiles all three large kernels.
IS_OLDEST = triton.__version__.startswith("3.6.")
on_oldest = pytest.mark.skipif(not IS_OLDEST, reason="compiled with Triton 3.6")
on_newer = pytest.mark.skipif(IS_OLDEST, reason="compiled with a Triton newer than 3.6")


@pytest.mark.parametrize(
    "name",
    [name if name in ON_EACH_TRITON else pytest.param(name, marks=any_torch) for name in CASES],
)
def test_interpreted_kernels_match_the_formula(name):
    interpreted(cases.check_interpreted, CASES[name])


@any_torch
@pytest.mark.parametrize(
    ("isolation", "block"),
    [(cases.check_unseen_nan, 2), (cases.check_unseen_nan, 16), (cases.check_strangers, 16)],
)
def test_nan_reaches_no_query_that_does_not_see_it(isolation, block):
    interpreted(cases.in_the_interpreter, isolation, block)


@any_torch
def test_order_repeats_and_dtype_of_picks_change_no_bit():
    interpreted(cases.in_the_interpreter, cases.check_any_order, multiprocessors=132)


@any_torch
def test_rows_beyond_two_billion_elements():
    interpreted(cases.in_the_interpreter, cases.check_far_rows)


def read_past_the_keys(device):
    from attn_dispatch.backends.triton_picked import host

    def longer(*sizes):
        return usual(*sizes)._replace(kv_len=9)

    x, usual = torch.zeros(1, 1, 8, 16), host.Sizes
    with mock.patch.object(host, "Sizes", longer), pytest.raises(Exception, match="out of bounds"):
        cases.attention(x[:, :, :1], x, x, ad.TopK(torch.tensor([[[[8]]]])))


@any_torch
def test_these_tests_would_catch_an_access_out_of_bounds():
    interpreted(cases.in_the_interpreter, read_past_the_keys)


def explain(heads=16, q_len=4096, dim=128, gpu=90, dtype=torch.float16, trains=False, narrow=None):
    query = torch.empty(1, heads, q_len, dim, dtype=dtype, device="meta", requires_grad=trains)
    key = torch.empty(1, 1, 4096, dim, dtype=narrow or dtype, device="meta")
    key = ad.Scaled(key, 1.0) if narrow else key
    top = ad.TopK(torch.empty(1, 1, q_len, 8, dtype=torch.int32, device="meta"), 16)
    return ad.explain(query, key, key, top, enable_gqa=True, gpu=gpu)


def use_first(call, machine, device):
    from attn_dispatch.backends.triton_picked import host

    check(TritonPicked(), call, machine, torch.device(device))
    usual = host.lists_of

    def without_padding(call, sizes, picks, *rest):
        return usual(call, sizes, picks.clamp_min(0), *rest)

    with mock.patch.object(host, "lists_of", without_padding), pytest.raises(DisagreementError):
        check(TritonPicked(), call.but(training=False), machine, torch.device(device))


@any_torch
def test_the_first_use_check_passes_and_would_catch_a_fault():
    decision = explain(heads=2, q_len=2, dim=16, trains=True)
    interpreted(cases.in_the_interpreter, use_first, decision.call, decision.machine)


@any_torch
def test_the_first_use_check_of_a_decoding_call_merges_splits():
    decision = explain(heads=128, q_len=1, dim=576)
    call = shrunk(decision.call.but(picks=2048, pick_block=1), lengths=True)
    variant = plan.variant_for(call, decision.machine, "forward", is_latent=False)
    assert plan.splits_for(call, decision.machine, variant) > 1


BLOCKS = Case((1, 16, 1, 3, 256, 128), 4, 64)
LATENT = Case((1, 64, 1, 3, 64, 576), 8, value_dim=512, latent=True, trains=False)
PAGED = CASES["blocks across pages"]


def compiled(sm, case, name):
    return cases.launches_of(sm, case)[name].compile(sm)


@pytest.mark.parametrize(
    ("sm", "case", "name"),
    [
        pytest.param(75, CASES["values in e4m3"], "attend_picked", marks=on_oldest),
        pytest.param(86, LATENT, "attend_picked", marks=on_oldest),
        pytest.param(89, PAGED, "gradients_by_query", marks=on_oldest),
        pytest.param(100, PAGED, "gradients_by_key", marks=on_oldest),
        (80, PAGED, "list_picks"),
        (120, PAGED, "visit_picks"),
        (120, PAGED, "allot_buckets"),
        (120, PAGED, "merge_splits"),
    ],
)
def test_kernels_compile_within_shared_memory(sm, case, name):
    assert compiled(sm, case, name).metadata.shared <= SHARED_MEMORY[sm]


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (LATENT, "attend_latent"),
        (Case((1, 64, 1, 1, 64, 256), 8, value_dim=256, latent=True), "latent_gradients"),
        pytest.param(BLOCKS, "gradients_by_key", marks=on_newer),
    ],
)
def test_hopper_gathers_16_bytes_ahead_for_its_warp_groups(case, name):
    kernel = compiled(90, case, name)
    ptx = kernel.asm["ptx"]
    assert kernel.metadata.shared <= SHARED_MEMORY[90]
    assert "wgmma.mma_async" in ptx and "mma.sync" not in ptx
    assert re.search(r"cp\.async\.cg\.shared\.global.*, 0x10", ptx)
    assert not re.search(r"ld\.global[.\w]*\.b16", ptx)
    assert name == "attend_latent" or re.search(r"(atom|red)\.[.\w]*\.v4\.f32", ptx)


@any_torch
def test_no_length_and_no_count_of_picks_is_compiled_in():
    def variants(case):
        return {name: launched.variant for name, launched in cases.launches_of(90, case).items()}

    other = replace(BLOCKS, shape=(2, 16, 1, 1, 5000, 128), picks=70, multiprocessors=132)
    assert variants(other) == variants(BLOCKS)


@any_torch
@pytest.mark.parametrize("latent", [True, False])
def test_a_latent_value_is_not_read(latent):
    problem = cases.launches_of(80, replace(LATENT, latent=latent))["attend_picked"].arguments[0]
    assert (problem.cache.value is None) == latent


@any_torch
@pytest.mark.parametrize(
    ("code", "given"),
    [
        ("sm", {"gpu": 70}),
        ("head_dim", {"dim": 584}),
        ("head_dim", {"dim": 264, "gpu": 75}),
        ("head_dim", {"dim": 264, "dtype": torch.float32}),
        ("head_dim", {"dim": 256, "dtype": torch.float32, "gpu": 75, "trains": True}),
        ("head_dim", {"dim": 40, "narrow": E4M3}),
        ("seqlen", {"q_len": 2**27}),
    ],
)
def test_limits_are_refused(code, given):
    assert {reason.code for reason in explain(**given).rejected["triton_picked"]} == {code}


@any_torch
def test_head_dims_must_fit_once_they_are_padded():
    decision = explain(gpu=75, dtype=torch.float32, trains=True)
    assert not TritonPicked().serves(
        decision.call.but(head_dim=132, value_dim=252), decision.machine
    )


@any_torch
@pytest.mark.parametrize("sm", [80, 86, 89, 90, 100, 120])
def test_it_is_expected_to_be_fastest_where_many_heads_share_picks(sm):
    assert explain(heads=64, dim=576, gpu=sm, trains=True).chosen == "triton_picked"


@any_torch
def test_deterministic_mode_refuses_only_the_gradients_of_keys():
    backend, decision = TritonPicked(), explain(trains=True)
    call = decision.call.but(deterministic=True)
    assert not backend.serves(call, decision.machine)
    assert backend.serves(call.but(training=False), decision.machine)
