import json

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch import parallel
from tests.problems import qkv


def decision_for(length=8192, heads=32, kv_heads=32, ranks=8, **options):
    tensors = qkv((1, heads, length, 128), kv_heads=kv_heads, dtype=torch.bfloat16, device="meta")
    return parallel.explain(*tensors, is_causal=True, enable_gqa=True, ranks=ranks, **options)


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({}, "all_to_all"),  # a ring would send over three times the bytes
        ({"kv_heads": 1}, "ring"),  # and here a sixth
        ({"window": (128, 0)}, "ring"),
        ({"heads": 4, "kv_heads": 4}, "ring"),
        ({"length": 2**20}, "all_to_all"),
        ({"length": 2**20, "heads": 12, "kv_heads": 12}, "ring"),  # heads would be unequal work
        ({"kv_heads": 1, "dropout_p": 0.1}, "all_to_all"),
        ({"linear": ad.Linear(), "strategy": "ring"}, "state"),
    ],
)
def test_auto_goes_by_heads_and_bytes(options, chosen):
    decision = decision_for(**options)
    assert (decision.chosen, decision.because) == (chosen, "estimated")


def test_a_decision_gives_every_reason():
    sparse = ad.BlockSparse.local(8192, 128)
    decision = decision_for(heads=4, kv_heads=4, attn_mask=sparse, dropout_p=0.1)
    assert decision.chosen is None
    assert [reason.got for reason in decision.rejected["ring"]] == ["block_sparse", "dropout"]
    assert "needs a head for each of 8 ranks, got 4 heads" in str(decision)
    assert json.loads(json.dumps(decision.to_dict()))["call"]["q_len"] == 8192


def test_a_named_strategy_is_forced_however_it_is_spelt():
    decision = decision_for(kv_heads=1, strategy="All-to-All")
    assert (decision.chosen, decision.because) == ("all_to_all", "forced")
    assert list(decision.eligible) == ["ring", "all_to_all"]


def test_ranks_must_be_positive():
    with pytest.raises(ValueError, match="ranks must be at least 1"):
        decision_for(ranks=0)
