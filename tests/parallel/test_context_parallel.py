"""Under PyTorch's `context_parallel`, no call attends to its own shard alone."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options
from torch.overrides import TorchFunctionMode

import attn_dispatch as ad
from attn_dispatch.frontend import overrides
from tests.oracle import formula, relative_error
from tests.problems import qkv

ORIGINAL = F.scaled_dot_product_attention


def sharded():
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return context_parallel(mesh, buffers=[torch.arange(16)], buffer_seq_dims=[0])


class WholeSequence(TorchFunctionMode):
    """PyTorch's ring has no CPU kernel, so this gathers the shards that reach torch's SDPA."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not ORIGINAL:
            return func(*args, **kwargs or {})
        assert all(isinstance(x, DTensor) and x.placements == (Shard(2),) for x in args[:3])
        whole = formula(*(x.full_tensor() for x in args[:3]))
        mesh = args[0].device_mesh
        return DTensor.from_local(own_part(whole), mesh, [Shard(2)])


def own_part(x):
    return x.chunk(dist.get_world_size(), 2)[dist.get_rank()]


@contextlib.contextmanager
def shards(*wholes, dims, balanced=True):
    """Copies of these tensors, as `context_parallel` cuts them."""
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    buffers = [x.detach().clone() for x in wholes]
    with (
        mock.patch.object(_cp_options, "enable_load_balance", balanced),
        context_parallel(mesh, buffers=buffers, buffer_seq_dims=dims),
    ):
        yield [x.clone() for x in buffers]


def whole_sequence(balanced, length):
    tensors = qkv((2, 4, length, 8), kv_heads=2, dtype=torch.float64, requires_grad=True)
    real = torch.arange(length) < torch.tensor([[length], [length - 2]])  # one rank has padding
    options = {"is_causal": True, "window": (5, 0), "enable_gqa": True, "return_lse": True}
    options["alibi_slopes"] = torch.rand(4, dtype=torch.float64)
    output, lse = formula(*tensors, real[:, None, None], **options)
    grads = torch.autograd.grad(output.square().sum() + lse.sum(), tensors)
    dims = [1] + [2] * 8
    with shards(real, *tensors, output, lse, *grads, dims=dims, balanced=balanced) as cut:
        real, own, wanted = cut[0], [x.requires_grad_() for x in cut[1:4]], cut[4:]
        output, lse = ad.attention(*own, None if real.all() else real[:, None, None], **options)
    grads = torch.autograd.grad(output.square().sum() + lse.sum(), own)
    torch.testing.assert_close([output, lse, *grads], wanted)


def warm_and_compiled():
    tensors = qkv()
    compiled = torch.compile(lambda *x: ad.attention(*x), backend="eager")
    with ad.patch_sdpa():
        for function in (ad.attention, F.scaled_dot_product_attention, compiled):
            function(*map(own_part, tensors))  # kept plans and graphs must not hide the shards
            with shards(*tensors, formula(*tensors), dims=[2] * 4) as (*own, wanted):
                torch.testing.assert_close(function(*own), wanted)
    torch.testing.assert_close(ad.attention(*tensors), formula(*tensors))


def refusals():
    offsets = torch.tensor([0, 3, 8])
    on_one_rank = ad.Packed(offsets, offsets, 5, 5) if dist.get_rank() else None
    with shards(*qkv(), dims=[2] * 3) as (query, key, value):
        for named, options in {
            "seqlens": {"seqlens": on_one_rank},
            "linear attention": {"linear": ad.Linear()},
            "a dense attn_mask": {"attn_mask": torch.ones(8, 8, dtype=torch.bool)},
            "a TopK": {"attn_mask": ad.TopK(torch.zeros(1, 1, 8, 2, dtype=torch.int64))},
        }.items():
            with pytest.raises(RuntimeError, match=f"context_parallel.* cannot take {named}"):
                ad.attention(query, key, value, **options)
        with pytest.raises(RuntimeError, match="a Scaled key"):
            ad.attention(query, ad.Scaled(key.to(torch.float8_e5m2), 1.0), value)
        with pytest.raises(RuntimeError, match="KV cache"):
            ad.attention(query[:, :, :4], key, value, is_causal=True)
        mesh = dist.init_device_mesh("cpu", (2,))
        by_heads = [DTensor.from_local(x, mesh, [Shard(1)]) for x in (query, key, value)]
        with pytest.raises(RuntimeError, match="only this rank's shard"):
            ad.attention(*by_heads)


def a_model():
    from tests.integrations import models

    model, tokens = models.small("mistral"), torch.randint(2, 90, (2, 16))
    positions = torch.arange(16).repeat(2, 1)
    real = (positions < torch.tensor([[16], [13]])).long()
    weight = model.model.layers[0].self_attn.k_proj.weight

    def run(tokens, positions, mask=None):
        logits = model(tokens, mask, positions, use_cache=False).logits
        logits = logits if mask is None else logits * mask[..., None]
        return logits, torch.autograd.grad(logits.square().sum(), weight)[0]

    for inputs in ((tokens, positions), (tokens, positions, real)):
        logits, grad = run(*inputs)
        with shards(logits, *inputs, dims=[1] * (len(inputs) + 1)) as (wanted, *own):
            found, share = run(*own)
        dist.all_reduce(share)
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
        assert relative_error(share, grad.double()) < 1e-4
    # Each document begins where a chunk does, so no shard shows the restart.
    with shards(tokens, positions % 12, dims=[1, 1]) as own:  # noqa: SIM117
        with pytest.raises(RuntimeError, match="one document"):
            run(*own)


def patched(order):
    tensors = qkv()
    first, second = (ad.patch_sdpa, sharded)[::order]
    # The mode stands for PyTorch's ring, and must not be the reason that the call gets there.
    unseen = mock.patch.object(overrides, "mode_may_override", lambda: False)
    with first(), second(), unseen, WholeSequence():
        found = F.scaled_dot_product_attention(*map(own_part, tensors))
    torch.testing.assert_close(found, own_part(formula(*tensors)))
    assert F.scaled_dot_product_attention is ORIGINAL


@pytest.mark.parametrize(("ranks", "balanced", "length"), [(2, True, 16), (3, False, 14)])
def test_attention_gives_the_whole_sequences_result(worlds, ranks, balanced, length):
    worlds[ranks].run(whole_sequence, balanced, length)


def test_so_do_warm_and_compiled_calls(worlds):
    worlds[2].run(warm_and_compiled)


@pytest.mark.any_torch
def test_what_cannot_be_right_is_refused_on_every_rank(worlds):
    worlds[2].run(refusals)


@pytest.mark.any_torch
def test_a_transformers_model_gives_the_whole_sequences_logits(worlds):
    pytest.importorskip("transformers")
    worlds[2].run(a_model)


@pytest.mark.parametrize("order", [1, -1])
def test_the_patch_leaves_the_shards_to_pytorch(worlds, order):
    worlds[2].run(patched, order)
