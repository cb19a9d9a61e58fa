"""The tiled kernels compile for each card, fit its shared memory, and take our arguments."""

from dataclasses import replace

import pytest
import torch

import attn_dispatch as ad
from tests.backends.triton_cases import CAUSAL, FUSED, LONG, SPARSE, TALL, Case, check, train_once
from tests.backends.triton_workers import SHARED_MEMORY, interpreted, shared_memory_used

pytest.importorskip("triton")


def dense(dim, dtype=torch.float16, **fields):
    return Case((1, 2, 1, 256, 256, dim), dtype, **fields)


WIDE_BIAS = {"bias": "1hqk", "bias_dtype": torch.float32}
# The tiles that come nearest to each size of shared memory.
LARGEST = {
    "sm75 d256": (75, dense(256)),
    "sm86 d256 bias": (86, dense(256, **WIDE_BIAS)),
    "sm86 d256 float32": (86, dense(256, torch.float32)),
    "sm90 packed": (90, FUSED["packed"]),
    "sm90 block 64 with masks": (90, SPARSE["block 64 with masks"]),
    "sm90 three warp groups": (90, TALL[3]),
    "sm90 three warp groups, causal": (90, TALL["3, causal"]),
    "sm90 four warp groups": (90, TALL[4]),
    "sm90 bias and sinks with gradients": (
        90,
        Case((2, 2, 1, 49, 49, 32), bias="1hqk", bias_grad=True, sinks=True),
    ),
    "sm90 d128 bias": (90, dense(128, **WIDE_BIAS)),
    "sm90 d128 float32": (90, dense(128, torch.float32)),
    "sm90 d80": (90, TALL["3, wide and causal"]),
    "sm90 d192 and d128": (90, dense(192, value_dim=128)),
    "sm90 long rows": (90, LONG["a window"]),
    "sm90 d256": (90, dense(256)),
    "sm90 d512": (90, dense(512)),
}
# With more than one stage, Triton fails on these.
FLAGGED = {
    "sm100 mask and bias": (100, dense(64, mask="b11k", bias_grad=True, **WIDE_BIAS)),
    "sm100 block 112": (100, dense(64, block=112)),
}
CASES = {f"sm{sm} fused": (sm, dense(128, options=CAUSAL)) for sm in SHARED_MEMORY}
CASES |= {f"sm{sm} sparse": (sm, dense(64, block=512)) for sm in (75, 86, 90, 100)}
CASES |= LARGEST | FLAGGED
ON_EACH_TRITON = {"sm75 fused", "sm86 fused", *FLAGGED, *(x for x in CASES if CASES[x][0] == 90)}


@pytest.mark.parametrize(
    "name",
    [x if x in ON_EACH_TRITON else pytest.param(x, marks=pytest.mark.any_torch) for x in CASES],
)
def test_kernels_compile_within_shared_memory(name):
    sm, case = CASES[name]
    used = shared_memory_used(sm, train_once, replace(case, sm=sm))
    for_queries = "end_query_sums" if name == "sm90 long rows" else "query_gradient"
    assert {"attend", for_queries, "key_value_gradients"} <= dict(used).keys()
    assert max(size for _, size in used) <= SHARED_MEMORY[sm]


@pytest.mark.any_torch
@pytest.mark.parametrize(
    ("sm", "dtype", "dim"),
    [
        (75, torch.float16, 64),
        (86, torch.float16, 128),
        (86, torch.float32, 64),
        (100, torch.float16, 64),
    ],
)
def test_the_tiles_of_other_cards_match_the_formula(sm, dtype, dim):
    interpreted(check, Case((1, 1, 1, 135, 140, dim), dtype, options=CAUSAL, mask="11qk", sm=sm))


@pytest.mark.parametrize(
    ("sm", "dtype", "dim", "trains", "fits"),
    [
        (75, torch.float16, 512, False, True),
        (75, torch.float16, 512, True, False),
        (75, torch.float32, 256, True, False),
        (86, torch.float16, 512, True, True),
        (86, torch.float32, 512, False, True),
        (86, torch.float32, 512, True, False),
        (80, torch.float32, 512, True, True),
    ],
)
def test_rows_too_wide_for_a_card_are_refused(sm, dtype, dim, trains, fits):
    x = torch.empty(1, 2, 256, dim, dtype=dtype, device="meta", requires_grad=trains)
    assert ("triton_fused" in ad.explain(x, x, x, gpu=sm).eligible) == fits
