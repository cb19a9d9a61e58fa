"""`patch_sdpa()`."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import attn_dispatch as ad
from tests.plugins import plugin

ORIGINAL = F.scaled_dot_product_attention


def state():
    fast_path = torch.backends.mha.get_fastpath_enabled()
    return F.scaled_dot_product_attention, fast_path, torch.compiler.config.cache_key_tag


@pytest.fixture(autouse=True)
def nothing_left_patched():
    before = state()
    yield
    assert state() == before


def assert_same_under_the_patch(function, calls, tolerance=1e-4):
    expected = function()
    with ad.patch_sdpa(), ad.record() as decisions:
        got = function()
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)
    assert len(decisions) == calls
    return decisions


class Attend(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def test_patches_nest_and_may_be_undone_twice():
    switch = ad.patch_sdpa()
    with ad.patch_sdpa():
        switch.undo()
        switch.undo()
        assert F.scaled_dot_product_attention is not ORIGINAL
    assert F.scaled_dot_product_attention is ORIGINAL


def test_an_error_ends_the_patch():
    with pytest.raises(KeyError), ad.patch_sdpa():
        raise KeyError
    assert F.scaled_dot_product_attention is ORIGINAL


def test_a_name_imported_under_the_patch_goes_back_to_torch():
    x = torch.randn(1, 2, 5, 8)
    with ad.patch_sdpa():
        kept = F.scaled_dot_product_attention
    with ad.record() as decisions:
        assert torch.equal(kept(x, x, x, scale=2.0), ORIGINAL(x, x, x, scale=2.0))
    assert not decisions


def test_other_threads_are_patched():
    counts = []

    def work():
        with ad.record() as decisions:
            Attend()(torch.randn(1, 2, 5, 8))
        counts.append(len(decisions))

    with ad.patch_sdpa():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert counts == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"attn_mask": torch.randn(3, 7)},
        {"attn_mask": causal_lower_right(3, 7)},
    ],
)
def test_sdpas_keywords(options):
    tensors = {"query": torch.randn(2, 4, 3, 8), "key": torch.randn(2, 2, 7, 8)}
    tensors["value"] = torch.randn(2, 2, 7, 8)
    assert_same_under_the_patch(
        lambda: F.scaled_dot_product_attention(**tensors, **options, scale=0.3, enable_gqa=True), 1
    )


def test_torch_sdpa_does_not_call_itself():
    x = torch.randn(1, 2, 5, 8)
    with ad.patch_sdpa(), ad.use_backend("torch_sdpa"), ad.record() as decisions:
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)  # which it leaves to SDPA
    assert [decision.chosen for decision in decisions] == ["torch_sdpa"]


def test_asking_for_the_math_kernel_still_gives_second_derivatives():
    x = torch.randn(1, 2, 40, 8, dtype=torch.float64, requires_grad=True)

    def second_derivative():
        with sdpa_kernel(SDPBackend.MATH):
            (first,) = torch.autograd.grad(Attend()(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    assert assert_same_under_the_patch(second_derivative, 1)[0].chosen == "naive"


@pytest.mark.parametrize("training", [False, True])
def test_multihead_attention(training, device):
    layer = nn.MultiheadAttention(32, 4, batch_first=True).to(device).train(training)
    x = torch.randn(2, 9, 32, device=device)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)

    def step():
        with torch.set_grad_enabled(training):
            output, _ = layer(x, x, x, key_padding_mask=padding, need_weights=False)
        return output, training and torch.autograd.grad(output.sum(), layer.in_proj_weight)

    ad.configure(tune="off")
    assert_same_under_the_patch(step, 1)


@torch.no_grad()
def test_a_transformer_encoder_in_inference():
    layer = nn.TransformerEncoderLayer(32, 4, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 9, 32)
    padding = torch.arange(9) >= torch.tensor([[9], [4]])
    assert_same_under_the_patch(lambda: encoder(x, src_key_padding_mask=padding)[~padding], 2)


def test_compiled_code_follows_the_switch():
    torch._dynamo.reset()
    compiled = torch.compile(Attend(), backend="aot_eager", fullgraph=True)
    x = torch.randn(1, 2, 5, 8)
    assert_same_under_the_patch(lambda: compiled(x), 1)
    with ad.record() as decisions:
        compiled(x)
    assert not decisions


def test_compiled_multihead_attention():
    torch._dynamo.reset()
    layer, x = nn.MultiheadAttention(32, 4, batch_first=True), torch.randn(2, 9, 32)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_same_under_the_patch(lambda: compiled(x, x, x, need_weights=False)[0], 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("strict", [False, True])
def test_exported_and_scripted_programs_hold_torchs_operator(strict):
    with ad.patch_sdpa():
        exported = torch.export.export(Attend(), (torch.randn(1, 2, 5, 8),), strict=strict)
        scripted = torch.jit._script.script(Attend())  # torch 2.16 has dropped the public name
    assert "aten.scaled_dot_product_attention" in str(exported.graph)
    assert "aten::scaled_dot_product_attention" in str(scripted.graph)


def with_gradient(model, **inputs):
    output = model(**inputs).sample
    return output, torch.autograd.grad(output.square().mean(), [*model.parameters()][:4])


def test_a_diffusers_unet():
    unet = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(16, 40),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=12,
    )
    inputs = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": 10,
        "encoder_hidden_states": torch.randn(2, 7, 12),
        "encoder_attention_mask": torch.arange(7) < torch.tensor([[7], [3]]),
    }
    assert_same_under_the_patch(lambda: with_gradient(unet, **inputs), 8)


def test_a_flux_transformer():
    flux = pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=12,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, 7, 12),
        "pooled_projections": torch.randn(2, 12),
        "timestep": torch.rand(2),
        "img_ids": torch.randn(16, 3),
        "txt_ids": torch.zeros(7, 3),
    }
    assert_same_under_the_patch(lambda: with_gradient(flux, **inputs), 2)


def outcome(function):
    try:
        return function()
    except Exception as error:
        return type(error), str(error)


ODD_CALLS = {
    "one dimension": lambda x: F.scaled_dot_product_attention(x[0, 0, 0], x, x),
    "two dtypes": lambda x: F.scaled_dot_product_attention(x, x.half(), x.half()),
    "two head dims": lambda x: F.scaled_dot_product_attention(x, x[..., :4], x),
    "groups unasked": lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, :2]),
    "an integer mask": lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :6].long()),
    "a mask too wide": lambda x: F.scaled_dot_product_attention(x, x, x, x > 0),
    "no tensor": lambda x: F.scaled_dot_product_attention(x, None, x),
    "two masks": sdpa_kernel(SDPBackend.MATH)(
        lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :6] > 0, is_causal=True)
    ),
    "no kernel": sdpa_kernel([])(lambda x: F.scaled_dot_product_attention(x, x, x)),
    "a causal bias too": lambda x: F.scaled_dot_product_attention(
        x, x, x, causal_lower_right(6, 6), is_causal=True
    ),
}


@pytest.mark.parametrize("name", ODD_CALLS)
def test_errors_are_torchs_own(name, device):
    x = torch.randn(1, 4, 6, 8, device=device)
    expected = outcome(lambda: ODD_CALLS[name](x))
    with ad.patch_sdpa():
        assert outcome(lambda: ODD_CALLS[name](x)) == expected
    assert issubclass(expected[0], Exception)


def test_a_mask_beside_is_causal_is_taken_where_torch_takes_it():
    x = torch.randn(1, 4, 6, 8)

    def call():
        return F.scaled_dot_product_attention(x, x, x, x[..., :6], is_causal=True)

    expected = outcome(lambda: call().tolist())
    with ad.patch_sdpa():
        assert outcome(lambda: call().tolist()) == expected
        if isinstance(expected, list):
            assert torch.compile(call, backend="eager", fullgraph=True)().tolist() == expected


def test_an_error_that_is_not_the_arguments_is_not_hidden():
    def fail(call, outputs):
        raise ValueError("a fault of the backend")

    plugin("faulty", effect=fail)
    with ad.patch_sdpa(), ad.use_backend("faulty"), pytest.raises(ValueError, match="a fault"):
        Attend()(torch.randn(1, 2, 5, 8))


@pytest.mark.parametrize("kernel", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
@pytest.mark.parametrize("training", [False, True])
def test_autocast_rounds_as_torch_does(kernel, training):
    x, bias = torch.randn(2, 4, 100, 64, requires_grad=training), torch.randn(100, 100)
    ad.configure(tune="off")  # another kernel would round in its own way
    with torch.autocast("cpu", torch.float16), sdpa_kernel(kernel):
        expected = ORIGINAL(x / 2, x, x, bias)
        with ad.patch_sdpa():
            assert torch.equal(F.scaled_dot_product_attention(x / 2, x, x, bias), expected)
