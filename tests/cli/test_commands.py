import json
import re
import shlex
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

import attn_dispatch as ad
from attn_dispatch.bench.results import Result, Timing
from attn_dispatch.cli import app, main
from attn_dispatch.cli.backends import support_table
from attn_dispatch.contract import registry
from attn_dispatch.contract.requirements import Rule
from tests.plugins import plugin

WORKLOADS = """
suite = ["small"]
[small]
"[bold]a" = { shape = [1, 2, 2, 32, 32, 16], causal = true, train = true, dtype = "fp32" }
tiny = { shape = [1, 1, 1, 4, 4, 8], host = true, dtype = "fp32" }
[large]
huge = { shape = [64, 64, 64, 32768, 32768, 64], dtype = "fp32" }
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w.toml").write_text(WORKLOADS)

    def command(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    yield command
    ad.configure()


@pytest.mark.parametrize("name", [command.callback.__name__ for command in app.registered_commands])
def test_help_has_an_example_and_json(run, name):
    shown = run(f"{name} --help").out
    assert f"attn-dispatch {name}" in shown.partition("Example:")[2]
    assert "--json" in shown


def test_demo_shows_choice_rejections_error_and_time_on_one_screen(run):
    done = run("demo --device cpu")
    lines = (done.err + done.out).splitlines()
    assert done.status == 0 and len(lines) <= 30 and max(map(len, lines)) <= 100
    rows = [line for line in lines if re.search(r" ms .*\de-0\d$", line)]
    assert len(rows) == 5 and "torch_sdpa" in rows[0]
    assert sum(bool(re.search(r"\dx ", row)) for row in rows) == 4  # SDPA has no linear attention
    for_other_calls = {"chunked_functions", "chunked_gated", "chunked_scaled", "gather_picked"}
    assert all(name in done.out for name in registry.backends().keys() - for_other_calls)
    assert "(needs an NVIDIA GPU)" in " ".join(done.out.split())


def test_version(run):
    done = run("--version")
    assert done.status == 0 and done.out.startswith(f"attn-dispatch {version('attn-dispatch')} (")


def test_explain_for_a_gpu_that_is_not_here(run):
    done = run("explain --shape 2,32,4096,128 --kv-heads 8 --dtype FP16 --causal --gpu sm75 --json")
    decision = json.loads(done.out)
    assert (done.status, decision["machine"]) == (0, "sm75")
    assert decision["rejected"]["cudnn"][0]["code"] == "sm"
    call = decision["call"]
    assert (call["kv_heads"], call["q_len"], call["dtype"]) == (8, 4096, "float16")


@pytest.mark.parametrize(
    ("options", "features"),
    [
        ("--kv-len 512 --causal --align bottom_right", {"causal", "bottom_right"}),
        ("--window 7,3 --softcap 30 --dv 32", {"window", "softcap", "value_dim"}),
        ("--mask causal_padded --dropout 0.1", {"mask", "dropout", "backward"}),
        ("--mask trainable_bias --train", {"bias", "bias_grad", "backward"}),
        ("--alibi --sinks --lse", {"alibi", "sinks", "lse"}),
        ("--docs 3", {"packed"}),
        ("--page 16", {"paged"}),
        ("--block 32", {"block_sparse"}),
        ("--linear", {"linear", "causal"}),
        ("--decay feature --docs 2", {"gated", "causal", "feature_decay", "packed"}),
        (
            "--delta --v-heads 8 --state",
            {"gated", "causal", "beta", "l2norm", "value_heads", "linear_state"},
        ),
    ],
)
def test_explain_passes_each_option_on(run, options, features):
    decision = json.loads(run(f"explain --shape '(1, 4, 256, 64)' --json {options}").out)
    assert set(decision["call"]["features"]) == features


def test_explain_fails_when_nothing_allowed_is_eligible(run):
    done = run("explain --shape 1x4x256x64 --gpu V100 --backend cudnn")
    assert done.status == 1
    assert "chose nothing" in done.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain --shape 1,2,3", "--shape: expected whole numbers B,H,L,D, got '1,2,3'"),
        ("explain --shape 1,4,8,8 --kv-heads 3", "4 query heads are not a multiple of 3"),
        ("explain --shape 1,4,8,8 --gpu voodoo", "unknown GPU 'voodoo'"),
        ("explain --shape 1,4,8,8 --backend niave", "Did you mean 'naive'"),
        ("backends --device tpu", "--device: no 'tpu' here"),
        ("tune missing.toml", "missing.toml"),
        ("tune --case llama-1b", "nothing to tune"),
        ("bench w.toml --group smal", "Did you mean 'small'"),
        ("bench w.toml --mode train-new", "none of these cases has the mode train-new"),
        ("bench w.toml --contender sdpa --without peers", "no contender is left"),
        ("bench w.toml --out no/folder/r.jsonl", "--out: "),
        ("bench --compile-only --skip-compile", "exclude one another"),
        ("bench --no-optional", "goes with --from"),
        ("bench --seed 3", "--seed goes with --random"),
        ("bench --from w.toml --random 3", "--random does not go with --from"),
        ("bench --from w.toml", "w.toml:2: not a line of `bench --out`"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(run, line, message):
    done = run(line)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err


def test_backends_says_what_stops_each_one_on_a_machine(run):
    old, new = (json.loads(run(f"backends --gpu {gpu} --json").out) for gpu in ("V100", "H100"))
    assert old["backends"].keys() == registry.backends().keys()
    assert "got sm70" in old["backends"]["cudnn"]["obstacles"][0]
    assert new["backends"]["cudnn"]["obstacles"] == []
    assert "naive: usable" in run("backends").out


def test_the_support_table_follows_the_predicates(run):
    @ad.register
    class Little(ad.Backend):
        name = "a_little"
        requires = (ad.Sm(min=80, max=90), Rule("feature", "a|b", lambda call, machine: None))
        features = {ad.Feature.CAUSAL}
        run = None

    table = support_table()
    assert run("backends --markdown").out == table + "\n"
    assert "| `a_little` | sm80 to sm90; a\\|b |" in table
    assert "| `causal` | yes |" in table
    assert "| `window` |  |" in table


def test_the_manual_has_todays_support_table():
    page = (Path(__file__).parents[2] / "docs" / "backends.md").read_text(encoding="utf-8")
    assert page.endswith(support_table() + "\n"), "paste in `attn-dispatch backends --markdown`"
    described = page.partition("## Support tables")[0]
    assert [name for name in registry.backends() if f"`{name}`" not in described] == []


@pytest.mark.parametrize(
    ("card", "sm"),
    [("V100", 70), ("RTX 2080 Ti", 75), ("8.6", 86), ("B200", 100), ("GeForce RTX 5090", 120)],
)
def test_a_gpu_goes_by_its_name_or_its_sm(run, card, sm):
    decision = json.loads(run(f"explain --shape 1,8,512,64 --dtype fp16 --gpu '{card}' --json").out)
    listing = json.loads(run(f"backends --gpu '{card}' --json").out)
    assert decision["machine"] == listing["machine"] == f"sm{sm}"
    assert decision["chosen"] != "naive"
    assert all(not listing["backends"][name]["obstacles"] for name in decision["eligible"])


def test_tune_leaves_measurements_for_later_programs(run, monkeypatch):
    plugin("rival", guess=1e-5)  # one candidate alone is not measured
    monkeypatch.setenv("ATTN_DISPATCH_TUNE", "stored")
    done = run("tune w.toml --device cpu --json")
    forward, backward, _, huge = json.loads(done.out)["calls"]
    assert done.status == 0
    assert backward["decision"]["call"]["training"]
    assert "too large for this device" in huge["skipped"]
    ad.configure()
    later = json.loads(
        run("explain --shape 1,2,32,16 --dtype fp32 --causal --device cpu --json").out
    )
    assert (later["because"], later["chosen"]) == ("measured", forward["decision"]["chosen"])


def test_tune_makes_a_gated_call(run, tmp_path):
    case = 'shape = [1, 2, 2, 8, 8, 16], decay = "head", delta = true, state = true, train = true'
    (tmp_path / "g.toml").write_text(f'[g]\nc = {{ {case}, dtype = "fp32" }}')
    rows = json.loads(run("tune g.toml --device cpu --json").out)["calls"]
    assert ["gated" in row["decision"]["call"]["features"] for row in rows] == [True, True]


def test_bench_prints_and_saves_and_reports_again(run):
    done = run("bench w.toml --device cpu --seconds 0 --out r.jsonl")
    assert done.status == 0
    assert "[bold]a, backward (floor " in done.out
    assert "huge, forward: too large for this device" in done.out
    assert "to SDPA's host time" in done.out
    assert "timing 4/4" in done.err
    assert run("bench --from r.jsonl").out == done.out

    report = json.loads(run("bench --from r.jsonl -g suite -m backward --without naive --json").out)
    (result,) = report["results"]
    walls = {t["contender"]: t["wall"] for t in result["timings"]}
    assert "naive" not in walls
    assert result["chosen"] in registry.backends()
    ratio = report["means"][-1]["means"]["sdpa_wall"]["ratio"]
    assert ratio == pytest.approx(walls["sdpa"] / walls["attention"])


@pytest.mark.any_torch
def test_bench_gives_the_figures_of_picks_caches_functions_and_drawn_shapes(run, tmp_path):
    shape = 'shape = [1, 2, 1, 32, 32, 16], dtype = "fp32"'
    keys = {
        "layout": "block = 8, density = 0.5, fresh = true",
        "picks": "topk = 4, latent = true, causal = true, train = true",
        "cache": 'cache = "float8_e4m3fn"',
        "window": 'mod = "window", reach = 3',
    }
    cases = (f"{name} = {{ {shape}, {rest} }}" for name, rest in keys.items())
    (tmp_path / "new.toml").write_text("\n".join(["[g]", *cases]))
    done = run("bench new.toml -g g --random 2 --seed 5 --device cpu --seconds 0 --out r.jsonl")
    assert done.status == 0
    assert "fla_nsa did not run (runs on CUDA only): picks forward, picks backward" in done.out
    report = json.loads(run("bench --from r.jsonl --json").out)
    assert {(duel["case"], duel["rival"]) for duel in report["duels"] if duel["speedup"]} == {
        ("layout", "attention_kept"),
        ("picks", "gather"),
        ("cache", "attention_widened"),
        ("window", "attention_built_in"),
    }
    assert all(rates["flops"]["wall"] > 0 for rates in report["rates"])
    assert [means["cases"] for means in report["means"] if means["group"] == "random"] == [2, 1]
    first = report["results"][-1]
    assert (first["case"], first["mode"]) == ("window", "first-call")
    assert first["timings"][0]["wall"] > 0


def test_bench_fails_on_a_wrong_backend_and_does_not_rank_it(run, tmp_path):
    wrong = Timing(contender="naive", kind="backend", status="wrong", note="dq is off", wall=1.0)
    where = {"case": "c", "group": "g", "in_suite": False, "mode": "forward"}
    result = Result(**where, spec={"shape": [1, 1, 1, 1, 1, 1]}, timings=[wrong])
    (tmp_path / "r.jsonl").write_text(result.model_dump_json())
    done = run("bench --from r.jsonl")
    assert done.status == 1
    assert "naive: WRONG: dq is off" in done.out
    assert "1.00 s" not in done.out


def test_compile_only_times_nothing(run):
    done = run("bench w.toml --device cpu --group small --compile-only --jobs 1")
    assert (done.status, done.out) == (0, "[bold]a: compiled\ntiny: compiled\n")
