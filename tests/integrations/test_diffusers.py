"""diffusers with our backend, against its native one."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attn_dispatch as ad
from tests.parallel.world import World

diffusers = pytest.importorskip("diffusers")

from diffusers.models.attention_dispatch import dispatch_attention_fn  # noqa: E402

from attn_dispatch.integrations.diffusers import register  # noqa: E402

pytestmark = pytest.mark.any_torch
register()

OURS = "attn_dispatch"
MODES = {
    "ring": {"ring_degree": 2},
    "all_to_all": {"ulysses_degree": 2},
}


def qwen_image(text=6):
    """Its text is padded, so its attention has a mask."""
    model = diffusers.QwenImageTransformer2DModel(
        patch_size=1,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=12,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, text, 12),
        "encoder_hidden_states_mask": torch.arange(text) < torch.tensor([[text], [2]]),
        "timestep": torch.rand(2),
        "img_shapes": [[(1, 4, 4)]] * 2,
    }
    return model, inputs


def output_and_gradient(model, inputs):
    output = model(**inputs).sample
    return output, *torch.autograd.grad(output.square().sum(), model.img_in.weight)


def test_a_model_gives_what_it_did():
    model, inputs = qwen_image()
    expected = output_and_gradient(model, inputs)
    register()  # twice is as once
    model.set_attention_backend(OURS)
    with ad.record() as decisions:
        got = output_and_gradient(copy.deepcopy(model), inputs)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert [bool(decision.call.mask_shape) for decision in decisions] == [True, True]


@pytest.mark.parametrize("shape", [(2, 7), (5, 7), (2, 1, 5, 7)])
@pytest.mark.parametrize("is_bool", [True, False])
def test_masks_and_the_lse(shape, is_bool):
    q, (k, v), bias = torch.randn(2, 5, 3, 8), torch.randn(2, 2, 7, 3, 8), torch.randn(shape)
    bias[..., 0] = 1
    mask = bias > 0 if is_bool else bias
    with diffusers.attention_backend(OURS):
        output, lse = dispatch_attention_fn(q, k, v, mask, attention_kwargs={"return_lse": True})
    torch.testing.assert_close(output, dispatch_attention_fn(q, k, v, mask))
    added = mask.float().log() if is_bool else bias
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5
    scores = scores + (added[:, None, None] if shape == (2, 7) else added)
    torch.testing.assert_close(lse, scores.logsumexp(3).mT)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(2, tmp_path_factory.mktemp("world"))
    yield world
    world.stop()


def enable_parallelism(model, **settings):
    """diffusers assumes an accelerator."""
    with (
        mock.patch("torch.accelerator.device_count", return_value=1),
        mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
    ):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(**settings))


def train_across_ranks(strategy):
    model, inputs = qwen_image()
    expected = output_and_gradient(model, inputs)
    model.set_attention_backend(OURS)
    enable_parallelism(model, **MODES[strategy])
    with ad.record() as decisions:
        output, gradient = output_and_gradient(model, inputs)
    dist.all_reduce(gradient)
    torch.testing.assert_close((output, gradient), expected, atol=1e-4, rtol=1e-4)
    return decisions[0].chosen


@pytest.mark.parametrize("strategy", MODES)
def test_a_model_trains_across_ranks(strategy, world):
    assert world.run(train_across_ranks, strategy) == [strategy] * 2


def attend_to_uneven_shards(settings):
    model, _ = qwen_image()
    enable_parallelism(model, **settings)
    ours = {"backend": OURS, "parallel_config": model._parallel_config}
    with_lse = {"attention_kwargs": {"return_lse": True}}
    tensors = [torch.randn(2, length, 3, 8, requires_grad=True) for length in (7, 9, 9)]
    rows, keys = [(slice(4), slice(6)), (slice(4, 7), slice(6, 9))][dist.get_rank()]
    shards = tensors[0][:, rows], tensors[1][:, keys], tensors[2][:, keys]
    bias, late_keys = torch.randn(2, 1, 7, 9), (torch.arange(9) > 5).expand(2, -1)
    masks = [(None, None), (bias, bias), (bias, bias[:, :, rows]), (late_keys, late_keys[:, keys])]
    for whole, given in masks:
        output, lse = dispatch_attention_fn(*tensors, whole, backend=OURS, **with_lse)
        got = dispatch_attention_fn(*shards, given, **ours, **with_lse)
        torch.testing.assert_close(got, (output[:, rows], lse[:, rows]))
        gradients = torch.autograd.grad(got[0].square().sum() + got[1].sum(), tensors)
        for gradient in gradients:
            dist.all_reduce(gradient)
        expected = torch.autograd.grad(output.square().sum() + lse.sum(), tensors)
        torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="is_causal"):
        dispatch_attention_fn(*shards, is_causal=True, **ours)
    with pytest.raises(ValueError, match="attn_mask has 5 keys"):
        dispatch_attention_fn(*shards, bias[..., :5], **ours)
    with pytest.raises(ValueError, match="must cover the whole sequence"):
        dispatch_attention_fn(*shards, bias[..., keys].requires_grad_(), **ours)


@pytest.mark.parametrize("kind", ["ring", "ulysses"])
def test_uneven_shards(kind, world):
    world.run(attend_to_uneven_shards, {f"{kind}_degree": 2, f"{kind}_anything": True})
