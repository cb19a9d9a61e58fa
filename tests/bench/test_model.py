import sys
from types import SimpleNamespace

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.bench import model
from attn_dispatch.bench.calls import BenchJob
from attn_dispatch.bench.contenders import choose_lineup
from attn_dispatch.bench.session import BenchPlan, Session
from attn_dispatch.bench.timing import Track
from attn_dispatch.bench.workloads import MODEL_MODES, Case, ModelSpec, UsageError, load
from tests.bench.cases import CPU

transformers = pytest.importorskip("transformers")

SIZES = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 50}
SPEC = ModelSpec(
    model="llama",
    config={**SIZES, "num_attention_heads": 4, "num_key_value_heads": 2},
    dtype="float32",
    batch=2,
    prompt_tokens=40,
    new_tokens=4,
    train_tokens=48,
    repeats=2,
)


def timed(mode, *contenders, name="tiny", spec=SPEC):
    job = BenchJob(Case(name, "model", spec), mode, choose_lineup(contenders, []), seconds=0)
    return model.time_model(Track(CPU), job)


@pytest.mark.parametrize("mode", MODEL_MODES[1:])
def test_each_row_is_checked_and_timed(mode):
    timings = timed(mode).timings
    assert [(t.contender, t.status) for t in timings] == [("attention", "ok"), ("sdpa", "ok")]
    assert all(t.wall > 0 and t.error < 1e-5 for t in timings)


def test_a_model_meets_only_the_peers_that_it_names():
    spec = SPEC.model_copy(update={"against": ("eager",), "prompt_tokens": None})
    assert spec.modes == ("train-new", "train-seen")
    timings = timed("train-seen", name="eager", spec=spec).timings
    assert [(t.contender, t.status) for t in timings] == [("attention", "ok"), ("eager", "ok")]


def test_the_first_generate_neither_reads_nor_fills_the_users_cache(empty_cache):
    (timing,) = timed("generate-first").timings
    assert (timing.contender, timing.status, timing.wall > 0) == ("attention", "ok", True)
    assert not empty_cache.exists()


def test_no_new_length_was_met_before():
    with ad.record() as decisions:
        timed("generate-new", "attention", name="fresh")
    lengths = [decision.call.kv_len for decision in decisions]
    for length in [*range(40, 44), *range(52, 56)]:
        assert lengths.count(length) == 1


@pytest.mark.parametrize("task", ["generate", "train"])
def test_dropped_padding_is_caught(task):
    subject = model.Subject(SPEC, CPU)
    subject.model.model.register_forward_pre_hook(
        lambda module, args, keys: (args, keys | {"attention_mask": None}), with_kwargs=True
    )
    verdict = subject.check("sdpa", task, 40)
    assert verdict.error > verdict.limit


@pytest.mark.parametrize(("dtype", "fault"), [("float32", 1e-4), ("bfloat16", 0.04)])
def test_a_gradient_is_held_to_twice_the_error_of_eager_attention(dtype, fault, monkeypatch):
    monkeypatch.setattr(model, "MOST_FLOAT32_TOKENS", 24)
    subject = model.Subject(SPEC.model_copy(update={"dtype": dtype, "batch": 1}), CPU)
    eager, ours = (subject.check(name, "train", 40) for name in ("eager", "attention"))
    assert eager.limit == pytest.approx(2 * eager.error, rel=0.2) and ours.error <= ours.limit

    def spoil(norm, args, output):
        if subject.model.config._attn_implementation != "eager":
            output.register_hook(lambda gradient: gradient * (1 + fault))

    subject.model.model.norm.register_forward_hook(spoil)
    verdict = subject.check("attention", "train", 40)
    assert verdict.limit < verdict.error < torch.finfo(subject.spec.torch_dtype).eps ** 0.5


def test_rounding_that_picks_another_expert_is_not_counted():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
    config = SPEC.config | experts | {"sliding_window": 16}
    update = {"model": "gpt_oss", "dtype": "bfloat16", "config": config}
    subject = model.Subject(SPEC.model_copy(update=update), CPU)
    router = subject.model.model.layers[0].mlp.router
    with torch.no_grad():  # near ties at every token
        router.weight.copy_(router.weight[0] + 0.01 * router.weight)
    verdict = subject.check("attention", "train", 200)
    assert verdict.error <= verdict.limit < 2 * torch.finfo(torch.bfloat16).eps


def test_the_shipped_hybrid_passes_its_checks_when_small():
    (shipped,) = (case.spec for case in load() if case.name == "qwen3-next")
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 16}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_hidden_layers": 4}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    update = {"model": shipped.model, "config": SPEC.config | sizes, "dtype": "bfloat16"}
    subject = model.Subject(SPEC.model_copy(update=update), CPU)
    assert model.config_of(shipped).layer_types == subject.model.config.layer_types
    for task in ("generate", "train"):
        verdict = subject.check("attention", task, 40)
        assert verdict.error <= verdict.limit, verdict


def test_eager_runs_no_package_of_kernels(monkeypatch):
    from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

    monkeypatch.setitem(sys.modules, "acme", SimpleNamespace(scan=lambda: "the package"))
    scan = use_kernel_func_from_hub_with_fallback("scan", "acme")(lambda: "PyTorch")
    subject = model.Subject(SPEC, CPU)
    for contender, expected in [("eager", "PyTorch"), ("sdpa", "the package")]:
        with subject.using(contender):
            assert scan() == expected


@pytest.mark.parametrize(
    ("mistake", "nearest"),
    [({"config": {"hiden_size": 32}}, "hidden_size"), ({"model": "llama."}, "llama")],
)
def test_a_misspelling_is_refused_before_anything_runs(mistake, nearest):
    case = Case("m", "model", SPEC.model_copy(update=mistake))
    with pytest.raises(UsageError, match=f"Did you mean '{nearest}'"):
        Session(BenchPlan([case], MODEL_MODES, choose_lineup([], []), CPU), workers=1)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("llama-1b", 1.1e9), ("gemma2-8k", 2.61e9 * 4 / 26), ("gpt-oss-8k", 20.9e9 * 2 / 24)],
)
def test_the_shipped_models_have_the_size_of_their_originals(name, parameters):
    (spec,) = (case.spec for case in load() if case.name == name)
    subject = model.Subject(spec, torch.device("meta"))
    assert subject.model.num_parameters() == pytest.approx(parameters, rel=0.01)
