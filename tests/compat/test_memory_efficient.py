import pytest
import torch

from attn_dispatch import compat
from attn_dispatch.compat import BlockDiagonalMask, memory_efficient_attention
from tests.oracle import formula


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def close(got, expected):
    torch.testing.assert_close(got, expected, check_stride=False)


def test_three_dimensions_are_one_head():
    q, k, v, bias = normal(2, 5, 8), normal(2, 7, 8), normal(2, 7, 4), normal(2, 5, 7)
    expected = (q @ k.mT * 0.2 + bias).softmax(-1) @ v
    close(memory_efficient_attention(q, k, v, bias, 0.0, 0.2), expected)


@pytest.mark.parametrize("shared", [1, 3])
def test_five_dimensions_are_groups_of_heads(shared):
    q, k, bias = normal(2, 5, 2, 3, 8), normal(2, 7, 2, shared, 8), normal(2, 2, 3, 5, 7)
    key = k.requires_grad_().expand(-1, -1, -1, 3, -1)
    out = memory_efficient_attention(q, key, key, bias)
    flat = key.flatten(2, 3)
    expected = formula(q.flatten(2, 3), flat, flat, bias.flatten(1, 2), layout="bshd").view(q.shape)
    close(out, expected)
    close(*(torch.autograd.grad(x.square().sum(), k, retain_graph=True) for x in (out, expected)))


@pytest.mark.parametrize(
    ("bias", "seen"),
    [
        (compat.LowerTriangularMask(), ["1000", "1100", "1110"]),
        (compat.LowerTriangularFromBottomRightMask(), ["1100", "1110", "1111"]),
        (BlockDiagonalMask.from_seqlens([1, 2], [1, 3]), ["1000", "0111", "0111"]),
        (BlockDiagonalMask.from_seqlens([1, 2], [1, 3]).make_causal(), ["1000", "0100", "0110"]),
    ],
)
def test_which_keys_each_mask_shows(bias, seen):
    q, k, v = torch.zeros(1, 3, 1, 4), torch.zeros(1, 4, 1, 4), torch.eye(4)[None, :, None]
    weights = memory_efficient_attention(q, k, v, bias)[0, :, 0]
    assert ["".join(str(int(weight > 0)) for weight in row) for row in weights] == seen


X = torch.zeros(1, 4, 2, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": ("flash", "flash")}, "op must be None"),
        ({"output_dtype": torch.float16}, "output_dtype"),
        ({"attn_bias": torch.ones(1, 2, 4, 4, dtype=torch.bool)}, "must be float"),
        ({"attn_bias": torch.ones(4, 4)}, "must be 4-D"),
        ({"attn_bias": type("Mine", (compat.LowerTriangularMask,), {})()}, "got Mine"),
        ({"attn_bias": BlockDiagonalMask.from_seqlens([1, 2])}, "describes 3 queries"),
        ({"key": X[0]}, "got key of shape"),
    ],
)
def test_what_cannot_be_honoured_raises(options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        memory_efficient_attention(**{"query": X, "key": X, "value": X, **options})
