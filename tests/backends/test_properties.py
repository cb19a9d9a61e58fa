"""Every registered backend, on random calls that it claims, against the float64 formula."""

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch import registry
from attn_dispatch.machine import machine_of
from attn_dispatch.requirements import Installed
from tests.oracle import assert_matches
from tests.problems import BACKENDS, check_if_eligible, qkv, random_problem

SHARDS = 8
SEEDS = 400  # for each shard
# Problems for each shard. Each new kind of call costs a backend that compiles some seconds.
QUOTA, COMPILING_QUOTA = 30, 3


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("backend", BACKENDS)
def test_backend_matches_the_formula(backend, device, shard):
    call = ad.explain(*qkv(device=device)).call
    candidate = registry.backends()[backend]
    reasons = candidate.rejections(call, machine_of(torch.device(device)))
    if any(reason.code in ("device", "sm", "unavailable") for reason in reasons):
        pytest.skip(f"{backend} does not run on this {device}")
    compiles = any(isinstance(need, Installed) for need in candidate.requires)
    checked, failures = 0, []
    for seed in range(shard * SEEDS, (shard + 1) * SEEDS):
        tensors, options = random_problem(seed, device)
        try:
            checked += check_if_eligible(backend, *tensors, **options)
        except Exception as error:
            checked += 1
            call = ad.explain(*tensors, **options).call
            failures.append(f"seed {seed}: {call}: {type(error).__name__}: {error}")
        if checked == (COMPILING_QUOTA if compiles else QUOTA):
            break
    assert not failures, "\n".join(failures)
    assert checked, f"no random problem reaches {backend}: widen tests/problems.py"


@pytest.mark.parametrize("seed", range(12))
def test_the_dispatchers_own_choice_matches_the_formula(device, seed):
    ad.configure(strict=True)
    tensors, options = random_problem(seed, device)
    assert_matches(ad.attention, *tensors, **options)
