"""Padding-free batches, against eager attention on each document alone."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoConfig,
    AutoModel,
    DataCollatorWithFlattening,
    DynamicCache,
    StaticCache,
    Trainer,
    TrainingArguments,
)

import attn_dispatch as ad
from attn_dispatch.integrations.transformers import attending
from tests.integrations.models import (
    CAPTURING,
    SMALL,
    TOP_K,
    alone,
    assert_close,
    assert_same_generation,
    assert_same_training,
    batch_of,
    both,
    gradients,
    is_structured,
    padded,
    small,
)

MODELS = {
    "llama": {},
    "gpt_oss": {},  # a window, and in 5.17 a mask that is not shown the positions
    "deepseek_v32": TOP_K | {"index_n_heads": 16, "index_head_dim": 16},
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [],
                    "intermediate_size_mlp": 64},
    "gpt2": {},  # attention that is not shown them
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.2},
}  # fmt: skip
ONE_ROW, THREE_ROWS = [(9, 1, 10)], [(9, 1, 10), (20,), (3, 17)]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rows", [ONE_ROW, THREE_ROWS], ids=["one", "three"])
def test_each_document_is_as_if_alone(name, rows):
    model, batch = small(name, **MODELS[name]), batch_of(rows)
    tokens = batch["input_ids"]
    labels = tokens.masked_fill(batch["position_ids"] == 0, -100)
    logits = alone(model, tokens, rows)
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum")
    expected = gradients(model, loss)
    for options in ({}, {"use_cache": False}, {"attention_mask": torch.ones_like(tokens)}):
        with ad.record() as decisions:
            got = model(**batch, **options, labels=labels, num_items_in_batch=1)
        assert_close(got.logits, logits)
        assert_close(got.loss, loss)
        assert_close(gradients(model, got.loss), expected)
        assert {d.call.seqlens for d in decisions} == {"packed"}
        assert {d.call.mask_shape for d in decisions} == {None}


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "deepseek_v32", "llama4_text"])
@pytest.mark.parametrize("offsets", [False, True])
def test_a_collators_batch_with_checkpointing(name, offsets):
    model, tokens = small(name, **MODELS[name]).train(), batch_of(ONE_ROW)["input_ids"]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    batch = collate([{"input_ids": x.tolist()} for x in tokens[0].split(ONE_ROW[0])])
    expected = gradients(model, alone(model, tokens, ONE_ROW).square().sum())
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(gradients(model, model(**batch).logits.square().sum()), expected)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "deepseek_v32"])
@pytest.mark.parametrize("offsets", [False, True])
def test_a_step_of_trainer(name, offsets, tmp_path):
    pytest.importorskip("accelerate")
    model, tokens = small(name, **MODELS[name]), batch_of(ONE_ROW)["input_ids"]
    positions = batch_of(ONE_ROW)["position_ids"]
    labels = tokens.masked_fill(positions == 0, -100)
    loss = torch.nn.functional.cross_entropy(alone(model, tokens, ONE_ROW)[0, :-1], labels[0, 1:])
    expected = gradients(model, loss)
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    settings = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    arguments = TrainingArguments(
        tmp_path, max_steps=1, use_cpu=True, gradient_checkpointing=True, **settings
    )
    documents = [{"input_ids": x.tolist()} for x in tokens[0].split(ONE_ROW[0])]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    result = Trainer(model, arguments, collate, documents).train()
    assert_close(torch.tensor(result.training_loss), loss)
    assert_close(before - torch.nn.utils.parameters_to_vector(model.parameters()), expected)


@pytest.mark.parametrize("name", ["llama", "deepseek_v32", "llama4_text"])
def test_packed_rows_that_are_padded_too(name):
    model, rows = small(name, **MODELS[name]), [(3, 7, 10), (9, 6, 5)]
    batch, real = batch_of(rows), torch.ones(2, 20, dtype=torch.bool)
    real[0, :3] = real[1, 15:] = False
    batch["position_ids"] = batch["position_ids"].where(real, 1)
    got = model(**batch, attention_mask=real.long()).logits
    assert_close(got[real], alone(model, batch["input_ids"], rows)[real])


def test_an_encoder_whose_positions_count_from_two():
    model = AutoModel.from_config(AutoConfig.for_model("roberta", **SMALL | {"pad_token_id": 1}))
    tokens, positions = batch_of(THREE_ROWS).values()
    expected = alone(model.eval(), tokens, THREE_ROWS, "last_hidden_state")
    assert_close(model(tokens, torch.ones_like(tokens), None, positions + 2)[0], expected)


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text"])
@pytest.mark.parametrize("static", [False, True])
def test_documents_that_follow_a_cache(name, static):
    model, rows = small(name, **MODELS[name]), [(9, 1, 10), (5, 15)]
    batch = batch_of(rows)
    cache = StaticCache(model.config, 24) if static else DynamicCache(config=model.config)
    with torch.no_grad():
        parts = [
            model(**{key: x[:, part] for key, x in batch.items()}, past_key_values=cache).logits
            for part in (slice(3), slice(3, None))
        ]
    assert_close(torch.cat(parts, 1), alone(model, batch["input_ids"], rows))


def test_offsets_with_a_static_cache():
    model, batch = small("llama"), batch_of(ONE_ROW)
    options = {"cu_seq_lens_q": torch.tensor([0, 9, 10, 20])}
    got = model(**batch, **options, past_key_values=StaticCache(model.config, 24)).logits
    assert_close(got, alone(model, batch["input_ids"], ONE_ROW))


@pytest.mark.parametrize("last", [-1, 21])
def test_offsets_out_of_range_are_refused(last):
    with pytest.raises(RuntimeError, match="cu_seq_lens_q must be from 0"):
        small("llama")(**batch_of(ONE_ROW), cu_seq_lens_q=torch.tensor([0, 9, last]))


class HostReads(TorchDispatchMode):
    """Counts the operators that would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__.startswith(("_local_scalar_dense", "nonzero"))
        return function(*args, **kwargs or {})


def test_positions_are_read_once_for_all_layers_and_never_in_a_decoding_step(monkeypatch):
    # On a CPU, attention() itself reads the offsets.
    monkeypatch.setattr(attending, "attention", lambda query, *_, **__: query)

    def reads(model, **inputs):
        with HostReads() as seen:
            model(**inputs)
        return seen.count

    shallow, deep = (small("llama", num_hidden_layers=n) for n in (1, 3))
    for rows in (THREE_ROWS, [(20,)]):
        assert reads(shallow, **batch_of(rows)) == reads(deep, **batch_of(rows)) > 0
    cache = deep(**batch_of([(20,)])).past_key_values
    step = {"input_ids": torch.tensor([[5]]), "position_ids": torch.tensor([[20]])}
    assert reads(deep, **step, past_key_values=cache) == 0


@pytest.mark.parametrize("filler", [0, 1])
def test_padding_is_no_restart(filler):
    inputs = padded()
    inputs["attention_mask"][0, 4:9] = 0
    real = inputs["attention_mask"].bool()
    inputs["position_ids"] = (real.cumsum(1) - 1).where(real, filler)
    assert {call.seqlens for call in assert_same_training(small("llama"), inputs, real)} == {None}


@pytest.mark.parametrize("use_cache", [False, True])
def test_positions_that_skip_ahead_give_eagers_result(use_cache):
    inputs = batch_of([(6,)]) | {"position_ids": torch.tensor([[0, 1, 2, 7, 8, 9]])}
    assert_same_training(small("llama"), inputs | {"use_cache": use_cache})


def test_multimodal_positions_pack_only_by_their_text_row():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = AutoConfig.for_model("qwen2_vl_text", **SMALL, rope_parameters=rope)
    model, (tokens, text) = AutoModel.from_config(config).eval(), batch_of([(4, 4)]).values()
    image = torch.tensor([[0, 0, 0, 0, 2, 3, 4, 5], [0, 0, 1, 1, 2, 3, 4, 5], [0, 1] * 4])[:, None]
    assert_close(*both(model, lambda: model(tokens, position_ids=image)[0])[:2])
    got = model(tokens, position_ids=text.expand(4, 1, 8))[0]
    assert_close(got, alone(model, tokens, [(4, 4)], "last_hidden_state"))


def test_other_attention_is_left_as_it_was():
    model, batch = small("llama", attn_implementation="eager"), batch_of(ONE_ROW)
    got = model(**batch, use_cache=False).logits
    assert_close(got, alone(model, batch["input_ids"], ONE_ROW))


def test_nan_stays_in_its_document():
    model, (tokens, positions) = small("gemma2"), batch_of(THREE_ROWS).values()
    clean = model.get_input_embeddings()(tokens).detach()
    others = torch.ones_like(tokens).bool()
    others[0, 10:] = False

    def step(embeddings):
        logits = model(inputs_embeds=embeddings.requires_grad_(), position_ids=positions).logits
        return logits[others], torch.autograd.grad(logits.square().sum(), embeddings)[0][others]

    for pair in zip(step(clean.where(others[..., None], torch.nan)), step(clean), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("name", "fullgraph"), [("llama4_text", True), ("deepseek_v32", True), ("mistral", False)]
)
def test_a_compiled_model_reads_the_positions_at_each_call(name, fullgraph):
    torch._dynamo.reset()
    model = small(name, **MODELS.get(name, {}) | {"num_hidden_layers": 1, "no_rope_layers": [1]})
    compiled = torch.compile(model, backend="eager", fullgraph=fullgraph)
    for rows in ([(9, 1, 10), (3, 17)], [(20,), (20,)])[: 1 + fullgraph]:
        batch = batch_of(rows)
        expected = alone(model, batch["input_ids"], rows)
        with ad.record() as decisions:
            got = compiled(**batch, use_cache=False).logits
        assert_close(got, expected)
        assert_close(*(gradients(model, x.square().sum()) for x in (got, expected)))
        assert {d.call.seqlens for d in decisions} == {"packed"}
        assert all(is_structured(d.call) for d in decisions)


def test_the_mask_that_a_cuda_graph_records(monkeypatch):
    monkeypatch.setattr(CAPTURING, lambda: True)
    model, batch = small("llama4_text", **MODELS["llama4_text"]), batch_of(THREE_ROWS)
    with ad.record() as decisions:
        got = model(**batch).logits
    assert_close(got, alone(model, batch["input_ids"], THREE_ROWS))
    assert all(d.call.seqlens is None and is_structured(d.call) for d in decisions)


@pytest.mark.parametrize("side", ["left", "right"])
def test_recurrent_gemma_carries_on_what_eager_attention_gives_at_padding(side):
    blocks = {"block_types": ["attention", "recurrent"], "attention_window_size": 6}
    model, inputs = small("recurrent_gemma", lru_width=64, **blocks), padded(side=side)
    assert all(map(is_structured, assert_same_training(model, inputs | {"use_cache": False})))
    assert_same_generation(model, padded((11, 7, 2)))
