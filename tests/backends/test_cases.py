"""Inputs on which other attention kernels crash or return wrong numbers, on every backend."""

import math

import pytest
import torch

import attn_dispatch as ad
from tests.oracle import assert_matches, formula
from tests.problems import check_or_skip, on, qkv, targets
from tests.refusals import skip_if_refused

softmax_backends = targets("chunked_linear", "cuda_linear", "gather_sparse", "triton_sparse")


def half(device, shape=(1, 2, 128, 64), **sizes):
    return qkv(shape, **sizes, device=device, dtype=torch.bfloat16)


def gradients(output, tensors, seed=None):
    return torch.autograd.grad(output, tensors, torch.ones_like(output) if seed is None else seed)


def training(tensors):
    return [x.requires_grad_() for x in tensors]


def without_row_5(device, length=128):
    mask = torch.ones(length, length, dtype=torch.bool, device=device)
    mask[5] = False
    return mask


@softmax_backends
@pytest.mark.parametrize("additive", [False, True])
def test_a_row_with_no_key_gives_zeros_and_zero_gradients(backend, device, additive):
    tensors, mask = training(half(device)), without_row_5(device)
    if additive:
        mask = tensors[0].new_zeros(mask.shape).masked_fill(~mask, -math.inf)
    skip_if_refused(backend, *tensors, attn_mask=mask)
    output = ad.attention(*tensors, mask, backend=backend)
    assert not output[:, :, 5].any()
    assert not gradients(output, tensors)[0][:, :, 5].any()
    assert_matches(on(backend), *tensors, attn_mask=mask)


@softmax_backends
def test_an_empty_row_has_an_lse_of_minus_infinity_and_the_lse_has_gradients(backend, device):
    tensors, options = half(device), {"attn_mask": without_row_5(device), "return_lse": True}
    check_or_skip(backend, *tensors, **options)
    assert (ad.attention(*tensors, **options, backend=backend)[1][:, :, 5] == -math.inf).all()


@softmax_backends
def test_a_loss_on_the_lse_alone_has_its_true_gradients(backend, device):
    tensors = training(half(device))
    skip_if_refused(backend, *tensors, return_lse=True)
    found = gradients(ad.attention(*tensors, return_lse=True, backend=backend)[1], tensors[:2])
    query, key = (x.detach().double().requires_grad_() for x in tensors[:2])
    wanted = gradients((query @ key.mT / 8).logsumexp(-1), (query, key))
    torch.testing.assert_close([x.double() for x in found], list(wanted), atol=0.02, rtol=0.02)


@softmax_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rows_of_finfo_min_are_finite_and_so_are_the_gradients(backend, device, dtype):
    tensors = training(qkv((2, 2, 128, 64), device=device, dtype=dtype))
    seen = torch.ones(2, 1, 128, 128, dtype=torch.bool, device=device).tril()
    seen[0, :, :, :70] = False
    bias = torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    skip_if_refused(backend, *tensors, attn_mask=bias)
    real = seen.any(-1, keepdim=True)
    seed = torch.randn_like(tensors[0]) * real
    output = ad.attention(*tensors, bias, backend=backend)
    expected = ad.attention(*tensors, seen, backend="naive")
    assert output.isfinite().all()
    torch.testing.assert_close(output * real, expected, atol=0.03, rtol=0.02)
    found, wanted = (gradients(x, tensors, seed) for x in (output, expected))
    torch.testing.assert_close(found, wanted, atol=0.06, rtol=0.03)


@softmax_backends
def test_a_view_that_starts_one_element_into_its_storage(backend, device):
    shifted = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in half(device)]
    check_or_skip(backend, *half(device))
    check_or_skip(backend, *shifted)


@softmax_backends
def test_a_mask_that_starts_one_element_into_its_storage(backend, device):
    bias = torch.randn(128 * 128 + 1, device=device, dtype=torch.bfloat16)
    check_or_skip(backend, *half(device), attn_mask=bias[:-1].view(128, 128))
    check_or_skip(backend, *half(device), attn_mask=bias[1:].view(128, 128))


@softmax_backends
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_causal_with_a_scale_that_is_not_positive(backend, device, scale):
    check_or_skip(backend, *half(device), is_causal=True, scale=scale)


@softmax_backends
@pytest.mark.parametrize("keys", [3, 128])
@pytest.mark.parametrize("masked", [False, True])
def test_a_nan_query_reaches_its_own_row_only(backend, device, keys, masked):
    query, key, value = half(device, (1, 2, 4, 64), kv_len=keys)
    query[0, 1, 2, 0] = math.nan
    mask = torch.arange(keys, device=device) != 1 if masked else None
    skip_if_refused(backend, query, key, value, backward=False, attn_mask=mask)
    output = ad.attention(query, key, value, mask, backend=backend)
    assert torch.equal(output.isnan().all(-1), query.isnan().any(-1))
    assert torch.equal(output.isnan().any(-1), query.isnan().any(-1))


@softmax_backends
def test_fp16_inputs_with_an_fp32_additive_mask(backend, device):
    tensors = qkv((1, 2, 128, 64), device=device, dtype=torch.float16)
    check_or_skip(backend, *tensors, attn_mask=torch.randn(128, 128, device=device))


@softmax_backends
@pytest.mark.parametrize("length", [704, 700, 640])
@pytest.mark.parametrize("form", ["mask", "plain", "causal"])
def test_a_row_of_very_low_scores_has_finite_gradients(backend, device, length, form):
    query, key, value = half(device, (1, 1, length, 64))
    key[..., 0], query[0, 0, [3, -3], 0] = 8, -120
    tensors = training((query, key, value))
    everything = torch.ones(length, length, dtype=torch.bool, device=device)
    options = {"attn_mask": everything if form == "mask" else None, "is_causal": form == "causal"}
    skip_if_refused(backend, *tensors, **options)
    found = gradients(ad.attention(*tensors, **options, backend=backend), tensors)
    assert all(gradient.isfinite().all() for gradient in found)


@softmax_backends
@pytest.mark.parametrize(("q_len", "kv_len"), [(192, 256), (200, 192)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_very_low_scores_with_unequal_lengths(backend, device, q_len, kv_len, is_causal):
    query, key, value = half(device, (1, 1, q_len, 64), kv_len=kv_len)
    key[..., 0], query[0, 0, [3, -3], 0] = 8, -120
    tensors = training((query, key, value))
    skip_if_refused(backend, *tensors, is_causal=is_causal)
    found = gradients(ad.attention(*tensors, is_causal=is_causal, backend=backend), tensors)
    assert all(gradient.isfinite().all() for gradient in found)


@softmax_backends
def test_keys_and_values_expanded_from_one_head(backend, device):
    query, key, value = half(device, (1, 8, 289, 512), kv_heads=1)
    mask = torch.rand(289, 289, device=device) < 0.8
    check_or_skip(backend, query, key.expand_as(query), value.expand_as(query), attn_mask=mask)


@softmax_backends
def test_the_same_shapes_with_other_strides(backend, device):
    tensors = half(device)
    check_or_skip(backend, *tensors)
    check_or_skip(backend, *(x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors))
    check_or_skip(backend, *torch.stack(tensors, 3).unbind(3))


@softmax_backends
@pytest.mark.parametrize("strides", [(1, 640, 3, 1), (640, 1, 64, 1), (0, 0, 1, 1), (64, 0, 0, 1)])
def test_a_query_whose_rows_overlap(backend, device, strides):
    query, key, value = half(device, (2, 2, 20, 64))
    check_or_skip(backend, query.as_strided(query.shape, strides), key, value)


@softmax_backends
def test_output_gradients_of_any_strides(backend, device):
    tensors = training(half(device))
    skip_if_refused(backend, *tensors)
    seed = torch.randn_like(tensors[0])
    seeds = (
        seed.transpose(1, 2).contiguous().transpose(1, 2),
        seed.mT.contiguous().mT,
        torch.cat([seed.new_zeros(1), seed.flatten()])[1:].view(seed.shape),
        seed[:, :1, :1, :1].expand_as(seed),
    )
    for strided in seeds:
        wanted = gradients(
            ad.attention(*tensors, backend=backend), tensors, strided.contiguous().clone()
        )
        found = gradients(ad.attention(*tensors, backend=backend), tensors, strided)
        torch.testing.assert_close(found, wanted, atol=0.01, rtol=0.02)


@softmax_backends
def test_gradients_can_be_differentiated_again_and_then_taken_plainly(backend, device):
    tensors = training(half(device))
    skip_if_refused(backend, *tensors)

    def penalties(name):
        output = ad.attention(*tensors, backend=name)
        first = torch.autograd.grad(output.sum(), tensors, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), tensors, retain_graph=True)
        return *second, *gradients(output, tensors)

    torch.testing.assert_close(penalties(backend), penalties("naive"), atol=0.05, rtol=0.03)


@softmax_backends
@pytest.mark.parametrize(
    ("q_len", "kv_len", "options", "counts"),
    [
        (2, 5, {"is_causal": True}, [1, 2]),
        (2, 5, {"is_causal": True, "align": "bottom_right"}, [4, 5]),
        (5, 2, {"is_causal": True, "align": "bottom_right"}, [0, 0, 0, 1, 2]),
        (6, 6, {"window": (3, 0)}, [1, 2, 3, 4, 4, 4]),
    ],
)
def test_how_many_keys_each_query_sees(backend, device, q_len, kv_len, options, counts):
    query, key, _ = half(device, (1, 1, q_len, 64), kv_len=kv_len)
    value = torch.eye(kv_len, 64).to(query)[None, None]
    skip_if_refused(backend, query, key, value, backward=False, **options)
    output = ad.attention(query, key, value, **options, backend=backend)
    assert (output[0, 0] > 0).sum(-1).tolist() == counts


@softmax_backends
@pytest.mark.parametrize("left", [0, 40])
def test_gradients_under_a_narrow_window_at_the_bottom_right(backend, device, left):
    batch, kv_heads = (1, 1) if device == "cpu" else (2, 5)
    tensors = training(qkv((batch, 4 * kv_heads, 257, 128), 641, kv_heads, device=device))
    options = {"window": (left, 0), "align": "bottom_right", "scale": 0.07, "enable_gqa": True}
    skip_if_refused(backend, *tensors, **options)
    if left:
        assert_matches(on(backend), *tensors, **options)
        return
    # One key has all the weight, so dq and dk are differences of equal sums: 0, but for rounding.
    seed = torch.randn_like(tensors[0])
    found = gradients(ad.attention(*tensors, **options, backend=backend), tensors, seed)
    wanted = gradients(formula(*(x.double() for x in tensors), **options), tensors, seed.double())
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@softmax_backends
def test_a_batch_of_70000(backend, device):
    tensors = training(half(device, (70_000, 1, 8, 16)))
    skip_if_refused(backend, *tensors)
    output = ad.attention(*tensors, backend=backend)
    ends = [0, 65_534, 65_535, 65_536, 69_999]
    picked = [x[ends].detach().double().requires_grad_() for x in tensors]
    wanted = (picked[0] @ picked[1].mT / 4).softmax(-1) @ picked[2]
    found = [x[ends].double() for x in (output, *gradients(output, tensors))]
    torch.testing.assert_close(found, [wanted, *gradients(wanted, picked)], atol=0.05, rtol=0.03)


@softmax_backends
@pytest.mark.parametrize(
    ("keys", "dim"), [(1, 64), (40, 20), (40, 31), (40, 80), (40, 160), (40, 320)]
)
def test_one_key_and_odd_head_dims(backend, device, keys, dim):
    check_or_skip(backend, *half(device, (2, 2, 24, dim), kv_len=keys))


@softmax_backends
def test_an_empty_member_of_a_packed_batch(backend, device):
    offsets = torch.tensor([0, 50, 50, 128], device=device)
    packed = ad.Packed(offsets, offsets, 78, 78)
    check_or_skip(backend, *half(device), is_causal=True, seqlens=packed)


@softmax_backends
def test_only_the_additive_mask_needs_a_gradient(backend, device):
    tensors = half(device)
    bias = torch.randn(1, 2, 128, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    skip_if_refused(backend, *tensors, attn_mask=bias)
    found = gradients(ad.attention(*tensors, bias, backend=backend), bias)[0]
    query, key, value, wide = (x.double() for x in (*tensors, bias))
    wanted = gradients((query @ key.mT / 8 + wide).softmax(-1) @ value, wide)[0]
    torch.testing.assert_close(found.double(), wanted, atol=0.03, rtol=0.03)


@softmax_backends
@pytest.mark.parametrize("p", [0.1, 0.25])
def test_dropout_keeps_its_share_and_backward_uses_the_same_mask(backend, device, p):
    query, key, _ = half(device, (2, 2, 128, 64), kv_len=64)
    value = torch.eye(64).to(query).repeat(2, 2, 1, 1).requires_grad_()
    skip_if_refused(backend, query, key, value, dropout_p=p)
    weights = ad.attention(query, key, value, dropout_p=p, backend=backend)
    assert (weights == 0).float().mean().item() == pytest.approx(p, abs=0.012)
    assert weights.float().sum(-1).mean().item() == pytest.approx(1, abs=0.03)
    seed = torch.randn_like(weights)
    wanted = weights.float().mT @ seed.float()
    torch.testing.assert_close(
        gradients(weights, value, seed)[0].float(), wanted, atol=0.02, rtol=0.02
    )


@pytest.mark.gpu
@targets("chunked_linear", "cuda_linear", "gather_sparse", "triton_sparse", "torch_sdpa")
def test_work_goes_on_the_current_stream(backend, device):
    tensors = half(device)
    skip_if_refused(backend, *tensors, backward=False)
    wanted = ad.attention(*tensors, backend=backend)
    late = torch.zeros_like(tensors[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        found = ad.attention(late.copy_(tensors[0]), *tensors[1:], backend=backend)
    torch.cuda.synchronize()
    torch.testing.assert_close(found, wanted)
