"""`torch.fx.symbolic_trace`."""

import copy

import torch
import torch.nn.functional as F
from torch.fx import symbolic_trace

import attn_dispatch as ad
from tests.problems import qkv


def targets_of(traced):
    return [node.target for node in traced.graph.nodes]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sinks = torch.nn.Parameter(torch.randn(2))
        self.layout = ad.BlockSparse(torch.ones(2, 2).tril(), 8)

    def forward(self, query, key, value, offsets):
        output, lse = ad.attention(
            query, key, value, (self.layout, key[:, :, None, :, 0] > -1), window=(9, 0),
            scale=1 / query.shape[-1], sinks=self.sinks, return_lse=True,
            seqlens=ad.Packed(offsets, offsets, 16, 16),
        )  # fmt: skip
        linear = ad.Linear(lambda x: x.square())
        return output, lse, ad.attention(query, key, value, linear=linear)


def test_each_call_is_one_node_that_keeps_its_options(device):
    layer = Layer().to(device)
    traced = copy.deepcopy(symbolic_trace(layer))
    inputs = (*qkv(device=device), torch.tensor([0, 5, 16], device=device))
    assert targets_of(traced).count(ad.attention) == 2
    torch.testing.assert_close(traced(*inputs), layer(*inputs))


def test_a_patched_graph_follows_the_switch(device):
    def model(x, mask, causal):
        return F.scaled_dot_product_attention(x, x, x, mask, is_causal=causal)

    inputs = (qkv(device=device)[0], None, True)
    with ad.record() as decisions:
        with ad.patch_sdpa():
            traced = symbolic_trace(model)
            assert F.scaled_dot_product_attention in targets_of(traced)
            patched = traced(*inputs)
        unpatched = traced(*inputs)
    assert len(decisions) == 1
    torch.testing.assert_close([patched, unpatched], [model(*inputs)] * 2, atol=1e-4, rtol=1e-4)


def test_a_write_in_place_is_not_dead_code():
    def step(x, state):
        ad.attention(x, x, x, is_causal=True, linear=ad.Gated(None, state=state, in_place=True))
        return state + 0

    traced = symbolic_trace(step)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert traced(torch.ones(1, 1, 3, 4), torch.zeros(1, 1, 4, 4)).eq(3).all()
