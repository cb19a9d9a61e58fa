"""Settings, by `model_type`, that no rule on their names can guess. They suit the first recipe."""

from typing import Any

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_THREE_AXES = {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_VOCABULARY_MAP = {"<image>": 30, "<|extra_200|>": 31, "IMGIMGAZ": 32}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_CODEC = {"upsample_groups": 64, "codebook_dim": 64, "vector_quantization_hidden_dimension": 64}
_INDEXER = {
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}  # fmt: skip

SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": _VOCABULARY_MAP},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES["rope_parameters"]}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 2},
    },
    "deepseek_ocr2_text": {"num_hidden_layers": 2, "mlp_layer_types": ["dense"] * 2},
    "diffusion_gemma_text": _EXPERTS,
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_output_size": 64},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "emu3": {"vocabulary_map": _VOCABULARY_MAP},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "hidden_size": 32},
    "falcon_h1": {"mamba_d_ssm": 128},
    "glm4v_text": _THREE_AXES,
    "glm_image_text": _THREE_AXES,
    "glm_ocr_text": _THREE_AXES,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 6},
    "granitemoehybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "hunyuan_vl_text": _THREE_AXES,
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "index_num_heads": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 256, "projector_input_dim": 64},
    "mamba2": {"head_dim": 32},
    "mimi": _CODEC,
    "mimi_decoder": _CODEC,
    "minimax_m3_vl_text": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "minimax_m3_sparse"],
        "mlp_layer_types": ["dense"] * 2,
        "index_n_heads": 2,
    },
    "moonshine_streaming": {"num_key_value_heads": 4},
    "perceiver": {"d_latents": 64, "num_self_attends_per_block": 2},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 64},
    "qwen4_exp_text": _INDEXER,
    "step3p5": {"sliding_window": 6},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 2, "layers_block_type": ["hybrid"] * 2},
}
