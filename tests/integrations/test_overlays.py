"""Models whose masks reach us as functions, against eager attention."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import attn_dispatch as ad
from tests.integrations.models import (
    SMALL,
    assert_close,
    assert_same_generation,
    assert_same_training,
    batch_of,
    is_structured,
    padded,
    small,
    using,
    watching_stand_ins,
)

IMAGE = 95
VISION = {
    "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16,
    "image_size": 16, "patch_size": 8, "vision_use_head": False,
}  # fmt: skip
SETTINGS = {
    "gemma3": {
        "text_config": SMALL | {
            "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 16,
        },
        "mm_tokens_per_image": 4,
    },
    "paligemma": {"text_config": SMALL | {"model_type": "gemma"}, "projection_dim": 64},
}  # fmt: skip


def with_images(name):
    """Gemma 3's images see themselves both ways, and so does PaliGemma's prefix."""
    settings = SETTINGS[name] | {"text_config": dict(SETTINGS[name]["text_config"])}
    config = AutoConfig.for_model(
        name, **settings, vision_config=dict(VISION), image_token_index=IMAGE
    )
    model, inputs = AutoModelForImageTextToText.from_config(config).eval(), padded((13, 9))
    for weight in model.model.multi_modal_projector.parameters():  # it may start as zeros
        torch.nn.init.normal_(weight, std=0.3)
    tokens = inputs["input_ids"].clamp_max_(IMAGE - 1)
    tokens[0, 2:6] = tokens[1, 5:9] = IMAGE
    is_suffix = (torch.arange(13) >= 11).expand(2, -1)
    inputs["token_type_ids"] = (tokens == IMAGE if name == "gemma3" else is_suffix).long()
    return model, inputs | {"pixel_values": torch.randn(2, 3, 16, 16)}


def chunked():
    layers = {"no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 64}
    return small("llama4_text", attention_chunk_size=4, **layers), padded((13, 10))


@pytest.mark.parametrize("name", [*SETTINGS, "llama4"])
def test_no_dense_mask_is_built(name):
    model, inputs = chunked() if name == "llama4" else with_images(name)
    with watching_stand_ins() as made:
        trained = assert_same_training(model, inputs, inputs["attention_mask"].bool())
        generated = assert_same_generation(model, inputs, max_new_tokens=3)
    assert not made and all(map(is_structured, trained + generated))
    assert any(call.mask_mod for call in trained) and not generated[-1].mask_mod


def test_images_before_a_static_cache():
    options = {"cache_implementation": "static", "max_new_tokens": 2}
    calls = assert_same_generation(*with_images("gemma3"), **options)
    assert any(call.mask_mod for call in calls) and all(map(is_structured, calls))


def test_images_in_a_padding_free_batch():
    (model, inputs), rows = with_images("gemma3"), [(7, 6), (4, 9)]
    tokens, kinds = inputs["input_ids"].clamp_min(2), inputs["token_type_ids"]
    positions, images = batch_of(rows)["position_ids"], inputs["pixel_values"]
    with ad.record() as decisions, using(model, "attn_dispatch"):
        got = model(tokens, images, position_ids=positions, token_type_ids=kinds).logits
    assert all(is_structured(d.call) for d in decisions) and decisions[-1].call.seqlens == "packed"
    with using(model, "eager"):
        for row, part in enumerate((slice(7), slice(4, None))):
            own = tokens[row, None, part], images[row, None]
            expected = model(*own, token_type_ids=kinds[row, None, part]).logits
            assert_close(got[row, None, part], expected)
