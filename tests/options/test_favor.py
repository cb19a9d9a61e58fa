import itertools

import pytest
import torch
import torch.nn.functional as F

import attn_dispatch as ad


def performer(favor, query, key, value, **linear):
    return ad.attention(query, key, value, is_causal=True, linear=ad.Linear(favor, **linear))


def test_error_against_softmax_falls_as_features_are_added():
    query, key, value = torch.randn(3, 1, 2, 64, 16)
    query, key = query / 2, key / 2
    exact = F.scaled_dot_product_attention(query, key, value, is_causal=True)

    def error(features):
        draws = (performer(ad.Favor(16, features), query, key, value) for _ in range(4))
        return sum((output - exact).norm() / exact.norm() for output in draws) / 4

    errors = [error(features) for features in (16, 128, 1024, 8192)]
    assert all(more < 0.6 * fewer for fewer, more in itertools.pairwise(errors))
    assert errors[-1] < 0.03


def test_decoding_token_by_token_equals_the_full_pass():
    favor, state, steps = ad.Favor(16, 40), None, []
    tensors = torch.randn(3, 1, 2, 12, 16) * torch.linspace(0.1, 4, 12)[:, None]
    for token in tensors.split(1, dim=3):
        output, state = performer(favor, *token, state=state, return_state=True)
        steps.append(output)
    torch.testing.assert_close(torch.cat(steps, 2), performer(favor, *tensors), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale", [0.0, 1.0, 3.0, 30.0])
def test_eps_never_swamps_the_features(dtype, scale):
    query, key = (scale * torch.randn(2, 1, 4, 32, 64)).to(dtype)
    total_weight = performer(ad.Favor(64), query, key, torch.ones_like(key))
    torch.testing.assert_close(total_weight, torch.ones_like(key), atol=0.005, rtol=0)


def test_a_token_along_a_projection_fits_float16():
    favor = ad.Favor(64)
    assert favor((favor.projection * 64**0.25).half()).isfinite().all()


def test_projection_is_orthogonal_in_blocks_and_standard_normal():
    projection = ad.Favor(8, 20_000).projection
    products = projection[:8] @ projection[:8].T
    torch.testing.assert_close(products, products.diag().diag(), atol=1e-4, rtol=0)
    assert projection.view(-1, 8, 8).mean(0).abs().max() < 0.1
    assert projection.square().mean() == pytest.approx(1, abs=0.02)
    assert projection.pow(4).mean() == pytest.approx(3, abs=0.1)


def test_state_dict_and_redraw():
    first, second, x = ad.Favor(64), ad.Favor(64), torch.randn(5, 64)
    assert first(x).shape == (5, 266)
    assert not torch.equal(first(x), second(x))
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(x), second(x))
    second.redraw()
    assert not torch.equal(first(x), second(x))
    for favor in (first, second):
        favor.redraw(torch.Generator().manual_seed(1))
    assert torch.equal(first(x), second(x))


def test_gradient():
    x = torch.randn(4, 8, dtype=torch.float64) * torch.tensor([[0.1], [1], [3], [6]])
    assert torch.autograd.gradcheck(ad.Favor(8, 12), x.requires_grad_())


def test_autocast_and_compile_change_nothing():
    favor, x = ad.Favor(16, 32), torch.randn(5, 16)
    expected = favor(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(favor(x), expected)
        assert torch.equal(torch.compile(favor, backend="eager", fullgraph=True)(x), expected)


def test_bad_input():
    with pytest.raises(ValueError, match="features must be at least 1, got 0"):
        ad.Favor(8, 0)
    with pytest.raises(TypeError, match=r"dim must be an integer, got 8\.0"):
        ad.Favor(8.0)
    with pytest.raises(ValueError, match=r"last dimension of 8, got \(2, 9\)"):
        ad.Favor(8)(torch.zeros(2, 9))
