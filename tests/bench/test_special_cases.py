"""Functions, picks and caches mean what docs/benchmark.md says, and twins differ as they should."""

import itertools

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.bench import first_call
from attn_dispatch.bench.calls import BenchJob
from attn_dispatch.bench.contenders import choose_lineup
from attn_dispatch.bench.peers import flex
from attn_dispatch.bench.problem import UnsupportedError
from attn_dispatch.bench.reference import Reference
from attn_dispatch.bench.results import Ceilings
from attn_dispatch.bench.timing import CACHE_VARIABLES, Track
from attn_dispatch.bench.twins import twin
from attn_dispatch.bench.workloads import FIRST_CALL, Case
from tests.bench.cases import CPU, problem_of, spec_of


def near(i, j):
    return all(abs(a - b) <= 2 for a, b in zip(divmod(i, 9), divmod(j, 9), strict=True))


def diffuses(i, j):
    (is_clean, own), (sees_clean, other) = ((n >= 36, n % 36 // 8) for n in (i, j))
    if is_clean:
        return sees_clean and other <= own
    return other < own if sees_clean else other == own


@pytest.mark.parametrize(
    ("kind", "sees"),
    [
        ("neighbourhood", near),
        ("block_diffusion", diffuses),
        ("window_mod", lambda i, j: i - 7 <= j <= i),
    ],
)
def test_a_mask_function_is_the_one_described(kind, sees):
    mask = problem_of(kind).pattern.dense[0, 0]
    assert mask.tolist() == [[sees(i, j) for j in range(len(mask))] for i in range(len(mask))]


def test_prefixes_lie_between_an_eighth_and_half_of_the_length():
    mask = problem_of("prefix_lm", shape=[400, 1, 1, 72, 72, 8]).pattern.dense
    assert set(mask[:, 0, 0].sum(-1).tolist()) == set(range(9, 37))


def test_a_query_picks_its_own_block_and_distinct_earlier_ones():
    picks = problem_of("picked_blocks").pattern.picks.indices
    assert picks.shape == (2, 2, 72, 3) and not torch.equal(picks[:, 0], picks[:, 1])
    for b, h, i in itertools.product(range(2), range(2), range(72)):
        own, *others = picks[b, h, i].tolist()
        real = {pick for pick in others if 0 <= pick < own}
        assert (own, len(real), others.count(-1)) == (i // 16, min(own, 2), 2 - len(real))


@pytest.mark.parametrize("kind", ["picked_latent", "paged_latent", "paged_fp8_latent"])
def test_a_latent_value_is_a_view_of_the_key(kind):
    _, key, value = problem_of(kind).arguments[0]
    key, value = (x.data if isinstance(x, ad.Scaled) else x for x in (key, value))
    assert (value.data_ptr(), value.stride()) == (key.data_ptr(), key.stride())


def test_peers_get_the_8_bit_cache_widened():
    problem = problem_of("fp8", dtype="bf16")
    for scaled, widened in zip(problem.arguments[0][1:], problem.qkv[1:], strict=True):
        assert scaled.data.dtype == torch.float8_e4m3fn
        assert torch.equal((scaled.data.float() * scaled.scale[:, None, None]).bfloat16(), widened)


def test_a_fresh_layout_is_built_inside_each_call_and_a_kept_one_is_not(monkeypatch):
    problem = problem_of("fresh_blocks")
    fresh, kept = problem.dispatched(), twin(problem, "attention_kept")
    fresh.call()  # the first-use check builds layouts too
    built, build = [], ad.BlockSparse.__init__
    monkeypatch.setattr(ad.BlockSparse, "__init__", lambda *x: built.append(build(*x)))
    for entry in (fresh, kept, fresh):
        entry.call()
    assert len(built) == 2


@pytest.mark.parametrize(
    ("kind", "name", "features"),
    [
        ("causal_mod", "attention_built_in", {"causal"}),
        ("window_mod", "attention_built_in", {"causal", "window"}),
        ("fp8", "attention_widened", set()),
    ],
)
def test_a_twin_gives_the_same_result_by_other_options(kind, name, features):
    problem = problem_of(kind)
    problem.dispatched()
    with ad.record() as decisions:
        verdict = Reference(problem).check(twin(problem, name), zero_empty_rows=True)
    assert verdict.error <= verdict.limit
    assert decisions[-1].call.features == features | {"gqa"}
    with pytest.raises(UnsupportedError):
        twin(problem_of("prefix_lm"), name)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_first_calls_are_timed_and_checked_on_empty_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(flex, "compiled", lambda function, mode=None: function)
    for variable in CACHE_VARIABLES:
        monkeypatch.setenv(variable, "restored after the test")
    case = Case("c", "g", spec_of("prefix_lm"))
    job = BenchJob(case, FIRST_CALL, choose_lineup(["*", "flex"], []), seconds=0)
    ceilings = Ceilings(copy_bandwidth=1e10, matmul={"float32": 1e10})
    ours, theirs, flash = first_call.time_first_call(
        Track(CPU), job, ceilings, str(tmp_path)
    ).timings
    assert all(timing.on("wall") and timing.error < 1e-5 for timing in (ours, theirs))
    assert (flash.status, flash.note) == ("unsupported", "runs on CUDA only")
    assert list(tmp_path.rglob("*.json"))
