"""`mask_mod` and `score_mod` in the decode kernel."""

import contextlib
import functools

import pytest
import torch

from tests.backends._tiled.searching import by_member, window
from tests.backends.interpreting import on
from tests.backends.triton_decode import cases
from tests.backends.triton_decode.cases import CASES, LATENT, SCALED
from tests.backends.triton_workers import SHARED_MEMORY, shared_memory_used
from tests.functions import strict_problem
from tests.oracle import assert_matches

pytest.importorskip("triton")


def by_head(device):
    table = torch.linspace(-2, 2, 16 * 9, device=device).view(16, 9)
    return lambda score, b, h, p, j: torch.tanh(score) * 2 + table[h, (p - j + b) % 9]


def every_third(device):
    return lambda b, h, p, j: (j + h + b) % 3 == 0


FUNCTIONS = {
    "a window over splits": (CASES["draft"], {"mask_mod": window}),
    "beside a mask and a bias": (CASES["holes and bias"], {"mask_mod": by_member}),
    "beside a mask": (CASES["left padding"], {"mask_mod": every_third, "score_mod": by_head}),
    "lengths": (CASES["window, sinks, cap and alibi"], {"score_mod": by_head}),
    "paged prefill": (SCALED["prefill in 8 bits"], {"mask_mod": window, "score_mod": by_head}),
    "latent": (LATENT["latent pages"], {"mask_mod": every_third}),
}


def run(name, check, sm, device):
    case, makers = FUNCTIONS[name]
    tensors, options = case.build(device)
    options |= {keyword: make(device) for keyword, make in makers.items()}
    with cases.planned_for(sm) if device == "cpu" else contextlib.nullcontext():
        check(*tensors, **options)


matches = functools.partial(assert_matches, cases.attention, backward=False)


@pytest.mark.any_torch
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_matches_the_formula(name, device):
    on(device, run, name, matches, 90)


def check_strict(kind, device):
    tensors, options = strict_problem(kind)
    with cases.planned_for(90):
        matches(*tensors, **options)


@pytest.mark.any_torch
@pytest.mark.parametrize("kind", ["lengths", "paged"])
def test_no_index_is_outside_the_call(kind):
    on("cpu", check_strict, kind)


def test_it_compiles_within_shared_memory():
    used = shared_memory_used(86, run, "beside a mask", cases.attention, 86, "cpu")
    assert 0 < dict(used)["decode"] <= SHARED_MEMORY[86]
