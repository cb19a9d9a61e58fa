"""The kernels that ship in torch: their operators' signatures, and our rules beside torch's."""

import itertools
import runpy

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.backends import cuda
from torch.utils._python_dispatch import TorchDispatchMode

import attn_dispatch as ad
from attn_dispatch.contract import autograd, registry
from tests.oracle import assert_matches
from tests.problems import qkv

ALLOWED_BY_TORCH = {
    "cudnn": cuda.can_use_cudnn_attention,
    "torch_flash": cuda.can_use_flash_attention,
    "torch_efficient": cuda.can_use_efficient_attention,
}
FORMS = {
    "plain": {},
    "causal with dropout": {"is_causal": True, "dropout_p": 0.25},
    "window with an LSE": {"window": (7, 0), "return_lse": True},
    "bottom right": {"is_causal": True, "align": "bottom_right"},
    "packed": {"is_causal": True},
}


class FakeEfficientBackward(TorchDispatchMode):
    """torch's shape function for this operator does not match its schema, which we are held to."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._efficient_attention_backward.default:
            return *map(torch.empty_like, args[1:4]), args[0].new_empty(0)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ALLOWED_BY_TORCH)
def test_this_torchs_operators_take_our_calls(name, form, monkeypatch):
    monkeypatch.setattr(autograd, "is_readable", lambda _: True)  # so that the modes stay on
    backend, options = registry.backends()[name], dict(FORMS[form])
    tensors = qkv((1, 2, 80, 32), kv_len=96 if form == "bottom right" else 80, dtype=torch.float16)
    if form == "packed":
        offsets = torch.tensor([0, 40, 80], dtype=torch.int32)
        options["seqlens"] = ad.Packed(offsets, offsets, 40, 40)
    decision = ad.explain(*(x.requires_grad_() for x in tensors), **options, gpu="sm90")
    assert name in decision.eligible
    with FakeTensorMode() as mode, FakeEfficientBackward():
        inputs = ad.Inputs(*map(mode.from_tensor, tensors))
        if form == "packed":
            offsets = mode.from_tensor(offsets)
            inputs = inputs._replace(seqlens=ad.Packed(offsets, offsets, 40, 40))
        outputs = backend.run(decision.call, inputs)
        ends = [outputs.output, *([outputs.lse] if decision.call.return_lse else [])]
        grads = torch.autograd.grad(ends, inputs[:3], [torch.ones_like(end) for end in ends])
    assert [end.shape for end in ends] == [(1, 2, 80, 32), (1, 2, 80)][: len(ends)]
    assert [grad.shape for grad in grads] == [x.shape for x in tensors]


@pytest.mark.parametrize(
    ("name", "gpu", "dim", "train", "code"),
    [
        ("cudnn", "sm70", 64, False, "sm"),
        ("cudnn", "sm86", 64, True, None),
        ("cudnn", "sm89", 128, True, None),
        ("cudnn", ad.Gpu(sm=86, cudnn="8.9.7"), 64, False, "version"),
        ("cudnn", "sm80", 256, False, "head_dim"),
        ("torch_flash", "sm75", 64, False, "sm"),
        ("torch_flash", "sm86", 200, False, None),
        ("torch_flash", "sm86", 200, True, "head_dim"),
        ("torch_flash", "sm90", 320, False, "head_dim"),
        ("torch_efficient", "sm70", 320, True, None),
    ],
)
def test_rules_for_gpus_that_are_not_here(name, gpu, dim, train, code):
    tensors = qkv((1, 2, 128, dim), dtype=torch.float16, device="meta", requires_grad=train)
    reasons = ad.explain(*tensors, gpu=gpu).rejected.get(name, ())
    assert [reason.code for reason in reasons] == ([code] if code else [])


@pytest.mark.parametrize(
    ("sm", "cudnn", "queries", "refused"),
    [
        (100, "9.18.1", 1, False),
        (100, "9.19", 1, True),
        (103, "9.24.0", 1, True),
        (103, "9.24.1", 1, False),
        (110, "9.25.0", 1, True),
        (110, "9.25.1", 1, False),
        (100, "9.19.0", 2, False),
        (90, "9.19.0", 1, False),
        (120, "9.19.0", 1, False),
    ],
)
def test_cudnn_releases_that_are_wrong_for_one_query(sm, cudnn, queries, refused):
    tensors = qkv((1, 2, queries, 64), kv_len=512, dtype=torch.float16, device="meta")
    reasons = ad.explain(*tensors, gpu=ad.Gpu(sm=sm, cudnn=cudnn)).rejected.get("cudnn", ())
    assert [reason.code for reason in reasons] == ["version"] * refused


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("cudnn", "_scaled_dot_product_cudnn_attention"),
        ("torch_flash", "_scaled_dot_product_flash_attention"),
        ("torch_efficient", "_scaled_dot_product_efficient_attention"),
        ("torch_sdpa", "_scaled_dot_product_flash_attention_for_cpu"),
    ],
)
def test_a_missing_operator_rejects_its_backend_alone(name, operator, monkeypatch):
    tensors = qkv((1, 2, 128, 64), dtype=torch.float16)
    gpu = None if name == "torch_sdpa" else "sm90"
    before = ad.explain(*tensors, gpu=gpu).eligible.keys()
    monkeypatch.delattr(torch, operator)
    monkeypatch.setattr(registry, "_backends", registry.backends())  # put back afterwards
    runpy.run_module(f"attn_dispatch.backends.{name}")  # as a first import would
    decision = ad.explain(*tensors, gpu=gpu)
    assert before - decision.eligible.keys() == {name}
    assert [(why.code, why.got) for why in decision.rejected[name]] == [
        ("unavailable", f"no torch.{operator}")
    ]
    assert_matches(ad.attention, *tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALLOWED_BY_TORCH)
def test_rules_agree_with_torchs_own_where_no_repair_is_needed(name):
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    grid = itertools.product(dtypes, (8, 64, 128, 192, 256, 320), (1, 128), *[(False, True)] * 3)
    differences = []
    for dtype, dim, length, causal, masked, train in grid:
        tensors = qkv((2, 2, length, dim), dtype=dtype, device="cuda", requires_grad=train)
        mask = tensors[0].new_zeros(2, 2, length, length) if masked else None
        theirs = ALLOWED_BY_TORCH[name](cuda.SDPAParams(*tensors, mask, 0.0, causal, False))
        decision = ad.explain(*tensors, mask, is_causal=causal)
        is_inexact = dtype == torch.float32 and train and length == 1  # so we alone refuse it
        if (theirs and not is_inexact) != (name in decision.eligible):
            differences.append(f"torch says {theirs}: {decision.call}")
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cpu_kernels_gradients_do_not_lose_bits_with_the_length(dtype):
    """Each key's value gradient is a sum of 16,384 equal terms, and the dtype can hold it."""
    query, key = torch.zeros(1, 1, 16_384, 8, dtype=dtype), torch.zeros(1, 1, 16, 8, dtype=dtype)
    value = torch.zeros_like(key, requires_grad=True)
    output = ad.attention(query, key, value, backend="torch_sdpa")
    (grad,) = torch.autograd.grad(output, value, torch.full_like(output, 1 + 2**-7))
    assert torch.equal(grad, torch.full_like(grad, 1024 + 8))
