import dataclasses
import functools
import threading

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends import cuda_linear
from attn_dispatch.backends._runtime import nvrtc
from attn_dispatch.contract.machine import imagined
from tests.backends import linear_cases
from tests.backends.linear_cases import Case
from tests.oracle import assert_close

pytestmark = pytest.mark.gpu
attention = functools.partial(ad.attention, backend="cuda_linear")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

CASES = [
    Case(BF16, 2048, 64, 64, None, batch=2, heads=4),
    Case(BF16, 1000, 128, 128, heads=3, layout="bshd", state=True),
    Case(BF16, 1500, 256, 64, "relu", batch=2, padded=True),
    Case(BF16, 333, 266, 64, None, heads=2, state=True),
    Case(BF16, 600, 512, 256, group=2, state=True),
    Case(BF16, 97, 31, 7, batch=3, heads=50, shifted=True, normalize=False, state=True),
    Case(BF16, 1, 64, 64, batch=4, heads=2, group=4, state=True, padded=True),
    Case(FP16, 2048, 64, 64, batch=2, heads=2, group=3, state=True, padded=True),
    Case(FP16, 130, 200, 136, "relu", layout="bshd"),
    Case(FP32, 64, 8, 8, batch=2, heads=2),
    Case(FP32, 3000, 64, 64, heads=2, group=2, state=True, padded=True),
    Case(FP32, 70, 511, 255, None, state=True),
    Case(FP32, 8, 16, 16, batch=70_000),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_formula(case):
    case.check(attention, "cuda")


@pytest.fixture
def as_sm75(monkeypatch):
    """Plans for sm75, and runs sm75's PTX, which the driver translates for the GPU at hand."""
    monkeypatch.setattr(cuda_linear, "machine_of", lambda device: imagined(75))
    monkeypatch.setattr(cuda_linear, "_passes", functools.cache(cuda_linear._passes.__wrapped__))
    monkeypatch.setattr(nvrtc, "load", functools.cache(nvrtc.load.__wrapped__))
    monkeypatch.setattr(
        nvrtc, "binary", lambda kernel, sm: nvrtc.compile_kernel(kernel, "compute_75")
    )


@pytest.mark.parametrize(
    "case",
    [
        Case(FP16, 700, 64, 64, heads=2, group=2, state=True, padded=True),
        Case(BF16, 100, 266, 40, "relu"),
        Case(FP32, 50, 512, 256, None, state=True),
    ],
    ids=str,
)
def test_the_sm75_path(as_sm75, case):
    case.check(attention, "cuda")


@pytest.mark.parametrize("cuts", [[4], [15, 16, 17, 700]])
def test_pieces_equal_one_call(cuts):
    case = Case(BF16, 1400, 64, 64, batch=2, heads=2, state=True)
    linear_cases.check_pieces_equal_one_call(attention, case, cuts, "cuda")


def test_float16_at_65536_tokens():
    linear_cases.check_float16_at_65536_tokens(attention, "cuda", width=64)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("heads", "length", "mean"), [(2, 200_000, 2), (2, 2048, 16), (144, 16_384, 2)]
)
def test_values_with_a_mean(dtype, heads, length, mean):
    """With 144 heads no sequence is split, so one sum runs through all its keys."""
    tensors = torch.randn(3, 1, heads, length, 64, dtype=dtype, device="cuda")
    tensors[2] += mean
    exact = functools.partial(ad.attention, backend="chunked_linear")
    options = {"is_causal": True, "linear": ad.Linear("elu")}
    errors = linear_cases.gradient_errors(attention, exact, tensors, options)
    assert all(error < 2 * torch.finfo(dtype).eps for error in errors), errors


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_empty_rows_and_nan(dtype):
    linear_cases.check_empty_rows_and_nan(attention, dtype, "cuda")


def test_a_step_is_one_launch(nan_before_kernels):
    nan_before_kernels.undo()
    tensors, options = Case(BF16, 1, 64, 64, heads=8, state=True).arguments("cuda")
    attention(*tensors, **options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        attention(*tensors, **options)
        torch.cuda.synchronize()
    on_device = [x.name for x in profile.events() if x.device_type.name == "CUDA"]
    assert on_device == ["linear_scan"]


def forward_and_backward(tensors, options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = attention(*leaves, **options)
    return output, *torch.autograd.grad(output, leaves, leaves[0])


def test_graph_capture_on_a_side_stream():
    tensors, options = Case(BF16, 1400, 64, 64, heads=2).arguments("cuda")
    forward_and_backward(tensors, options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = forward_and_backward(tensors, options)
    for x in tensors:
        x.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, forward_and_backward(tensors, options)))


def test_a_thread_that_has_no_context():
    tensors, options = Case(BF16, 100, 64, 64).arguments("cuda")
    results = [attention(*tensors, **options)]
    thread = threading.Thread(target=lambda: results.append(attention(*tensors, **options)))
    thread.start()
    thread.join()
    assert torch.equal(*results)


def test_compiled():
    case = Case(BF16, 1400, 64, 64, heads=2, state=True)
    case.check(torch.compile(attention, backend="aot_eager", fullgraph=True), "cuda")


@pytest.mark.parametrize(("length", "group"), [(65_536, 1), (655_360, 1), (65_536, 8)])
def test_peak_memory_with_backward(length, group):
    tensors, options = Case(BF16, 1024, 64, 64, heads=2, group=group).arguments("cuda")
    forward_and_backward(tensors, options)
    leaves = [x.repeat(1, 1, length // 1024, 1).requires_grad_() for x in tensors]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = attention(*leaves, **options)
    output.backward(torch.randn_like(output))
    ratio = (torch.cuda.max_memory_allocated() - before) / sum(x.nbytes for x in leaves)
    print(f"peak extra memory is {ratio:.2f} times the inputs")
    assert ratio <= 3


def test_offsets_past_2_to_the_32():
    case = Case(BF16, 96, 64, 64)
    tensors, options = case.arguments("cuda")
    stride = 2**31 // 90 // 8 * 8
    storage = torch.empty(case.length * stride, dtype=BF16, device="cuda")
    spread = [
        storage.as_strided(x.shape, (0, 0, stride, 1), 64 * i).copy_(x)
        for i, x in enumerate(tensors)
    ]
    results = (forward_and_backward(x, options) for x in (spread, tensors))
    assert all(map(torch.equal, *results))


def test_a_long_sequence_agrees_with_float64():
    case = Case(BF16, 65_536, 64, 64, heads=2)
    tensors, options = case.arguments("cuda")
    options["linear"] = dataclasses.replace(options["linear"], return_state=True)
    output, state = attention(*tensors, **options)
    wide = (x.double() for x in tensors)
    exact, exact_state = ad.attention(*wide, **options, backend="chunked_linear")
    for got, expected in zip((output, *state), (exact, *exact_state), strict=True):
        assert_close(got, expected, expected, BF16)
    tail = slice(-1024, None)
    assert (output - exact)[:, :, tail].norm() < 0.01 * exact[:, :, tail].norm()
