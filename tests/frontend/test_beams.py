import pytest
import torch

import attn_dispatch as ad

PADDING = torch.arange(20) < torch.tensor([20, 7]).view(2, 1, 1, 1, 1)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, 3),
        ({"softcap": 2.0, "seqlens": ad.KVLengths(torch.tensor([20, 7]))}, 3),
        ({"attn_mask": torch.rand(2, 3, 1, 1, 20) < 0.5}, 3),
        ({"attn_mask": torch.randn(4, 1, 20, dtype=torch.float64)}, 3),
        ({"is_causal": True, "align": "bottom_right", "sinks": torch.randn(4).double()}, 1),
        ({"alibi_slopes": torch.rand(3, 4).double(), "attn_mask": PADDING}, 1),
        ({"alibi_slopes": torch.rand(1).double(), "attn_mask": torch.rand(3, 1, 1, 20) < 0.5}, 1),
        ({"attn_mask": PADDING, "sinks": torch.randn(4, dtype=torch.float64)}, 3),
        ({"is_causal": True}, 1),
        ({"window": (4, 0), "align": "bottom_right"}, 1),
    ],
)
def test_shared_keys_give_what_copies_of_them_give(options, rows):
    shapes = (2, 3, 4, 1, 8), (2, 1, 2, 20, 8), (2, 1, 2, 20, 8)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    copies = [x.repeat(1, 3, 1, 1, 1) for x in tensors[1:]]
    with ad.record() as decisions:
        found = ad.attention(*tensors, enable_gqa=True, **options)
    own = {"seqlens": ad.KVLengths(PADDING.sum(-1).repeat_interleave(3))}
    own = options | own if "seqlens" in options else options
    wanted = ad.attention(tensors[0], *copies, enable_gqa=True, **own)
    grads = [torch.autograd.grad(x.square().sum(), tensors) for x in (found, wanted)]
    torch.testing.assert_close((found, grads[0]), (wanted, grads[1]))
    call = ad.explain(*tensors, enable_gqa=True, **options).call
    assert (decisions[0].call, call.batch, call.q_len) == (call, 2, rows)
