"""gather_sparse against the formula, and its memory."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attn_dispatch as ad
from attn_dispatch.backends import gather_sparse
from tests.oracle import assert_matches
from tests.problems import on, qkv

gather = on("gather_sparse")


def skewed(q_len, kv_len, block, *leading):
    """Random blocks, with a full first row and an empty second one."""
    grid = torch.rand(*leading, math.ceil(q_len / block), math.ceil(kv_len / block)) < 0.4
    grid[..., :1, :], grid[..., 1:2, :] = True, False
    return ad.BlockSparse(grid, block)


@pytest.mark.parametrize("block", [1, 12, 16, 32, 48, 64, 128, 256, 512, 1024])
def test_any_block_size(device, block):
    q_len, kv_len = max(2 * block + 5, 40), block + 30
    tensors = qkv((1, 2, q_len, 8), kv_len, 1, 4, device=device)
    assert_matches(gather, *tensors, attn_mask=skewed(q_len, kv_len, block, 2), return_lse=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_option_at_once_in_many_pieces(device, dtype, monkeypatch):
    monkeypatch.setattr(gather_sparse, "_piece_elements", lambda _: 4000)

    def learned(*shape):
        return torch.rand(shape, device=device, requires_grad=True)

    assert_matches(
        gather,
        *qkv((2, 4, 50, 16), 70, 2, device=device, dtype=dtype),
        attn_mask=(skewed(50, 70, 12, 2, 4), learned(2, 1, 1, 70) < 0.8, learned(4, 50, 70)),
        enable_gqa=True,
        is_causal=True,
        align="bottom_right",
        window=(40, 0),
        softcap=3.0,
        alibi_slopes=learned(4),
        sinks=learned(4),
        return_lse=True,
    )


def test_a_layout_with_nothing_live(device):
    sparse = ad.BlockSparse(torch.zeros(2, 2), 8)
    assert_matches(gather, *qkv(device=device), attn_mask=sparse, return_lse=True)


def test_backward_uses_the_dropout_mask_of_forward(device, monkeypatch):
    monkeypatch.setattr(gather_sparse, "_piece_elements", lambda _: 4000)
    query, key, _ = qkv((1, 2, 60, 8), device=device, dtype=torch.float64)
    sparse = skewed(60, 60, 12, 2)
    # With these values the output is the matrix of weights.
    value = torch.eye(60).to(query).expand(1, 2, -1, -1)
    leaves = [x.clone().requires_grad_() for x in (query, key, value)]
    found = gather(*leaves, sparse, 0.25)
    weights = ad.attention(*leaves[:2], value, sparse, backend="naive")
    expected = (weights * (found != 0) / 0.75) @ leaves[2]
    assert abs((found != 0).sum() / (weights != 0).sum() - 0.75) < 0.04
    seed = torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, seed) for x in (found, expected)))


def results(query, key, value, d_output, *arguments, **options):
    leaves = [x.clone().requires_grad_() for x in (query, key, value)]
    output = gather(*leaves, *arguments, **options)
    return output, *torch.autograd.grad(output, leaves, d_output)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("poisoned", range(4), ids=["query", "key", "value", "d_output"])
@pytest.mark.parametrize("kind", ["dead blocks", "packed", "spare keys"])
def test_what_a_row_does_not_see_never_reaches_it(device, kind, poisoned, poison):
    """The first 20 tokens are strangers to the rest."""
    sparse, options = ad.BlockSparse(torch.ones(5, 5), 8), {"softcap": 5.0}
    if kind == "dead blocks":  # rows of 5 and of 4 blocks, and a short last block
        sparse = ad.BlockSparse(torch.block_diag(torch.ones(5, 5), torch.ones(5, 5).tril()), 4)
    elif kind == "packed":  # the last three tokens are spare
        offsets = torch.tensor([0, 20, 35], device=device)
        options["seqlens"] = ad.Packed(offsets, offsets, 20, 20)
    else:
        options["seqlens"] = ad.KVLengths(torch.tensor([20], device=device))
    tensors = list(torch.randn(4, 1, 2, 38, 8, device=device))
    expected = results(*tensors, sparse, **options)
    tensors[poisoned][:, :, 20:] = poison
    found = results(*tensors, sparse, **options)
    if kind == "spare keys" and poisoned in (0, 3):  # those rows see the first keys
        assert not any(x[:, :, 20:].any() for x in found[2:])
        found, expected = found[:2], expected[:2]
    torch.testing.assert_close(*([x[:, :, :20] for x in xs] for xs in (found, expected)))


def test_a_packed_sequence_keeps_its_own_nan(device):
    query, key, value = qkv((1, 1, 16, 8), device=device)
    value[0, 0, 12, 3] = math.nan
    offsets = torch.tensor([0, 10, 16], device=device)
    packed = ad.Packed(offsets, offsets, 10, 10)
    output = gather(query, key, value, ad.BlockSparse(torch.ones(2, 2), 8), seqlens=packed)
    assert output.isnan()[0, 0].nonzero().tolist() == [[row, 3] for row in range(10, 16)]


class Elements(TorchDispatchMode):
    """Counts the elements of all the tensors that operators return."""

    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.total += result.numel()
        return result


def test_work_and_memory_grow_with_the_live_blocks():
    def elements(length):
        tensors, sparse = (
            qkv((1, 1, length, 8), requires_grad=True),
            ad.BlockSparse.local(length, 16),
        )
        gather(*tensors, sparse, is_causal=True)
        with Elements() as counter:
            gather(*tensors, sparse, is_causal=True).sum().backward()
        return counter.total

    assert 9 < elements(5120) / elements(512) < 12


def test_it_is_the_choice_for_a_sparse_layout_on_the_cpu_and_on_cards_without_triton():
    tensors = qkv((1, 4, 8192, 64), device="meta", dtype=torch.float16)
    sparse = ad.BlockSparse.bigbird(8192, 64)
    for gpu in (None, "sm61"):
        assert ad.explain(*tensors, sparse, gpu=gpu).chosen == "gather_sparse"
