import itertools
import random

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends.cuda_linear import plan
from attn_dispatch.contract.machine import imagined
from tests.backends.cuda_linear.calls import ARCHITECTURES, linear_call


@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_every_width_fits_shared_memory(sm):
    machine = imagined(sm)
    features = (1, 17, 48, 64, 65, 100, 128, 129, 200, 256, 266, 330, 400, 500, 512)
    dtypes = torch.float16, torch.bfloat16, torch.float32
    for shape in itertools.product(dtypes, features, features[:10], (1, 999), (1, 40, 200)):
        call = linear_call(*shape)
        for each in (plan.forward_plan(call, machine), *plan.backward_plans(call, machine)):
            for job, tiling in each.scan.jobs + each.sums.jobs:
                assert tiling.shared_bytes(job) <= machine.shared_memory
                assert tiling.inner_warps * tiling.warp_inner >= job.inner
                assert tiling.threads <= 512
                assert not (job.tensor_cores and (sm == 75 or call.dtype == torch.float32))


def split_of(length, heads):
    call = linear_call(torch.bfloat16, 64, 64, length, heads)
    return plan.forward_plan(call, imagined(90)).split


def test_segments_cover_the_sequence_and_none_is_empty():
    generator = random.Random(0)
    for _ in range(2000):
        rows = int(2 ** generator.uniform(0, 30))
        split = split_of(rows, heads=int(2 ** generator.uniform(0, 9)))
        assert split.parts * split.part_length < rows <= split.segments * split.segment_length
        assert split.segments == 1 or split.part_length % 64 == 0


def test_only_few_heads_are_split():
    assert split_of(65_536, heads=8).segments == 16
    assert split_of(65_536, heads=128).segments == 1


def explain(gpu="sm86", length=4096, keys=None, features=64, values=64, **options):
    shapes = (length, features), (keys or length, features), (keys or length, values)
    tensors = (torch.empty(2, 8, *shape, dtype=torch.float16, device="meta") for shape in shapes)
    return ad.explain(*tensors, linear=ad.Linear(), gpu=gpu, **{"is_causal": True} | options)


@pytest.mark.parametrize("sm", ARCHITECTURES)
@pytest.mark.parametrize("length", [1, 4096])
def test_it_is_the_first_choice(sm, length):
    assert explain(f"sm{sm}", length).chosen == "cuda_linear"


@pytest.mark.parametrize(
    ("changes", "code", "got"),
    [
        ({"gpu": "sm70"}, "sm", "sm70"),
        ({"features": 513}, "head_dim", "513 features"),
        ({"values": 257}, "head_dim", "value dim 257"),
        ({"is_causal": False}, "feature", "is_causal=False"),
        ({"keys": 5000}, "feature", "4096 queries and 5000 keys"),
        ({"length": 2**31}, "seqlen", str(2**35)),
    ],
)
def test_past_its_limits_chunked_linear_takes_over(changes, code, got):
    decision = explain(**changes)
    assert [(x.code, x.got) for x in decision.rejected["cuda_linear"]] == [(code, got)]
    assert decision.chosen == "chunked_linear"
