import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from tests.plugins import chosen, plugin
from tests.problems import qkv


@pytest.fixture(autouse=True)
def calls():
    return {name: plugin(name, guess=100.0) for name in ("red", "green", "blue")}


def test_the_argument_beats_the_block_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", "cudnn, Red")
    ad.configure()
    tensors = qkv()
    with ad.use_backend("cudnn", "green"):
        assert chosen(*tensors, backend="blue") == "blue"
        with ad.use_backend("naive"):
            assert chosen(*tensors) == "naive"
        assert chosen(*tensors) == "green"
    assert chosen(*tensors) == "red"


def test_a_misspelt_name():
    with pytest.raises(ad.ConfigError, match="Did you mean 'green'"):
        ad.use_backend("gren")


def test_each_thread_gets_its_own():
    barrier = threading.Barrier(2)

    def work(name):
        with ad.use_backend(name):
            barrier.wait()
            found = chosen(*qkv())
            barrier.wait()
        return found

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, ["red", "green"])) == ["red", "green"]


def test_each_task_gets_its_own():
    async def work(name):
        with ad.use_backend(name):
            await asyncio.sleep(0)
            return chosen(*qkv())

    async def both():
        return await asyncio.gather(work("red"), work("green"))

    assert asyncio.run(both()) == ["red", "green"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_is_forced_as_its_forward_pass_was(device, calls, reentrant):
    query, key, value = qkv(device=device, requires_grad=True)
    for name in calls:
        ad.attention(query, key, value, backend=name)  # its check is not counted below
    for name in ("red", "green"):
        with ad.use_backend(name):
            query = checkpoint(ad.attention, query, key, value, use_reentrant=reentrant)
    for made in calls.values():
        made.clear()
    with ad.use_backend("blue"):
        query.sum().backward()
    assert {name: len(made) for name, made in calls.items()} == {"red": 1, "green": 1, "blue": 0}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpoint_does_not_spread(device, calls, reentrant):
    def layer(x):
        x = ad.attention(x, x, x)
        with ad.use_backend("green"):
            return ad.attention(x, x, x).sin()

    x = torch.randn(1, 2, 16, 8, device=device, requires_grad=True)
    with ad.use_backend("red"):
        layer(x)
        output = checkpoint(layer, x, use_reentrant=reentrant)
    for made in calls.values():
        made.clear()
    output.sum().backward()
    assert (len(calls["red"]), len(calls["green"])) == (1, 1)
