"""Under PyTorch's `context_parallel`, no call attends to its own shard alone."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.overrides import TorchFunctionMode

import attn_dispatch as ad
from attn_dispatch.frontend import overrides
from tests.oracle import formula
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


def refusals():
    tensors = qkv()
    compiled = torch.compile(lambda *x: ad.attention(*x), backend="eager")
    with ad.patch_sdpa():
        imported = F.scaled_dot_product_attention
        functions = (ad.attention, imported, compiled)
        for function in functions:  # kept plans and graphs must not hide it
            function(*tensors)
        for function in functions:
            with sharded(), pytest.raises(RuntimeError, match="only this rank's shard"):
                function(*tensors)
    torch.testing.assert_close(ad.attention(*tensors), formula(*tensors))


def patched(order):
    tensors = qkv()
    first, second = (ad.patch_sdpa, sharded)[::order]
    # The mode stands for PyTorch's ring, and must not be the reason that the call gets there.
    unseen = mock.patch.object(overrides, "mode_may_override", lambda: False)
    with first(), second(), unseen, WholeSequence():
        found = F.scaled_dot_product_attention(*map(own_part, tensors))
    torch.testing.assert_close(found, own_part(formula(*tensors)))
    assert F.scaled_dot_product_attention is ORIGINAL


def test_plain_shards_are_refused(worlds):
    worlds[2].run(refusals)


def test_a_transformers_model_is_refused():
    models = pytest.importorskip("tests.integrations.models")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, tokens = models.small("llama"), torch.arange(2, 10)[None]
    model(tokens)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with sharded(), pytest.raises(RuntimeError, match="only this rank's shard"):
            model(tokens)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("order", [1, -1])
def test_the_patch_leaves_the_shards_to_pytorch(worlds, order):
    worlds[2].run(patched, order)
