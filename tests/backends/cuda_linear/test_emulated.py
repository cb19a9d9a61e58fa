"""The kernels' logic, on a CPU."""

import dataclasses
import functools
import shutil

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch import torch_private
from attn_dispatch.backends import cuda_linear
from attn_dispatch.backends._runtime import driver, nvrtc
from attn_dispatch.contract.machine import imagined
from tests.backends import linear_cases
from tests.backends.cuda_linear.emulator import Emulator
from tests.backends.linear_cases import Case

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def attention_on(emulator, monkeypatch):
    def attention(sm):
        machine = dataclasses.replace(imagined(sm), multiprocessors=12)
        monkeypatch.setattr(cuda_linear, "machine_of", lambda device: machine)
        monkeypatch.setattr(
            cuda_linear, "_passes", functools.cache(cuda_linear._passes.__wrapped__)
        )
        monkeypatch.setattr(nvrtc, "load", lambda kernel, device: emulator.load(kernel, sm))
        monkeypatch.setattr(driver, "library", lambda: emulator)
        monkeypatch.setattr(torch_private, "raw_stream", lambda index: 0)
        monkeypatch.setattr(torch_private, "current_gpu", lambda: 0)
        monkeypatch.setattr(cuda_linear.CudaLinear, "requires", ())
        return functools.partial(ad.attention, backend="cuda_linear")

    return attention


@pytest.mark.parametrize(
    ("sm", "case"),
    [
        (90, Case(BF16, 150, 64, 64, None, batch=2, heads=2, layout="bshd")),
        (90, Case(BF16, 70, 128, 128, "relu", state=True, normalize=False)),
        (90, Case(FP16, 800, 24, 40, batch=2, group=2, state=True, padded=True)),
        (86, Case(BF16, 50, 266, 72, state=True, shifted=True)),
        (75, Case(FP16, 530, 31, 70, group=3, state=True, padded=True)),
        (80, Case(FP32, 45, 72, 20, heads=2, state=True)),
        (90, Case(BF16, 1, 64, 64, heads=2, group=2, state=True)),
    ],
    ids=str,
)
@pytest.mark.any_torch
def test_matches_the_formula(attention_on, sm, case):
    case.check(attention_on(sm))


@pytest.mark.parametrize(("mean", "earlier"), [(16, 0), (2, 200_000)])
@pytest.mark.parametrize(
    ("sm", "case"),
    [
        (90, Case(BF16, 150, 64, 64, None, batch=2, heads=2, layout="bshd")),
        (90, Case(FP16, 800, 24, 40, batch=2, group=2, padded=True)),
        (86, Case(BF16, 50, 266, 72, shifted=True)),
    ],
    ids=str,
)
@pytest.mark.any_torch
def test_values_with_a_mean(attention_on, sm, case, mean, earlier):
    linear_cases.check_values_with_a_mean(attention_on(sm), case, mean, earlier)


def test_values_with_a_mean_when_compiled(attention_on):
    compiled = torch.compile(attention_on(90), backend="aot_eager", fullgraph=True)
    case = Case(BF16, 150, 64, 64, None, batch=2, heads=2, layout="bshd")
    linear_cases.check_values_with_a_mean(compiled, case, 2, 200_000)


@pytest.mark.any_torch
def test_pieces_equal_one_call(attention_on):
    case = Case(FP16, 90, 24, 40, batch=2, group=2, state=True, padded=True)
    linear_cases.check_pieces_equal_one_call(attention_on(90), case, [7, 40])


@pytest.mark.any_torch
def test_empty_rows_and_nan(attention_on):
    linear_cases.check_empty_rows_and_nan(attention_on(90), BF16)
