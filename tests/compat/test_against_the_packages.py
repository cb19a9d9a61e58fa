"""compat, kept off the optional backends, beside flash-attn 4 and xformers themselves."""

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch import compat
from attn_dispatch.contract import registry
from attn_dispatch.contract.machine import installed
from attn_dispatch.contract.packages import fmha
from tests.oracle import formula
from tests.problems import qkv

needs_xformers = pytest.mark.skipif(not installed("xformers"), reason="needs xformers")


@pytest.fixture(autouse=True)
def without_the_packages():
    ad.configure(disable=["flash_attn2", "flash_attn4", "xformers"], tune="off")


@pytest.fixture
def cute():
    tensors = qkv(device="cuda", dtype=torch.float16)
    reasons = ad.explain(*tensors, backend="flash_attn4").rejected.get("flash_attn4", ())
    if any(reason.code in ("unavailable", "version", "sm") for reason in reasons):
        pytest.skip("flash-attn 4 does not run here")
    registry.backends()["flash_attn4"].load()
    import flash_attn.cute

    return flash_attn.cute


def normal(*shape, device="cuda"):
    return torch.randn(shape, device=device, dtype=torch.float16)


def ints(*values, device="cuda"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=4e-3, rtol=4e-3)


def gradients(out, tensors):
    return torch.autograd.grad(out, tensors, torch.ones_like(out).cumsum(-1).sin())


@pytest.mark.gpu
def test_flash_attn_func(cute):
    tensors = [normal(2, n, h, 64).requires_grad_() for n, h in ((200, 4), (330, 2), (330, 2))]
    options = {"softmax_scale": 0.1, "causal": True, "softcap": 4.0}
    out, lse, _ = compat.flash_attn_func(
        *tensors, window_size=(70, -1), return_attn_probs=True, **options
    )
    theirs = cute.flash_attn_func(*tensors, window_size=(70, None), return_lse=True, **options)
    close((out, lse), theirs)
    close(gradients(out, tensors), gradients(theirs[0], tensors))


@pytest.mark.gpu
def test_flash_attn_varlen_func(cute):
    tensors = normal(300, 4, 64), normal(400, 2, 64), normal(400, 2, 64)
    options = {"cu_seqlens_q": ints(0, 90, 90, 300), "cu_seqlens_k": ints(0, 50, 100, 400)}
    options |= {"max_seqlen_q": 210, "max_seqlen_k": 300, "causal": True}
    ours = compat.flash_attn_varlen_func(*tensors, return_attn_probs=True, **options)
    close(ours[:2], cute.flash_attn_varlen_func(*tensors, return_lse=True, **options))


@pytest.mark.gpu
def test_flash_attn_with_kvcache(cute):
    q, new, pools = normal(2, 3, 4, 64), normal(2, 2, 3, 2, 64), normal(2, 8, 16, 2, 64)
    table, lengths = ints([5, 1, 7, 2], [0, 6, 3, 4]), ints(47, 9)
    ours = compat.flash_attn_with_kvcache(
        q, *pools, *new, cache_seqlens=lengths, block_table=table, causal=True
    )
    assert torch.equal(pools[:, 2, :2], new[:, 0, 1:])
    theirs, _ = cute.flash_attn_varlen_func(
        q, *pools, page_table=table, seqused_k=lengths + 3, causal=True
    )
    close(ours, theirs)


def xformers_masks(device):
    biases = fmha().attn_bias
    blocks = biases.BlockDiagonalMask.from_seqlens([10, 30], [24, 40], device=device)
    padded = ([10, 30], 32, [17, 31])
    keys = biases.BlockDiagonalPaddedKeysMask.from_seqlens(*padded, device=device)
    added = normal(1, 2, 40, 64, device=device)
    return [
        added,
        biases.LowerTriangularMask(),
        biases.LowerTriangularMaskWithTensorBias(added),
        biases.LowerTriangularFromBottomRightMask(),
        biases.LowerTriangularFromBottomRightLocalAttentionMask(4),
        biases.LocalAttentionFromBottomRightMask(3, 5),
        blocks,
        blocks.make_causal(),
        blocks.make_causal_from_bottomright(),
        blocks.make_local_attention(4),
        blocks.make_local_attention_from_bottomright(4),
        keys,
        biases.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*padded, device=device),
        biases.BlockDiagonalCausalLocalAttentionPaddedKeysMask(keys.q_seqinfo, keys.k_seqinfo, 4),
        keys.make_local_attention(3, 5),
        *(
            kind.from_seqlens([10, 30], [17, 31], ints([2, 0], [1, 3], device=device), 16)
            for kind in (
                biases.PagedBlockDiagonalPaddedKeysMask,
                biases.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask,
            )
        ),
    ]


@needs_xformers
def test_each_xformers_mask_means_what_it_materializes(device):
    tensors = [normal(1, length, 2, 32, device=device) for length in (40, 64, 64)]
    for bias in xformers_masks(torch.device(device)):
        dense = bias if torch.is_tensor(bias) else bias.materialize((1, 2, 40, 64), device=device)
        with ad.use_backend("naive"):
            ours = compat.memory_efficient_attention(*tensors, bias)
        close(ours, formula(*(x.float() for x in tensors), dense, layout="bshd").half())


@pytest.mark.gpu
@needs_xformers
def test_memory_efficient_attention():
    tensors = [normal(1, length, 2, 32) for length in (40, 64, 64)]
    for bias in [None, *xformers_masks(torch.device("cuda"))[:14]]:
        with ad.use_backend("torch_flash", "torch_efficient"):
            ours = compat.memory_efficient_attention(*tensors, bias, scale=0.2)
        close(ours, fmha().memory_efficient_attention(*tensors, bias, scale=0.2))
    tensors = [x.requires_grad_() for x in tensors]
    outs = [
        module.memory_efficient_attention(*tensors, fmha().LowerTriangularMask())
        for module in (compat, fmha())
    ]
    close(*(gradients(out, tensors) for out in outs))
    query, key = normal(2, 5, 2, 4, 64), normal(2, 99, 2, 1, 64).expand(-1, -1, -1, 4, -1)
    close(*(module.memory_efficient_attention(query, key, key) for module in (compat, fmha())))
