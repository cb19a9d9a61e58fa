"""Tokens a second of `generate_batch`, with our attention and with each of transformers' own.

    python tools/bench_batching.py           # a 1.1 B Llama with random weights, on a GPU
    python tools/bench_batching.py --tiny    # the same steps on a CPU

Each attention serves one set of requests to warm up, and is timed on other tokens of the same
lengths. All get the same cache, and otherwise transformers' defaults.
"""

import argparse
import dataclasses
import gc
import random
import time
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from transformers.generation.continuous_batching import ContinuousBatchingManager

from attn_dispatch.integrations.transformers import register

OURS = "attn_dispatch"
PAGE = 256
TINY = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 64, "vocab_size": 128}


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


class Contender(NamedTuple):
    name: str
    attention: str
    in_graphs: bool | None = None  # None leaves it to transformers


class Result(NamedTuple):
    tokens: list[list[int]]
    seconds: float
    warm_up_seconds: float

    @property
    def rate(self) -> float:
        return sum(map(len, self.tokens)) / self.seconds


def contenders(has_gpu: bool) -> Iterator[Contender]:
    known = transformers.AttentionInterface().valid_keys()
    prefix = "paged|" if "paged|sdpa" in known else ""
    yield Contender(OURS, OURS)
    yield Contender("sdpa", prefix + "sdpa")
    yield Contender("eager", "paged|eager")
    # Those that capture CUDA graphs come after: a capture that fails may spoil the process.
    if has_gpu:
        yield Contender("sdpa-graphs", prefix + "sdpa", in_graphs=True)
    for version in (2, 3, 4):
        if getattr(transformers.utils, f"is_flash_attn_{version}_available")():
            yield Contender(f"flash-{version}", f"{prefix}flash_attention_{version}")


def build_model(is_tiny: bool, dtype: torch.dtype) -> Any:
    workloads = (Path(__file__).parents[1] / "configs" / "workloads.toml").read_text("utf-8")
    sizes = tomllib.loads(workloads)["model"]["llama-1b"]["config"] | (TINY if is_tiny else {})
    torch.manual_seed(0)
    with torch.device("cpu" if is_tiny else "cuda"):
        config = transformers.AutoConfig.for_model("llama", **sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def draw_requests(given: argparse.Namespace, vocabulary: int, seed: int) -> list[Request]:
    """The seed changes the tokens, so that no prefix is cached, and not the lengths."""
    lengths, tokens = random.Random(0), random.Random(seed)
    return [
        Request(
            tokens.choices(range(vocabulary), k=lengths.randint(*given.prompt)),
            lengths.randint(*given.output),
        )
        for _ in range(given.requests)
    ]


def generate(model: Any, requests: Sequence[Request], config: Any) -> list[list[int]]:
    """`generate_batch` has one limit for all, so each request gets its own on the way in."""
    limits = {tuple(request.prompt): request.new_tokens for request in requests}
    add = ContinuousBatchingManager.add_request

    def add_with_limit(manager: Any, input_ids: list[int], **named: Any) -> Any:
        named["max_new_tokens"] = limits[tuple(input_ids)]
        return add(manager, input_ids, **named)

    greedy = transformers.GenerationConfig(
        max_new_tokens=max(limits.values()), do_sample=False, eos_token_id=-1
    )
    with mock.patch.object(ContinuousBatchingManager, "add_request", add_with_limit):
        prompts = [request.prompt for request in requests]
        results = model.generate_batch(prompts, greedy, config, persistent_manager=True)
    errors = [result.error for result in results.values() if result.error]
    if errors or len(results) < len(requests):
        raise RuntimeError(errors[0] if errors else "some requests were not answered")
    return [result.generated_tokens for result in results.values()]


def batching_config(contender: Contender, requests: Sequence[Request], batch_tokens: int) -> Any:
    """Twice the blocks that the requests fill, so that none waits for memory."""
    blocks = sum((len(request.prompt) + request.new_tokens) // PAGE + 1 for request in requests)
    config: Any = transformers.ContinuousBatchingConfig(
        num_blocks=max(2 * blocks, batch_tokens // PAGE + 1),
        max_batch_tokens=batch_tokens,
        use_cuda_graph=contender.in_graphs,
    )
    if "auto_switch_to_flash" in {field.name for field in dataclasses.fields(config)}:
        config.auto_switch_to_flash = False
    return config


def measure(
    model: Any, attention: str, config: Any, warm_up: Sequence[Request], timed: Sequence[Request]
) -> Result:
    model.destroy_cached_continuous_batching_manager()
    gc.collect()
    torch.cuda.empty_cache()
    model.set_attn_implementation(attention)
    start = time.perf_counter()
    generate(model, warm_up, config)
    warm = time.perf_counter()
    tokens = generate(model, timed, config)
    return Result(tokens, time.perf_counter() - warm, warm - start)


@torch.no_grad()
def shortfalls(model: Any, requests: Sequence[Request], tokens: list[list[int]]) -> torch.Tensor:
    """How far each token's logit is below the best one, in a plain pass with eager attention.

    Random weights give near ties, and after one of them falls the other way two runs stay apart.
    """
    model.set_attn_implementation("eager")
    found = []
    for request, new in zip(requests, tokens, strict=False):
        whole = torch.tensor([request.prompt + new], device=model.device)
        logits = model(whole[:, :-1], logits_to_keep=len(new), use_cache=False).logits[0].float()
        found.append(logits.amax(1) - logits.gather(1, whole[0, -len(new) :, None])[:, 0])
    return torch.cat(found)


def row_of(model: Any, requests: Sequence[Request], result: Result, ours: Result | None) -> str:
    gaps = shortfalls(model, requests[:16], result.tokens)
    row = (
        f"{result.rate:7.0f} tokens/s in {result.seconds:.2f} s"
        f" (warm-up {result.warm_up_seconds:.1f} s)"
        f"; {(gaps == 0).float().mean():.1%} of {len(gaps)} tokens are eager's choice"
        f", the worst {gaps.max():.3f} below it"
    )
    if ours is None:
        return row
    same = sum(a == b for a, b in zip(ours.tokens, result.tokens, strict=True))
    return f"{row}; {same} of {len(requests)} answers equal ours"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a small model on the CPU")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--requests", type=int, default=96)
    span: dict[str, Any] = {"type": int, "nargs": 2, "metavar": ("LEAST", "MOST")}
    parser.add_argument("--prompt", default=(32, 384), **span)
    parser.add_argument("--output", default=(8, 96), **span)
    parser.add_argument("--batch-tokens", type=int, default=8192)
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="attentions")
    if parser.parse_args(arguments).tiny:
        parser.set_defaults(
            dtype="float32", requests=5, prompt=(4, 40), output=(2, 8), batch_tokens=64
        )
    elif not torch.cuda.is_available():
        parser.error("there is no GPU: pass --tiny")
    given = parser.parse_args(arguments)
    if given.requests < 1 or not all(1 <= a <= b for a, b in (given.prompt, given.output)):
        parser.error("--requests must be at least 1, and lengths 1 <= LEAST <= MOST")
    return given


def main(arguments: Sequence[str] | None = None) -> int:
    given = parse(arguments)
    register()
    model = build_model(given.tiny, getattr(torch, given.dtype))
    warm_up, timed = (draw_requests(given, model.config.vocab_size, seed) for seed in (1, 2))
    print(
        f"{'CPU' if given.tiny else torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}, {model.num_parameters() / 1e6:,.1f} M "
        f"parameters in {given.dtype}; {len(timed)} requests, "
        f"{sum(len(x.prompt) for x in timed)} tokens in and {sum(x.new_tokens for x in timed)} out"
    )
    gc.freeze()  # else the collections that end each `generate_batch` outlast a short run
    results: dict[str, Result] = {}
    for contender in contenders(has_gpu=not given.tiny):
        if contender.name in given.skip:
            continue
        config = batching_config(contender, timed, given.batch_tokens)
        try:
            result = measure(model, contender.attention, config, warm_up, timed)
            row = row_of(model, timed, result, results.get(OURS))
            results[contender.name] = result
        except Exception as error:
            row = f"failed: {type(error).__name__}: {str(error)[:200]}"
        print(f"{contender.name:18}{row}", flush=True)
    gc.unfreeze()
    ours = results.pop(OURS, None)
    if ours is None or not results:
        return 1
    fastest = max(results, key=lambda name: results[name].rate)
    print(f"{OURS} is {ours.rate / results[fastest].rate:.2f} times the fastest other, {fastest}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
