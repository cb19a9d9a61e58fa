"""The decode kernel, interpreted and compiled for each card."""

from dataclasses import replace

import pytest
import torch

import attn_dispatch as ad
from tests.backends.triton_decode import cases
from tests.backends.triton_decode.cases import CASES, E4M3, FROM_THE_END, SCALED, Case
from tests.backends.triton_workers import SHARED_MEMORY, interpreted, shared_memory_used
from tests.oracle import assert_matches

pytest.importorskip("triton")


@pytest.mark.parametrize("name", CASES | SCALED)
def test_interpreted_kernel_matches_the_formula(name):
    interpreted(cases.check_interpreted, (CASES | SCALED)[name])


def test_every_byte_is_widened_exactly_without_an_e4m3_type():
    interpreted(cases.check_every_byte, 80, "cpu")


def attend_before_nan():
    tensors, options = Case((1, 1, 1, 20, 400, 64), {"is_causal": True}, bias=True).build("cpu")

    def attention(query, key, value, **options):
        value = value.index_fill(2, torch.arange(20, 400), torch.nan)
        return cases.attention(query, key, value, **options)

    with cases.planned_for(90):
        assert_matches(attention, *tensors, backward=False, **options)


def test_a_split_with_no_keys_reads_none():
    interpreted(attend_before_nan)


PAGED = CASES["pages of 16"]
PREFILL = Case((2, 4, 1, 65, 64, 128), FROM_THE_END, lengths=(64, 9), page=16, cu_q=(0, 64, 65))
WIDEST_FLOAT32 = Case((1, 8, 1, 8, 64, 256), dtype=torch.float32)
# Every card compiles a decode step. The largest tiles go to one card of each size of memory.
COMPILED = [
    *((sm, PAGED) for sm in SHARED_MEMORY),
    *((sm, PREFILL) for sm in (75, 86, 90, 100)),
    (75, CASES["wide heads"]),
    (75, WIDEST_FLOAT32),
    (80, replace(PAGED, narrow=(E4M3, E4M3))),
    pytest.param(90, SCALED["pages in e4m3"], marks=pytest.mark.any_torch),
    (89, replace(CASES["holes and bias"], shape=(3, 8, 1, 8, 64, 256), value_dim=None)),
]


@pytest.mark.parametrize(("sm", "case"), COMPILED)
def test_kernel_compiles_within_shared_memory(sm, case):
    used = dict(shared_memory_used(sm, cases.run_for, sm, case))
    assert 0 < used["decode"] <= SHARED_MEMORY[sm]


def test_a_mask_keeps_the_keys_loading_ahead():
    """Keys that the compiler cannot prove aligned get no stages in shared memory."""
    plain, masked = (
        dict(shared_memory_used(90, cases.run_for, 90, CASES[name]))["decode"]
        for name in ("one query", "right padding")
    )
    assert masked >= plain


def _explain(q_shape, kv_shape, gpu="sm90", dtype=torch.float16, **options):
    query, key = (torch.empty(shape, dtype=dtype, device="meta") for shape in (q_shape, kv_shape))
    return ad.explain(query, key, key, enable_gqa=True, gpu=gpu, **options)


def test_beams_become_one_call_on_the_shared_keys():
    call = _explain((8, 4, 32, 1, 128), (8, 1, 8, 8192, 128), backend="triton_decode").call
    assert (call.batch, call.kv_heads, call.group * call.q_len) == (8, 8, 16)


@pytest.mark.parametrize(
    ("batch", "q_len", "served"), [(512, 64, True), (1, 512, True), (1, 513, False)]
)
def test_prefill_that_fills_the_gpu_is_left_to_the_fused_kernels(batch, q_len, served):
    decision = _explain((batch, 32, q_len, 128), (batch, 8, 8192, 128))
    assert ("triton_decode" in decision.eligible) == served


@pytest.mark.parametrize(
    ("code", "dim", "options"),
    [
        ("sm", 64, {"gpu": "sm70"}),
        ("dtype", 64, {"gpu": "sm75", "dtype": torch.bfloat16}),
        ("head_dim", 520, {}),
        ("head_dim", 264, {"dtype": torch.float32}),
        ("feature", 64, {"dropout_p": 0.1}),
    ],
)
def test_limits_are_refused(code, dim, options):
    decision = _explain((1, 4, 1, dim), (1, 1, 512, dim), **options)
    assert {reason.code for reason in decision.rejected["triton_decode"]} == {code}


@pytest.mark.parametrize(("dim", "served"), [(48, True), (40, False)])
def test_rows_of_bytes_must_start_on_16(dim, served):
    query = torch.empty(1, 1, 1, dim, dtype=torch.float16, device="meta")
    cache = ad.Scaled(torch.empty(1, 1, 4096, dim, dtype=E4M3, device="meta"), 1.0)
    decision = ad.explain(query, cache, cache, gpu="sm80")
    assert decision.chosen == ("triton_decode" if served else "chunked_scaled")
