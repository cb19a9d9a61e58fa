"""A tiny random model of any transformers family, shrunk by what its settings are called."""

import copy
import importlib.util
import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel, ResNetConfig
from transformers.models.auto import modeling_auto

from tools.tiny_settings import SETTINGS

VOCABULARY = 512
FIRST_SPECIAL_TOKEN = 400
MOST_ELEMENTS = 80_000_000

_WIDTH = re.compile(
    r"(hidden|intermediate|embed|embedding|embeddings|ffn|mlp|projection|proj|model|output)"
    r"_(size|dim|dims)|^(d_model|d_ff|d_inner|d_embed|n_embd|n_inner|emb_dim|dim|width)$"
    r"|dim_feedforward|feedforward_dim|d_ssm$"
)
_HEADS = re.compile(r"(attention_heads|(^|_)num_heads|(^|_)n_heads?|^heads)$")
_KEY_HEADS = re.compile(r"(key_value|kv)_heads$")
_DEPTH = re.compile(r"(^|_)(layers|n_layer|depth)$")
_EXPERTS = re.compile(r"(num|n)_(local_|routed_|moe_)?experts$")
_SMALL = {
    "num_experts_per_tok": 2, "moe_topk": 2, "moe_k": 2, "top_k_experts": 2, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1, "num_kv_shared_layers": 0,
    "sliding_window": 6, "sliding_window_size": 6, "attention_chunk_size": 6,
    "index_topk": 8, "index_kpool": 2, "index_block_size": 2, "index_topk_blocks": 3,
    "q_lora_rank": 32, "kv_lora_rank": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "n_groups": 1, "mamba_n_groups": 1, "mamba_chunk_size": 8, "mamba_d_state": 16,
    "ssm_state_size": 16, "state_size": 16, "ngram_vocab_size_base": 512, "num_frames": 2,
    "num_queries": 10,
}  # fmt: skip
# Some configs leave these to each checkpoint.
_UNSET = {
    "pad_token_id": 0, "vocab_size": VOCABULARY, "num_experts_per_tok": 2, "n_routed_experts": 4,
    "n_shared_experts": 1, "prediction_length": 4,
}  # fmt: skip
_GENERATING = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")


class Recipe(NamedTuple):
    width: int | None  # None keeps the widths
    heads: int | None
    head_dim: int | None  # None keeps it, for settings that must add up to it
    is_shallow: bool
    shares_keys: bool = True


RECIPES = (
    Recipe(64, 4, 16, True),
    Recipe(256, 2, None, True),
    Recipe(64, 4, 16, False),
    Recipe(128, 2, None, True, shares_keys=False),
    Recipe(256, 2, None, False),
    Recipe(None, None, None, True),
    Recipe(None, None, None, False),
)


def model_class(family: str) -> type[PreTrainedModel] | None:
    """One that generates, if there is any. None for a config that has no model of its own."""
    is_encoder = family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    tasks = [f"MODEL_FOR_{x}" for x in _GENERATING if not (is_encoder and x == "CAUSAL_LM")]
    usual = [getattr(modeling_auto, f"{x}_MAPPING_NAMES").get(family) for x in (*tasks, "MODEL")]
    kind = CONFIG_MAPPING[family]
    source = kind.__module__.replace(".configuration_", ".modeling_")
    if importlib.util.find_spec(source) is None:  # it borrows another family's code
        return next((getattr(transformers, x) for x in usual if isinstance(x, str)), None)
    models = {
        name: x
        for name, x in vars(importlib.import_module(source)).items()
        if isinstance(x, type) and issubclass(x, PreTrainedModel) and x.config_class is kind
        if name in usual or ("PreTrained" not in name and x.forward is not torch.nn.Module.forward)
    }
    return next((models[x] for x in (*usual, *sorted(models, key=len)) if x in models), None)


def tiny_configs(family: str) -> Iterator[PreTrainedConfig | Exception]:
    """One for each recipe, or why the family refuses that recipe."""
    for recipe in RECIPES:
        try:
            yield _shrunk(CONFIG_MAPPING[family](), recipe, {})
        except Exception as error:
            yield error


def build(
    kind: type[PreTrainedModel], config: PreTrainedConfig, attention: str | None
) -> PreTrainedModel:
    model: PreTrainedModel = kind._from_config(
        copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32
    )
    model.eval()
    return model


def check_size(model: torch.nn.Module) -> None:
    count = sum(x.numel() for x in (*model.parameters(), *model.buffers()))
    if count > MOST_ELEMENTS:
        raise MemoryError(f"still has {count:,} weights")


def sharpen(model: torch.nn.Module) -> None:
    """As initialised, attention is almost uniform or gated off, and a fault would not show."""
    with torch.no_grad():
        for layer in model.modules():
            for weight in layer.parameters(recurse=False):
                if isinstance(layer, torch.nn.Linear) and weight.ndim == 2:
                    weight.normal_(std=0.7 * weight.shape[1] ** -0.5)
                elif weight.is_floating_point() and weight.numel() and weight.abs().max() < 1e-3:
                    weight.normal_(std=0.1)


def _shrunk(config: PreTrainedConfig, recipe: Recipe, tokens: dict[int, int]) -> PreTrainedConfig:
    """`tokens` renumbers special tokens alike in all the parts of a model."""
    known = inspect.signature(type(config)).parameters.keys() | config.__dataclass_fields__.keys()
    old = {name: x for name, x in vars(config).items() if name in known}
    # Only changes are passed, so that what the config derives is derived again.
    new = _set_by_parent(config, old)
    for name, x in old.items():
        if isinstance(x, PreTrainedConfig):
            new[name] = _shrunk_part(x, recipe, tokens).to_dict()
        elif re.search(r"(token|_id|token_index)(_ids?)?$", name) and type(x) in (int, list):
            new[name] = _renumbered(x, tokens)
        elif type(x) is int and (smaller := _smaller(name, x, old, recipe)) != x:
            new[name] = smaller
        elif x is None and name in _UNSET:
            new[name] = _UNSET[name]
        elif x is None and recipe.width and recipe.heads:
            derived = {
                "head_dim": recipe.width // recipe.heads,
                "num_key_value_heads": recipe.heads,
            }
            new |= {name: derived[name]} if name in derived else {}
    new |= _fewer_layers(old) if recipe.is_shallow else {}
    return type(config)(**copy.deepcopy(new | SETTINGS.get(config.model_type, {})))


def _shrunk_part(
    config: PreTrainedConfig, recipe: Recipe, tokens: dict[int, int]
) -> PreTrainedConfig:
    if config.model_type == "timm_backbone":  # so that timm is not needed
        stages: dict[str, Any] = {"depths": [1] * 4, "out_indices": [2, 3, 4]}
        return ResNetConfig(hidden_sizes=[32] * 4, **stages)
    # A backbone's widths are listed by stage, and its users have them built in.
    is_staged = hasattr(config, "depths") or hasattr(config, "hidden_sizes")
    return _shrunk(config, RECIPES[-2] if is_staged else recipe, tokens)


def _set_by_parent(config: PreTrainedConfig, settings: dict[str, Any]) -> dict[str, Any]:
    usual = vars(type(config)())
    plain = {name: x for name, x in settings.items() if not isinstance(x, PreTrainedConfig)}
    changed = {name: x for name, x in plain.items() if x != usual.get(name)}
    if (stages := getattr(config, "_out_indices", None)) != usual.get("_out_indices"):
        changed["out_indices"] = stages
    return changed


def _renumbered(x: Any, tokens: dict[int, int]) -> Any:
    if isinstance(x, list):
        return [_renumbered(item, tokens) for item in x]
    if type(x) is not int or x < FIRST_SPECIAL_TOKEN:
        return x
    return tokens.setdefault(x, FIRST_SPECIAL_TOKEN + len(tokens))


def _smaller(name: str, x: int, settings: dict[str, Any], recipe: Recipe) -> int:
    if "vocab_size" in name:
        return min(x, VOCABULARY)
    if name in _SMALL:
        return min(x, _SMALL[name])
    if _EXPERTS.search(name):
        return min(x, 4)
    if name == "image_size" and type(patch := settings.get("patch_size")) is int and patch >= 8:
        return min(x, 4 * patch) if recipe.is_shallow else min(x, 24 * patch)
    if recipe.width is None or recipe.heads is None:
        return x
    if name in ("mamba_d_head", "mamba_head_dim"):
        return 2 * recipe.width // recipe.heads
    if _KEY_HEADS.search(name):
        is_grouped = recipe.shares_keys and x != settings.get("num_attention_heads")
        return min(x, recipe.heads // 2 if is_grouped else recipe.heads)
    if _HEADS.search(name):
        return recipe.heads if x > 1 else x
    if recipe.head_dim and re.search(r"(head_dim|d_kv|d_head|rotary_dim|kv_channels)$", name):
        return min(x, recipe.head_dim)
    return recipe.width if _WIDTH.search(name) and x > 64 else x


def _fewer_layers(settings: dict[str, Any]) -> dict[str, Any]:
    """Keeps a layer of each kind that the lists name."""
    new: dict[str, Any] = {}
    for name, depth in settings.items():
        if name == "depths" and isinstance(depth, list | tuple):
            new[name] = [min(x, 2) if type(x) is int else x for x in depth]
        if type(depth) is not int or depth <= 2 or not _DEPTH.search(name) or name in _SMALL:
            continue
        lists = {k: x for k, x in settings.items() if type(x) in (list, tuple) and len(x) == depth}
        lists = {k: x for k, x in lists.items() if re.search("layer|type|pattern|windows", k)}
        kinds = [repr([x[layer] for x in lists.values()]) for layer in range(depth)]
        kept = sorted({0, depth - 1, *map(kinds.index, kinds)})
        new |= {name: len(kept)} | {k: [x[layer] for layer in kept] for k, x in lists.items()}
        for k, x in settings.items():
            if re.search("_indexes$", k) and isinstance(x, list | tuple) and k not in lists:
                new[k] = [0]
    return new
