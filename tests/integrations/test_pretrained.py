"""Pretrained models against eager attention, on the CPU."""

import pytest
import torch
import transformers as hf

from tests.integrations.models import (
    assert_same_generation,
    assert_same_training,
    is_structured,
)

pytestmark = pytest.mark.pretrained

SENTENCES = ["The capital of France is", "Water boils at a temperature of one hundred", "Hello"]
DECODING = {
    "greedy": {},
    "beams": {"num_beams": 2},
    "static": {"cache_implementation": "static"},
}


def load(kind, name):
    return kind.from_pretrained(name, attn_implementation="attn_dispatch")


def tokenized(name, sentences=SENTENCES, **settings):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, **settings)
    return tokenizer, tokenizer(sentences, padding=True, return_tensors="pt")


def test_gpt2():
    name = "openai-community/gpt2"
    model = load(hf.AutoModelForCausalLM, name)
    tokenizer, inputs = tokenized(name, padding_side="left", pad_token="<|endoftext|>")
    calls = assert_same_training(model, inputs, inputs.attention_mask.bool())
    for options in DECODING.values():
        calls += assert_same_generation(model, inputs, max_new_tokens=5, **options)
    assert all(map(is_structured, calls))
    text = tokenizer.decode(model.generate(**inputs, max_new_tokens=2)[1], skip_special_tokens=True)
    assert text.startswith(SENTENCES[1] + " ")


@pytest.mark.any_torch
def test_bert():
    name = "google-bert/bert-base-uncased"
    model = load(hf.AutoModelForMaskedLM, name)
    calls = assert_same_training(model, tokenized(name)[1])
    assert {call.mask_shape[1:3] for call in calls} == {(1, 1)}


@pytest.mark.any_torch
def test_t5():
    name = "google-t5/t5-small"
    model = load(hf.AutoModelForSeq2SeqLM, name)
    sentences = [f"translate English to German: {sentence}" for sentence in SENTENCES]
    inputs = tokenized(name, sentences, padding_side="left")[1]
    calls = assert_same_training(model, {**inputs, "decoder_input_ids": inputs.input_ids[:, -5:]})
    assert any(call.bias_grad and call.is_causal for call in calls)
    for options in DECODING.values():
        assert_same_generation(model, inputs, max_new_tokens=5, **options)


@pytest.mark.any_torch
def test_vit():
    model = load(hf.AutoModelForImageClassification, "google/vit-base-patch16-224")
    calls = assert_same_training(model, {"pixel_values": torch.randn(1, 3, 224, 224)})
    assert {(call.is_causal, call.mask_shape) for call in calls} == {(False, None)}


@pytest.mark.any_torch
def test_whisper():
    model = load(hf.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    features = torch.randn(1, 80, 3000) / 2
    prompt = torch.tensor([[50258, 50259, 50359, 50363]])  # English, transcribe, no timestamps
    assert_same_training(model, {"input_features": features, "decoder_input_ids": prompt})
    for options in DECODING.values():
        inputs = {"input_features": features}
        assert_same_generation(model, inputs, max_new_tokens=4, language="en", **options)
