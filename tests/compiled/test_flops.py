"""`FlopCounterMode`."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import attn_dispatch as ad
from tests.oracle import assert_matches, formula
from tests.problems import is_eligible, qkv, targets


def count(function, *arguments, **keywords):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **keywords)
    return counter.get_total_flops()


def train(*tensors, **options):
    return torch.autograd.grad(ad.attention(*tensors, **options).sum(), tensors)


def test_meta_tensors_count_as_sdpa_does():
    tensors = qkv((1, 2, 32, 8), device="meta", requires_grad=True)
    shapes = [x.shape for x in tensors]
    assert count(ad.attention, *tensors) == sdpa_flop_count(*shapes) == 65536
    assert count(train, *tensors) == 65536 + sdpa_backward_flop_count(shapes[0], *shapes)
    assert count(ad.attention, *tensors, is_causal=True) == 2 * (32 * 33 // 2) * 32


@targets()
def test_every_backend_counts_alike_and_stays_right(backend, device):
    tensors = qkv((1, 2, 128, 64), device=device, dtype=torch.bfloat16)
    if not is_eligible(backend, *tensors, is_causal=True):
        pytest.skip(f"{backend} has no plain causal training")

    def attend(*tensors, **options):
        return ad.attention(*tensors, **options, backend=backend)

    leaves = [x.clone().requires_grad_() for x in tensors]
    pairs = 2 * (128 * 129 // 2)
    for _ in range(2):  # a first call's trials are not counted
        assert count(train, *leaves, is_causal=True, backend=backend) == pairs * 14 * 64
    with FlopCounterMode(display=False):
        assert_matches(attend, *tensors, is_causal=True)


OFFSETS = torch.tensor([0, 3, 3, 10]), torch.tensor([0, 9, 11, 14])
LAYOUT = ad.BlockSparse(torch.arange(24).view(2, 3, 4) % 5 < 3, 4)


@pytest.mark.any_torch
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(
    "options",
    [
        {"window": (2, 1)},
        {"window": (2**62, None)},
        {"is_causal": True, "seqlens": ad.Packed(*OFFSETS, 7, 9)},
        {"window": (4, 2), "seqlens": ad.KVLengths(torch.tensor([8]), torch.tensor([2]))},
        {"is_causal": True, "attn_mask": LAYOUT},
        {"window": (3, 3), "attn_mask": LAYOUT, "seqlens": ad.Packed(*OFFSETS, 7, 9)},
    ],
)
def test_the_count_is_that_of_the_live_pairs(options, align):
    query, key, _ = qkv((1, 2, 10, 8), kv_len=14)
    value = torch.eye(14).expand(1, 2, 14, 14)  # the output is then the weights
    pairs = formula(query, key, value, **options, align=align).count_nonzero()
    assert count(ad.attention, query, key, value, **options, align=align) == 2 * pairs * (8 + 14)


def test_a_paged_cache_counts_the_keys_that_it_holds(device):
    query, key, value = qkv((2, 2, 1, 64), kv_len=16, device=device, dtype=torch.bfloat16)
    table, lengths = (torch.tensor(x, device=device) for x in ([[0, 1], [1, 0]], [20, 5]))
    assert count(ad.attention, query, key, value, seqlens=ad.Paged(table, lengths)) == 2 * 25 * 256


@pytest.mark.any_torch
def test_linear_attention_counts_its_state():
    tensors, state = qkv((1, 2, 16, 8), requires_grad=True), torch.zeros(1, 2, 8, 8)
    each = 4 * 2 * 16 * 8 * 8
    assert count(train, *tensors, linear=ad.Linear()) == 3 * each
    gated = ad.Gated(None, state=state, in_place=True)
    assert count(torch.no_grad()(ad.attention), *tensors, is_causal=True, linear=gated) == each
    assert state.any()


def test_a_patched_model_counts_as_torch_does_its_fused_kernels(device):
    tensors = qkv((1, 2, 32, 8), device=device)
    with ad.patch_sdpa():
        assert count(F.scaled_dot_product_attention, *tensors) == 65536


def test_an_exported_program_is_counted():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return ad.attention(x, x, x)

    x = qkv((1, 2, 32, 8))[0]
    assert count(torch.export.export(Layer(), (x,)).module(), x) == 65536


@pytest.mark.parametrize("counted", [(True, True), (True, False), (False, True)])
def test_a_checkpoint_may_be_counted_in_either_pass(counted, device):
    tensors = qkv((1, 2, 32, 8), device=device, requires_grad=True)
    first, second = (
        FlopCounterMode(display=False) if on else contextlib.nullcontext() for on in counted
    )
    wanted = train(*tensors, softcap=2.0)
    with first:
        output = checkpoint(ad.attention, *tensors, softcap=2.0, use_reentrant=False)
    with second:
        found = torch.autograd.grad(output.sum(), tensors)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    if all(counted):
        assert second.get_total_flops() == 65536 + 163840


def test_second_derivatives_and_batched_gradients_still_work():
    x = qkv((1, 1, 4, 8), dtype=torch.float64, requires_grad=True)[0]
    seeds = torch.randn(3, *x.shape, dtype=x.dtype)

    def derivatives(function):
        output = function(x, x, x, is_causal=True)
        batch = torch.autograd.grad(output, x, seeds, is_grads_batched=True, retain_graph=True)
        (first,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return batch, torch.autograd.grad(first.square().sum(), x)

    with FlopCounterMode(display=False):
        found = derivatives(ad.attention)
    torch.testing.assert_close(found, derivatives(formula))
