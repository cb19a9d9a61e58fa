"""Every registered backend, on random calls that it claims, against the float64 formula."""

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends._shared import pieces, plain
from attn_dispatch.contract import registry
from attn_dispatch.contract.requirements import Installed
from tests.disguises import disguised, harder_problem
from tests.oracle import assert_matches
from tests.problems import check_if_eligible, on, random_problem, serving_problem, targets

SHARDS = 8
SEEDS = 400  # for each shard
# Problems for each shard. Each new kind of call costs a backend that compiles some seconds.
QUOTA, COMPILING_QUOTA, CPU_SWEEP_QUOTA = 20, 2, 5


def check_shard(backend, device, shard, quota, problem, through):
    compiles = any(isinstance(need, Installed) for need in registry.backends()[backend].requires)
    checked, failures = 0, []
    for seed in range(shard * SEEDS, (shard + 1) * SEEDS):
        tensors, options = problem(seed, device)
        try:
            checked += check_if_eligible(backend, *tensors, through=through, **options)
        except Exception as error:
            checked += 1
            call = ad.explain(*tensors, **options).call
            failures.append(f"seed {seed}: {call}: {type(error).__name__}: {error}")
        if checked == (COMPILING_QUOTA if compiles else quota):
            break
    assert not failures, "\n".join(failures)
    assert checked, f"no random problem reaches {backend}: widen tests/problems.py"


@pytest.mark.parametrize("shard", range(SHARDS))
@targets()
def test_backend_matches_the_formula(backend, device, shard):
    check_shard(backend, device, shard, QUOTA, random_problem, on)


@pytest.mark.parametrize("shard", range(SHARDS, 2 * SHARDS))
@targets()
def test_sweep_of_options_strides_and_values(backend, device, shard):
    quota = CPU_SWEEP_QUOTA if device == "cpu" else QUOTA
    check_shard(backend, device, shard, quota, harder_problem, disguised)


@pytest.mark.parametrize("shard", [0, pytest.param(1, marks=pytest.mark.any_torch)])
@pytest.mark.parametrize("backend", ["naive", "gather_picked", "chunked_scaled"])
def test_picked_keys_and_8_bit_caches(backend, device, shard, monkeypatch):
    if shard:  # many slices
        monkeypatch.setitem(plain.SLICE_SCORES, device, 2**15)
    check_shard(backend, device, shard, 12, serving_problem, on)


@pytest.mark.gpu
def test_picked_keys_and_8_bit_caches_in_the_fused_kernel():
    check_shard("triton_fused", "cuda", 0, 12, serving_problem, on)


def test_sweep_of_the_repairs_that_a_gpu_uses(monkeypatch):
    def with_seqlens(seed, device):
        # Not float32, in which a sequence of one key tests the kernel's rounding, not the repairs.
        problems = (harder_problem(SEEDS * seed + i, device) for i in range(SEEDS))
        return next(p for p in problems if "seqlens" in p[1] and p[0][0].dtype != torch.float32)

    monkeypatch.setattr(pieces, "can_cut", lambda _: False)
    check_shard("torch_sdpa", "cpu", 1, QUOTA, with_seqlens, disguised)


@pytest.mark.parametrize("seed", range(12))
def test_the_dispatchers_own_choice_matches_the_formula(device, seed):
    ad.configure(strict=True)
    tensors, options = random_problem(seed, device)
    assert_matches(ad.attention, *tensors, **options)
