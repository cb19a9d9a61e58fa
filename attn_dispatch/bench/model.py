"""A whole transformers model: generation and a training step, at new lengths and at seen ones."""

import copy
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attn_dispatch.bench.calls import BenchJob
from attn_dispatch.bench.contenders import EAGER, SDPA_NO_CUDNN
from attn_dispatch.bench.reference import Verdict, relative_errors
from attn_dispatch.bench.results import ATTENTION, Result, Timing
from attn_dispatch.bench.routing import Routing
from attn_dispatch.bench.timing import CACHE_VARIABLES, Lane, Track, running
from attn_dispatch.bench.workloads import FIRST_GENERATE, ModelSpec, UsageError, unknown
from attn_dispatch.contract.machine import installed
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.dispatch.listeners import listening
from attn_dispatch.settings.config import configure

WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MOST_CPU_TOKENS = 4096
MOST_FLOAT32_TOKENS = 2048  # eager attention keeps every score
WARM_UP_TOKENS = 3
GAP = 8  # between the timed lengths, for a warm-up that shares no length with them
FAR_BEHIND = 2  # times the leader: one sample is enough


def config_of(spec: ModelSpec) -> Any:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if spec.model not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UsageError(unknown("causal model", spec.model, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    # transformers keeps a misspelt key without a word, and builds its default size.
    defaults = AutoConfig.for_model(spec.model)
    for key in spec.config:
        if not hasattr(defaults, key):
            raise UsageError(unknown("config key", key, defaults.to_dict()))
    return AutoConfig.for_model(spec.model, **spec.config)


def without_kernel_packages() -> AbstractContextManager[object]:
    """transformers runs fla's kernels where they are installed, except in an export. They are no
    truth for a check: they round float32 to tf32."""
    return mock.patch(
        "transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True
    )


class Subject:
    """The model, and the lengths that each contender has met in this process."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        import transformers

        from attn_dispatch.integrations.transformers import register

        register()
        self.spec, self.device = spec, device
        self.met: set[tuple[str, str, int]] = set()
        self.verdicts: dict[tuple[str, str], Verdict] = {}
        torch.manual_seed(0)
        with device:
            self.model: Any = transformers.AutoModelForCausalLM.from_config(
                config_of(spec), dtype=spec.torch_dtype
            )
        self.model.generation_config.update(eos_token_id=None, pad_token_id=0)
        self.model.eval()

    @contextmanager
    def using(self, contender: str) -> Iterator[None]:
        implementation = {ATTENTION: "attn_dispatch", EAGER: EAGER}.get(contender, "sdpa")
        self.model.set_attn_implementation(implementation)
        with (
            sdpa_kernel(WITHOUT_CUDNN) if contender == SDPA_NO_CUDNN else nullcontext(),
            without_kernel_packages() if contender == EAGER else nullcontext(),
        ):
            yield

    def batch(self, length: int) -> tuple[Tensor, Tensor]:
        """Random tokens, and a mask that left-pads them to lengths from all down to a quarter."""
        generator = torch.Generator().manual_seed(length)
        size = (self.spec.batch, length)
        tokens = torch.randint(1, self.model.config.vocab_size, size, generator=generator)
        padding = torch.linspace(0, 0.75 * length, self.spec.batch).long()
        mask = (torch.arange(length) >= padding[:, None]).long()
        return tokens.to(self.device), mask.to(self.device)

    def generate(self, tokens: Tensor, mask: Tensor, count: int, **options: Any) -> Any:
        return self.model.generate(tokens, attention_mask=mask, max_new_tokens=count, **options)

    def train(
        self, tokens: Tensor, mask: Tensor, scored: Tensor | None = None, **options: Any
    ) -> Tensor:
        """The embeddings' gradient of the loss, summed over all tokens or the `scored` ones."""
        embeddings = self.model.get_input_embeddings()(tokens)
        embeddings.retain_grad()
        # A sequence's first token would be predicted from padding.
        labels = tokens.masked_fill(mask.cumsum(-1) < 2, -100)
        labels = labels if scored is None else labels.masked_fill(scored == 0, -100)
        inputs = {"inputs_embeds": embeddings, "attention_mask": mask, "labels": labels}
        self.model(**inputs, **options, num_items_in_batch=1, use_cache=False).loss.backward()
        self.model.zero_grad()
        gradient: Tensor = embeddings.grad
        return gradient

    def check(self, contender: str, task: str, length: int) -> Verdict:
        """Compare the most padded sequence with eager attention on that sequence alone."""
        tokens, mask = self.batch(length)
        if task == "train":
            return self.check_gradient(contender, tokens, mask)
        real = int(mask[-1].sum())
        with self.using(contender):
            options = {"return_dict_in_generate": True, "output_logits": True}
            generated = self.generate(tokens, mask, WARM_UP_TOKENS, **options)
        got = torch.stack(generated.logits)[:, -1]
        with self.using(EAGER), torch.no_grad():
            alone = generated.sequences[-1:, length - real : -1]
            expected = self.model(alone).logits[0, -WARM_UP_TOKENS:]
        limit = torch.finfo(self.spec.torch_dtype).eps ** 0.5
        return Verdict("the logits", relative_errors([got], [expected.float()])[0], limit)

    def check_gradient(self, contender: str, tokens: Tensor, mask: Tensor) -> Verdict:
        """At most twice as far from the truth as eager attention is in the same dtype. The truth
        is eager attention with the same weights in float32, or in float64 for a float32 model."""
        start = tokens.shape[1] - int(mask[-1].sum())
        # Tokens that no loss follows get no gradient, and change none before them.
        kept = slice(start, start + MOST_FLOAT32_TOKENS)
        scored = mask.clone()
        scored[-1, kept.stop :] = 0
        # Rotary angles round differently at other positions, so all three runs get the same.
        positions = torch.arange(tokens.shape[1], device=self.device)[None]
        routing = Routing(tokens.shape, kept)
        with self.using(contender), routing.recording():
            got = self.train(tokens, mask, scored, position_ids=positions)[-1, kept]

        def alone(subject: Subject) -> Tensor:
            with routing.replaying():
                row = tokens[-1:, kept], mask[-1:, kept]
                return subject.train(*row, position_ids=positions[:, kept])[0]

        with self.using(EAGER):
            exact = copy.copy(self)
            wide = torch.float64 if self.spec.torch_dtype == torch.float32 else torch.float32
            exact.model = copy.deepcopy(self.model).to(wide)
            if wide == torch.float64:  # grouped matrix products have no float64
                exact.model.set_experts_implementation(EAGER)
            plain, truth = alone(self), alone(exact)
        error, eager_error = relative_errors([got, plain], [truth, truth])
        return Verdict("the embeddings' gradient", error, 2 * eager_error)

    def step(self, task: str, length: int) -> Callable[[], object]:
        tokens, mask = self.batch(length)
        if task == "train":
            return functools.partial(self.train, tokens, mask)
        return functools.partial(self.generate, tokens, mask, self.spec.new_tokens)

    def lengths(self, task: str) -> list[int]:
        """The first length of each repeat, and of one more. No two repeats share a length."""
        spec = self.spec
        first = spec.train_tokens if task == "train" else spec.prompt_tokens
        assert first is not None
        stride = GAP if task == "train" else spec.new_tokens + GAP
        return [first + stride * repeat for repeat in range(spec.repeats + 1)]


_subjects: dict[str, Subject] = {}


def _subject(job: BenchJob, device: torch.device) -> Subject:
    """The rows of a case share one model."""
    assert isinstance(job.case.spec, ModelSpec)
    if job.case.name not in _subjects:
        _subjects.clear()
        _subjects[job.case.name] = Subject(job.case.spec, device)
    return _subjects[job.case.name]


def time_model(track: Track, job: BenchJob) -> Result:
    spec = job.case.spec
    assert isinstance(spec, ModelSpec)
    if not installed("transformers"):
        return Result.of(job.case, job.mode, note="needs transformers: pip install transformers")
    tokens = spec.batch * max(spec.train_tokens or 0, spec.prompt_tokens or 0)
    if track.device.type == "cpu" and tokens > MOST_CPU_TOKENS:
        note = f"too large for a CPU: over {MOST_CPU_TOKENS} tokens a step"
        return Result.of(job.case, job.mode, note=note)
    subject = _subject(job, track.device)
    # attention() leads, so that it gains nothing from the cuDNN plans that SDPA has paid for.
    names = [ATTENTION] if job.mode == FIRST_GENERATE else [ATTENTION, *spec.against]
    lanes = [
        Lane(job.timing(contender), list, functools.partial(subject.using, contender.name))
        for contender in job.lineup.contenders()
        if contender.name in names and (track.device.type == "cuda" or not contender.needs_cuda)
    ]
    if job.mode == FIRST_GENERATE:
        _time_first_generate(track, subject, lanes)
    else:
        _race(track, subject, lanes, *job.mode.split("-"))
    for lane in running(lanes):
        lane.record_wall()
    weights = sum(parameter.nbytes for parameter in subject.model.parameters())
    return Result.of(job.case, job.mode, held_bytes=weights, timings=[x.timing for x in lanes])


def _time_first_generate(track: Track, subject: Subject, lanes: list[Lane]) -> None:
    """With nothing measured or compiled. The process must be new, and is of no use afterwards."""
    length = subject.lengths("generate")[0]
    with subject.using(EAGER):  # what the model itself loads at first use is not our delay
        subject.generate(*subject.batch(length), WARM_UP_TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, dict.fromkeys(CACHE_VARIABLES, folder)):
            configure()
            for lane in running(lanes):
                lane.step = subject.step("generate", length)
                track.sample(lane)
                with track.turn(lane.timing):
                    subject.check(ATTENTION, "generate", length).record(lane.timing)
        configure()


def _race(track: Track, subject: Subject, lanes: list[Lane], task: str, novelty: str) -> None:
    lengths = subject.lengths(task)
    for lane in running(lanes):
        with track.turn(lane.timing), listening(list[Decision]()):  # which waits for the compiler
            _warm_up(subject, lane.timing, task, lengths)
    for repeat in range(subject.spec.repeats):
        length = lengths[repeat if novelty == "new" else 0]
        for lane in running(lanes):
            if repeat and lane.wall > FAR_BEHIND * min(other.wall for other in running(lanes)):
                continue
            lane.step = subject.step(task, length)
            meeting = (lane.timing.contender, task, length)
            if novelty == "seen" and meeting not in subject.met:
                track.sample(Lane(lane.timing, lane.step, lane.context))
            subject.met.add(meeting)
            track.sample(lane)


def _warm_up(subject: Subject, timing: Timing, task: str, lengths: list[int]) -> None:
    """Check the contender just short of the timed lengths. attention() measures there, on both
    sides of them; then it forgets its choices, and has only its stored measurements."""
    key = (timing.contender, task)
    if key not in subject.verdicts:
        subject.verdicts[key] = subject.check(timing.contender, task, lengths[0] - GAP // 2)
        if timing.contender == ATTENTION:
            subject.check(ATTENTION, task, lengths[-1] - GAP // 2)
            configure()
    subject.verdicts[key].record(timing)
