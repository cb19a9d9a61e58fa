import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, create_block_mask

from attn_dispatch.bench.contenders import choose_lineup
from attn_dispatch.bench.peers import flex, linear, sdpa
from attn_dispatch.bench.problem import Entry, UnsupportedError
from attn_dispatch.bench.reference import Reference
from attn_dispatch.bench.workloads import UsageError
from tests.bench.cases import KINDS, problem_of

SOFTMAX_KINDS = [kind for kind in KINDS if kind != "linear"]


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
@pytest.mark.parametrize("kind", ["bias", "softcap", "odd_blocks", "paged"])
def test_flex_computes_the_case(kind, monkeypatch):
    monkeypatch.setattr(flex, "compiled", lambda function, mode: function)
    problem = problem_of(kind)
    assert_right(problem, flex.default(problem))


def tiles(counts, columns, shape):
    listed = torch.arange(columns.shape[-1]) < counts[..., None]
    return torch.zeros_like(listed).scatter(-1, columns.long(), listed).expand(shape)


@pytest.mark.parametrize("tile", [8, 32])
@pytest.mark.parametrize("kind", ["window", "causal_padded", "docs", "blocks", "bigbird"])
def test_the_block_mask_is_the_one_that_torch_builds(kind, tile):
    pattern = problem_of(kind).pattern
    batch, heads, _, q_len, kv_len, _ = pattern.spec.shape
    ours = flex.block_mask(pattern, tile)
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


def test_a_misspelt_contender_gets_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'sdpa'"):
        choose_lineup(["spda"], [])
