"""A saved workloads file makes the very calls that were recorded."""

import json
from dataclasses import replace

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.bench import workloads
from attn_dispatch.bench.calls import BenchJob, time_call
from attn_dispatch.bench.contenders import Lineup
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.recorded import problem_of
from attn_dispatch.bench.reference import Reference
from attn_dispatch.bench.results import Ceilings
from attn_dispatch.bench.timing import Track
from attn_dispatch.cli import main
from attn_dispatch.reporting.report import Report
from tests.backends.gated_cases import changed
from tests.backends.test_chunked_gated import random_case
from tests.plugins import plugin
from tests.problems import qkv, random_problem, serving_problem

CPU = torch.device("cpu")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "calls.toml"


def saved(path, *decisions):
    Report(decisions).save_workloads(path)
    return workloads.load(path)


def made_again(case, device=CPU):
    problem = problem_of(Pattern(case.spec, device), case.spec.train)
    with problem.modes():
        return problem, problem.explain().call


def test_every_call_comes_back_whole(path, device):
    seen = set()
    for seed in range(150):
        tensors, options = random_problem(seed, device)
        if seed % 7 == 0 and "linear" not in options:
            options["dropout_p"] = 0.25
        decision = ad.explain(*(x.requires_grad_(seed % 2 == 0) for x in tensors), **options)
        if ad.Feature.EMPTY not in decision.call.features:
            (case,) = saved(path, decision)
            assert made_again(case, torch.device(device))[1] == decision.call, seed
            seen |= decision.call.features
    for seed in range(30):
        tensors, options = random_case(seed)
        in_place = seed % 2 == 0 and options["linear"].state is not None
        with torch.set_grad_enabled(not in_place):
            decision = ad.explain(*tensors, **changed(options, in_place=in_place))
        assert made_again(*saved(path, decision))[1] == decision.call, seed
        seen |= decision.call.features
    for seed in range(30):
        (query, *cache), options = serving_problem(seed, device)
        decision = ad.explain(query.requires_grad_(seed % 2 == 0), *cache, **options)
        if ad.Feature.EMPTY not in decision.call.features:
            (case,) = saved(path, decision)
            assert made_again(case, torch.device(device))[1] == decision.call, seed
            seen |= decision.call.features
    unsaved = {"mask_mod", "score_mod", "captured_grad"}  # what a function captures is not recorded
    assert set(ad.Feature) - seen <= {"empty", "transform", "deterministic", "alibi_grad", *unsaved}


def test_torchs_switches_come_back_too(path):
    decision = ad.explain(*qkv())
    decision = replace(decision, call=decision.call.but(allow_tf32=True, deterministic=True))
    call = made_again(*saved(path, decision))[1]
    assert call == decision.call and call.allow_tf32 and call.deterministic
    after = ad.explain(*qkv()).call
    assert not after.allow_tf32 and not after.deterministic


@pytest.mark.parametrize("seed", range(24))
def test_bench_checks_a_recorded_call(path, seed):
    tensors, options = random_problem(seed, "cpu")
    (case,) = saved(path, ad.explain(*(x.requires_grad_() for x in tensors), **options))
    problem = made_again(case)[0]
    reference, entry = Reference(problem), problem.dispatched()
    verdict = reference.check(entry, zero_empty_rows=True)
    assert verdict.error <= verdict.limit, verdict
    problem.leaves["v"].register_hook(lambda gradient: gradient * 1.1 + 0.1)
    verdict = reference.check(entry, zero_empty_rows=True)
    assert verdict.tensor == "dv" and verdict.error > verdict.limit


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"is_causal": True, "softcap": 5.0}, "ok"),
        ({"attn_mask": torch.ones(16, 16).bool(), "dropout_p": 0.1, "scale": 0.1}, "ok"),
        ({"seqlens": ad.KVLengths(torch.tensor([9]))}, "unsupported"),
    ],
)
def test_bench_times_it_beside_sdpa(path, options, status):
    (case,) = saved(path, ad.explain(*qkv(), **options))
    job = BenchJob(case, case.spec.modes[-1], Lineup(("attention", "sdpa")), seconds=0)
    result = time_call(Track(CPU), job, Ceilings(copy_bandwidth=1e9, matmul={"float32": 1e9}))
    assert [timing.status for timing in result.timings] == ["ok", status]
    assert workloads.parse(json.loads(result.model_dump_json())["spec"], "") == case.spec


@pytest.mark.any_torch
def test_bench_checks_and_times_picked_keys_in_8_bits(path):
    query, key, value = qkv(requires_grad=True)
    key = ad.Scaled(key.detach().to(torch.float8_e5m2), 0.5)
    picks = ad.TopK(torch.zeros(1, 1, 16, 3, dtype=torch.int64), 2)
    (case,) = saved(path, ad.explain(query, key, value, picks))
    job = BenchJob(case, "backward", Lineup(("attention", "sdpa")), seconds=0)
    result = time_call(Track(CPU), job, Ceilings(copy_bandwidth=1e9, matmul={"float32": 1e9}))
    assert [timing.status for timing in result.timings] == ["ok", "unsupported"]


def test_tune_prepares_a_growing_cache_for_a_later_program(path, empty_cache):
    def decode():
        query, key, value = qkv((2, 4, 1, 16), kv_len=40, kv_heads=2)
        with ad.record() as decisions:
            for end in range(30, 40):
                lengths = ad.KVLengths(torch.tensor([end, end]), torch.tensor([0, 5]))
                cache = key[:, :, :end], value[:, :, :end]
                ad.attention(query, *cache, seqlens=lengths, scale=0.1, enable_gqa=True)
        return decisions

    plugin("one"), plugin("other")
    ad.configure(tune="stored")
    before = decode()
    assert {decision.because for decision in before} == {"estimated"}
    assert [case.spec.shape.kv_len for case in saved(path, *before)] == [39, 32]
    with pytest.raises(SystemExit, match="0"):
        main(["tune", str(path), "--device", "cpu"])
    ad.configure(tune="stored")
    assert {decision.because for decision in decode()} == {"measured"}


def test_a_field_that_cannot_be_made_again_is_named(path):
    saved(path, ad.explain(*qkv()))
    path.write_text(path.read_text().replace("square = true", "has_starts = true"))
    with pytest.raises(workloads.UsageError, match="has this square, has_starts"):
        made_again(*workloads.load(path))


def test_an_empty_call_has_no_case(path):
    assert len(saved(path, ad.explain(*qkv()), ad.explain(*qkv(kv_len=0)))) == 1
    assert "has no case: shape" in path.read_text()
