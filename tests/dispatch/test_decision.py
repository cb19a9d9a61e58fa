import json
import logging

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract import registry
from tests.plugins import plugin
from tests.problems import qkv


def test_explain_accounts_for_every_backend_with_every_reason():
    tensors = qkv((1, 2, 64, 512), device="meta")
    decision = ad.explain(*tensors, softcap=5.0, gpu="sm75")
    assert sorted([*decision.eligible, *decision.rejected]) == sorted(registry.backends())
    reasons = decision.rejected["cudnn"]
    assert [reason.code for reason in reasons] == ["sm", "dtype", "head_dim", "feature"]
    assert reasons[0] == ad.Rejection("sm", "sm80 to sm121", "sm75")
    assert (decision.chosen, decision.because) == (next(iter(decision.eligible)), "estimated")
    assert list(decision.eligible.values()) == sorted(decision.eligible.values())
    assert "needs sm80 to sm121, got sm75" in str(decision)
    assert json.loads(json.dumps(decision.to_dict()))["rejected"]["cudnn"][0]["got"] == "sm75"


def test_explain_runs_nothing():
    calls = plugin("spy")
    assert ad.explain(*qkv()).chosen == "spy"
    assert not calls


def test_nothing_is_chosen_when_the_forced_backend_is_not_eligible():
    assert ad.explain(*qkv(), backend="cudnn").chosen is None
    with pytest.raises(
        ad.NoBackendError, match=r"(?s)cudnn: device.*cudnn: dtype.*would work.*naive"
    ):
        ad.attention(*qkv(), backend="cudnn")


@pytest.mark.parametrize("gpu", ["sm86", "SM_86", "8.6", 86, "RTX 3090", ad.Gpu(sm=86)])
def test_ways_to_name_a_gpu(gpu):
    assert ad.explain(*qkv(), gpu=gpu).machine.sm == 86


def test_an_unknown_gpu():
    with pytest.raises(ad.ConfigError, match="Did you mean 'rtx 4090'"):
        ad.explain(*qkv(), gpu="rxt 4090")


def test_each_requirement_reports_the_offending_value():
    limits = (
        ad.Sm(min=90, max=90),
        ad.DTypes(torch.half),
        ad.SeqLen(max=8),
        ad.HeadDim(multiple_of=16),
    )
    plugin("tiny", requires=limits, features={ad.Feature.CAUSAL})
    reasons = ad.explain(*qkv(), torch.ones(16, 16) > 0, gpu="sm120").rejected["tiny"]
    found = {reason.code: reason.got for reason in reasons}
    wanted = {"sm": "sm120", "dtype": "float32", "seqlen": "q_len 16", "head_dim": "8"}
    assert found == wanted | {"feature": "mask"}


def test_record_has_each_call_and_the_log_each_new_decision(caplog):
    tensors = qkv()
    with caplog.at_level(logging.INFO, "attn_dispatch"), ad.record() as decisions:
        for causal in (False, False, True):
            ad.attention(*tensors, is_causal=causal)
    ad.attention(*tensors)
    assert [decision.call.is_causal for decision in decisions] == [False, False, True]
    assert [record.levelname for record in caplog.records] == ["INFO", "INFO"]
    assert all(name in caplog.messages[0] for name in registry.backends())


def test_a_growing_cache_logs_one_line_at_each_doubling(caplog):
    query, cache = torch.zeros(1, 2, 1, 8), torch.zeros(1, 2, 128, 8)
    with caplog.at_level(logging.INFO, "attn_dispatch"):
        for length in range(20, 120):
            ad.attention(query, cache[:, :, :length], cache[:, :, :length])
        ad.attention(query, cache, cache, backend="naive")
    lines = caplog.text.splitlines()
    assert ["chose torch_sdpa" in line for line in lines] == [True, True, True, False]
    assert "cudnn" in lines[0] and "needs an NVIDIA GPU" in lines[0]
