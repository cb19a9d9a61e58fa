"""The decode kernel, interpreted and compiled for each card."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract.backend import Inputs
from tests.backends.triton_decode import cases
from tests.backends.triton_decode.cases import CASES, E4M3, FROM_THE_END, LATENT, MLA, SCALED, Case
from tests.backends.triton_workers import SHARED_MEMORY, interpreted, shared_memory_used
from tests.oracle import assert_matches

pytest.importorskip("triton")


@pytest.mark.parametrize("name", CASES | SCALED | LATENT)
def test_interpreted_kernel_matches_the_formula(name):
    interpreted(cases.check_interpreted, (CASES | SCALED | LATENT)[name])


def test_every_byte_is_widened_exactly_without_an_e4m3_type():
    interpreted(cases.check_every_byte, 80, "cpu")


def on_hopper(check, *args):
    with cases.planned_for(90):
        check(*args)


def test_bytes_keep_the_range_of_bfloat16():
    interpreted(on_hopper, cases.check_range_of_bfloat16, "cpu")


def replay_latent_and_twin():
    """One runner, whose recordings know a call by its layout alone, as those of a GPU do."""
    from attn_dispatch.backends._runtime import launch, replay
    from attn_dispatch.backends.triton_decode import host

    def recording(body, tensors):
        return mock.Mock(replay=lambda *_: body(*given))

    def attend(query, key, value, **options):
        given[:] = query, key, value, *[None] * 7
        return run(Inputs(query, key, value)).output

    given, (tensors, options) = [], MLA.build("cpu")
    run = host.runner_for(ad.explain(*tensors, **options).call, torch.device("cpu"))
    with (
        mock.patch.object(replay, "_Recording", recording),
        mock.patch.object(launch, "run", replay.Recordings.run),
        mock.patch.object(launch, "launch", wraps=launch.launch) as launched,
    ):
        cases.check_latent_and_its_twin(attend, "cpu")
    assert [each.args[2].latent for each in launched.call_args_list] == [True, False] * 2


def test_a_recording_tells_a_latent_view_from_its_twin():
    interpreted(on_hopper, replay_latent_and_twin)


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
    (90, SCALED["pages in e4m3"]),
    (89, replace(CASES["holes and bias"], shape=(3, 8, 1, 8, 64, 256), value_dim=None)),
    (75, LATENT["288 as 256 and 32"]),
    (86, replace(MLA, latent=False)),
    (90, LATENT["128 heads with lengths"]),  # the latent kernel
    (120, LATENT["latent pages in e4m3"]),
]


@pytest.mark.parametrize(
    ("sm", "case"),
    [
        pytest.param(sm, case, marks=() if sm == 90 or case is PAGED else pytest.mark.any_torch)
        for sm, case in COMPILED
    ],
)
def test_kernel_compiles_within_shared_memory(sm, case):
    used = dict(shared_memory_used(sm, cases.run_for, sm, case))
    assert 0 < (used.get("attend_latent") or used["decode"]) <= SHARED_MEMORY[sm]


def test_a_mask_keeps_the_keys_loading_ahead():
    """Keys that the compiler cannot prove aligned get no stages in shared memory."""
    plain, masked = (
        dict(shared_memory_used(90, cases.run_for, 90, CASES[name]))["decode"]
        for name in ("one query", "right padding")
    )
    assert masked >= plain


def loads_and_casts(case):
    from tools.offline import launches_of

    ptx = launches_of(lambda: cases.run_for(90, case))[0].compile(90).asm["ptx"]
    assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global .*\], (\w+),", ptx)) == {"0x10"}
    assert "cvt.rn.f16x2.e4m3x2" in ptx and re.search(r"ldmatrix\S*\.trans", ptx)


def test_bytes_load_as_widely_and_as_far_ahead_as_16_bits():
    wide = CASES["one query"]
    narrow = replace(wide, dtype=torch.bfloat16, narrow=(E4M3, E4M3))
    shared_memory_used(90, loads_and_casts, narrow)
    by_bytes, by_halves = (
        dict(shared_memory_used(90, cases.run_for, 90, case))["decode"] for case in (narrow, wide)
    )
    assert by_bytes >= by_halves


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


def test_prefill_is_taken_where_no_fused_kernel_is_wide_enough():
    decision = _explain((1, 128, 8192, 576), (1, 1, 8192, 576), is_causal=True)
    assert "triton_decode" in decision.eligible


@pytest.mark.parametrize(
    ("code", "dim", "options"),
    [
        ("sm", 64, {"gpu": "sm70"}),
        ("dtype", 64, {"gpu": "sm75", "dtype": torch.bfloat16}),
        ("head_dim", 584, {}),
        ("head_dim", 520, {"gpu": "sm75"}),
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
