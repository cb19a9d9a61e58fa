"""Under `generate`, a kernel that is ready answers while faster ones compile."""

import logging
from concurrent.futures import Future, wait

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.dispatch import hurry, rank
from tests import oracle
from tests.plugins import only, plugin
from tests.problems import qkv


def impatient(*tensors, **options):
    return ad.attention(*tensors, **options)


@pytest.fixture
def compiling(empty_cache, monkeypatch):
    """A backend that beats `torch_sdpa`: its compile, and the calls that it has run."""
    future = Future()
    calls = plugin("compiled", compile_ahead=lambda *_: [future])
    only("compiled", "torch_sdpa", "naive")
    monkeypatch.setattr(rank, "PLAUSIBLE_SLACK", 0)
    monkeypatch.setattr(hurry, "callers", {impatient.__code__, *hurry.callers})
    return future, calls


def test_a_ready_backend_answers_until_the_compile_ends(compiling, caplog):
    (future, calls), tensors = compiling, qkv()
    with caplog.at_level(logging.INFO, "attn_dispatch"):
        oracle.assert_matches(impatient, *tensors, backward=False)
        impatient(*tensors)
    assert not calls
    assert "chose torch_sdpa (ready; faster kernels are compiling)" in caplog.text
    future.set_result(None)
    impatient(*tensors)
    assert [call.kv_len for call in calls] == [tensors[1].shape[2]] * 2  # its check, and the call


def test_the_same_call_waits_when_it_is_in_no_hurry(compiling):
    (_, calls), tensors = compiling, qkv()
    impatient(*tensors)
    ad.attention(*tensors)
    assert calls


def test_a_backend_that_plans_each_shape_is_left_out_from_then_on(compiling):
    planned = plugin("planner", plans_per_shape=True)
    impatient(*qkv())
    compiling[0].set_result(None)
    impatient(*qkv())
    assert not planned
    assert ad.explain(*qkv()).rejected["planner"][0].code == "setup"


def test_a_backend_that_has_run_before_is_not_awaited(compiling):
    _, calls = compiling
    ad.attention(*qkv(kv_len=12))
    impatient(*qkv(kv_len=90))
    assert calls[-1].kv_len == 90


@pytest.mark.parametrize("why", ["training", "dropout", "forced", "untuned", "recorded", "long"])
def test_calls_that_always_wait(compiling, why, monkeypatch):
    _, calls = compiling
    tensors = [x.requires_grad_(why == "training") for x in qkv()]
    options = {"dropout": {"dropout_p": 0.5}, "forced": {"backend": "compiled"}}.get(why, {})
    if why == "untuned":
        only("compiled", "torch_sdpa", "naive", tune="off")
    if why == "long":
        monkeypatch.setattr(rank, "STOPGAP_SECONDS", 0)
    if why == "recorded":
        with ad.record():
            impatient(*tensors)
    else:
        impatient(*tensors, **options)
    assert calls


def test_generate_is_in_a_hurry_and_a_forward_pass_is_not(compiling):
    pytest.importorskip("transformers")
    from tests.integrations.models import padded, register, small

    register()
    (_, calls), model, batch = compiling, small("llama"), padded()
    tokens = model.generate(**batch, max_new_tokens=3)
    assert not calls
    with torch.no_grad():
        model(**batch)
    assert calls
    model.set_attn_implementation("eager")
    assert torch.equal(tokens, model.generate(**batch, max_new_tokens=3))


@pytest.mark.gpu
def test_our_kernels_take_over_from_torchs(empty_cache, tmp_path, monkeypatch, caplog):
    from attn_dispatch.backends._runtime import launch
    from tests.integrations.models import padded, small

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(launch, "_compiled", {})
    only("triton_fused", "triton_decode", "torch_efficient", "naive")
    model, batch = small("llama", "cuda"), padded(device="cuda")
    with caplog.at_level(logging.INFO, "attn_dispatch"):
        first = model.generate(**batch, max_new_tokens=3)
        assert "chose torch_efficient (ready" in caplog.text
        wait(launch._compiled.values())
        caplog.clear()
        second = model.generate(**batch, max_new_tokens=3)
    assert "(measured" in caplog.text and "(ready" not in caplog.text
    assert torch.equal(first, second)


@pytest.mark.parametrize(("q_len", "is_tried"), [(1, False), (64, True)])
def test_a_short_decoding_step_compiles_one_backend(q_len, is_tried):
    pytest.importorskip("triton")
    query, cache = (torch.empty(1, 8, n, 64, dtype=torch.half, device="meta") for n in (q_len, 500))
    decision = ad.explain(query, cache, cache, gpu="sm90")
    estimates = {rank.registry.backends()[name]: x for name, x in decision.eligible.items()}
    tried = {x.name for x in rank.plausible_among(estimates, decision.call)}
    assert "cudnn" in tried
    assert ({"triton_decode", "triton_fused"} <= tried) == is_tried
