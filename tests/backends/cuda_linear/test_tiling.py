import itertools
import random

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends.cuda_linear.tiling import split_for, tiling_for
from attn_dispatch.machine import imagined
from tests.backends.cuda_linear.calls import ARCHITECTURES


@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_every_width_fits_shared_memory(sm):
    machine = imagined(sm)
    outers = (1, 16, 17, 48, 64, 100, 128, 256, 266, 512)
    for inner, outer, itemsize, rows in itertools.product(range(1, 513), outers, (2, 4), (1, 999)):
        tiling = tiling_for(inner, outer, itemsize, rows, machine)
        assert tiling.shared_bytes(itemsize) <= machine.shared_memory
        assert tiling.inner_warps * tiling.warp_inner >= inner
        assert tiling.threads <= 512
        assert not (tiling.tensor_cores and (sm == 75 or itemsize == 4))


def test_segments_cover_the_sequence_and_none_is_empty():
    generator = random.Random(0)
    for _ in range(2000):
        rows, blocks = int(2 ** generator.uniform(0, 30)), int(2 ** generator.uniform(0, 9))
        split = split_for(rows, blocks, imagined(90))
        assert split.parts * split.part_length < rows <= split.segments * split.segment_length
        assert split.segments == 1 or split.part_length % 64 == 0


def test_only_few_heads_are_split():
    assert split_for(65_536, 8, imagined(90)).segments == 16
    assert split_for(65_536, 128, imagined(90)).segments == 1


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
