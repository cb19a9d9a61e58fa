"""The real code path over NCCL, in a world of one."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

import attn_dispatch as ad
from attn_dispatch import parallel
from attn_dispatch.parallel.peers import Message, Peers, Transfer
from tests.oracle import assert_matches
from tests.parallel.calls import on_shards
from tests.parallel.training import trains_like_one_process
from tests.parallel.world import World
from tests.problems import qkv

pytestmark = pytest.mark.gpu

OPTIONS = {
    "ring": {"strategy": "ring"},
    "all_to_all": {"strategy": "all_to_all"},
    "linear": {"linear": ad.Linear()},
}


@pytest.fixture(scope="module")
def nccl(tmp_path_factory):
    world = World(1, tmp_path_factory.mktemp("nccl"), "nccl")
    yield world
    world.stop()


def tensors():
    return qkv((2, 4, 333, 64), kv_heads=2, dtype=torch.bfloat16, device="cuda")


def matches_and_never_waits(name):
    options = {"is_causal": True, "enable_gqa": True, **OPTIONS[name]}
    meaning = {name: value for name, value in options.items() if name != "strategy"}
    assert_matches(functools.partial(on_shards, **options), *tensors(), **meaning)
    shards = [x.requires_grad_() for x in tensors()]
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        parallel.attention(*shards, **options).sum().backward()
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", OPTIONS)
def test_it_matches_the_formula_and_the_host_never_waits_for_the_gpu(nccl, name):
    nccl.run(matches_and_never_waits, name)


def sends_to_itself():
    sent, received = torch.randn(2, 2, 2**20, device="cuda")

    def steps():
        yield Transfer(
            *([Message(x, 0, tag) for tag, x in enumerate(xs)] for xs in (sent, received))
        )
        yield Transfer()
        return received.clone()

    assert torch.equal(Peers(None).run(steps(), sent.device), sent)


def test_a_transfer_has_landed_by_the_next_step(nccl):
    nccl.run(sends_to_itself)


def on_dtensors():
    mesh = dist.init_device_mesh("cuda", (1,))

    def run(*plain, **options):
        sharded = (DTensor.from_local(x, mesh, [Shard(1)]) for x in plain)
        return ad.attention(*sharded, **options).to_local()

    assert_matches(run, *tensors(), window=(40, 0), enable_gqa=True)


def test_dtensors(nccl):
    nccl.run(on_dtensors)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_training(nccl, wrapper):
    nccl.run(trains_like_one_process, wrapper, "cuda")
