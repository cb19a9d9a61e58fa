"""Picked keys, caches in 8 bits and latent caches, in the plain PyTorch backends."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn_dispatch as ad
from attn_dispatch.backends._shared import plain
from attn_dispatch.backends._shared.scaled import unscaled
from attn_dispatch.contract import registry
from attn_dispatch.contract.machine import machine_of
from attn_dispatch.dispatch.check import DisagreementError, check
from tests.oracle import assert_matches, formula
from tests.problems import on, qkv

E4M3 = torch.float8_e4m3fn
picking = pytest.mark.parametrize("backend", ["naive", "gather_picked"])


class Watch(TorchDispatchMode):
    """The elements of each tensor that an operator makes afresh."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if not (operator.is_view or operator._schema.is_mutable):
            tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            self.made += [(operator, x.dtype, x.numel()) for x in tensors]
        return result


def inputs_of(query, key, value, top=None, seqlens=None):
    """For a backend's own `run`, which a dispatch mode can see into."""
    extras = {} if top is None else {"picks": top.indices[..., None]}
    if isinstance(key, ad.Scaled):
        extras |= {"key_scale": key.scale, "value_scale": value.scale}
        key, value = key.data, value.data
    return ad.Inputs(query, key, value, seqlens=seqlens, extras=extras)


def results(backend, *tensors, **options):
    leaves = [x.clone().requires_grad_() for x in tensors]
    output, lse = on(backend)(*leaves, return_lse=True, **options)
    return output, lse, *torch.autograd.grad(output.sum(), leaves)


@picking
def test_padding_has_no_weight_and_an_unpicked_nan_reaches_nothing(backend, device):
    query, key, value = qkv((1, 2, 3, 8), 6, device=device)
    rows = [[3, -1, 1, 3, 6], [-1] * 5, [2**62, 2, -(2**63), 2, 4]]
    top = ad.TopK(torch.tensor([[rows]], device=device))
    wanted = results("naive", query, key, value, attn_mask=top.to_dense(6))
    key[:, :, [0, 5]], value[:, :, [0, 5]] = math.nan, math.inf
    found = results(backend, query, key, value, attn_mask=top)
    torch.testing.assert_close(found, wanted)
    assert not found[0][:, :, 1].any() and (found[1][:, :, 1] == -math.inf).all()

    key[:, :, 4] = value[:, :, 4] = math.nan  # which the last row alone has picked
    output, _, dq, dk, _ = results(backend, query, key, value, attn_mask=top)
    assert output[:, :, 2].isnan().all()
    torch.testing.assert_close(output[:, :, :2], wanted[0][:, :, :2])
    torch.testing.assert_close(dq[:, :, :2], wanted[2][:, :, :2])
    torch.testing.assert_close(dk[:, :, [0, 1, 3, 5]], wanted[3][:, :, [0, 1, 3, 5]])


@picking
def test_picks_never_leave_their_sequence(backend, device):
    tensors, offsets = qkv((1, 2, 9, 8), device=device), torch.tensor([0, 3, 7, 9], device=device)
    top = ad.TopK(torch.arange(-3, 9, device=device).expand(1, 1, 9, -1))
    wanted = results("naive", *(x[:, :, 3:7] for x in tensors))
    for x in tensors:
        x[:, :, :3] = x[:, :, 7:] = math.nan
    found = results(backend, *tensors, attn_mask=top, seqlens=ad.Packed(offsets, offsets, 4, 4))
    torch.testing.assert_close([x[:, :, 3:7] for x in found], wanted)


@picking
def test_every_option_at_once_with_every_gradient(backend, device):
    options = {"device": device, "requires_grad": True}
    masks = (
        ad.TopK(torch.randint(-1, 8, (2, 2, 7, 5), device=device), 3),
        torch.randn(1, 4, 7, 20, **options),
        torch.rand(2, 4, 1, 20, device=device) < 0.9,
        ad.BlockSparse(torch.rand(4, 2, 5) < 0.8, 4),
    )
    assert_matches(
        on(backend), *qkv((2, 4, 7, 8), 20, 2, device=device), attn_mask=masks, enable_gqa=True,
        is_causal=True, align="bottom_right", window=(11, 0), softcap=3.0, return_lse=True,
        sinks=torch.randn(4, **options), alibi_slopes=torch.rand(2, 4, **options),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("shape", "kv_len", "count"),
    [((1, 2, 3, 8), 5, 0), ((1, 2, 3, 8), 0, 2), ((0, 2, 3, 8), 5, 2), ((1, 2, 0, 8), 5, 2)],
)
def test_nothing_to_attend_to(shape, kv_len, count):
    query, key, value = qkv(shape, kv_len, requires_grad=True)
    top = ad.TopK(torch.zeros(shape[0], 1, shape[2], count, dtype=torch.int32))
    output, lse = ad.attention(
        query, ad.Scaled(key.detach().to(E4M3), 2), value, top, return_lse=True
    )
    assert output.shape == shape and not output.any() and (lse == -math.inf).all()
    assert not any(x.any() for x in torch.autograd.grad(output.sum(), (query, value)))


@pytest.mark.any_torch
def test_time_and_memory_follow_the_picks(monkeypatch):
    monkeypatch.setitem(plain.SLICE_SCORES, "cpu", 2**14)

    def made(length):
        tensors = qkv((1, 1, length, 8), requires_grad=True)
        top = ad.TopK(torch.randint(length, (1, 1, length, 8)))
        call, x = ad.explain(*tensors, top).call, inputs_of(*tensors, top)
        with Watch() as watch:
            registry.backends()["gather_picked"].run(call, x).output.sum().backward()
        assert torch.ops.aten._local_scalar_dense.default not in {row[0] for row in watch.made}
        return [size for _, _, size in watch.made]

    short, long = made(512), made(2048)
    assert sum(long) <= 4 * sum(short)
    assert max(long) == 2048 * 8  # a gradient


@pytest.mark.parametrize("backend", ["gather_picked", "chunked_scaled"])
def test_no_value_is_read_on_the_host(backend):
    """Meta tensors have none to read."""
    query, key, value = qkv((1, 2, 9, 8), 4, device="meta")
    key, value = (
        ad.Scaled(x.expand(6, -1, -1, -1).to(E4M3), x.new_empty(3, 2)) for x in (key, value)
    )
    table = torch.empty(3, 2, dtype=torch.int32, device="meta")
    paged = ad.Paged(table, table[:, 0], table.new_empty(4), 5)
    top = ad.TopK(table.new_empty(1, 2, 9, 3)) if backend == "gather_picked" else None
    call = ad.explain(query.requires_grad_(), key, value, top, 0, True, seqlens=paged, gpu=90).call
    output = registry.backends()[backend].run(call, inputs_of(query, key, value, top, paged)).output
    assert torch.autograd.grad(output.sum(), query)[0].shape == query.shape


@pytest.mark.parametrize("backend", ["naive", "chunked_scaled"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_sum_over_131072_keys_keeps_its_low_bits(backend, dtype, device, monkeypatch):
    monkeypatch.setitem(plain.SLICE_SCORES, device, 100_000)
    cache = ad.Scaled(torch.full((1, 1, 131072, 8), 1.5, device=device).to(E4M3), 0.5)
    found = on(backend)(torch.zeros(1, 1, 1, 8, dtype=dtype, device=device), cache, cache)
    torch.testing.assert_close(found, torch.full_like(found, 0.75), rtol=0, atol=2e-6)


@pytest.mark.any_torch
def test_the_cache_is_never_widened_whole(monkeypatch):
    monkeypatch.setitem(plain.SLICE_SCORES, "cpu", 2**12)
    query, *cache = qkv((1, 2, 1, 8), 1024)
    cache = [ad.Scaled(x.to(E4M3), torch.ones(1, 1)) for x in cache]
    decision = ad.explain(query.requires_grad_(), *cache)
    with Watch() as watch:
        backend = registry.backends()[decision.chosen]
        backend.run(decision.call, inputs_of(query, *cache)).output.sum().backward()
    assert max(size for _, _, size in watch.made) == cache[0].data.numel() // 8


@pytest.mark.any_torch
@pytest.mark.parametrize("fault", ["repeats", "scales"])
def test_the_first_use_check_catches_a_wrong_backend(fault):
    class Wrong(ad.Backend):
        name, features = "wrong", frozenset(ad.Feature)

        def run(self, call, x):
            if fault == "scales":
                x = ad.Inputs(x.query, x.key.float(), x.value.float())
                return registry.reference().run(unscaled(call), x)
            picks = x.extras["picks"][..., :1, 0] == torch.arange(call.kv_len)
            twice = picks * math.log(2)
            return registry.reference().run(call, x._replace(bias=twice))

    query, key, value = qkv()
    arguments = (query, key, value, ad.TopK(torch.zeros(1, 1, 16, 4, dtype=torch.int64)))
    if fault == "scales":
        arguments = (query, *(ad.Scaled(x.to(E4M3), 1.0) for x in (key, value)))
    with pytest.raises(DisagreementError, match="its output disagrees"):
        check(Wrong(), ad.explain(*arguments).call, machine_of(query.device), query.device)


@pytest.mark.any_torch
def test_the_first_use_check_tries_a_latent_view_too():
    class WrongIfLatent(ad.Backend):
        name, features = "wrong", frozenset(ad.Feature)

        def reads_latent(self, call):
            return True

        def run(self, call, x):
            value = -x.value if x.value.data_ptr() == x.key.data_ptr() else x.value
            return registry.reference().run(call, x._replace(value=value))

    query, key, value = qkv()
    call = ad.explain(query, key, value[..., :8]).call
    with pytest.raises(DisagreementError, match="its output disagrees"):
        check(WrongIfLatent(), call, machine_of(query.device), query.device)


@pytest.mark.parametrize("how", ["dense", "paged", "picked", "paged picked", "paged scaled"])
def test_a_latent_cache(how, device):
    def latent(function):
        def attend(query, key, _, **options):
            if "scaled" not in how:
                return function(query, key, key[..., :512], **options)
            data = key.detach().to(E4M3)
            return function(query, ad.Scaled(data, 0.5), ad.Scaled(data[..., :512], 0.5), **options)

        return attend

    query, key, _ = qkv((2, 4, 3, 576), 16, 1, device=device, dtype=torch.bfloat16)
    options = {"is_causal": True, "align": "bottom_right"}
    if "paged" in how:
        table = torch.tensor([[2, 0], [1, 3]], device=device)
        key = key.view(4, 1, 8, 576)
        options["seqlens"] = ad.Paged(table, torch.tensor([16, 11], device=device))
    if "picked" in how:
        options["attn_mask"] = ad.TopK(torch.randint(-1, 16, (2, 1, 3, 6), device=device))
    ad.configure(strict=True)
    assert_matches(latent(ad.attention), query, key, key, reference=latent(formula), **options)


@pytest.mark.any_torch
def test_a_latent_cache_is_gathered_once():
    query, key, _ = qkv((1, 4, 3, 24), 16, 1)
    top, backend = ad.TopK(torch.randint(16, (1, 1, 3, 5))), registry.backends()["gather_picked"]

    def gathered(value):
        call = ad.explain(query, key, value, top).call
        with Watch() as watch:
            backend.run(call, inputs_of(query, key, value, top))
        return sum(size for op, _, size in watch.made if op is torch.ops.aten.index.Tensor)

    assert gathered(key[..., :16].clone()) - gathered(key[..., :16]) == 3 * 5 * 16


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gather_picked", "chunked_scaled"])
def test_a_cuda_graph_reads_new_picks_and_scales(backend):
    query, *cache = qkv((2, 2, 3, 16), 40, device="cuda")
    cache = [ad.Scaled(x.to(E4M3), torch.ones(2, device="cuda")) for x in cache]
    indices = torch.zeros(2, 1, 3, 5, dtype=torch.int32, device="cuda")
    top = ad.TopK(indices) if backend == "gather_picked" else None
    on(backend)(query, *cache, top)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = on(backend)(query, *cache, top)
    indices.random_(-1, 41)
    cache[0].scale.uniform_(0.5, 1)
    graph.replay()
    torch.testing.assert_close(output, formula(query, *cache, top), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("changed", ["scale", "picks"])
def test_a_change_before_a_recomputed_backward_pass_is_an_error(changed, monkeypatch):
    monkeypatch.setitem(plain.SLICE_SCORES, "cpu", 64)
    query, key, _ = qkv((1, 2, 4, 8), 32)
    scale, picks = torch.ones(2), torch.randint(32, (1, 1, 4, 8))
    cache = ad.Scaled(key.to(E4M3), scale)
    top, backend = (ad.TopK(picks), "naive") if changed == "picks" else (None, "chunked_scaled")
    output = ad.attention(query.requires_grad_(), cache, cache, top, backend=backend)
    (picks if changed == "picks" else scale).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@picking
def test_nan_in_spare_rows_reaches_no_gradient(backend, device):
    query, key, value = qkv((1, 2, 6, 8), device=device)
    offsets, grad = torch.tensor([0, 4], device=device), torch.ones_like(query)
    query[:, :, 4:] = grad[:, :, 4:] = math.nan
    leaves = [x.requires_grad_() for x in (query, key, value, torch.zeros(2, device=device))]
    output = on(backend)(
        query, key, value, attn_mask=ad.TopK(torch.randint(4, (1, 1, 6, 2), device=device)),
        seqlens=ad.Packed(offsets, offsets, 4, 4), sinks=leaves[3], softcap=5.0,
    )  # fmt: skip
    assert all(x.isfinite().all() for x in (output, *torch.autograd.grad(output, leaves, grad)))


def test_a_scale_for_the_batch_is_not_taken_for_the_beams():
    query, data = torch.randn(2, 2, 4, 1, 16), torch.randn(2, 1, 4, 9, 16).to(E4M3)
    scale = torch.rand(2, 1, 4)
    cache, wide = ad.Scaled(data, scale), data.float() * scale[..., None, None]
    torch.testing.assert_close(ad.attention(query, cache, cache), ad.attention(query, wide, wide))
    with pytest.raises(ValueError, match=r"scale must be .* = \(2, 2, 4\), got \(2, 4\)"):
        ad.attention(query, ad.Scaled(data, scale[:, 0]), cache)
