"""Small random models against eager attention."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import (
    AutoConfig,
    AutoModel,
    CompileConfig,
    DataCollatorWithFlattening,
    DynamicCache,
)

import attn_dispatch as ad
from attn_dispatch.integrations import transformers as integration
from tests.integrations.models import (
    DECODERS,
    OURS,
    SMALL,
    WINDOW,
    assert_close,
    assert_same_generation,
    assert_same_training,
    both,
    is_structured,
    padded,
    small,
    using,
)

every_decoder = pytest.mark.parametrize("name", DECODERS)


@every_decoder
@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_and_gradients(name, side):
    inputs = padded(side=side)
    calls = assert_same_training(small(name), inputs, inputs["attention_mask"].bool())
    assert all(call.is_causal and is_structured(call) for call in calls)
    assert any(call.window == (WINDOW - 1, 0) for call in calls) == (
        "sliding_window" in DECODERS[name]
    )


@every_decoder
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "num_beams": 2},
        {"cache_implementation": "static", "prefill_chunk_size": 4},
        {"use_cache": False},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
@pytest.mark.parametrize("lengths", [(11, 7, 2), (3, 3)], ids=["padded", "short"])
def test_generation(name, options, lengths):
    calls = assert_same_generation(small(name), padded(lengths), **options)
    assert all(map(is_structured, calls))


def test_padding_with_holes():
    inputs = padded()
    inputs["attention_mask"][0, 4:9] = 0
    real = inputs["attention_mask"].bool()
    assert all(map(is_structured, assert_same_training(small("gemma2"), inputs, real)))
    assert_same_generation(small("gemma2"), inputs)


def test_a_batch_without_padding_passes_no_mask():
    calls = assert_same_generation(small("llama"), padded((5, 5)))
    assert {(call.mask_shape, call.seqlens) for call in calls} == {(None, None)}


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_cache_continued_by_several_tokens(name):
    model, inputs = small(name), padded((19, 12))

    def last_chunk():
        cache = DynamicCache(config=model.config)
        for start, end in ((0, 9), (9, 14), (14, 19)):
            tokens, mask = inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end]
            logits = model(tokens, mask, past_key_values=cache).logits
        return logits

    got, expected, calls = both(model, last_chunk)
    assert_close(got, expected)
    assert calls[-1].align == "bottom_right" and is_structured(calls[-1])


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("output_attentions", [False, True])
def test_a_padding_free_collator(use_cache, output_attentions):
    model = small("gemma2")
    sequences = [torch.randint(2, 90, (n,)).tolist() for n in (9, 1, 12)]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": tokens} for tokens in sequences])
    got = model(**batch, use_cache=use_cache, output_attentions=output_attentions).logits
    with using(model, "eager"):
        alone = [model(torch.tensor([tokens])).logits for tokens in sequences]
    assert_close(got, torch.cat(alone, 1))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_prepared_by_the_caller(dtype):
    model, tokens = small("llama"), padded((9, 9))["input_ids"]
    seen = (torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    additive = torch.zeros(seen.shape).masked_fill(~seen, torch.finfo().min)
    got = model(tokens, seen if dtype == torch.bool else additive).logits
    with using(model, "eager"):
        assert_close(got, model(tokens, additive).logits)


def test_a_mask_of_integers_is_refused():
    with pytest.raises(TypeError, match=r"bool or float, got torch\.int64"):
        small("llama")(torch.ones(1, 3).long(), torch.ones(1, 1, 3, 3).long())


@pytest.mark.parametrize("name", ["bloom", "mpt", "doge"])
def test_models_that_use_their_mask_as_a_tensor(name):
    model, inputs = small(name), padded()
    eager = small(name, attn_implementation="eager")
    eager.load_state_dict(model.state_dict())
    real = inputs["attention_mask"].bool()
    assert_close(model(**inputs).logits[real], eager(**inputs).logits[real])


def test_an_encoder_with_a_two_sided_window():
    settings = {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}
    config = AutoConfig.for_model("modernbert", **SMALL | settings)
    model, inputs = AutoModel.from_config(config).eval(), padded(side="right")
    real = inputs["attention_mask"].bool()
    calls = assert_same_training(model, inputs, real, output="last_hidden_state")
    assert {call.window for call in calls} == {None, (3, 3)} and all(map(is_structured, calls))


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gpt_oss"])
def test_output_attentions(name):
    model, inputs = small(name), padded()
    real = inputs["attention_mask"].bool()

    def step():
        result = model(**inputs, output_attentions=True)
        weights = torch.stack(result.attentions).permute(1, 3, 0, 2, 4)[real]
        embeddings = model.get_input_embeddings().weight
        return (
            result.logits[real],
            weights,
            *torch.autograd.grad(weights.square().sum(), embeddings),
        )

    got, expected, _ = both(model, step)
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(ours, theirs)


def test_the_weights_that_are_returned_are_those_that_dropout_left():
    query, key, value = torch.randn(3, 1, 2, 30, 8)
    output, weights = integration.attend(
        torch.nn.Module(), query, key, value, None, 0.5, output_attentions=True
    )
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert_close(output, (weights @ value).transpose(1, 2))


def test_without_a_mask_the_keywords_decide():
    query, key = torch.zeros(1, 1, 2, 8), torch.zeros(1, 1, 5, 8)
    value = torch.eye(5)[None, None]
    module = torch.nn.Module()
    module.is_causal = True

    def seen(**keywords):
        output, _ = integration.attend(module, query, key, value, None, **keywords)
        return (output[0, :, 0] > 0).int().tolist()

    assert seen() == [[1, 1, 1, 1, 0], [1, 1, 1, 1, 1]]
    assert seen(is_causal=False) == [[1] * 5] * 2
    assert seen(sliding_window=2) == [[0, 0, 1, 1, 0], [0, 0, 0, 1, 1]]


def test_an_unknown_keyword_raises_until_it_is_declared_harmless(monkeypatch):
    monkeypatch.setattr(integration, "_harmless", set(integration._harmless))
    model, inputs = small("llama"), padded()
    expected = model(**inputs, temperature=None).logits
    with pytest.raises(TypeError, match=r"LlamaAttention .* 'temperature'"):
        model(**inputs, temperature=2.0)
    integration.register(ignore=["temperature"])
    assert torch.equal(model(**inputs, temperature=2.0).logits, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    model, inputs = small("gemma2", attention_dropout=0.3).train(), padded()

    def gradient():
        torch.manual_seed(1)
        model.zero_grad()
        model(**inputs, use_cache=False).logits.square().sum().backward()
        return model.get_input_embeddings().weight.grad

    expected = gradient()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradient(), expected)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_autocast(name):
    model, inputs = small(name, initializer_range=0.05), padded()
    with torch.autocast("cpu"):
        got, expected, calls = both(model, lambda: model(**inputs).logits[:, -3:].float())
    assert_close(got, expected, tolerance=0.03)
    assert {call.dtype for call in calls} == {torch.bfloat16}


@pytest.fixture
def compiler():
    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize(("name", "masked"), [("gemma2", True), ("llama", False)])
def test_a_compiled_model_has_no_graph_break_and_two_graphs_for_all_lengths(name, masked, compiler):
    model = small(name)
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    embeddings = model.get_input_embeddings().weight
    for length in range(3, 25):
        inputs = padded((length, length - 1))
        inputs["attention_mask"] = inputs["attention_mask"] if masked else None
        with ad.record() as decisions:
            got = compiled(**inputs, use_cache=False).logits[:, 1:]
        with using(model, "eager"):
            expected = model(**inputs, use_cache=False).logits[:, 1:]
        model.set_attn_implementation(OURS)
        assert_close(got, expected)
        gradients = (torch.autograd.grad(x.square().sum(), embeddings)[0] for x in (got, expected))
        assert_close(*gradients, tolerance=1e-3)
        assert decisions and all(is_structured(d.call) for d in decisions)
    assert compiler.frame_count == 2


def test_compiled_decoding_on_a_static_cache_is_one_graph(compiler):
    model, inputs = small("llama"), padded((9, 4))
    options = {"max_new_tokens": 22, "cache_implementation": "static", "disable_compile": True}
    with using(model, "eager"):
        expected = model.generate(**inputs, **options)
    with using(model, OURS) as decisions:
        model.forward = torch.compile(model.forward, backend=compiler, fullgraph=True)
        assert model.generate(**inputs, **options).tolist() == expected.tolist()
    assert decisions[-1].call.seqlens == "kv_lengths"
    assert compiler.frame_count == 2  # the prompt's, and every later step's


def test_the_step_that_generate_compiles_by_itself_is_one_graph(compiler):
    model, inputs = small("llama", num_hidden_layers=1), padded((9, 4))
    # `generate` copies its config, and would copy the counter.
    config = CompileConfig(fullgraph=True, backend=lambda *graph: compiler(*graph), mode=None)
    config._compile_all_devices = True
    options = {"max_new_tokens": 5, "cache_implementation": "static"}
    with using(model, "eager"):
        expected = model.generate(**inputs, **options)
    with using(model, OURS):
        got = model.generate(**inputs, **options, compile_config=config)
    assert got.tolist() == expected.tolist() and compiler.frame_count == 1
