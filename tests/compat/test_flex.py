"""`compat.flex_attention` and `BlockMask`, against torch's own eager `flex_attention`."""

import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import attn_dispatch as ad
from attn_dispatch import compat
from tests.functions import window_of
from tests.oracle import formula
from tests.problems import qkv

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")


def test_the_signature_is_torchs():
    ours, theirs = (inspect.signature(x.flex_attention).parameters for x in (compat, flex))
    assert [(x.name, x.kind, x.default) for x in ours.values()] == [
        (x.name, x.kind, x.default) for x in theirs.values()
    ]


def test_it_agrees_with_torch(device):
    tensors = qkv((2, 4, 150, 16), kv_len=300, kv_heads=2, device=device)
    prefix, slopes = torch.tensor([3, 140], device=device), torch.rand(4, device=device) / 8
    mask_mod = flex.or_masks(window_of(40), lambda b, h, p, j: j < prefix[b] + h)
    options = {
        "block_mask": flex.create_block_mask(mask_mod, 2, 4, 150, 300, device=device),
        "score_mod": lambda score, b, h, p, j: score - slopes[h] * abs(p - j),
        "scale": 0.3,
        "enable_gqa": True,
    }
    request = flex.AuxRequest(lse=True)
    out, aux = flex.flex_attention(*tensors, return_aux=request, **options)
    found, ours = compat.flex_attention(*tensors, return_aux=request, **options)
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close((found, ours.lse), (out, aux.lse), **close)
    pair = compat.flex_attention(
        *tensors, return_lse=True, kernel_options={"BLOCK_M": 16}, **options
    )
    torch.testing.assert_close(pair, (out, aux.lse), **close)
    with pytest.raises(NotImplementedError, match="max_scores"):
        compat.flex_attention(*tensors, return_aux=flex.AuxRequest(max_scores=True), **options)


def test_listed_blocks_decide_as_in_torchs_kernels():
    """A full block ignores the function, and one that is not listed is hidden."""
    counts = torch.ones(1, 1, 2, dtype=torch.int32)
    partial, full = torch.tensor([[[[[0, 2, 1], [2, 0, 1]]]], [[[[1, 0, 2], [0, 1, 2]]]]]).int()
    block_mask = flex.BlockMask.from_kv_blocks(
        counts, partial, counts, full, (4, 3), lambda b, h, p, j: (p + j) % 2 == 0, (7, 9)
    )
    kinds = torch.tensor([[1, 2, 0], [2, 0, 1]]).repeat_interleave(4, 0).repeat_interleave(3, 1)[:7]
    dense = (kinds == 2) | ((kinds == 1) & ((torch.arange(7)[:, None] + torch.arange(9)) % 2 == 0))
    tensors = qkv((2, 2, 7, 8), kv_len=9)
    for options in ({}, {"align": "bottom_right", "mask_mod": window_of(6)}):
        found = ad.attention(*tensors, block_mask, **options)
        torch.testing.assert_close(found, formula(*tensors, dense, **options))
    torch.compiler.reset()
    compiled = torch.compile(compat.flex_attention, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*tensors, None, block_mask), formula(*tensors, dense))


@pytest.mark.any_torch
def test_a_block_mask_for_another_call_is_refused():
    block_mask = flex.create_block_mask(window_of(3), 2, None, 16, 16, device="cpu")
    with pytest.raises(ValueError, match="16 queries and 16 keys, but the call has 16 and 20"):
        ad.attention(*qkv((2, 2, 16, 8), kv_len=20), block_mask)
    with pytest.raises(ValueError, match="a batch of 2 and 1 heads, but the call has 3"):
        ad.attention(*qkv((3, 2, 16, 8)), block_mask)
    with pytest.raises(ValueError, match="cannot take seqlens"):
        ad.attention(*qkv((2, 2, 16, 8)), block_mask, seqlens=ad.KVLengths(torch.tensor([3, 4])))
