"""A policy that names `torch.ops.attn_dispatch.attention.default`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attn_dispatch as ad
from tests.problems import qkv

OPERATOR = torch.ops.attn_dispatch.attention.default
OPTIONS = {
    "plain": {"is_causal": True},
    "soft cap": {"softcap": 5.0},
    "sparse": {"attn_mask": ad.BlockSparse(torch.ones(2, 2).tril(), 64)},
    "dropout": {"dropout_p": 0.5},
}


def selectively(function, saved):
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return lambda *x: checkpoint(function, *x, use_reentrant=False, context_fn=contexts)


def step(function, tensors):
    """The gradients, and how often attention ran."""
    torch.manual_seed(1)
    # A GPU's backward pass has a thread of its own, which `record` would not hear.
    with torch.autograd.set_multithreading_enabled(False), ad.record() as decisions:
        grads = torch.autograd.grad(function(*tensors).float().sum(), tensors)
    return grads, len(decisions)


def assert_saved_only_when_named(layer, device, wrap=lambda function: function):
    ad.configure(tune="off")
    tensors = qkv((1, 2, 128, 64), device=device, dtype=torch.bfloat16, requires_grad=True)
    wanted, _ = step(wrap(layer), tensors)
    for saved, runs in (([OPERATOR], 1), ([torch.ops.aten.mm.default], 2)):
        grads, ran = step(wrap(selectively(layer, saved)), tensors)
        assert ran == runs
        for found, expected in zip(grads, wanted, strict=True):
            assert (found - expected).float().norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize("name", OPTIONS)
def test_eager(name, device):
    def layer(query, key, value):
        # This dropout is recomputed, after a call that drew numbers too and may be skipped.
        output = ad.attention(query * 2, key, value, **OPTIONS[name])
        return F.dropout(output.contiguous(), 0.5).sin()

    assert_saved_only_when_named(layer, device)


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def test_compiled(device):
    def layer(query, key, value):
        return ad.attention(query * 2, key, value, softcap=5.0).sin()

    assert_saved_only_when_named(layer, device, compiled)


def test_compiled_with_dropout(device):
    query, key, _ = qkv((1, 2, 128, 64), kv_len=64, device=device, dtype=torch.bfloat16)
    value = torch.eye(64).to(query).repeat(1, 2, 1, 1).requires_grad_()  # the output is the weights
    layer = selectively(lambda *x: ad.attention(*x, dropout_p=0.5) * 2, [OPERATOR])
    with torch.autograd.set_multithreading_enabled(False), ad.record() as decisions:
        weights = compiled(layer)(query, key, value)
        weights.sum().backward()
    assert len(decisions) == 1
    torch.testing.assert_close(value.grad[..., 0], weights.sum(2), atol=0.06, rtol=0.02)


def test_a_patched_model(device):
    with ad.patch_sdpa():
        assert_saved_only_when_named(lambda *x: F.scaled_dot_product_attention(*x).sin(), device)


@pytest.mark.any_torch
def test_the_kernel_itself_runs_once():
    tensors = qkv(requires_grad=True)
    layer = selectively(lambda *x: ad.attention(*x, backend="torch_sdpa").sin(), [OPERATOR])
    step(layer, tensors)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(layer, tensors)
    names = [event.name for event in profile.events()]
    assert names.count("aten::_scaled_dot_product_flash_attention_for_cpu") == 1


def test_a_plain_checkpoint_inside_a_selective_one():
    tensors = qkv(requires_grad=True)
    inner = functools.partial(checkpoint, ad.attention, softcap=2.0, use_reentrant=False)
    found, _ = step(selectively(lambda *x: inner(*x).sin(), [torch.ops.aten.mm.default]), tensors)
    wanted, _ = step(lambda *x: ad.attention(*x, softcap=2.0).sin(), tensors)
    torch.testing.assert_close(found, wanted)
