"""`TopK` and `Scaled` on their way to a backend: checks, shapes, tools, and who refuses them."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import attn_dispatch as ad
from attn_dispatch.api import arguments_of, parted
from attn_dispatch.compiled import for_onnx
from attn_dispatch.contract import registry
from attn_dispatch.frontend.arguments import with_masks
from tests.oracle import assert_matches
from tests.problems import qkv

E4M3 = torch.float8_e4m3fn


def picks(*shape, block=1, device="cpu"):
    return ad.TopK(torch.randint(-1, 12 // block + 1, shape, device=device), block)


def scaled(x, scale=0.5):
    return ad.Scaled(x.to(E4M3), scale)


def with_option(option):
    """Arguments, and the words by which a refusal names them."""
    query, key, value = qkv()
    if option == "top_k":
        return (query, key, value, picks(1, 1, 16, 3)), "a TopK attn_mask"
    return (query, scaled(key), value), "a Scaled key"


@pytest.mark.any_torch
@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 4, 5, 3), (3, 2, 5, 3), (2, 2, 1, 3), (5,), ()])
def test_picks_of_a_wrong_shape_are_told_the_right_one(shape):
    expected = r"\(batch, 1 or key heads, Lq, picks\) = \(2, 1 or 2, 5, picks\), got"
    with pytest.raises(ValueError, match=expected):
        ad.attention(*qkv((2, 4, 5, 8), 12, 2), picks(*shape), enable_gqa=True)


@pytest.mark.any_torch
def test_a_wrong_scaled_is_named():
    query, key, value = qkv((3, 2, 5, 8))
    for wrong, error, words in (
        (key.to(E4M3), TypeError, r"pass Scaled\(key, scale\)"),
        (ad.Scaled(key, 1.0), TypeError, "data must be torch.float8_e4m3fn or torch.float8_e5m2"),
        (scaled(key, torch.ones(3)), ValueError, r"\(2,\) or \(batch, key heads\) = \(3, 2\)"),
        (scaled(key, torch.ones(3, 2, 1)), ValueError, r"got \(3, 2, 1\)"),
        (scaled(key, torch.ones(2).half()), TypeError, "a float32 tensor"),
        (scaled(key, "1"), TypeError, "scale must be a number"),
        (scaled(key, float("nan")), ValueError, "scale must be finite"),
        (scaled(key, torch.ones(2, device="meta")), ValueError, "is on meta"),
        (scaled(key, torch.ones(2, requires_grad=True)), ValueError, "takes no gradient"),
        (scaled(key.clone().requires_grad_()), ValueError, "takes no gradient"),
    ):
        with pytest.raises(error, match=words):
            ad.attention(query, wrong, value)
    with pytest.raises(TypeError, match="query must be a tensor, got Scaled"):
        ad.attention(scaled(query), key, value)


@pytest.mark.parametrize(
    ("batch", "key_batch", "value_heads"),
    [((), (), 2), ((2, 3), (2, 3), 2), ((2, 3), (2, 1), 2), ((3,), (1,), 2), ((2,), (2,), 3)],
)
def test_any_batch_dimensions_beams_and_unlike_heads(batch, key_batch, value_heads):
    query, key = torch.randn(*batch, 6, 1, 8), torch.randn(*key_batch, 2, 12, 8).to(E4M3)
    value, scale = torch.randn(*key_batch, value_heads, 12, 8), torch.rand(*key_batch, 2)
    top = picks(*batch, 2, 1, 3, block=2)
    mask = top.to_dense(12).repeat_interleave(3, -3)
    wanted = ad.attention(query, key.float() * scale[..., None, None], value, mask, enable_gqa=True)
    for given in (top, mask):
        found = ad.attention(query, ad.Scaled(key, scale), value, given, enable_gqa=True)
        torch.testing.assert_close(found, wanted)


def test_autocast_leaves_the_cache_in_8_bits():
    query, key, value = qkv()
    with torch.autocast("cpu", torch.bfloat16), ad.record() as decisions:
        found = ad.attention(query, scaled(key), scaled(value))
    assert decisions[0].call.key_dtype == E4M3
    assert torch.equal(found, ad.attention(query.bfloat16(), scaled(key), scaled(value)))


def test_a_kept_plan_reads_each_calls_own_block_picks_and_scale():
    query, key, value = qkv()
    for block, scale in ((1, 0.5), (1, 2.0), (4, 2.0)):
        top = picks(1, 2, 16, 3, block=block)
        assert_matches(ad.attention, query, scaled(key, scale), value, attn_mask=top)


@pytest.mark.any_torch
@pytest.mark.parametrize("option", ["top_k", "scaled"])
def test_what_does_not_list_it_refuses_it_by_name(option):
    from attn_dispatch.frontend import dtensor

    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **keywords):
            return super().__torch_function__(*arguments, **keywords)

    arguments, words = with_option(option)
    decision = ad.explain(*arguments, gpu="sm90")
    assert f" {option}" in str(decision.call)
    for name, backend in registry.backends().items():
        if option not in backend.features:
            assert option in {reason.got for reason in decision.rejected[name]}, name
    with pytest.raises(TypeError, match=f"SDPA, which cannot take {words}"):
        ad.attention(arguments[0].as_subclass(Own), *arguments[1:])
    for linear in (ad.Linear(), ad.Gated(None)):
        with pytest.raises(ValueError, match=f"attention cannot take {words}"):
            ad.attention(*arguments, is_causal=True, linear=linear)
    given = arguments_of(*arguments)
    with pytest.raises(ValueError, match=f"DTensors cannot take {words}"):
        dtensor.attention(*with_masks(*parted(given), given["attn_mask"]), None)
    if option == "scaled":
        with pytest.raises(TypeError, match=f"across ranks cannot take {words}"):
            ad.parallel.explain(*arguments, ranks=2)
    else:
        decision = ad.parallel.explain(*arguments, ranks=2)
        assert decision.chosen is None
        assert {decision.rejected[name][0].got for name in ("ring", "all_to_all")} == {option}


@pytest.mark.parametrize("option", ["top_k", "scaled"])
def test_an_onnx_export_refuses_it(option):
    class Model(torch.nn.Module):
        def forward(self, query):
            return ad.attention(query, *arguments[1:])

    class AsOnnx(torch.fx.Interpreter):
        def call_function(self, target, given, named):
            if target is torch.ops.attn_dispatch.attention.default:
                return for_onnx.attention(for_onnx.Signature(*given))
            return super().call_function(target, given, named)

    arguments, words = with_option(option)
    exported = torch.export.export(Model(), arguments[:1]).module()
    torch.testing.assert_close(exported(arguments[0]), ad.attention(*arguments))
    with pytest.raises(ValueError, match=f"ONNX export cannot take {words}"):
        AsOnnx(exported).run(arguments[0])


@pytest.mark.any_torch
@pytest.mark.parametrize("option", ["top_k", "scaled"])
def test_a_rule_can_name_it(option):
    ad.configure(rules=[{"when": {option: True}, "prefer": ["naive"]}])
    assert ad.explain(*with_option(option)[0]).because == "rule"
    assert ad.explain(*qkv()).because != "rule"


def test_flops_are_those_of_the_live_picks():
    top = picks(1, 1, 16, 5, block=2)
    with FlopCounterMode(display=False) as counter:
        ad.attention(*qkv(), top, is_causal=True)
    assert counter.get_total_flops() == 2 * int(top.to_dense(16).tril().sum()) * 2 * 16
    with FlopCounterMode(display=False) as counter:
        ad.attention(*qkv(device="meta"), ad.TopK(top.indices.to("meta"), 2))
    assert counter.get_total_flops() == 2 * (16 * 10) * 2 * 16


def attend(query, key, value, scale, indices, block):
    top = None if indices is None else ad.TopK(indices, block)
    return ad.attention(query, ad.Scaled(key, scale), ad.Scaled(value, 0.5), top, is_causal=True)


@pytest.mark.parametrize("has_picks", [True, False])
def test_one_compiled_graph_serves_every_length(has_picks, device):
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, count, stance in ((13, 5, "default"), (17, 6, "fail_on_recompile")):
        query, key, value = qkv((1, 2, length, 8), device=device)
        indices = picks(1, 2, length, count, device=device).indices if has_picks else None
        rest = key.to(E4M3), value.to(E4M3), torch.rand(2, device=device), indices, 3
        backend = "gather_picked" if has_picks else "chunked_scaled"
        with ad.use_backend(backend), torch.compiler.set_stance(stance):
            found, wanted = (f(query.requires_grad_(), *rest) for f in (compiled, attend))
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), query) for x in (found, wanted)))


def test_fx_vmap_and_second_derivatives():
    query, key, value = qkv((1, 2, 4, 3), 12, dtype=torch.float64)
    indices = picks(3, 1, 2, 4, 3, block=2).indices
    rest = key.to(E4M3), value.to(E4M3), torch.rand(2)

    def function(query, key, value, scale, indices):
        return attend(query, key, value, scale, indices, 2)

    wanted = torch.stack([function(query, *rest, own) for own in indices])
    torch.testing.assert_close(torch.vmap(lambda own: function(query, *rest, own))(indices), wanted)
    traced = torch.fx.symbolic_trace(function)
    torch.testing.assert_close(traced(query, *rest, indices[0]), wanted[0])
    for own in (indices[0], None):
        assert torch.autograd.gradgradcheck(
            function, (query.requires_grad_(), *rest, own), fast_mode=True
        )
