"""flash-attn 4 and xformers. Each flash-attn 4 case compiles for seconds, so each tests much."""

import math

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract.machine import installed
from tests.installs import install, on_the_path
from tests.oracle import assert_matches
from tests.problems import check_if_eligible, on, qkv

DISTRIBUTIONS = {"flash_attn4": "flash-attn-4", "xformers": "xformers"}
CUDA = {"device": "cuda", "dtype": torch.bfloat16}
RIGHT = {"is_causal": True, "align": "bottom_right", "enable_gqa": True}


@pytest.fixture(params=DISTRIBUTIONS)
def backend(request):
    reasons = ad.explain(*qkv(**CUDA), backend=request.param).rejected.get(request.param, ())
    if any(reason.code in ("unavailable", "version", "sm") for reason in reasons):
        pytest.skip(f"{request.param} does not run here")
    return request.param


def indices(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@pytest.mark.gpu
def test_packed_sequences_that_are_empty_or_leave_rows_over(backend):
    options = {**RIGHT, "return_lse": True, "window": (40, 0)}
    if backend == "flash_attn4":
        options |= {"softcap": 3.0, "sinks": torch.randn(4, device="cuda", requires_grad=True)}
    tensors = qkv((1, 4, 700, 64), kv_len=800, kv_heads=2, **CUDA)
    for cu_q, cu_k in [
        ((0, 200, 450, 700), (0, 300, 500, 800)),
        ((150, 150, 300, 400), (140, 400, 400, 640)),
        ((0, 0, 0, 0), (0, 300, 500, 800)),
    ]:
        packed = ad.Packed(indices(*cu_q), indices(*cu_k), 250, 300)
        backward = backend != "flash_attn4"
        with torch.set_grad_enabled(backward):
            assert_matches(on(backend), *tensors, backward=backward, seqlens=packed, **options)


@pytest.mark.gpu
def test_more_queries_than_keys_and_a_gradient_that_is_expanded(backend):
    tensors = qkv((2, 2, 400, 128), kv_len=200, **CUDA)
    assert_matches(on(backend), *tensors, **RIGHT)
    gradients = []
    for name in (backend, "naive"):
        query = tensors[0].clone().requires_grad_()
        on(name)(query, *tensors[1:], **RIGHT).sum().backward()
        gradients.append(query.grad)
    torch.testing.assert_close(*gradients, atol=0.05, rtol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_len", [128, 300])
def test_garbage_past_a_caches_lengths(backend, kv_len):
    query, key, value = qkv((3, 4, 5, 64), kv_len=kv_len, kv_heads=2, **CUDA)
    lengths = indices(kv_len - 9, 0, 3)
    garbage = (torch.arange(kv_len, device="cuda") >= lengths[:, None])[:, None, :, None]
    key, value = (x.masked_fill(garbage, math.nan) for x in (key, value))
    options = {**RIGHT, "seqlens": ad.KVLengths(lengths), "return_lse": True}
    assert_matches(on(backend), query, key, value, backward=kv_len == 128, **options)


@pytest.mark.gpu
def test_pages_under_packed_queries(backend):
    query = torch.randn(1, 4, 300, 64, **CUDA)
    key, value = torch.randn(2, 24, 2, 16, 64, **CUDA)
    table = torch.randperm(24, dtype=torch.int32, device="cuda")[None].repeat(3, 1)
    value[table[0, 13], :, 2:] = value[table[0, 14:]] = math.nan
    table[:, 14:] = 10**6
    pages = ad.Paged(table, indices(210, 0, 40), indices(3, 150, 152, 153), 147)
    options = {**RIGHT, "seqlens": pages, "return_lse": True}
    assert_matches(on(backend), query, key, value, backward=False, **options)


@pytest.mark.gpu
@pytest.mark.skipif(not installed("xformers"), reason="needs xformers")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("window", [None, (None, 7), (9, None), (9, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_xformers_masks(dtype, window, causal):
    for q_len, align in ((77, "top_left"), (33, "top_left"), (33, "bottom_right")):
        tensors = qkv((2, 2, q_len, 32), kv_len=77, device="cuda", dtype=dtype)
        options = {"window": window, "is_causal": causal, "align": align, "return_lse": True}
        assert check_if_eligible("xformers", *tensors, **options)


@pytest.mark.parametrize(
    ("name", "gpu", "shape", "training", "code"),
    [
        ("flash_attn4", 90, (256, 256), True, None),
        ("flash_attn4", 90, (320, 320), False, "head_dim"),
        ("flash_attn4", 100, (192, 128), True, None),
        ("flash_attn4", 100, (256, 256), True, None),
        ("flash_attn4", 100, (160, 160), False, "head_dim"),
        ("flash_attn4", 89, (64, 64), False, "sm"),
        ("xformers", 70, (64, 64), True, None),
        ("xformers", 90, (512, 512), True, None),
        ("xformers", 120, (128, 128), True, None),
        ("xformers", 120, (512, 512), False, "feature"),
    ],
)
def test_head_dims_by_gpu(tmp_path, name, gpu, shape, training, code):
    meta = {"device": "meta", "dtype": torch.float16, "requires_grad": training}
    tensors = qkv((1, 2, 256, shape[0]), value_dim=shape[1], **meta)
    with on_the_path(tmp_path):
        install(tmp_path, DISTRIBUTIONS[name], "4.0")
        reasons = ad.explain(*tensors, gpu=gpu).rejected.get(name, ())
    assert [reason.code for reason in reasons] == ([code] if code else [])


def test_a_small_call_is_not_worth_compiling_flash_attn_4(tmp_path):
    from attn_dispatch.dispatch.rank import PLAUSIBLE_FACTOR, PLAUSIBLE_SLACK

    def is_measured(length):
        tensors = qkv((1, 16, length, 128), device="meta", dtype=torch.float16)
        seconds = ad.explain(*tensors, gpu="H100").eligible
        return seconds["flash_attn4"] <= PLAUSIBLE_FACTOR * min(seconds.values()) + PLAUSIBLE_SLACK

    with on_the_path(tmp_path):
        install(tmp_path, "flash-attn-4", "4.0")
        assert (is_measured(128), is_measured(4096)) == (False, True)
