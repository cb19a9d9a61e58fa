"""Models that pick their keys, against eager attention."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModel, DynamicCache, masking_utils

import attn_dispatch as ad
from attn_dispatch.integrations.transformers import attend
from tests.integrations.models import (
    HYBRIDS,
    SMALL,
    TOP_K,
    alone,
    assert_close,
    assert_same_generation,
    assert_same_training,
    batch_of,
    both,
    each_of,
    gradients,
    is_structured,
    padded,
    small,
    watching_stand_ins,
)

IS_5_17 = not hasattr(masking_utils, "create_compression_mask")
DENSE_MLP = {"mlp_layer_types": ["dense"] * 2}
# With few heads an indexer's scores tie at zero, and then the picks depend on the batch.
DSA = TOP_K | DENSE_MLP | {"index_n_heads": 32, "index_head_dim": 16}
QSA = HYBRIDS["qwen3_next"] | {
    "indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4,
    "indexer_compress_ratio": 2, "ngram_vocab_size_base": 64,
}  # fmt: skip
V4 = {
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    "mlp_layer_types": ["moe"] * 2, "n_routed_experts": 2, "num_experts_per_tok": 2,
    "moe_intermediate_size": 16, "experts_implementation": "eager", "num_key_value_heads": 1,
    "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "sliding_window": 4, "hc_mult": 2,
    "hc_sinkhorn_iters": 2, "index_n_heads": 32, "index_head_dim": 16, "index_topk": 3,
}  # fmt: skip
FAMILIES = {
    "deepseek_v32": DSA,
    "glm_moe_dsa": DSA | {"indexer_types": ["full", "shared"]},
    "hy_v4": DSA,
    "qwen4_text": QSA,
    "deepseek_v4": V4,
    "minimax_m3_vl_text": DENSE_MLP | {
        "layer_types": ["full_attention", "minimax_m3_sparse"], "rotary_dim": 8,
        "dense_intermediate_size": 32, "index_n_heads": 2, "index_head_dim": 16,
        "index_block_size": 2, "index_topk_blocks": 3,
    },
    "kolibri1_1": {
        "layer_types": ["indexed_attention", "sliding_attention"], "sliding_window": 4,
        "num_attention_heads": 32, "num_key_value_heads": 1, "index_num_heads": 32, "index_topk": 6,
        "index_num_local_tokens": 2, "index_num_sink_tokens": 1, "mlp_only_intermediate_size": 16,
    },
}  # fmt: skip
ROWS = [(9, 1, 10), (3, 17)]


def picking(name, **settings):
    model = small(name, **FAMILIES[name] | settings)
    for word, weight in model.named_parameters():
        if word.endswith("sinks"):  # they start as zeros
            torch.nn.init.normal_(weight)
    return model


def assert_picked(calls):
    assert any(call.picks for call in calls) and all(map(is_structured, calls))


@each_of(FAMILIES)
def test_logits_gradients_and_tokens(name):
    model, inputs = picking(name), padded((19, 12))
    real = inputs["attention_mask"].bool()
    assert_picked(assert_same_training(model, inputs | {"use_cache": False}, real))
    assert_picked(assert_same_generation(model, inputs, max_new_tokens=3))


@each_of(FAMILIES)
def test_no_mask_is_built_and_no_latent_expanded(name, monkeypatch):
    model = picking(name)
    for source in (masking_utils, sys.modules[type(model).__module__]):
        monkeypatch.delattr(source, "build_selection_mask", raising=False)
    with watching_stand_ins() as made:
        model.generate(**padded((9, 5)), max_new_tokens=2)
    # There the indexer itself reads the mask, and the cache holds expanded keys.
    assert not made or (IS_5_17 and "kv_lora_rank" in FAMILIES[name])


@each_of(FAMILIES)
def test_each_document_is_as_if_alone(name):
    model, batch = picking(name), batch_of(ROWS)
    expected = alone(model, batch["input_ids"], ROWS)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    with ad.record() as decisions:
        got = model(**batch).logits
    assert_close(got, expected)
    assert_close(*(gradients(model, x.square().sum()) for x in (got, expected)))
    assert_picked([decision.call for decision in decisions])


def test_a_flop_counter_may_see_one_pass_of_a_checkpoint():
    model, inputs = picking("deepseek_v32"), padded((9, 9))
    model.train().gradient_checkpointing_enable({"use_reentrant": False})

    def step():
        with FlopCounterMode(display=False):
            loss = model(**inputs, use_cache=False).logits.square().sum()
        return gradients(model, loss)

    got, expected, calls = both(model, step)
    assert_close(got, expected)
    assert {call.kv_heads for call in calls} == {1}


def test_picks_that_a_layer_turns_into_a_mask_by_a_method():
    settings = DSA | HYBRIDS["kimi_linear"] | {"qk_rope_head_dim": 0, "index_kpool": 2}
    settings |= {"layer_types": ["linear_attention", "deepseek_sparse_attention"], "index_topk": 4}
    config = AutoConfig.for_model("glm5_next_text", **SMALL | settings | {"hc_sinkhorn_iters": 2})
    model, batch = AutoModel.from_config(config).eval(), batch_of(ROWS[:1])
    expected = alone(model, batch["input_ids"], ROWS[:1], "last_hidden_state")
    with ad.record() as decisions:
        assert_close(model(**batch)[0], expected)
    assert_picked([decision.call for decision in decisions])


@each_of(["deepseek_v32", "minimax_m3_vl_text", *["deepseek_v4"] * (not IS_5_17)])
def test_a_static_cache(name):
    options = {"cache_implementation": "static", "max_new_tokens": 3}
    assert_picked(assert_same_generation(picking(name), padded((11, 4)), **options))


@each_of(["deepseek_v4", "minimax_m3_vl_text"])
def test_weights(name):
    model, inputs = picking(name), padded((11, 11))
    got, expected, _ = both(model, lambda: model(**inputs, output_attentions=True).attentions)
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(ours, theirs)


def test_documents_that_are_given_rows_keep_padding_and_nan_out():
    model, rows = picking("deepseek_v4"), [(3, 7, 10), (9, 6, 5)]
    (tokens, positions), real = batch_of(rows).values(), torch.ones(2, 20, dtype=torch.bool)
    real[0, :3] = real[1, 15:] = False
    clean = real.clone()
    clean[0, 3:10] = False
    embeddings = model.get_input_embeddings()(tokens).where(clean[..., None], torch.nan)
    got = model(
        inputs_embeds=embeddings, attention_mask=real.long(), position_ids=positions.where(real, 1),
        output_hidden_states=True, output_router_logits=True,
    )  # fmt: skip
    assert_close(got.logits[clean], alone(model, tokens, rows)[clean])
    assert {x.shape[:2] for x in got.hidden_states} == {(2, 20)}
    assert {len(x) for x in got.router_logits} == {40}


def test_documents_that_need_rows_take_offsets_but_no_cache():
    model, (tokens, _) = picking("minimax_m3_vl_text"), batch_of(ROWS[:1]).values()
    batch = batch_of(ROWS[:1]) | {
        "input_ids": tokens,
        "cu_seq_lens_q": torch.tensor([0, 9, 10, 20]),
    }
    assert_close(model(**batch).logits, alone(model, tokens, ROWS[:1]))
    with pytest.raises(ValueError, match="packed documents only without a cache"):
        model(**batch, past_key_values=DynamicCache(config=model.config))


def test_a_compiled_model_that_needs_rows_says_so():
    torch._dynamo.reset()
    settings = {"layer_types": ["minimax_m3_sparse"], "mlp_layer_types": ["dense"]}
    model = picking("minimax_m3_vl_text", num_hidden_layers=1, **settings)
    compiled, batch = torch.compile(model, backend="eager", fullgraph=True), batch_of([(20,)])
    expected = alone(model, batch["input_ids"], [(20,)])
    assert_close(compiled(**batch, use_cache=False).logits, expected)
    with pytest.raises(RuntimeError, match="needs a row for each packed document"):
        compiled(**batch_of(ROWS[:1]), use_cache=False)


@pytest.mark.parametrize("pick_heads", [1, 2, 4, 8])
@pytest.mark.parametrize("is_packed", [False, True])
def test_blocks_for_any_number_of_heads(pick_heads, is_packed):
    layer = torch.nn.Module()
    layer.indexer = SimpleNamespace(block_size=2)
    query, (key, value) = torch.randn(2, 8, 9, 8), torch.randn(2, 2, 4, 9, 8)
    blocks = torch.randint(-1, 5, (2, pick_heads, 9, 2))
    seen = (blocks[..., None] == torch.arange(9) // 2).any(3).repeat_interleave(8 // pick_heads, 1)
    offsets = torch.tensor([0, 3, 9, 18]) if is_packed else None
    everything = torch.ones(1, 1, 1, 9, dtype=torch.bool)
    got, _ = attend(
        layer, query, key, value, everything, block_indices=blocks, cu_seq_lens_q=offsets
    )
    if is_packed:
        seen[0] &= (torch.arange(9) < 3) == (torch.arange(9) < 3)[:, None]
    scores = query.double() @ key.double().repeat_interleave(2, 1).mT / 8**0.5
    value = value.double().repeat_interleave(2, 1)
    weights = scores.where(seen, -torch.inf).softmax(3)
    assert_close(got, (weights.nan_to_num(1 / 9) @ value).transpose(1, 2))


def test_a_short_text_does_not_pay_for_the_whole_budget():
    model, inputs = picking("deepseek_v32", index_topk=2048), padded((19, 19))
    got, expected, calls = both(model, lambda: model(**inputs).logits)
    assert_close(got, expected)
    assert {0 < call.picks <= 32 for call in calls} == {True}
