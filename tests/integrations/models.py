"""Small random models, and comparisons with transformers' eager attention."""

import contextlib
from types import MappingProxyType

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import attn_dispatch as ad
from attn_dispatch.integrations.transformers import register
from attn_dispatch.integrations.transformers.stand_in import StandIn

register()

OURS = "attn_dispatch"
CAPTURING = "attn_dispatch.integrations.transformers.documents.is_cuda_stream_capturing"
WINDOW = 6
# Read-only, because transformers writes into the dicts that it gets as sub-configs.
SMALL = MappingProxyType(
    {
        "vocab_size": 96,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.2,  # so that attention is far from uniform
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
)
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {},
    "gemma2": {
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 16,
    },
    "gpt_oss": {
        "sliding_window": WINDOW,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
}
TOP_K = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "index_topk": 5,
}
_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _LAYERS | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "experts_implementation": "eager",
}
_MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 8}
HYBRIDS = {
    "qwen3_next": _DELTA | _EXPERTS,
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS,
    "olmo_hybrid": _DELTA,
    "kimi_linear": _LAYERS | {
        "linear_num_heads": 2, "linear_head_dim": 16, "mlp_layer_types": ["dense"] * 2,
        "num_key_value_heads": 4, "kv_lora_rank": 16, "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16, "v_head_dim": 16,
    },
    "mamba2": {"num_heads": 4, "head_dim": 32, "n_groups": 2, "state_size": 16, "chunk_size": 8},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128, "num_hidden_layers": 1},
    "granitemoehybrid": _MAMBA | _LAYERS | {"num_local_experts": 0, "shared_intermediate_size": 16},
    "nemotron_h": {
        "layers_block_type": _LAYERS["layer_types"], "mamba_num_heads": 4, "mamba_head_dim": 32,
        "n_groups": 2, "ssm_state_size": 16, "chunk_size": 8,
    },
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"], "n_mamba_heads": 4,
        "mamba_d_state": 16, "chunk_size": 8, "num_key_value_heads": 4, "head_dim": 32,
    },
}  # fmt: skip


def small(name, device="cpu", attn_implementation=OURS, **settings):
    config = AutoConfig.for_model(name, **SMALL | (DECODERS | HYBRIDS).get(name, {}) | settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation)
    return model.to(device).eval()


def needs(model_type):
    return pytest.mark.skipif(model_type not in CONFIG_MAPPING, reason=f"needs {model_type}")


def each_of(model_types):
    return pytest.mark.parametrize("name", [pytest.param(x, marks=needs(x)) for x in model_types])


@contextlib.contextmanager
def watching_stand_ins():
    """Lists the class of each mask, key or value that has to be made after all."""
    made, own = [], StandIn.tensor
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StandIn, "tensor", lambda x: made.append(type(x).__name__) or own(x))
        yield made


def padded(lengths=(19, 12, 3), side="left", device="cpu"):
    """Random tokens and their attention mask."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    tokens = torch.randint(2, SMALL["vocab_size"], mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


@contextlib.contextmanager
def using(model, implementation):
    # An encoder and a decoder may each hold a copy of the config.
    parts = [part for part in model.modules() if hasattr(part, "set_attn_implementation")]
    for part in parts:
        part.set_attn_implementation(implementation)
    with ad.record() as decisions:
        yield decisions
    assert bool(decisions) == (implementation == OURS)


def both(model, function):
    """`function()` with our attention and with eager attention, and the calls that we saw."""
    with using(model, "eager"):
        expected = function()
    with using(model, OURS) as decisions:
        return function(), expected, [decision.call for decision in decisions]


def assert_close(got, expected, tolerance=1e-4, floor=0.0):
    assert got.shape == expected.shape
    error, size = (got - expected).abs().max().item(), expected.abs().max().item()
    assert error <= tolerance * size + floor


def assert_same_training(model, inputs, real=..., tolerance=1e-4, output="logits"):
    """Outputs at the `real` positions, and every parameter's gradient. Returns our calls."""

    def step():
        result = model(**inputs)[output][real]
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
        loss = (result * weights.to(result)).sum()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return result.detach(), torch.autograd.grad(loss, trained, materialize_grads=True)

    (got, gradients), (expected, expected_gradients), calls = both(model, step)
    assert_close(got, expected, tolerance)
    # A key's bias has no gradient but rounding error.
    floor = 1e-6 * max(gradient.abs().max().item() for gradient in expected_gradients)
    for ours, theirs in zip(gradients, expected_gradients, strict=True):
        assert_close(ours, theirs, 10 * tolerance, floor)
    return calls


def assert_same_generation(model, inputs, tolerance=1e-4, **options):
    """The tokens, and each step's logits. Returns our calls."""
    options = {"max_new_tokens": 8, "do_sample": False, "disable_compile": True} | options
    got, expected, calls = both(
        model,
        lambda: model.generate(
            **inputs, return_dict_in_generate=True, output_logits=True, **options
        ),
    )
    assert got.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(got.logits), torch.stack(expected.logits), tolerance)
    return calls


def batch_of(rows):
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    return {"input_ids": torch.randint(2, 90, positions.shape), "position_ids": positions}


def alone(model, tokens, rows, output="logits"):
    documents = tokens.flatten().split([n for row in rows for n in row])
    with using(model, "eager"):
        outputs = [model(document[None])[output][0] for document in documents]
    model.set_attn_implementation(OURS)
    return torch.cat(outputs).unflatten(0, tokens.shape)


def gradients(model, loss):
    found = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


def is_structured(call):
    """Whether no tensor of queries by keys came with the call."""
    return call.bias_shape is None and (call.mask_shape is None or call.mask_shape[2] == 1)
