"""Every registered backend, on random calls that it claims, against the float64 formula."""

import pytest

import attn_dispatch as ad
from attn_dispatch import registry
from attn_dispatch.requirements import Installed
from tests.oracle import assert_matches
from tests.problems import check_if_eligible, random_problem, targets

SHARDS = 8
SEEDS = 400  # for each shard
# Problems for each shard. Each new kind of call costs a backend that compiles some seconds.
QUOTA, COMPILING_QUOTA = 20, 2


@pytest.mark.parametrize("shard", range(SHARDS))
@targets()
def test_backend_matches_the_formula(backend, device, shard):
    compiles = any(isinstance(need, Installed) for need in registry.backends()[backend].requires)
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
