"""Small random models in bfloat16 on the GPU, against eager attention in float32."""

import copy

import pytest
import torch

import attn_dispatch as ad
from tests.installs import python
from tests.integrations.models import batch_of, is_structured, padded, small, using

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SIZES = {"head_dim": 64, "initializer_range": 0.05}
GATED = {
    "qwen3_5_text": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "bamba": {"mamba_n_heads": 2, "mamba_n_groups": 1, "mamba_d_state": 64},
}


@pytest.fixture(autouse=True)
def no_fallback(clean_dispatcher):
    ad.configure(strict=True, tune="off")


def assert_as_accurate_as_eager(model, function):
    exact = copy.deepcopy(model.bfloat16()).float()
    with using(exact, "eager"):
        expected = function(exact)
    with using(model, "eager"):
        plain = function(model)
    with using(model, "attn_dispatch") as decisions:
        got = function(model)
    for ours, theirs, truth in zip(got, plain, expected, strict=True):
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + 1e-3 * truth.norm()
    assert all(d.chosen != "naive" and is_structured(d.call) for d in decisions)
    return [d.call for d in decisions]


def training_step(inputs, real):
    def step(model):
        logits = model(**inputs, use_cache=False).logits[real]
        first = model.model.layers[0].self_attn
        return logits, *torch.autograd.grad(logits.float().square().sum(), [*first.parameters()])

    return step


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_padded_training(name):
    inputs = padded((300, 170, 9), device=DEVICE)
    model = small(name, DEVICE, **SIZES, sliding_window=100)
    assert_as_accurate_as_eager(model, training_step(inputs, inputs["attention_mask"].bool()))


def test_padding_free_training():
    inputs = padded((300, 300), device=DEVICE)
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in (100, 1, 199, 250, 50)])
    inputs = {"input_ids": inputs["input_ids"], "position_ids": positions.view(2, -1)}
    assert_as_accurate_as_eager(small("llama", DEVICE, **SIZES), training_step(inputs, ...))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gpt_oss", {"cache_implementation": "static", "disable_compile": True}),
        ("llama", {"cache_implementation": "static"}),  # which `generate` compiles into CUDA graphs
        ("qwen3_5_text", {}),
        ("bamba", {"cache_implementation": "static"}),
    ],
    ids=["dynamic", "static", "cuda-graphs", "gated-delta", "mamba-cuda-graphs"],
)
def test_generation(name, options):
    inputs = padded((40, 17, 3), device=DEVICE)

    def logits(model):
        ours = model.config._attn_implementation == "attn_dispatch"
        generated = model.generate(
            **inputs,
            **options if ours else {},
            max_new_tokens=8,
            # Rounding must not steer the runs to different tokens.
            prefix_allowed_tokens_fn=lambda _, tokens: [len(tokens)],
            return_dict_in_generate=True,
            output_logits=True,
        )
        return generated.logits

    calls = assert_as_accurate_as_eager(small(name, DEVICE, **SIZES, **GATED.get(name, {})), logits)
    assert any(call.gated for call in calls) == (name in GATED)


def test_a_second_process_measures_and_compiles_nothing(tmp_path):
    script = """
        import pathlib, os, attn_dispatch as ad
        from attn_dispatch.dispatch import measure
        from tests.integrations.models import padded, small

        races, race = [], measure.race
        measure.race = lambda *arguments: races.append(1) or race(*arguments)
        model = small("llama", "cuda", head_dim=64).bfloat16()
        with ad.record():  # which waits for the compiler
            model.generate(**padded((200, 90), device="cuda"), max_new_tokens=8)
        kernels = pathlib.Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin")
        print(len(races), sorted(file.stat().st_mtime_ns for file in kernels))
    """
    caches = {"TRITON_CACHE_DIR": str(tmp_path), "ATTN_DISPATCH_CACHE_DIR": str(tmp_path)}
    first, second = (python(script, **caches).stdout.split(maxsplit=1) for _ in range(2))
    assert int(first[0]) > 0 and first[1].strip() != "[]"
    assert second == ["0", first[1]]


@pytest.mark.parametrize("name", GATED)
def test_padding_free_training_of_a_hybrid(name):
    rows = [(100, 1, 199), (250, 50)]
    batch = {key: x.to(DEVICE) for key, x in batch_of(rows).items()}
    documents = batch["input_ids"].flatten().split([n for row in rows for n in row])

    def step(model):
        if model.config._attn_implementation == "eager":
            logits = torch.cat([model(x[None], use_cache=False).logits[0] for x in documents])
        else:
            logits = model(**batch, use_cache=False).logits.flatten(0, 1)
        weights = [x for x in model.model.layers[0].parameters() if x.ndim > 1]
        return logits, *torch.autograd.grad(logits.float().square().sum(), weights)

    calls = assert_as_accurate_as_eager(small(name, DEVICE, **SIZES, **GATED[name]), step)
    assert any(call.gated for call in calls)
