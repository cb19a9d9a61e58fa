"""The sweep over transformers' families: that it passes what is right, and catches what is not."""

import pytest
from transformers import AttentionInterface

from attn_dispatch.integrations.transformers import attend, register
from tools import sweep_families
from tools.sweep_families import Verdict, check, summary

pytestmark = pytest.mark.any_torch
register()


def test_it_tells_whether_calls_reach_us():
    results = {name: check(name) for name in ("llama", "gpt_neo")}
    verdicts = [x.verdict for x in results.values()]
    assert verdicts == [Verdict.AGREES, Verdict.OWN_CODE]
    assert results["llama"].detail.endswith("/right /left /generate")
    assert "1 agrees, and never calls attention(): gpt_neo" in summary(results)


def test_it_catches_an_attention_that_drops_the_padding(monkeypatch):
    def unmasked(module, query, key, value, attention_mask, **keywords):
        return attend(module, query, key, value, None, **keywords)

    monkeypatch.setitem(AttentionInterface._global_mapping, "attn_dispatch", unmasked)
    verdict, detail = check("llama")
    assert verdict is Verdict.FAILS
    assert "/left" in detail and "/generate" in detail and "/right" not in detail


def test_a_family_that_has_no_sdpa_must_still_load(monkeypatch):
    from transformers.models.gpt_neo.modeling_gpt_neo import GPT_NEO_ATTENTION_CLASSES

    check("gpt_neo")
    monkeypatch.delitem(GPT_NEO_ATTENTION_CLASSES, "attn_dispatch")
    assert check("gpt_neo") == (Verdict.FAILS, "load: KeyError: 'attn_dispatch'")


def test_an_unknown_family_is_named(capsys):
    with pytest.raises(SystemExit):
        sweep_families.main(["lama"])
    assert "has no family lama" in capsys.readouterr().err
