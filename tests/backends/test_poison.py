"""A kernel that writes nothing leaves NaN behind, in every test."""

from unittest import mock

import pytest

from tests.backends.triton_cases import CAUSAL, Case, train_once
from tests.backends.triton_workers import interpreted

pytest.importorskip("triton")

from attn_dispatch.backends._runtime import launch
from attn_dispatch.backends.triton_fused import plan


def unwritten_results_are_nan(device):
    plan.plan_for.cache_clear()
    with mock.patch.object(launch, "launch"):
        results = train_once(Case((1, 2, 1, 21, 23, 16), options=CAUSAL), device)
    plan.plan_for.cache_clear()
    return all(result.isnan().all() for result in results)


def test_in_the_interpreter():
    assert interpreted(unwritten_results_are_nan, "cpu")


@pytest.mark.gpu
def test_on_the_gpu():
    assert unwritten_results_are_nan("cuda")
