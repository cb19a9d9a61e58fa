"""Latent and 8-bit caches, read as they lie, against eager attention."""

import pytest
import torch
from torch import nn
from transformers import QuantizedCache, cache_utils

from tests.integrations.models import (
    HYBRIDS,
    OURS,
    TOP_K,
    assert_close,
    assert_same_generation,
    both,
    each_of,
    gradients,
    padded,
    small,
    watching_stand_ins,
)

# No two sizes are alike, so that a mix-up shows.
MLA = TOP_K | {"kv_lora_rank": 32, "qk_nope_head_dim": 24, "v_head_dim": 8}
DENSE_MLP = {"first_k_dense_replace": 2}
LATENT = {
    "deepseek_v3": MLA | DENSE_MLP,
    "deepseek_v2": MLA | DENSE_MLP | {"q_lora_rank": None},
    "minicpm3": MLA,
    "kimi_linear": HYBRIDS["kimi_linear"] | MLA,
}
FP8 = {"cache_implementation": "quantized", "max_new_tokens": 4}
has_fp8 = pytest.mark.skipif(
    not hasattr(cache_utils, "Fp8QuantizedLayer"), reason="transformers has no float8 cache"
)


def latent(name="deepseek_v3", **settings):
    return small(name, **LATENT[name] | settings)


def step(model, inputs, cache=None, new=1, run=None):
    """The logits of the last `new` tokens, after the others have been cached."""
    tokens, mask = inputs.values()
    given = {} if cache is None else {"past_key_values": cache}
    cache = model(tokens[:, :-new], mask[:, :-new], **given).past_key_values
    return (model if run is None else run)(tokens[:, -new:], mask, past_key_values=cache).logits


@each_of(LATENT)
def test_a_decoding_step_expands_nothing(name):
    model, inputs = latent(name), padded((11, 7))
    last = assert_same_generation(model, inputs, max_new_tokens=3)[-1]
    assert (last.kv_heads, last.head_dim, last.value_dim) == (1, 48, 32)
    assert last.strides[1] == last.strides[2]  # the value is a view of the key
    cache = model(**inputs).past_key_values
    with watching_stand_ins() as made:
        model(torch.tensor([[5], [6]]), past_key_values=cache)
    assert not made


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}])
def test_other_ways_to_generate(options):
    calls = assert_same_generation(latent(), padded((11, 7)), max_new_tokens=3, **options)
    assert (calls[0].kv_heads, calls[-1].kv_heads) == (4, 1)  # a prompt is cheaper expanded


def test_gradients_reach_an_absorbed_projection():
    model, inputs = latent(), padded((19, 12))
    got, expected, calls = both(
        model, lambda: gradients(model, step(model, inputs, new=2).square().sum())
    )
    assert_close(got, expected)
    assert calls[-1].kv_heads == 1


def test_autocast_keeps_the_value_a_view():
    model, inputs = latent(initializer_range=0.05), padded((11, 7))
    with torch.autocast("cpu"):
        got, expected, calls = both(model, lambda: step(model, inputs).float())
    assert_close(got, expected, tolerance=0.03)
    assert calls[-1].dtype == torch.bfloat16 and calls[-1].strides[1] == calls[-1].strides[2]


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Packed(nn.Parameter):
    """As a quantised or sharded weight is."""


def bent(module, arguments, output):
    return output.tanh() if isinstance(module, nn.Linear) else None


CHANGES = {
    "subclass": lambda x: setattr(x, "__class__", Adapted),
    "forward": lambda x: setattr(x, "forward", lambda y: nn.Linear.forward(x, y).tanh()),
    "weight": lambda x: setattr(x, "weight", Packed(x.weight.data)),
    "bias": lambda x: setattr(x, "bias", nn.Parameter(torch.randn(x.out_features))),
    "parametrized": nn.utils.parametrizations.weight_norm,
    "hook": lambda x: x.register_forward_hook(bent),
    "pre-hook": lambda x: x.register_forward_pre_hook(lambda _, given: given[0].tanh()),
    "backward hook": lambda x: x.register_full_backward_hook(lambda *_: None),
    "global hook": lambda x: nn.modules.module.register_module_forward_hook(bent),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_projection_that_is_more_than_its_weight_is_called(change):
    model, inputs = latent(num_hidden_layers=1), padded((7, 7))
    handle = CHANGES[change](model.model.layers[0].self_attn.kv_b_proj)
    try:
        got, expected, calls = both(model, lambda: step(model, inputs))
    finally:
        getattr(handle, "remove", int)()
    assert_close(got, expected)
    assert calls[-1].kv_heads == 4


@pytest.mark.parametrize("offload", [False, True])
def test_a_device_map_absorbs_unless_it_offloads(offload):
    hooks = pytest.importorskip("accelerate.hooks")
    model, inputs = latent(num_hidden_layers=1), padded((7, 7))
    hook = hooks.AlignDevicesHook("cpu", offload=offload)
    hooks.add_hook_to_module(model.model.layers[0].self_attn.kv_b_proj, hook)
    got, expected, calls = both(model, lambda: step(model, inputs))
    assert_close(got, expected)
    assert calls[-1].kv_heads == (4 if offload else 1)


@torch.no_grad()
def test_a_compiled_step_absorbs():
    torch._dynamo.reset()
    model, inputs = latent(num_hidden_layers=1), padded((7, 5))
    compiled = torch.compile(model, backend="eager", fullgraph=True)

    def run():
        return step(
            model, inputs, run=compiled if model.config._attn_implementation == OURS else None
        )

    got, expected, calls = both(model, run)
    assert_close(got, expected)
    assert calls[-1].kv_heads == 1


def with_fp8(model):
    """The prompt sets the scales. Its first token is loud, so that later ones stay in range."""
    for name, layer in model.named_modules():
        if name.endswith(("k_proj", "v_proj", "kv_a_layernorm", "kv_a_proj_with_mqa")):
            layer.register_forward_hook(louder_first)
    return model


def louder_first(layer, arguments, output):
    return output if output.shape[1] < 3 else torch.cat((output[:, :1] * 4, output[:, 1:]), 1)


@has_fp8
@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_float8_cache_is_never_widened(name, beams):
    model, inputs = with_fp8(small(name, **LATENT.get(name, {}))), padded((11, 11))
    model.generation_config.cache_config = {"backend": "fp8"}
    with watching_stand_ins() as made:
        calls = assert_same_generation(model, inputs, **FP8, num_beams=beams)
    assert "Widened" not in made
    assert {(x.key_dtype, x.value_dtype) for x in calls[2:]} == {(torch.float8_e4m3fn,) * 2}


@has_fp8
@pytest.mark.parametrize("why", ["gradients", "weights", "hooked projection"])
def test_a_float8_cache_is_widened_for_what_needs_that(why):
    model, inputs = with_fp8(latent(num_hidden_layers=1)), padded((11, 7))
    if why == "hooked projection":
        CHANGES["hook"](model.model.layers[0].self_attn.kv_b_proj)

    def last(*arguments, **keywords):
        return model(*arguments, **keywords, output_attentions=why == "weights")

    with torch.set_grad_enabled(why == "gradients"):
        got, expected, calls = both(
            model, lambda: step(model, inputs, QuantizedCache("fp8", model.config), run=last)
        )
    assert_close(got, expected)
    assert calls[-1].key_dtype is None
