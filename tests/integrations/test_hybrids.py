"""Small random models with gated linear layers, against their own PyTorch paths."""

import functools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import CompileConfig, DataCollatorWithFlattening, DynamicCache

import attn_dispatch as ad
from attn_dispatch.integrations.transformers.gated import _hook_source
from tests.integrations.models import (
    CAPTURING,
    HYBRIDS,
    OURS,
    alone,
    assert_close,
    assert_same_generation,
    assert_same_training,
    batch_of,
    both,
    gradients,
    padded,
    small,
    using,
)

KINDS = ["qwen3_5_text", "kimi_linear", "bamba"]  # Gated DeltaNet, KDA and Mamba-2
ROWS = [(5, 1, 2, 4), (12,), (2, 10)]


def gated(calls):
    found = [call for call in calls if call.gated is not None]
    assert found
    return found


def assert_as_if_alone(model, batch, rows, run=None):
    """Logits and gradients. Returns our gated calls."""
    expected = alone(model, batch["input_ids"], rows)
    with ad.record() as decisions:
        got = (model if run is None else run)(**batch).logits
    assert_close(got, expected)
    assert_close(*(gradients(model, x.square().sum()) for x in (got, expected)))
    return gated(decision.call for decision in decisions)


@pytest.mark.parametrize("name", HYBRIDS)
def test_padded_training(name):
    inputs = padded((13, 9, 2))
    real = inputs["attention_mask"].bool()
    gated(assert_same_training(small(name).train(), inputs | {"use_cache": False}, real))


@pytest.mark.parametrize("name", HYBRIDS)
def test_generation(name):
    calls = gated(assert_same_generation(small(name), padded((9, 5, 2)), max_new_tokens=4))
    assert {call.q_len for call in calls} == {9, 1}


@pytest.mark.parametrize("name", HYBRIDS)
def test_documents_by_position(name):
    calls = assert_as_if_alone(small(name), batch_of(ROWS), ROWS)
    assert {call.seqlens for call in calls} == {"packed"}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("marks", ["seq_idx", "flash_attn_kwargs"])
def test_documents_by_a_collators_marks_alone(name, marks):
    collate = DataCollatorWithFlattening(return_position_ids=False, **{f"return_{marks}": True})
    batch = collate([{"input_ids": torch.randint(2, 90, (n,)).tolist()} for n in ROWS[0]])
    assert_as_if_alone(small(name).train(), batch | {"use_cache": False}, ROWS[:1])


def test_a_gap_in_the_positions_cuts_both_kinds_of_layer_or_neither():
    model, tokens = small("bamba"), torch.randint(2, 90, (1, 7))
    batch = {"input_ids": tokens, "position_ids": torch.tensor([[0, 1, 2, 3, 9, 10, 11]])}
    assert_as_if_alone(model, batch | {"use_cache": False}, [(4, 3)])
    assert_same_training(model, batch | {"use_cache": True})


@pytest.mark.parametrize("name", KINDS)
def test_nan_stays_in_its_document(name):
    model, batch = small(name), batch_of(ROWS[:1])
    clean = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    spoilt = clean.index_fill(1, torch.arange(5), torch.nan)
    assert_close(*(model(inputs_embeds=x, **batch).logits[:, 5:] for x in (spoilt, clean)))


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
def test_the_first_document_continues_a_cache_and_the_last_is_left_in_it(name):
    model, rows = small(name), [(6, 5), (11,)]
    batch, cache = batch_of(rows), DynamicCache(config=model.config)
    if name != "mamba2":  # attention's cache keeps no boundaries
        model.model.layers = model.model.layers[:1]
    keyword = list(model(**batch))[1]  # its name varies with the family and the release
    numbers = (batch["position_ids"] == 0).cumsum(1)
    parts = [
        model(batch["input_ids"][:, part], seq_idx=numbers[:, part], **{keyword: cache}).logits
        for part in (slice(0, 3), slice(3, 10), slice(10, 11))
    ]
    assert_close(torch.cat(parts, 1), alone(model, batch["input_ids"], rows))


@pytest.mark.parametrize("name", KINDS)
def test_what_a_cuda_graph_records(name, monkeypatch):
    monkeypatch.setattr(CAPTURING, lambda: True)
    assert {call.seqlens for call in assert_as_if_alone(small(name), batch_of(ROWS), ROWS)} == {
        None
    }


@pytest.mark.parametrize("name", ["qwen3_5_text", "bamba"])
def test_beams_and_a_static_cache(name):
    model, inputs = small(name), padded((6, 3))
    gated(assert_same_generation(model, inputs, max_new_tokens=3, num_beams=2))
    gated(assert_same_generation(model, inputs, max_new_tokens=3, cache_implementation="static"))


@pytest.mark.skipif(
    not hasattr(DynamicCache, "get_recurrent_states_to_keep"), reason="this cache cannot roll back"
)
@pytest.mark.parametrize("name", ["qwen3_5_text", "bamba"])
def test_speculative_decoding(name):
    inputs = {"input_ids": torch.arange(2, 96).repeat(1, 2)[:, :100]}
    gated(assert_same_generation(small(name), inputs, max_new_tokens=5, prompt_lookup_num_tokens=2))


@pytest.mark.parametrize(("name", "reentrant"), [("qwen3_5_text", False), ("bamba", True)])
def test_a_checkpointed_layer_is_run_again_in_the_same_way_on_another_thread(name, reentrant):
    model, batch = small(name).train(), batch_of(ROWS) | {"use_cache": False}
    expected = gradients(model, alone(model, batch["input_ids"], ROWS).square().sum())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model(**batch).logits.square().sum().backward).result()
    assert_close(torch.cat([x.grad.flatten() for x in model.parameters()]), expected)


def test_a_model_with_other_attention_is_untouched_while_ours_runs():
    ours, other = small("bamba"), small("bamba", attn_implementation="eager")
    inputs, inside, done = padded((5, 3)), threading.Event(), threading.Event()
    ours.model.layers[0].register_forward_pre_hook(
        lambda *_: inside.set() or (done.wait(60) and None)
    )
    with ThreadPoolExecutor(1) as pool, ad.record() as decisions:
        running = pool.submit(ours, **inputs)
        assert inside.wait(60)
        try:
            pickle.loads(pickle.dumps(other)).generate(**inputs, max_new_tokens=2)
        finally:
            done.set()
        running.result()
    assert not decisions


def test_a_kernel_for_the_whole_layer_is_passed_over(monkeypatch):
    model, inputs = small("mamba2").train(), padded((5, 5)) | {"use_cache": False}
    source, fused = sys.modules[type(model).__module__], []
    for name in ("mamba2_chunk_scan", "mamba2_selective_state_update", "causal_conv1d_fn"):
        monkeypatch.setattr(source, name, functools.partial(getattr(source, name)))
    monkeypatch.setattr(
        source, "mamba2_split_conv1d_scan_combined", lambda *_, **__: fused.append(1)
    )
    _hook_source.__wrapped__(source)
    got, expected, calls = both(model, lambda: model(**inputs).logits)
    assert_close(got, expected)
    assert len(fused) == len(gated(calls)) == 2  # a call for each layer: eager's, then ours


def test_a_compiled_model_reads_the_positions_at_each_call():
    torch._dynamo.reset()
    model = small("qwen3_5_text")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for rows in (ROWS, [(12,)] * 3):
        assert_as_if_alone(model, batch_of(rows) | {"use_cache": False}, rows, compiled)


def test_compiled_steps_advance_the_cache():
    torch._dynamo.reset()
    model, inputs = small("falcon_h1"), padded((6, 3))
    options = CompileConfig(backend="eager", mode=None, fullgraph=True)
    options._compile_all_devices = True

    def logits(**more):
        more |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
        return torch.stack(model.generate(**inputs, **more).logits)

    with using(model, "eager"):
        expected = logits()
    with using(model, OURS) as decisions:
        assert_close(logits(cache_implementation="static", compile_config=options), expected)
    assert hasattr(model, "_compiled_call")
    calls = gated(decision.call for decision in decisions)
    assert [(x.q_len, x.gated.decay) for x in calls] == [(6, "head")] + [(1, "head")] * 3
