"""`attention()` on DTensors."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

import attn_dispatch as ad
from tests.oracle import assert_matches
from tests.parallel import calls
from tests.problems import qkv

CASES = {
    **calls.FOR_BOTH,
    **calls.FOR_ALL_TO_ALL,
    **{f"linear, {name}": case for name, case in calls.LINEAR.items()},
    "paged": lambda: (
        (*qkv((2, 4, 3, 8))[:1], *torch.randn(2, 5, 2, 4, 8)),
        {
            "enable_gqa": True,
            "seqlens": ad.Paged(torch.tensor([[4, 1], [0, 2]]), torch.tensor([7, 5])),
        },
    ),
}
PLACES = {"whole": Replicate(), "batch": Shard(0), "heads": Shard(1), "length": Shard(2)}


@functools.cache
def mesh_of(shape):
    return dist.init_device_mesh("cpu", shape)


def spread(x, names, layout="bhsd"):
    mesh = mesh_of((dist.get_world_size(),) if len(names) == 1 else (2, 2))
    places = [Shard(2) if (name, layout) == ("heads", "bshd") else PLACES[name] for name in names]
    return DTensor.from_local(x, mesh, [Replicate()] * len(names)).redistribute(mesh, places)


def matches(name, names):
    def run(*tensors, **options):
        query, key, value = (spread(x, names, options.get("layout")) for x in tensors)
        result = ad.attention(query, key, value, **options)
        if isinstance(result, DTensor):
            assert result.placements == query.placements
            return result.full_tensor()
        output, extra = result
        if isinstance(extra, DTensor):
            return output.full_tensor(), extra.full_tensor()
        return output.full_tensor(), ad.LinearState(*(x.full_tensor() for x in extra))

    tensors, options = CASES[name]()
    assert_matches(run, *tensors, **options)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"packed"}))
def test_every_option_on_shards_of_batch_and_heads(worlds, name):
    worlds[4].run(matches, name, ("batch", "heads"))


@pytest.mark.parametrize("names", [("heads",), ("batch",)], ids="".join)
@pytest.mark.parametrize("name", ["bshd", "two kv heads", "bias", "block-sparse by head"])
def test_uneven_and_empty_shards(worlds, name, names):
    worlds[3].run(matches, name, names)


@pytest.mark.parametrize("names", [("heads", "heads"), ("whole", "heads")], ids="-".join)
@pytest.mark.parametrize("name", ["two kv heads", "softcap and sinks", "packed"])
def test_other_placements(worlds, name, names):
    worlds[4].run(matches, name, names)


def stays_local():
    tensors = [spread(x, ("heads",)).requires_grad_() for x in qkv((2, 8, 16, 8), kv_heads=2)]
    bias = spread(torch.randn(1, 8, 16, 16), ("heads",)).requires_grad_()
    with CommDebugMode() as messages, ad.record() as decisions:
        output = ad.attention(*tensors, bias, enable_gqa=True, softcap=5.0)
        output.backward(output.detach())
    assert messages.get_total_counts() == 0
    assert [(d.call.heads, d.call.kv_heads) for d in decisions] == [(4, 1)]


def test_the_dispatcher_sees_local_shards_and_nothing_is_sent(worlds):
    worlds[2].run(stays_local)


def compiles():
    def layer(*tensors):
        return ad.attention(*tensors, window=(3, 0), enable_gqa=True)

    tensors = [spread(x, ("heads",)).requires_grad_() for x in qkv((2, 4, 16, 8), kv_heads=2)]
    results = []
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        output = function(*tensors)
        grads = torch.autograd.grad(output, tensors, output.detach())
        results.append([x.to_local() for x in (output, *grads)])
    torch.testing.assert_close(*results)


def test_it_compiles_whole(worlds):
    worlds[2].run(compiles)


def refusals():
    tensors = qkv((1, 4, 16, 8), kv_heads=1)
    by_length = [spread(x, ("length",)) for x in tensors]
    with pytest.raises(ValueError, match="cannot take softcap"):
        ad.attention(*by_length, softcap=5.0)
    by_heads = [spread(x, ("heads",)) for x in tensors]
    with pytest.raises(ValueError, match="return_state needs whole key heads"):
        ad.attention(*by_heads, linear=ad.Linear(return_state=True))
    with pytest.raises(ValueError, match=r"attn_mask of shape \(3, 16, 16\)"):
        ad.attention(*by_heads, torch.ones(3, 16, 16) > 0)
    with pytest.raises(TypeError, match="query must be a plain tensor"):
        ad.parallel.attention(*by_length)


def test_what_cannot_run_on_local_shards_says_so(worlds):
    worlds[2].run(refusals)
