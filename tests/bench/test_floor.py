import pytest
import torch

from attn_dispatch.bench import pattern as pattern_module
from attn_dispatch.bench.floor import Work, count_work
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.results import Ceilings
from tests.bench.cases import CPU, KINDS, spec_of


@pytest.mark.parametrize("kind", KINDS)
def test_live_work_is_what_the_whole_mask_shows(kind, monkeypatch):
    monkeypatch.setattr(pattern_module, "SLICE_ELEMENTS", 1000)
    spec = spec_of(kind)
    pattern = Pattern(spec, CPU)
    batch, heads, _, _, kv_len, _ = spec.shape
    mask = pattern.visible(pattern.rules, torch.arange(batch), torch.arange(spec.rows))
    mask = mask.expand(batch, heads, spec.rows, kv_len)
    assert pattern.live_pairs() == mask.sum()
    by_key_head = mask.any(2).unflatten(1, (spec.pick_heads if spec.topk else 1, -1)).any(2)
    assert pattern.live_keys() == by_key_head.sum() / by_key_head.shape[1]


def test_causal_work():
    pattern = Pattern(spec_of("causal", shape=[1, 2, 1, 4, 4, 8]), CPU)
    pairs, elements = 2 * 10, (2 * 4 + 4) * 2 * 8
    assert count_work(pattern, training=False) == (pairs * 4 * 8, elements * 4)
    assert count_work(pattern, training=True) == (pairs * 14 * 8, elements * 4 * 3)


def test_padding_costs_no_bytes():
    pattern = Pattern(spec_of("key_padding", shape=[8, 1, 1, 1, 64, 4]), CPU)
    live = int(pattern.lengths.sum())
    assert live < 8 * 64
    assert count_work(pattern, training=False).bytes == (8 + live) * 2 * 4 * 4


@pytest.mark.parametrize(
    ("keys", "bytes_a_key"),
    [({}, 80), ({"latent": True}, 48), ({"cache": "float8_e5m2"}, 40)],
)
def test_a_cache_costs_the_bytes_that_it_holds(keys, bytes_a_key):
    spec = spec_of("plain", shape=[1, 1, 1, 1, 100, 24], dv=16, dtype="bf16", **keys)
    assert count_work(Pattern(spec, CPU), training=False).bytes == 100 * bytes_a_key + 80


def test_the_floor_is_the_slower_of_arithmetic_and_memory():
    ceilings = Ceilings(copy_bandwidth=10, matmul={"float32": 100})
    assert Work(operations=500, bytes=20).seconds(ceilings, "float32") == 5
    assert Work(operations=500, bytes=70).seconds(ceilings, "float32") == 7
