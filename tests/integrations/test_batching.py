"""transformers' continuous batching, against `generate` with eager attention."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import initialization, input_outputs, model_runner
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.model_runner import ModelRunner

import attn_dispatch as ad
from attn_dispatch.integrations.transformers import batching as batching_module
from attn_dispatch.integrations.transformers import paged
from tests.integrations.models import OURS, SMALL, TOP_K, small

NEW_TOKENS = 7
IS_5_17 = "page_size" not in {x.name for x in dataclasses.fields(ContinuousBatchingConfig)}


def prompts_of(*lengths):
    return [torch.randint(2, SMALL["vocab_size"], (n,)).tolist() for n in lengths]


def expected(model, prompts):
    longest, ours = max(map(len, prompts)), model.config._attn_implementation
    tokens = torch.tensor([[0] * (longest - len(x)) + x for x in prompts], device=model.device)
    model.set_attn_implementation("eager")
    output = model.generate(tokens, attention_mask=(tokens > 0).long(), max_new_tokens=NEW_TOKENS)
    model.set_attn_implementation(ours)
    return output[:, longest:].tolist()


def batched(model, prompts, page=4, **settings):
    sizes = {
        "num_blocks": 64,
        "max_batch_tokens": 16,
        "block_size" if IS_5_17 else "page_size": page,
    }
    results = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(**sizes | settings),
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return [result.generated_tokens for result in results.values()]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """transformers collects garbage for longer than these models run."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)
    monkeypatch.setenv("ATTN_DISPATCH_TUNE", "off")
    monkeypatch.setenv("ATTN_DISPATCH_STRICT", "1")
    ad.configure()


@pytest.fixture
def calls(monkeypatch):
    """Generation has a thread of its own, which `ad.record()` does not see."""
    seen = []

    def attention(*tensors, **options):
        output = ad.attention(*tensors, **options)
        seen.append((tensors, options))
        return output

    monkeypatch.setattr(paged, "attention", attention)
    return seen


class Replay:
    """Like a CUDA graph, it keeps the numbers and the addresses that it was captured with."""

    def __init__(self, forward, arguments, replays):
        self.forward, self.arguments, self.replays = forward, arguments, replays

    def replay(self):
        self.replays.append(self)
        self.forward(*self.arguments)

    def reset(self):
        pass


@pytest.fixture
def replays(monkeypatch):
    """Pads the batches, and captures and replays them on the CPU."""
    seen, start = [], ModelRunner.__init__

    def init(self, *arguments, **keywords):
        start(self, *arguments, **keywords)
        self.pad_inputs = self.use_cuda_graph_varlen = self.use_cuda_graph_decode = True

    def capture(self, forward, stream, *arguments):
        forward(*arguments)
        self.inputs_and_outputs.set_graph(Replay(forward, arguments, seen))

    monkeypatch.setattr(ModelRunner, "__init__", init)
    monkeypatch.setattr(ModelRunner, "_capture_graph", capture)
    monkeypatch.setattr("attn_dispatch.integrations.transformers.pages._LEAST_PADDED_KEYS", 16)
    monkeypatch.setattr("attn_dispatch.integrations.transformers.pages._LEAST_PADDED_COPIES", 4)
    return seen


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", {}), ("mistral", {"sliding_window": 8}), ("gpt_oss", {"sliding_window": 5})],
)
def test_chunked_prompts_give_the_tokens_of_generate(name, settings, calls):
    model, prompts = small(name, **settings), prompts_of(37, 1, 5, 18, 3)
    assert batched(model, prompts) == expected(model, prompts)
    paged = [options["seqlens"] for _, options in calls if isinstance(options["seqlens"], ad.Paged)]
    assert {seqlens.cu_q is None for seqlens in paged} == {True, False}
    assert (len(paged) == len(calls)) == (name == "llama")
    assert model.config._attn_implementation == OURS


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_padded_batches_replay(name, replays):
    model, prompts = small(name), prompts_of(37, 1, 5, 18, 3, 9, 26)
    tokens = batched(model, prompts, q_padding_interval_size=8, max_requests_per_batch=5)
    assert tokens == expected(model, prompts)
    assert len(replays) > len(set(replays)) > 2


@pytest.fixture
def asynchronous(monkeypatch):
    """The default on a GPU: two sets of inputs take turns, each with its own graphs."""
    with_streams, start = mock.MagicMock(), ContinuousBatchProcessor.__init__
    fakes = {"cuda": with_streams, "Event": with_streams, "get_device_module": with_streams}
    for module in (input_outputs, model_runner):
        monkeypatch.setattr(module, "torch", SimpleNamespace(**vars(torch) | fakes))
        for name in ("create_device_stream", "stream_context", "synchronize_device"):
            monkeypatch.setattr(module, name, with_streams, raising=False)
    kind = input_outputs.ContinuousBatchingAsyncIOs
    monkeypatch.setattr(kind, "_supported_device_types", ["cpu"], raising=False)
    monkeypatch.setattr(batching_module, "_on", with_streams)

    def init(self, **named):
        named["continuous_batching_config"].use_async_batching = True
        start(self, **named)

    monkeypatch.setattr(ContinuousBatchProcessor, "__init__", init)


def test_asynchronous_batches_replay(replays, asynchronous):
    model, prompts = small("gemma2"), prompts_of(37, 1, 5, 18, 3, 9)
    assert batched(model, prompts) == expected(model, prompts)
    assert len({replay.arguments[-1].data_ptr() for replay in replays}) == 2


@pytest.mark.skipif(not IS_5_17, reason="later releases wait by themselves")
def test_a_busy_gpu_clears_the_inputs_before_they_are_filled(replays, asynchronous, monkeypatch):
    """A copy from the host overtakes the kernels that another stream has queued."""
    pair, queued, cleared = input_outputs.HostDeviceIOPair, [], []
    send = pair.transfer_inputs_h2d

    def catch_up(*_):
        while queued:
            cleared.append(queued.pop().reset())

    def reset(self):
        self.host_io.reset()
        queued.append(self.device_io)

    monkeypatch.setattr(pair, "reset", reset)
    monkeypatch.setattr(pair, "transfer_inputs_h2d", lambda *given: catch_up(send(*given)))
    monkeypatch.setattr(batching_module, "synchronize", catch_up)
    model, prompts = small("llama"), prompts_of(37, 5)
    assert batched(model, prompts) == expected(model, prompts)
    assert len(cleared) == 2


def test_a_shared_prefix_is_read_from_the_same_pages(calls):
    model, (prefix, *tails) = small("llama"), prompts_of(16, 3, 5, 0)
    prompts = [prefix + tail for tail in tails]
    assert batched(model, prompts) == expected(model, prompts)
    tables = [options["seqlens"].block_table for _, options in calls]
    assert max(tensors[0].shape[0] for tensors, _ in calls) == len(prompts)
    assert any(len(table) == 3 and (table[:, :3] == table[0, :3]).all() for table in tables)


def test_an_h100_would_read_every_page_in_place(calls):
    model = small("gemma2")
    batched(model, prompts_of(20, 3))
    for tensors, options in calls:
        chosen = ad.explain(*tensors, **options, gpu="sm90").eligible
        is_paged = isinstance(options["seqlens"], ad.Paged)
        assert ("triton_decode" if is_paged else "triton_fused") in chosen


@pytest.mark.parametrize(
    ("variable", "forced"), [(None, "naive"), ("DISABLE", None), ("BACKEND", None)]
)
def test_the_kernel_is_named_unless_settings_say_otherwise(variable, forced, calls, monkeypatch):
    monkeypatch.setattr(paged, "_IN_PLACE", "naive")
    if variable:
        monkeypatch.setenv(f"ATTN_DISPATCH_{variable}", "naive")
        ad.configure()
    batched(small("llama"), prompts_of(3))
    assert {options.get("backend") for _, options in calls} == {forced}


@pytest.mark.skipif(IS_5_17, reason="its cache holds no latents")
@pytest.mark.parametrize("is_hooked", [False, True])
def test_latents_are_read_in_place_unless_their_projection_is_hooked(is_hooked, calls, replays):
    model = small("deepseek_v3", **TOP_K | {"kv_lora_rank": 32}, first_k_dense_replace=2)
    if is_hooked:
        model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda *x: x[2].tanh())
    prompts = prompts_of(21, 2, 6)
    assert batched(model, prompts, kv_padding_interval_size=32) == expected(model, prompts)
    assert replays and bool(calls) != is_hooked
    for (_, key, value), _ in calls:
        assert key.shape[2:] == (1, 48) and value.data_ptr() == key.data_ptr()


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_graphs_are_the_default_except_on_the_cpu(device, monkeypatch):
    model = small("llama", device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(initialization, "get_accelerator_graph_name", lambda: "cuda", raising=False)
    config = model.init_continuous_batching().continuous_batching_config
    assert {*config.use_cuda_graph, config.use_async_batching} == {device != "cpu"}


def test_other_attention_is_left_alone(calls):
    model, prompts = small("llama", attn_implementation="sdpa"), prompts_of(21, 2)
    assert batched(model, prompts) == expected(model, prompts)
    assert not calls


def test_a_bias_is_refused_by_name():
    model, x = small("llama"), torch.zeros(1, 4, 2, 16)
    keywords = {paged.STEP: batching_module._Probe(), "position_bias": x}
    with pytest.raises(ValueError, match="'position_bias', which continuous batching cannot"):
        model(torch.tensor([[3, 4]]), **keywords)


def test_a_model_that_computes_on_its_mask_is_refused():
    with pytest.raises(ValueError, match="DogeForCausalLM does not run without a dense"):
        batching_module._is_pageable(small("doge"))


def test_the_server_takes_our_attention_and_no_unknown_one():
    from attn_dispatch.integrations.transformers.serve import Loader

    loader = SimpleNamespace(quantization=None, attn_implementation=OURS)
    Loader._validate_args(loader)
    assert loader.attn_implementation == OURS
    with pytest.raises(ValueError, match="Unsupported attention implementation: 'other'"):
        Loader._validate_args(SimpleNamespace(quantization=None, attn_implementation="other"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_in_cuda_graphs(name, monkeypatch):
    seen, replay = set(), torch.cuda.CUDAGraph.replay

    def attention(*tensors, **options):
        output = ad.attention(*tensors, **options)
        if isinstance(options["seqlens"], ad.Paged):
            seen.add(options.get("backend"))
        return output

    monkeypatch.setattr(paged, "attention", attention)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: seen.add("replay") or replay(x))
    model, prompts = small(name, "cuda"), prompts_of(150, 1, 5, 70, 3, 9, 26)
    tokens = batched(model, prompts, page=16, num_blocks=128, max_batch_tokens=64)
    assert tokens == expected(model, prompts)
    assert seen == {"triton_decode", "replay"}
