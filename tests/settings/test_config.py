from pathlib import Path

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.settings import config
from tests.plugins import chosen
from tests.problems import qkv

EXAMPLES = Path(__file__).parents[2] / "configs"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    monkeypatch.undo()
    ad.configure()


def load(text, name="attn-dispatch.toml"):
    Path(name).write_text(text, encoding="utf-8")
    ad.configure()
    return config.settings()


@pytest.mark.parametrize("name", ["attn-dispatch.toml", "rules.toml", "reproducible.toml"])
def test_an_example_reads_the_same_when_saved_on_windows(name):
    ad.configure(EXAMPLES / name)
    clean = dict(config.settings())
    Path(name).write_text((EXAMPLES / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    ad.configure(name)
    assert dict(config.settings()) == clean


def test_the_first_example_holds_the_defaults():
    defaults = dict(config.settings())
    ad.configure(EXAMPLES / "attn-dispatch.toml")
    assert dict(config.settings()) == defaults


def test_the_rules_example():
    ad.configure(EXAMPLES / "rules.toml")
    tensors = qkv((1, 2, 2048, 128), dtype=torch.bfloat16, device="meta", requires_grad=True)
    decision = ad.explain(*tensors, gpu="h100")
    assert (decision.chosen, decision.because) == ("cudnn", "rule")
    assert "disabled" in [reason.code for reason in decision.rejected["xformers"]]
    assert ad.explain(*tensors, gpu="a100").because == "estimated"
    tensors = qkv((256, 2, 64, 64), dtype=torch.bfloat16, device="meta")
    lengths = ad.KVLengths(torch.empty(256, dtype=torch.int32, device="meta"))
    decision = ad.explain(*tensors, seqlens=lengths, gpu="h100")
    assert (decision.chosen, decision.because) == ("triton_fused", "rule")


@pytest.mark.parametrize(
    ("when", "holds"),
    [
        ('sm = "sm_86"', True),
        ("sm = 8.6", True),
        ('SM = ">= 9.0"', False),
        ('dtype = "BFloat16"', True),
        ('dtype = ["fp16", "fp32"]', False),
        ('"q-len" = ">8, <=16"', True),
        ("kv_len = [8, 32]", False),
        ("head_dim = 8, causal = true, training = false", True),
        ("head_dim = 8, causal = false", False),
        ('kind = "linear"', False),
    ],
)
def test_conditions(when, holds):
    load(f'[[rules]]\nwhen = {{ {when} }}\nprefer = "Naive"')
    decision = ad.explain(*qkv(dtype=torch.bfloat16), is_causal=True, gpu="sm86")
    assert (decision.because == "rule") == holds


def paged():
    table = torch.arange(6).view(3, 2)
    pool = torch.zeros(6, 1, 16, 8)
    seqlens = ad.Paged(table, torch.tensor([20, 5, 32]), torch.tensor([0, 2, 3, 4]), 2)
    query = torch.zeros(1, 2, 4, 8)
    return ad.explain(query, pool, pool, window=(3, 0), align="bottom_right", seqlens=seqlens)


@pytest.mark.parametrize(
    ("when", "holds"),
    [
        ("paged = true, Window = 'yes', mask = false, gqa = true", True),
        ("paged = true, window = false", False),
        ("kv-lengths = true", False),
        ("batch = 3, heads = 2, kv_heads = 1, value_dim = 8, page_size = '>=16'", True),
        ("batch = 1", False),
        ("block = '<=64'", False),
        ("device = ['CPU', 'mps']", True),
        ("device = 'cuda'", False),
    ],
)
def test_conditions_on_features_and_sizes(when, holds):
    load(f'[[rules]]\nwhen = {{ {when} }}\nprefer = "naive"')
    assert (paged().because == "rule") == holds


@pytest.mark.parametrize(
    ("when", "cause"), [("pagd = true", "'pagd'.*paged"), ("window = 128", r"when\.window.*true")]
)
def test_a_wrong_feature_condition_is_named(when, cause):
    with pytest.raises(ad.ConfigError, match=cause):
        load(f'[[rules]]\nwhen = {{ {when} }}\nprefer = "naive"')


def test_the_first_match_wins_and_only_prefers():
    load('[[rules]]\nprefer = ["cudnn"]\n[[rules]]\nprefer = ["naive"]')
    decision = ad.explain(*qkv())
    assert decision.chosen == "torch_sdpa" and "none of cudnn is eligible" in str(decision)


def test_where_settings_come_from(monkeypatch):
    assert load('[project]\nname = "x"', "pyproject.toml").tune == "auto"
    assert load('[tool.attn-dispatch]\ntune = "off"', "pyproject.toml").tune == "off"
    assert load('tune = "stored"').tune == "stored"
    monkeypatch.setenv("ATTN_DISPATCH_CONFIG", "other.toml")
    settings = load('backend = "torch-sdpa"\nstrict = true', "other.toml")
    assert (settings.tune, settings.strict, chosen(*qkv())) == ("auto", True, "torch_sdpa")
    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", " NAIVE ")
    monkeypatch.setenv("ATTN_DISPATCH_STRICT", "0")
    ad.configure()
    assert (config.settings().strict, chosen(*qkv())) == (False, "naive")
    ad.configure(strict=True)
    assert config.settings().strict


def test_a_variable_may_be_blank_or_in_lower_case_and_rules_have_none(monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", " ")
    monkeypatch.setenv("attn_dispatch_tune", "off")
    ad.configure()
    assert (config.settings().backend, config.settings().tune) == ((), "off")
    monkeypatch.setenv("ATTN_DISPATCH_RULES", "x")
    with pytest.raises(ad.ConfigError, match="unknown variable ATTN_DISPATCH_RULES"):
        ad.configure()


def test_disabled_backends_are_not_chosen_but_can_be_forced(monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "torch_sdpa")
    ad.configure()
    assert chosen(*qkv()) == "naive"
    assert chosen(*qkv(), backend="torch_sdpa") == "torch_sdpa"


@pytest.mark.parametrize(
    ("level", "said"), [("INFO", "needs an NVIDIA GPU"), ("DEBUG", "needs an NVIDIA GPU, got cpu")]
)
def test_the_log_goes_to_stderr(capsys, level, said):
    ad.configure(log=level)
    ad.attention(*qkv())
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('disabel = ["cudnn"]', "unknown key 'disabel'. Did you mean 'disable'"),
        ('disable = ["cudn"]', "disable: unknown backend 'cudn'. Did you mean 'cudnn'"),
        ('tune = "fast"', "tune: 'fast' is not allowed.*auto, off, stored"),
        ("strict = 7", "strict: 7 is not allowed"),
        ("cache_dir = 7", "cache_dir: expected a folder"),
        ("tune = ", "not valid TOML"),
        pytest.param("tune = " + "[" * 5000, "not valid TOML", id="nested"),
        pytest.param("strict = " + "9" * 5000, "not valid TOML", id="digits"),
        ('cache_dir = "a\\u0000"', "cache_dir: expected a folder"),
        ('[tool.attn-dispach]\ntune = "off"', r"unknown table \[tool.attn-dispach\]"),
        ('tune = "off"\n[tool.ruff]\nfix = true', r"unknown table \[tool.ruff\]"),
        ('tune = "off"\n[tool.attn-dispatch]\ntune = "auto"', "'tune' is given twice"),
        ("tool = 3", "tool: expected"),
        ("[tool]\nattn-dispatch = 3", "expected one table"),
        ('[rules]\nprefer = "naive"', r"rules: .*\[\[rules\]\]"),
        ("[[rules]]\nwhen = { sm = 90 }", r"rules\[0\].prefer: is missing"),
        ('[[rules]]\nprefer = "naive"\nwhen = { kv = 1 }', r"rules\[0\].when: .*'kv_len'"),
        ('[[rules]]\nprefer = "naive"\nwhen = { sm = "fast" }', "when.sm: 'fast' is not an sm"),
        (
            '[[rules]]\nprefer = "naive"\nwhen = { q_len = ">2k" }',
            "when.q_len: '2k' is not a whole",
        ),
        ('[[rules]]\nprefer = "naive"\nwhen = { dtype = "int8" }', "when.dtype: .*Allowed: bf16"),
    ],
)
def test_a_bad_file_is_named_with_its_key_and_changes_nothing(text, message):
    before = config.settings()
    with pytest.raises(ad.ConfigError, match=f"attn-dispatch.toml: .*{message}"):
        load(text)
    assert config.settings() is before


def test_a_missing_file():
    with pytest.raises(ad.ConfigError, match=r"absent\.toml: cannot read"):
        ad.configure("absent.toml")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("TUNE", "on", "ATTN_DISPATCH_TUNE: 'on'"), ("BAKEND", "naive", "'ATTN_DISPATCH_BACKEND'")],
)
def test_a_bad_variable(monkeypatch, variable, value, message):
    monkeypatch.setenv(f"ATTN_DISPATCH_{variable}", value)
    with pytest.raises(ad.ConfigError, match=message):
        ad.configure()


def test_keys_apply_from_the_top_and_from_the_table_alike():
    settings = load('tune = "off"\n[tool.attn-dispatch]\nstrict = true')
    assert (settings.tune, settings.strict) == ("off", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tool.attn-dispach]\ntune = "off"', r"unknown table \[tool.attn-dispach\]"),
        ('[tools.attn-dispatch]\ntune = "off"', r"unknown table \[tools.attn-dispatch\]"),
        ('[attn-dispatch]\ntune = "off"', r"unknown table \[attn-dispatch\]"),
        ('[tool.attn-dispatch]\n[[rules]]\nprefer = "naive"', "'rules' is outside"),
        ('[project\n[tool.attn-dispatch]\ntune = "off"', "not valid TOML"),
    ],
)
def test_settings_that_would_be_lost_in_pyproject_are_refused(text, message):
    with pytest.raises(ad.ConfigError, match=f"pyproject.toml: {message}"):
        load(text, "pyproject.toml")


@pytest.mark.parametrize(
    "content",
    [
        b'[project\ndependencies = ["attn-dispatch"]',
        b'name = "caf\xe9"',
        b"[tool.attn-dispatch-extras]\nx = 1\n[tool.ruff]\nfix = true",
        b"tool = 3",
    ],
)
def test_another_projects_pyproject_stops_no_call(content):
    Path("pyproject.toml").write_bytes(content)
    ad.configure()
    assert chosen(*qkv()) == "torch_sdpa"


def test_our_table_in_utf_16_is_not_taken_for_anothers():
    Path("pyproject.toml").write_text('[tool.attn-dispatch]\ntune = "off"', encoding="utf-16")
    with pytest.raises(ad.ConfigError, match="Save it as UTF-8"):
        ad.configure()


def test_a_table_that_our_own_file_hides_is_named(caplog):
    load("[tool.attn-dispatch]\nstrict = true", "pyproject.toml")
    assert not load('tune = "off"').strict
    assert "pyproject.toml is not read" in caplog.text
