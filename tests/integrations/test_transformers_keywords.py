"""The keywords and flags that particular architectures hand to their attention function."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

from attn_dispatch.integrations.transformers import attend
from tests.integrations.models import (
    SMALL,
    assert_close,
    assert_same_generation,
    assert_same_training,
    needs,
    padded,
    small,
)

SINKS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "unpadded_vocab_size": SMALL["vocab_size"],
}
VISION = {"hidden_size": 64, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}


def formula(query, key, value, seen, sinks=None):
    scores = (query.double() @ key.double().mT / query.shape[3] ** 0.5).exp() * seen
    total = scores.sum(3, keepdim=True) + (0 if sinks is None else sinks.double().exp())
    return (scores / total @ value.double()).transpose(1, 2), scores / total


@pytest.mark.parametrize("heads", [(), (3,)], ids=["shared", "by-head"])
def test_indices_restrict_a_mask_that_does_not_hold_them(heads):
    query, key, value = torch.randn(3, 2, 3, 9, 8)
    causal = torch.ones(1, 1, 9, 9, dtype=torch.bool).tril()
    indices = torch.randint(-1, 11, (2, *heads, 9, 4), dtype=torch.int32)  # -1, 9 and 10 are no key
    indices[..., 0] = 0
    chosen = (indices[..., None] == torch.arange(9)).any(-2).view(2, -1, 9, 9)
    output, _ = attend(torch.nn.Module(), query, key, value, causal, indices=indices)
    assert_close(output, formula(query, key, value, causal & chosen)[0])


@pytest.mark.parametrize("output_attentions", [False, True])
def test_a_sink_for_each_query_of_a_padding_free_batch(output_attentions):
    query, key, value = torch.randn(3, 2, 3, 9, 8)
    sinks = torch.randn(2, 3, 9, 1, requires_grad=True)
    sequence = torch.tensor([[0] * 4 + [1] * 5, [2] * 9])
    output, weights = attend(
        torch.nn.Module(), query, key, value, None, sinks=sinks,
        cu_seq_lens_q=torch.tensor([0, 4, 9, 18]), output_attentions=output_attentions,
    )  # fmt: skip
    together = sequence[:, None, :, None] == sequence[:, None, None]
    expected, expected_weights = formula(query, key, value, together, sinks)
    assert_close(output, expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), sinks)[0] for x in (output, expected)))
    if output_attentions:
        assert_close(weights, expected_weights)


@needs("inkling2_text")
def test_a_model_that_passes_sinks():
    model, inputs = small("inkling2_text", **SINKS), padded(side="right")
    assert_same_training(model, inputs, inputs["attention_mask"].bool())
    assert_same_generation(model, padded((11, 11)))


def test_a_wrong_causal_flag_in_a_model_that_has_only_eager_attention():
    parts = {"text_config": dict(SMALL), "vision_config": dict(VISION)}
    config = AutoConfig.for_model("bridgetower", **SMALL | {"num_hidden_layers": 1}, **parts)
    inputs = padded((7, 7)) | {"pixel_values": torch.randn(2, 3, 32, 32)}
    model = AutoModel.from_config(config).eval()
    calls = assert_same_training(model, inputs, output="pooler_output")
    assert not any(call.is_causal for call in calls)


def test_a_model_that_has_sdpa_is_causal_by_its_flag():
    layer = small("llama").model.layers[0].self_attn
    query, key, value = torch.randn(3, 1, 2, 5, 8)
    compiled = torch.compile(attend, backend="eager", fullgraph=True)
    for function in (attend, compiled):
        output, _ = function(layer, query, key, value, None)
        assert_close(output, formula(query, key, value, torch.ones(5, 5).tril())[0])


def test_image_sizes_that_reach_the_attention_function_are_let_through():
    vision = VISION | {"num_attention_heads": 4, "intermediate_size": 64}
    config = AutoConfig.for_model(
        "aya_vision", text_config=dict(SMALL), vision_config=vision, image_token_index=95,
        alignment_intermediate_size=64,
    )  # fmt: skip
    inputs = {
        "input_ids": torch.tensor([[5, 95, 95, 95, 95, 6]]),
        "pixel_values": torch.randn(1, 3, 32, 32),
        "image_sizes": torch.tensor([[32, 32]]),
    }
    assert_same_training(AutoModelForImageTextToText.from_config(config).eval(), inputs)
