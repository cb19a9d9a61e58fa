from dataclasses import replace

import pytest
import torch

from attn_dispatch.bench.reference import Reference
from attn_dispatch.bench.results import Timing
from tests.bench.cases import KINDS, problem_of


def judged(problem, entry, zero_empty_rows=True):
    timing = Timing(contender="x", kind="backend")
    Reference(problem).check(entry, zero_empty_rows=zero_empty_rows).record(timing)
    return timing


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_call_and_the_reference_mean_the_same(kind, dtype):
    problem = problem_of(kind, training=True, dtype=dtype)
    timing = judged(problem, problem.dispatched(backend="naive"))
    assert timing.status == "ok"
    assert timing.error < (1e-5 if dtype == "float32" else 2e-2)


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("causal", {"is_causal": False}),
        ("bottom_right", {"align": "top_left"}),
        ("window", {"window": (8, 0)}),
        ("softcap", {"softcap": None}),
        ("sinks", {"sinks": None}),
        ("key_padding", {"attn_mask": None}),
        ("blocks", {"attn_mask": None}),
        ("prefix_lm", {"mask_mod": None, "is_causal": True}),
        ("forgetting", {"score_mod": None}),
    ],
)
def test_a_dropped_option_is_wrong(kind, mistake):
    problem = problem_of(kind, dtype="bfloat16")
    entry = problem.dispatched()
    timing = judged(problem, replace(entry, call=lambda: entry.call(**mistake)))
    assert timing.status == "wrong"
    assert timing.note.startswith("the output is off by")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("causal", "dq"),
        ("linear", "dk"),
        ("causal", "dv"),
        ("trainable_bias", "dbias"),
        ("sinks", "dsinks"),
        ("picked_latent", "dk"),
        ("relative_bias", "dcaptured"),
        ("forgetting", "dcaptured"),
    ],
)
def test_a_gradient_that_is_a_tenth_off_is_wrong(kind, name):
    problem = problem_of(kind, training=True, dtype="bfloat16")
    problem.leaves[name[1:]].register_hook(lambda gradient: gradient * 1.1)
    timing = judged(problem, problem.dispatched())
    assert (timing.status, timing.note.split()[0]) == ("wrong", name)


def test_nan_in_a_row_that_is_not_sampled_is_wrong():
    problem = problem_of("causal")
    row = min(set(range(72)) - set(Reference(problem).rows.tolist()))
    entry = problem.dispatched()
    spoilt = replace(entry, call=lambda: entry.call().index_fill(2, torch.tensor(row), torch.nan))
    assert judged(problem, spoilt).note == "the output holds NaN or infinity"


def test_only_peers_may_fill_rows_without_keys():
    problem = problem_of("empty_rows")
    entry = problem.dispatched()
    filled = replace(entry, call=lambda: entry.call().index_fill(2, torch.tensor(0), 3.0))
    assert judged(problem, filled, zero_empty_rows=False).status == "ok"
    assert judged(problem, filled, zero_empty_rows=True).status == "wrong"
