import math

import pytest
import torch

import attn_dispatch as ad
from tests.oracle import assert_matches
from tests.problems import qkv


def in_parts(query, key, value, attn_mask, sinks=None, layout="bhsd", return_lse=True):
    dim = 1 if layout == "bshd" else 2
    sizes = [5, 0, 1, 14]
    pieces = zip(
        key.split(sizes, dim), value.split(sizes, dim), attn_mask.split(sizes, -1), strict=True
    )
    parts = [
        ad.attention(query, *piece, sinks=None if index else sinks, layout=layout, return_lse=True)
        for index, piece in enumerate(pieces)
    ]
    return ad.merge(*zip(*parts, strict=True), layout=layout)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_parts_merge_to_the_whole_call(dtype, layout, has_sinks):
    tensors = qkv((2, 3, 9, 8), kv_len=20, dtype=dtype)
    tensors = [x.transpose(1, 2) if layout == "bshd" else x for x in tensors]
    mask = torch.rand(9, 20) < 0.6
    mask[2], mask[4, :6] = False, False
    sinks = torch.randn(3, requires_grad=True) if has_sinks else None
    assert_matches(in_parts, *tensors, attn_mask=mask, sinks=sinks, layout=layout, return_lse=True)


def test_known_values():
    outs = torch.tensor([[[1.0]], [[5.0]]])
    out, lse = ad.merge(outs, torch.tensor([[1.0], [3.0]]).log() + 1000)
    assert out.item() == pytest.approx(4.0, abs=1e-3)
    assert lse.item() == pytest.approx(1000 + math.log(4))


def test_first_and_second_derivatives():
    outs = torch.randn(3, 2, 4, 2, dtype=torch.float64, requires_grad=True)
    lses = torch.randn(3, 2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(ad.merge, (outs, lses))
    assert torch.autograd.gradgradcheck(ad.merge, (outs, lses))


def test_a_part_with_no_keys_has_no_say():
    outs = torch.tensor([[[math.nan], [math.nan]], [[2.0], [math.inf]]], requires_grad=True)
    lses = torch.tensor([[-math.inf, -math.inf], [0.5, -math.inf]], requires_grad=True)
    out, lse = ad.merge(outs, lses)
    assert out.tolist() == [[2.0], [0.0]] and lse.tolist() == [0.5, -math.inf]
    torch.autograd.backward([out, lse], [torch.ones_like(out), torch.ones_like(lse)])
    assert outs.grad.flatten().tolist() == [0, 0, 1, 0]
    assert lses.grad.flatten().tolist() == [0, 0, 1, 0]


def test_nan_stays_in_its_row():
    lses = torch.tensor([[math.nan, 0.0], [0.0, 0.0]])
    out, lse = ad.merge(torch.ones(2, 2, 1), lses)
    assert out.isnan().flatten().tolist() == lse.isnan().tolist() == [True, False]


def test_it_compiles_whole():
    outs, lses = list(torch.randn(2, 2, 4, 8)), list(torch.randn(2, 2, 4))
    compiled = torch.compile(ad.merge, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(outs, lses), ad.merge(outs, lses))


OUT, LSE = torch.zeros(1, 2, 4, 8), torch.zeros(1, 2, 4)


@pytest.mark.parametrize(
    ("outs", "lses", "layout", "error", "message"),
    [
        ([], [], "bhsd", ValueError, "at least one part"),
        ([OUT, OUT], [LSE], "bhsd", ValueError, "outs has 2 parts, but lses has 1"),
        ([OUT, OUT[:, :1]], [LSE, LSE], "bhsd", ValueError, r"outs\[1\] is .*\(1, 1, 4, 8\)"),
        ([OUT, OUT.half()], [LSE, LSE], "bhsd", ValueError, r"outs\[1\] is torch.float16"),
        ([OUT], [LSE], "bshd", ValueError, "layout 'bshd'"),
        ([OUT], [LSE], "sbhd", ValueError, "layout must be"),
        ([OUT], [None], "bhsd", TypeError, r"lses\[0\] must be a tensor"),
        ([OUT.int()], [LSE], "bhsd", TypeError, "must be a float tensor"),
        (3, [LSE], "bhsd", TypeError, "outs must be a list"),
    ],
)
def test_bad_input_names_its_cause(outs, lses, layout, error, message):
    with pytest.raises(error, match=message):
        ad.merge(outs, lses, layout=layout)
