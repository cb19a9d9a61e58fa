"""Compare our attention with eager attention in a tiny random model of each transformers family.

    python -m tools.sweep_families              # all of them
    python -m tools.sweep_families gpt_neo sam

Each model is loaded with "eager", "sdpa" and "attn_dispatch", and run on the CPU in float32: with
no padding, with padding on either side, and in `generate`. A part that those inputs do not reach,
such as an audio tower, is run alone. The exit status is 1 if we fail where "sdpa" does not.
"""

import argparse
import collections
import contextlib
import enum
import gc
import logging
import multiprocessing
import resource
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

import attn_dispatch as ad
from attn_dispatch.integrations.transformers import register
from attn_dispatch.integrations.transformers.calls import NAME
from tools.tiny_inputs import Inputs, guesses, padded
from tools.tiny_models import build, check_size, model_class, sharpen, tiny_configs

TOLERANCE = 1e-3  # of an output's largest value
MEMORY_BYTES = 3 << 30


class Verdict(enum.Enum):
    AGREES = "agrees, through attention()"
    OWN_CODE = "agrees, and never calls attention()"
    PARTS = "agrees in the parts that the sweep can run, but not run whole"
    AS_SDPA = "fails, and so does sdpa"
    FAILS = "FAILS"
    ONLY_LOADS = "loads, but the sweep cannot run it even with eager"
    NOT_BUILT = "the sweep cannot build it even with eager"
    UNFINISHED = "ran out of time or memory"
    NO_MODEL = "is a config with no model of its own"


class Result(NamedTuple):
    verdict: Verdict
    detail: str = ""


class Case(NamedTuple):
    name: str
    part: str  # the path of a submodule
    inputs: Inputs
    generates: bool = False

    def run(self, model: PreTrainedModel) -> list[Tensor]:
        part: Any = model.get_submodule(self.part)
        torch.manual_seed(0)  # some models draw noise even in eval mode
        inputs = {name: x.clone() for name, x in self.inputs.items()}
        if not self.generates:
            return list(_real(part(**inputs), inputs.get("attention_mask")))
        output = part.generate(
            **inputs, max_new_tokens=3, do_sample=False, num_beams=1, output_logits=True,
            return_dict_in_generate=True,
        )  # fmt: skip
        return list(output.logits)


Expected = list[tuple[Case, list[Tensor]]]


def _real(output: object, mask: Tensor | None) -> Iterator[Tensor]:
    """The floating-point outputs, without their padded positions."""
    if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
        if mask is not None and output.shape[:2] == (len(mask), mask.shape[1] + 1):
            mask = pad(mask, (0, 1)) * pad(mask, (1, 0))  # a class token, at one end or the other
        yield output[mask.bool()] if mask is not None and output.shape[:2] == mask.shape else output
    elif isinstance(output, Mapping):
        # Only eager attention returns weights that were not asked for.
        yield from _real([x for name, x in output.items() if "attentions" not in name], mask)
    elif isinstance(output, list | tuple):
        for x in output:
            yield from _real(x, mask)


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:160]


def _expect(model: PreTrainedModel, case: Case) -> tuple[Case, list[Tensor]]:
    outputs = case.run(model)
    if not outputs or any(x.isnan().any() for x in outputs):
        raise ValueError("the output has no numbers, or has NaN")
    return case, outputs


def _cases_of(model: PreTrainedModel, path: str) -> Expected:
    """The first guess that eager attention runs, and those of its variants that it runs too."""
    part: Any = model.get_submodule(path)
    problem: Exception = ValueError("no input is known for its arguments")
    for inputs in guesses(part):
        try:
            found = [_expect(model, Case(f"{path}({', '.join(inputs)})", path, inputs))]
        except Exception as error:
            problem = error.with_traceback(None)
            continue
        right, left = padded(part, inputs, "right"), padded(part, inputs, "left")
        variants = [Case(f"{path}/right", path, right)] if right else []
        variants += [Case(f"{path}/left", path, left)] if left and "input_ids" in left else []
        if part.can_generate():
            prompt = {k: x for k, x in (left or inputs).items() if k != "decoder_input_ids"}
            variants.append(Case(f"{path}/generate", path, prompt, generates=True))
        for case in variants:
            with contextlib.suppress(Exception):
                found.append(_expect(model, case))
        return found
    raise problem


def _expected(model: PreTrainedModel) -> Expected:
    parts = {path: x for path, x in model.named_modules() if isinstance(x, PreTrainedModel)}
    found: Expected = []
    reached: set[str] = set()
    running: set[str] = set()
    for path, part in parts.items():
        part.register_forward_hook(lambda *_, path=path: running.add(path))
    problem = None
    for path in parts:
        if path not in reached:
            try:
                cases = _cases_of(model, path)
            except Exception as error:
                problem = problem or error
                continue
            running.clear()  # of what the failed guesses reached
            cases[0][0].run(model) if len(parts) > 2 else running.update(parts)
            found, reached = found + cases, reached | running
    if problem and not found:
        raise problem
    return found


def _faults(
    eager: PreTrainedModel, config: PreTrainedConfig, attention: str | None, expected: Expected
) -> dict[str, str]:
    """What goes wrong with this attention, by case."""
    try:
        with contextlib.nullcontext() if expected else torch.device("meta"):
            torch.manual_seed(0)  # for the tensors that are not in the state dict
            model = build(type(eager), config, attention)
        if expected:
            model.load_state_dict(eager.state_dict())
    except Exception as error:
        return {"load": _brief(error)}
    faults = {}
    for case, outputs in expected:
        try:
            for got, wanted in zip(case.run(model), outputs, strict=True):
                size = float(wanted.nan_to_num(posinf=0, neginf=0).abs().clamp_max(1e4).max())
                torch.testing.assert_close(got, wanted, rtol=TOLERANCE, atol=TOLERANCE * size)
        except Exception as error:
            faults[case.name] = _brief(error)
    return faults


def _judge(eager: PreTrainedModel, config: PreTrainedConfig, expected: Expected) -> Result:
    with ad.record() as decisions:
        ours = _faults(eager, config, NAME, expected)
    sdpa = _faults(eager, config, "sdpa", expected) if expected else {}
    has_sdpa = "load" not in sdpa
    if ours and not has_sdpa:  # by default transformers gives sdpa to the parts that have it
        sdpa = _faults(eager, config, None, expected)
    if own := {name: x for name, x in ours.items() if name == "load" or name not in sdpa}:
        return Result(Verdict.FAILS, "; ".join(f"{name}: {x}" for name, x in own.items()))
    if ours:
        return Result(Verdict.AS_SDPA, "; ".join(f"{name}: {x}" for name, x in ours.items()))
    if not expected:
        return Result(Verdict.ONLY_LOADS)
    detail = f"{len(decisions)} calls in {' '.join(case.name for case, _ in expected)}"
    if sdpa:
        detail += f"; sdpa fails in {' '.join(sdpa)}" if has_sdpa else "; no sdpa"
    if expected[0][0].part:
        return Result(Verdict.PARTS, detail)
    return Result(Verdict.AGREES if decisions else Verdict.OWN_CODE, detail)


@torch.no_grad()
def check(family: str) -> Result:
    try:
        kind = model_class(family)
    except Exception as error:
        return Result(Verdict.NOT_BUILT, _brief(error))
    if kind is None:
        return Result(Verdict.NO_MODEL)
    problems = []
    fallback: tuple[PreTrainedModel, PreTrainedConfig, Expected] | None = None
    for config in tiny_configs(family):
        try:
            if isinstance(config, Exception):
                raise config
            with torch.device("meta"):
                hollow = build(kind, config, "eager")
            fallback = fallback or (hollow, config, [])
            check_size(hollow)
            torch.manual_seed(0)
            eager = build(kind, config, "eager")
            sharpen(eager)
            expected = _expected(eager)
        except Exception as error:
            problems.append(_brief(error))
            continue
        if expected[0][0].part == "":
            return _judge(eager, config, expected)
        if fallback[2]:
            break
        fallback = eager, config, expected  # only parts ran: the next recipe may run it all
    if fallback is None:
        return Result(Verdict.NOT_BUILT, problems[0])
    result = _judge(*fallback)
    return result if result.detail else result._replace(detail=problems[0])


def check_apart(family: str, seconds: float) -> Result:
    """In a process of its own, since a guessed input may take any time or memory."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        gc.freeze()  # or a collection would copy every page of the parent
        sender.send(check(family))

    process = context.Process(target=work)
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            return Result(Verdict.UNFINISHED, f"no result in {seconds:g} s")
        result: Result = receiver.recv()
        return result
    except EOFError:
        return Result(Verdict.UNFINISHED, "the process died")
    finally:
        process.kill()
        process.join()


def summary(results: Mapping[str, Result]) -> str:
    groups = collections.defaultdict(list)
    for family, result in results.items():
        groups[result.verdict].append(family)
    lines = [f"transformers {transformers.__version__}, torch {torch.__version__}"]
    for verdict in Verdict:
        is_listed = groups[verdict] and verdict not in (Verdict.AGREES, Verdict.NO_MODEL)
        names = f": {' '.join(groups[verdict])}" if is_listed else ""
        lines.append(f"{len(groups[verdict]):4} {verdict.value}{names}")
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("families", nargs="*", help="values of model_type (default: all)")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each family")
    options = parser.parse_args(arguments)
    if unknown := [x for x in options.families if x not in CONFIG_MAPPING]:
        parser.error(f"transformers {transformers.__version__} has no family {', '.join(unknown)}")
    register()
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some configs would fetch a backbone's
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    transformers.logging.set_verbosity(logging.CRITICAL)
    warnings.simplefilter("ignore")
    check("llama")  # so that each process starts with the usual imports done
    results = {}
    for family in options.families or sorted(CONFIG_MAPPING.keys()):
        result = results[family] = check_apart(family, options.timeout)
        print(f"{family:32} {result.verdict.name.lower():10} {result.detail}", flush=True)
    print(summary(results))
    return int(any(x.verdict is Verdict.FAILS for x in results.values()))


if __name__ == "__main__":
    sys.exit(main())
