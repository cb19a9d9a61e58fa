import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, create_block_mask, noop_mask

from attn_dispatch.bench.contenders import choose_lineup
from attn_dispatch.bench.peers import flex, linear, picked, sdpa
from attn_dispatch.bench.problem import Entry, UnsupportedError
from attn_dispatch.bench.reference import Reference
from attn_dispatch.bench.workloads import UsageError
from tests.bench.cases import KINDS, problem_of

SOFTMAX_KINDS = [kind for kind in KINDS if kind != "linear"]


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(flex, "compiled", lambda function, mode=None: function)


def assert_right(problem, entry):
    with entry.context():
        verdict = Reference(problem).check(entry, zero_empty_rows=False)
    assert verdict.error <= verdict.limit, verdict


@pytest.mark.parametrize("kind", SOFTMAX_KINDS)
def test_sdpa_computes_the_case(kind):
    problem = problem_of(kind, training=True)
    assert_right(problem, sdpa.default(problem))


def test_sdpa_sits_out_a_mask_that_would_not_fit():
    problem = problem_of("blocks", shape=[1, 16, 16, 32768, 32768, 1], block=128)
    with pytest.raises(UnsupportedError, match="dense mask of 16 GiB"):
        sdpa.default(problem)


@pytest.mark.parametrize("chunk", [8, 32])
def test_chunks_compute_linear_attention(chunk, monkeypatch):
    monkeypatch.setattr(linear, "compiled", lambda function: function)
    problem = problem_of("linear", training=True)
    assert_right(problem, linear.compiled_chunks(problem, chunk))


def test_rounding_is_not_taken_for_a_fault_in_long_linear_attention():
    problem = problem_of("linear", True, shape=[1, 2, 2, 8192, 8192, 64], dv=None, dtype="bf16")
    assert_right(problem, Entry(lambda: linear.in_chunks(*problem.qkv, 64), problem.qkv))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "kind", ["bias", "softcap", "odd_blocks", "paged", "picked_blocks", "forgetting"]
)
def test_flex_computes_the_case(kind, uncompiled):
    problem = problem_of(kind)
    assert_right(problem, flex.default(problem))


@pytest.mark.parametrize(
    "kind", ["blocks", "fresh_blocks", "prefix_lm", "documents", "shared_picks"]
)
def test_flex_builds_its_mask_at_each_call_only_if_that_is_fresh(kind, uncompiled):
    pattern = problem_of(kind).pattern
    masks = flex.mask_source(pattern)
    assert (masks() is not masks()) == pattern.spec.is_fresh


def test_flex_s_flash_backend_always_gets_a_mask_function(uncompiled, monkeypatch):
    monkeypatch.setattr(flex, "flex_attention", lambda *qkv, **options: options)
    problem = problem_of("fresh_blocks", causal=False, block=128, dtype="bf16")
    options = flex.flash(problem).call()
    assert options["kernel_options"] == {"BACKEND": "FLASH"}
    assert options["block_mask"].mask_mod is not noop_mask


@pytest.mark.parametrize("kind", ["picked_blocks", "shared_picks", "picked_latent"])
@pytest.mark.parametrize("room", [2**30, 5000])
def test_the_gather_computes_the_case(kind, room, monkeypatch):
    monkeypatch.setattr(picked, "GATHERED_AT_ONCE", 10 * room)
    monkeypatch.setattr(picked, "MOST_KEPT", room)
    problem = problem_of(kind, training=True)
    assert_right(problem, picked.gather(problem))


def parallel_nsa(q, k, v, *, block_indices, block_counts, block_size):
    """What fla's takes: the length comes before the heads, and each key head has its picks."""
    assert block_indices.shape == (*q.shape[:2], k.shape[2], block_counts)
    keys = torch.arange(k.shape[1])
    seen = (block_indices[..., None] == keys // block_size).any(3).transpose(1, 2)
    seen = (seen & (keys <= keys[:, None])).repeat_interleave(q.shape[2] // k.shape[2], 1)
    qkv = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*qkv, seen, enable_gqa=True).transpose(1, 2)


def test_nsa_gets_the_case_in_its_own_form(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.nsa", SimpleNamespace(parallel_nsa=parallel_nsa))
    problem = problem_of("picked_blocks", True, shape=[1, 32, 2, 72, 72, 16], topk=2)
    assert_right(problem, picked.nsa(problem))
    with pytest.raises(UnsupportedError, match="powers of two from 16"):
        picked.nsa(problem_of("picked_blocks"))


def test_two_products_compute_latent_decoding():
    problem = problem_of("latent")
    assert_right(problem, sdpa.matmuls(problem))


def tiles(counts, columns, shape):
    listed = torch.arange(columns.shape[-1]) < counts[..., None]
    return torch.zeros_like(listed).scatter(-1, columns.long(), listed).expand(shape)


@pytest.mark.parametrize("tile", [(8, 8), (32, 32), (32, 16)])
@pytest.mark.parametrize(
    "kind", ["window", "causal_padded", "docs", "fresh_blocks", "bigbird", "picked_blocks"]
)
def test_the_block_mask_is_the_one_that_torch_builds(kind, tile, uncompiled):
    pattern = problem_of(kind).pattern
    batch, heads, _, q_len, kv_len, _ = pattern.spec.shape
    ours = flex.mask_source(pattern, *tile)()
    rule = and_masks(*pattern.rules)
    theirs = create_block_mask(rule, batch, heads, q_len, kv_len, "cpu", BLOCK_SIZE=tile)
    shape = theirs.kv_indices.shape
    for part in ("kv", "full_kv"):
        lists = [
            tiles(getattr(mask, f"{part}_num_blocks"), getattr(mask, f"{part}_indices"), shape)
            for mask in (ours, theirs)
        ]
        assert torch.equal(*lists)


def test_the_lineup_takes_names_patterns_and_sets():
    names = choose_lineup(["Attention", "sdpa*", "backends"], ["sdpa-flash"]).names
    assert {"attention", "naive", "sdpa", "sdpa_cudnn"} <= set(names)
    assert not {"sdpa_flash", "flex"} & set(names)


def test_a_slow_peer_runs_only_when_named_in_full():
    assert "flex_autotuned" not in choose_lineup(["flex*", "peers"], []).names
    assert choose_lineup(["flex_autotuned"], []).names == ("flex_autotuned",)


def test_a_backend_that_would_take_seconds_is_skipped_unless_it_is_the_likeliest():
    estimates = {"chosen": 30.0, "other": 31.0}
    decision = replace(problem_of("plain").explain(), chosen="chosen", eligible=estimates)
    assert choose_lineup([], []).backend_excuses(decision).keys() & estimates == {"other"}


def test_a_misspelt_contender_gets_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'sdpa'"):
        choose_lineup(["spda"], [])
