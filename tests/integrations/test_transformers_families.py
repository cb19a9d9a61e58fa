"""Families whose own code acts on the name of the attention, and other oddities."""

import copy
import pickle
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCTC, AutoModelForImageTextToText

import attn_dispatch as ad
from attn_dispatch.integrations.transformers import attend, sources
from tests.integrations.models import (
    OURS,
    SMALL,
    assert_close,
    assert_same_training,
    both,
    padded,
    small,
)

VISION = {
    "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32,
    "image_size": 32, "patch_size": 8, "initializer_range": 0.2,
}  # fmt: skip
TOWER = {
    "depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64,
    "patch_size": 2, "temporal_patch_size": 1, "initializer_range": 0.2,
}  # fmt: skip
TOWERS = {
    "qwen3_vl": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    "qwen2_5_vl": {"window_size": 8, "fullatt_block_indexes": [1]},
}
GRIDS = torch.tensor([[1, 4, 4], [1, 4, 8]])
IMAGE = 95


def twins(name, **settings):
    """Such a model chooses its layers once, so it cannot be switched to eager attention."""
    configs = [AutoConfig.for_model(name, **copy.deepcopy(settings)) for _ in range(2)]
    ours = AutoModel.from_config(configs[0], attn_implementation=OURS).eval()
    eager = AutoModel.from_config(configs[1], attn_implementation="eager").eval()
    for name, weight in eager.named_parameters():
        if "rel_pos" in name or "relative_position" in name:  # they start as zeros
            torch.nn.init.normal_(weight)
    ours.load_state_dict(eager.state_dict())
    return ours, eager


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 4}),
        ("git", {"vision_config": VISION}),
        ("gptj", {"rotary_dim": 8}),
        ("falcon", {}),
    ],
)
def test_a_text_model_with_a_table_of_layers(name, settings):
    sizes = {k: x for k, x in SMALL.items() if k not in ("head_dim", "num_key_value_heads")}
    ours, eager = twins(name, **sizes, **settings)
    inputs = padded()
    real = inputs["attention_mask"].bool()
    assert_close(ours(**inputs)[0][real], eager(**inputs)[0][real])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sam_vision_model", {"window_size": 2, "mlp_dim": 32, "output_channels": 8}),
        ("data2vec-vision", {"use_relative_position_bias": True}),
    ],
)
def test_a_layer_that_calls_sdpa_itself_comes_to_us(name, settings):
    ours, eager = twins(name, **VISION, **settings)
    pixels = torch.randn(2, 3, 32, 32, requires_grad=True)
    with ad.record() as decisions:
        got, expected = pickle.loads(pickle.dumps(ours))(pixels)[0], eager(pixels)[0]
        AutoModel.from_config(copy.deepcopy(eager.config), attn_implementation="sdpa")(pixels)
    assert [x.call.bias_shape is not None for x in decisions] == [True]
    assert_close(got, expected)
    weights = torch.randn_like(got)
    assert_close(*(torch.autograd.grad(x, pixels, weights)[0] for x in (got, expected)), 1e-3)
    assert_close(*(x(pixels, output_attentions=True).attentions[0] for x in (ours, eager)))


def with_tower(name):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = AutoConfig.for_model(
        name, text_config=SMALL | {"rope_parameters": rope, "num_hidden_layers": 1},
        vision_config=TOWER | TOWERS[name], image_token_id=IMAGE,
    )  # fmt: skip
    tokens = torch.tensor([[5, *[IMAGE] * 4, 6, 7, *[IMAGE] * 8, 8]])
    inputs = {"input_ids": tokens, "mm_token_type_ids": (tokens == IMAGE).long()}
    inputs |= {"pixel_values": torch.randn(48, 12), "image_grid_thw": GRIDS}
    return AutoModelForImageTextToText.from_config(config).eval(), inputs


@pytest.mark.parametrize(("name", "longest"), [("qwen3_vl", [32, 32]), ("qwen2_5_vl", [16, 32])])
def test_a_tower_makes_one_packed_call_in_each_layer(name, longest, monkeypatch):
    packings = []

    def attention(*arguments, seqlens, **keywords):
        packings.append(seqlens)
        return ad.attention(*arguments, seqlens=seqlens, **keywords)

    monkeypatch.setattr("attn_dispatch.integrations.transformers.attending.attention", attention)
    assert_same_training(*with_tower(name))
    *tower, text = packings
    assert [x.max_q for x in tower] == longest and text is None


def test_a_tower_is_not_cut_at_the_documents_of_the_text():
    model, inputs = with_tower("qwen3_vl")
    offsets = torch.tensor([0, 6, 16], dtype=torch.int32)
    inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    got, expected, _ = both(model, lambda: model(**inputs, max_length_q=10, max_length_k=10).logits)
    assert_close(got[:, :6], expected[:, :6])  # eager attention lets the second see the first


def test_a_tower_gives_weights_in_the_form_that_eager_attention_does():
    model = AutoModel.from_config(AutoConfig.for_model("video_llama_3_vision", **VISION)).eval()
    inputs = torch.randn(48, 192), GRIDS, torch.tensor([2, 2])
    got, expected, _ = both(model, lambda: model(*inputs, output_attentions=True).attentions[0])
    assert len(got) == 2
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(ours, theirs)


def test_an_unpickled_model_is_adapted_too(monkeypatch):
    saved, adapted = pickle.dumps(small("llama")), []
    monkeypatch.setattr(sources, "_adapt", adapted.append)
    assert sys.modules[type(pickle.loads(saved)).__module__] in adapted
    adapted.clear()
    sources.watch_sources()
    assert any(source.__name__.endswith("modeling_llama") for source in adapted)


def test_picked_blocks_that_are_in_no_mask_are_refused():
    query, key, value = torch.randn(3, 1, 2, 4, 8)
    with pytest.raises(TypeError, match="block_indices"):
        attend(torch.nn.Module(), query, key, value, block_indices=torch.zeros(1, 2, 4, 1))


def test_an_encoder_that_builds_no_mask_has_no_window():
    query, key, value = torch.randn(3, 1, 2, 9, 8)
    output, _ = attend(torch.nn.Module(), query, key, value, sliding_window=(2, 0))
    expected = (query @ key.mT / 8**0.5).softmax(3) @ value
    assert_close(output, expected.transpose(1, 2))


def test_tokens_that_reach_the_attention_function_are_let_through():
    """GLM-5-Next hands them to every layer."""
    arguments = torch.nn.Module(), *torch.randn(3, 1, 2, 4, 8)
    output, _ = attend(*arguments, input_ids=torch.ones(1, 4, dtype=torch.long))
    assert torch.equal(output, attend(*arguments)[0])


def test_a_ctc_model_takes_the_options_of_generate():
    encoder = {"hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 32}
    config = AutoConfig.for_model("parakeet_ctc", encoder_config=encoder)
    model, sound = AutoModelForCTC.from_config(config).eval(), torch.randn(1, 32, 80)
    got, expected, _ = both(model, lambda: model.generate(sound, max_new_tokens=3, num_beams=1))
    assert got.tolist() == expected.tolist()
