from dataclasses import replace

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.bench import summary
from attn_dispatch.bench.calls import BenchJob, reference_of, time_call
from attn_dispatch.bench.contenders import choose_lineup
from attn_dispatch.bench.floor import count_work
from attn_dispatch.bench.gated_reference import GatedReference
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.peers import gated
from attn_dispatch.bench.problem import UnsupportedError
from attn_dispatch.bench.recorded import problem_of
from attn_dispatch.bench.results import Ceilings, Result, Timing
from attn_dispatch.bench.timing import Track
from attn_dispatch.bench.workloads import CallSpec, Case, load, select_cases
from attn_dispatch.cli.conclusions import summary_text
from attn_dispatch.reporting.report import Report
from tests.backends.optional import fla_stand_in
from tests.bench.cases import CPU
from tests.installs import install, on_the_path

GDN = {"shape": [3, 2, 2, 70, 70, 16], "v_heads": 6, "decay": "head", "delta": True}
KINDS = {
    "gdn": GDN | {"state": True},
    "packed": GDN | {"shape": [1, 2, 2, 70, 70, 16], "docs": 3, "state": True},
    "step": GDN | {"shape": [3, 2, 2, 1, 1, 16], "state": True},
    "kda": {"shape": [1, 2, 2, 40, 40, 16], "decay": "feature", "delta": True},
    "mamba2": {"shape": [2, 2, 2, 70, 70, 16], "v_heads": 8, "dv": 8, "decay": "head"},
    "delta": {"shape": [1, 1, 1, 70, 70, 16], "delta": True},
}


def spec_of(kind, dtype="float32"):
    return CallSpec.model_validate({"dtype": dtype, **KINDS[kind]})


def problem(kind, training=True, dtype="float32"):
    return problem_of(Pattern(spec_of(kind, dtype), CPU), training)


def verdict_on(case, entry):
    return GatedReference(case).check(entry, zero_empty_rows=True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_chunks_of_the_reference_are_the_recurrence(kind):
    case = problem(kind, dtype="float64")
    verdict = verdict_on(case, case.dispatched(backend="naive"))
    assert max(verdict.errors.values()) < 1e-12
    assert len(verdict.errors) == 1 + case.spec.state + len(case.tensors)


@pytest.mark.parametrize("name", ["q", "k", "v", "decay", "beta", "state"])
def test_a_gradient_that_is_a_tenth_off_is_wrong(name):
    case = problem("step", dtype="bfloat16")
    case.leaves[name].register_hook(lambda gradient: gradient * 1.1)
    verdict = verdict_on(case, case.dispatched())
    assert verdict.tensor == f"d{name}" and verdict.error > verdict.limit


@pytest.mark.parametrize(("head", "factor"), [(5, 1.1), (4, torch.nan)])
def test_a_final_state_that_is_off_in_one_head_is_wrong(head, factor):
    case = problem("step", training=False, dtype="bfloat16")
    out, state = case.dispatched().with_state()
    state[:, head] *= factor
    verdict = verdict_on(case, replace(case.dispatched(), with_state=lambda: (out, state)))
    assert verdict.tensor == "the final state" and verdict.error > verdict.limit


@pytest.mark.parametrize("kind", ["gdn", "kda", "mamba2", "step"])
def test_fla_is_given_the_case(kind, tmp_path):
    case = problem(kind, training=kind != "step")
    serves, sits_out = (gated.chunks, gated.recurrent)[:: -1 if kind == "step" else 1]
    with on_the_path(tmp_path):
        install(tmp_path, "fla-core", "0.6.2", fla_stand_in.files())
        entry = serves(case)
    verdict = verdict_on(case, entry)
    assert verdict.error <= verdict.limit, verdict
    assert len(entry.inputs) == len(case.leaves) and all(x.is_contiguous() for x in entry.inputs)
    with pytest.raises(UnsupportedError):
        sits_out(case)


@pytest.mark.parametrize("mode", ["forward", "backward"])
def test_a_case_is_checked_and_timed(mode):
    job = BenchJob(Case("c", "g", spec_of("step", "bfloat16")), mode, choose_lineup([], []), 0)
    result = time_call(Track(CPU), job, Ceilings(copy_bandwidth=1e9, matmul={"bfloat16": 1e12}))
    assert not [t for t in result.timings if t.status not in ("ok", "unsupported")]
    ours = result.timing("attention")
    assert ours.wall > 0 and 0 < ours.errors["the output"] < 2**-8 and result.memory_bound
    assert result.timing("sdpa").note == "has no gates"


def test_the_shipped_cases_do_not_wait_for_the_recurrence():
    cases = select_cases(load(), [], ["gated"])
    assert len(cases) == 5 and not any(case.in_suite for case in cases)
    for case in cases:
        decision = problem_of(Pattern(case.spec, torch.device("meta")), False).explain(gpu="H100")
        decision = replace(decision, eligible=decision.eligible | {"a kernel": 5e-3})
        excuses = choose_lineup([], []).backend_excuses(decision)
        assert ("naive" in excuses) == (case.name != "gdn-step")


def test_work():
    pattern = Pattern(spec_of("step", "bfloat16"), CPU)
    state, rows, gates = 3 * 6 * 16 * 16, 3 * (2 + 2 + 6 + 6) * 16, 3 * 6 * 2
    assert count_work(pattern, False) == (6 * state, 2 * rows + 4 * gates + 8 * state)
    assert count_work(pattern, True) == tuple(3 * n for n in count_work(pattern, False))


def test_error_and_memory_are_set_against_the_least_of_any_peer():
    def timing(name, kind, peak, out, dq):
        errors = {"the output": out, "dq": dq}
        return Timing(contender=name, kind=kind, wall=1, peak_bytes=peak, errors=errors)

    timings = [timing("attention", "attention", 3, 2, 3)]
    timings += [timing("one", "peer", 4, 2, 4), timing("other", "peer", 6, 4, 2)]
    result = Result.of(Case("c", "g", spec_of("gdn")), "backward", timings=timings)
    assert summary.error_over_peers(result) == (1.5, "dq")
    assert summary.memory_over_peers(result) == 0.75
    assert "c backward 0.75x 1.50x dq" in " ".join(summary_text([result]).split())


@pytest.mark.parametrize("kind", [*KINDS, "in place"])
def test_a_recorded_call_comes_back_whole_and_is_checked(kind, tmp_path):
    case = problem(kind if kind in KINDS else "step", kind in KINDS, "bfloat16")
    tensors, options = case.arguments
    if kind == "in place":
        options["linear"] = replace(options["linear"], in_place=True)
    decision = ad.explain(*tensors, **options)
    Report([decision]).save_workloads(tmp_path / "calls.toml")
    (saved,) = load(tmp_path / "calls.toml")
    again = problem_of(Pattern(saved.spec, CPU), saved.spec.train)
    assert again.explain().call == decision.call
    reference = reference_of(again)
    for _ in range(2 if kind == "in place" else 1):
        verdict = reference.check(again.dispatched(), zero_empty_rows=True)
        assert verdict.error <= verdict.limit < 0.1, verdict
