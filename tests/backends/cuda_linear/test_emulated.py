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
from attn_dispatch.backends.cuda_linear import scan
from attn_dispatch.contract.machine import imagined
from tests.backends import linear_cases
from tests.backends.cuda_linear.emulator import Emulator
from tests.backends.linear_cases import Case
from tests.oracle import formula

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
        (75, Case(FP16, 530, 31, 70, group=3, padded=True)),
    ],
    ids=str,
)
@pytest.mark.any_torch
def test_values_with_a_mean(attention_on, sm, case, mean, earlier):
    linear_cases.check_values_with_a_mean(attention_on(sm), case, mean, earlier)


SPLIT = Case(FP16, 800, 24, 40, batch=2, group=2, padded=True)
TOKENS = torch.arange(SPLIT.length)[:, None]


@pytest.mark.parametrize(
    "mean",
    [TOKENS / 8, 64 * (TOKENS > 700), 64 * (torch.arange(40) == 37), 32 * (TOKENS / 60).sin()],
    ids=["drifts", "comes late", "in one feature", "swings"],
)
@pytest.mark.any_torch
def test_values_with_a_mean_that_varies(attention_on, mean):
    linear_cases.check_values_with_a_mean(attention_on(90), SPLIT, mean, 0)


@pytest.mark.any_torch
def test_values_with_a_mean_and_a_loss_on_one_token_of_one_head(attention_on):
    tensors, options = SPLIT.arguments()
    tensors[2] += 16
    attention, exact = (
        lambda *tensors, function=function, **options: function(*tensors, **options)[1, 1, 611]
        for function in (attention_on(90), formula)
    )
    errors = linear_cases.gradient_errors(attention, exact, tensors, options)
    assert all(error < torch.finfo(FP16).eps for error in errors), errors


@pytest.mark.parametrize(("mean", "earlier"), [(0, 0), (0, 10**9), (1, 0)])
@pytest.mark.any_torch
def test_only_values_with_a_mean_are_repaired(attention_on, monkeypatch, mean, earlier):
    tensors, options = Case(BF16, 150, 64, 64, None, batch=2, heads=2, layout="bshd").arguments()
    tensors[2] += mean
    state = ad.LinearState(earlier**0.5 * torch.randn(2, 2, 64, 64), torch.ones(2, 2, 64) * earlier)
    options["linear"] = ad.Linear(None, state=state)
    query, seed = tensors[0].requires_grad_(), torch.randn_like(tensors[2])

    def dq():
        return torch.autograd.grad(attention_on(90)(*tensors, **options), query, seed)[0]

    usual, run = dq(), scan.Scan.run
    monkeypatch.setattr(scan.Scan, "run", lambda x, *a, **k: None if x.repairs else run(x, *a, **k))
    assert torch.equal(usual, dq()) == (mean == 0)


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
