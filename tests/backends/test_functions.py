"""The backends that take `mask_mod` and `score_mod`, against the float64 formula."""

import functools
import math
import random

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends._shared import strip_softmax, strips
from attn_dispatch.backends.chunked_functions import bounds, search
from attn_dispatch.contract.program import parse
from attn_dispatch.frontend.tracing import Trace
from tests.functions import function_problem, random_mask_mod, strict_problem, window_of
from tests.oracle import assert_matches, formula
from tests.problems import check_if_eligible, on, qkv

PLAIN = ["naive", "chunked_functions"]


@pytest.fixture
def unchecked(monkeypatch):
    """Each random problem is of a new kind, and its first-use check costs more than it does."""
    monkeypatch.setattr("attn_dispatch.dispatch.rank.Contest._has_passed", lambda *_: True)


@pytest.fixture
def small_tiles(monkeypatch):
    """Short calls then have several slices, and several levels of tiles."""
    for module in (strips, search):
        monkeypatch.setattr(module, "TILE", 32)
    monkeypatch.setattr(search, "FAN", 2)
    monkeypatch.setattr(strips, "MOST_SCORES", {"cpu": 2**15})


def check(backend, seeds, device, quota=None):
    checked = 0
    for seed in seeds:
        tensors, options = function_problem(seed, device)
        try:
            checked += check_if_eligible(backend, *tensors, **options)
        except Exception as error:
            error.add_note(f"seed {seed}: {ad.explain(*tensors, **options).call}")
            raise
        if checked == quota:
            break
    assert checked


@pytest.mark.parametrize("route", ["naive", "skipping", "small tiles", "as in a CUDA graph"])
def test_random_functions_match_the_formula(route, device, unchecked, request, monkeypatch):
    if route in ("small tiles", "as in a CUDA graph"):
        request.getfixturevalue("small_tiles")
    if route == "as in a CUDA graph":
        monkeypatch.setattr(search, "may_read", lambda _: False)
    first = 100 * len(route)
    check(PLAIN[route != "naive"], range(first, first + 12), device)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton_fused", "triton_sparse", "triton_decode"])
def test_our_kernels_match_the_formula(backend):
    check(backend, range(200), "cuda", quota=4)


@pytest.mark.any_torch
def test_kernels_take_pointwise_functions_and_name_any_other_operation():
    def decision(length=2**20, **options):
        q = torch.empty(1, 8, length, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
        return ad.explain(q, q, q, gpu="sm90", **options)

    slopes, u = (
        torch.empty(8, device="meta", requires_grad=True),
        torch.empty(256, 4, device="meta"),
    )
    assert decision(mask_mod=lambda b, h, p, j: p - j < h).chosen == "triton_fused"
    assert decision(score_mod=lambda score, b, h, p, j: score * slopes[h]).chosen == "triton_fused"
    assert decision(alibi_slopes=slopes).chosen == "triton_fused"
    beyond = decision(256, score_mod=lambda score, b, h, p, j: score + (u[p] * u[j]).sum())
    assert beyond.chosen == "chunked_functions"
    assert "torch.Tensor.sum" in str(beyond.rejected["triton_fused"][0])


@pytest.mark.any_torch
def test_bounds_never_contradict_the_function():
    rng, decided = random.Random(0), 0
    torch.manual_seed(0)
    b, h = torch.ones(12, 1, 1, 1, dtype=torch.int64), torch.arange(2).view(1, 2, 1, 1)
    p = torch.arange(-32, 160).view(12, 1, 16, 1)
    j = torch.arange(192).view(12, 1, 1, 16)
    strip, tile = torch.cartesian_prod(torch.arange(12), torch.arange(12)).T
    for _ in range(120):
        function, operands = random_mask_mod(rng, "cpu"), {}
        program = parse(Trace("mask_mod", torch.empty(0), operands).program_of(function))
        own = bounds.Bounds(program, operands)
        known = bounds.picked(own.extremes({"b": b, "h": h, "p": p}), strip)
        known |= bounds.picked(own.extremes({"b": b, "h": h, "j": j}), tile)
        sure, possible = own.result(known)
        shown = function(b[strip], h, p[strip], j[tile]).flatten(1)
        assert shown[sure].all() and not shown[~possible].any()
        decided += (sure | ~possible).sum()
    assert decided > 0.4 * 120 * 144


@pytest.mark.parametrize("kind", ["window", "documents", "beyond the pointwise set"])
def test_work_follows_the_live_tiles(kind, device, monkeypatch):
    length = 1024 if kind.startswith("beyond") else 8192
    document = torch.arange(length, device=device) // 256
    function = {
        "window": window_of(129),
        "documents": lambda b, h, p, j: document[p] == document[j],
        "beyond the pointwise set": lambda b, h, p, j: torch.sinc(document[p] - document[j]) > 0.5,
    }[kind]
    tensors = qkv((1, 1, length, 8), device=device)
    expected = ad.attention(*tensors, mask_mod=function, backend="chunked_functions")
    evaluated, attended = [], []
    seen, weighted_sum = strip_softmax.Places.seen, strip_softmax.plain.weighted_sum

    def counting(self, x):
        evaluated.append(self.rows.numel() * self.columns.shape[1])
        return seen(self, x)

    def summing(call, scores, *rest):
        attended.append(scores.numel())
        return weighted_sum(call, scores, *rest)

    monkeypatch.setattr(strip_softmax.Places, "seen", counting)
    monkeypatch.setattr(strip_softmax.plain, "weighted_sum", summing)
    found = ad.attention(*tensors, mask_mod=function, backend="chunked_functions")
    assert torch.equal(found, expected)
    assert 0 < sum(attended) <= 256 * length
    assert kind.startswith("beyond") or sum(evaluated) <= 2 * 256 * length


@pytest.mark.parametrize("backend", PLAIN)
def test_the_backward_pass_keeps_no_scores(backend, small_tiles):
    tensors, kept = qkv((1, 1, 512, 8), requires_grad=True), []
    ad.attention(*tensors, mask_mod=window_of(300), backend=backend)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        ad.attention(*tensors, mask_mod=window_of(300), backend=backend)
    assert 0 < sum(x.numel() for x in kept) < 16 * 512 * 8


@pytest.mark.parametrize("route", [*PLAIN, "as in a CUDA graph"])
@pytest.mark.parametrize("kind", ["dense", "packed", "lengths", "paged"])
def test_no_index_is_outside_the_call(kind, route, unchecked, monkeypatch):
    """On a CPU, where a bad index is an error that can be caught."""
    if route == "as in a CUDA graph":
        monkeypatch.setattr(search, "may_read", lambda _: False)
    tensors, options = strict_problem(kind)
    backend = "chunked_functions" if route == "as in a CUDA graph" else route
    assert check_if_eligible(backend, *tensors, **options)


@pytest.mark.parametrize("backend", PLAIN)
def test_nan_at_a_hidden_pair_reaches_no_gradient(backend, device):
    def score_mod(score, b, h, p, j, *, gain, slopes, least=-math.inf):
        distance = (p - j + 1.0).clamp(min=least)
        return score / distance.sqrt() + (gain + slopes[h]) * distance.log()

    def guarded(*tensors, score_mod, **options):
        return formula(*tensors, score_mod=functools.partial(score_mod, least=1), **options)

    gain, slopes = (torch.rand(n, device=device, requires_grad=True) for n in ((), (2,)))
    function = functools.partial(score_mod, gain=gain, slopes=slopes)
    options = {"score_mod": function, "is_causal": True, "reference": guarded}
    assert_matches(on(backend), *qkv(device=device), **options)


@pytest.mark.parametrize("backend", PLAIN)
def test_nan_at_a_hidden_pair_reaches_no_weight_of_a_module(backend):
    layer, table = torch.nn.Linear(1, 2), torch.nn.Embedding(6, 2)
    weights, x = [*layer.parameters(), table.weight], torch.randn(1, 2, 6, 8)
    p, j = torch.arange(6)[:, None], torch.arange(6)

    def score_mod(score, b, h, p, j):
        return score + layer(torch.log(p - j + 1.0)[None])[h] + table(j)[h] / (p - j + 1)

    distance = (p - j + 1.0).clamp(min=1)[..., None]
    bias = (layer(distance.log()) + table(j) / distance).permute(2, 0, 1)
    outputs = (
        on(backend)(x, x, x, is_causal=True, score_mod=score_mod),
        formula(*[x.double()] * 3, attn_mask=bias.double(), is_causal=True),
    )
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weights) for y in outputs))


@pytest.mark.parametrize(
    "chunk_of",
    [
        lambda i: (i / 4).to(int),
        lambda i: (i / 4).to(dtype=int),
        lambda i: (i / 4).type(torch.LongTensor),
        lambda i: (i / 4).type("torch.IntTensor"),
        lambda i: torch.div(i, i * 0 + 4, rounding_mode="trunc"),
    ],
)
def test_each_spelling_of_a_cast_rounds(chunk_of):
    tensors, chunks = qkv((1, 1, 12, 8)), torch.arange(12) // 4
    got = ad.attention(*tensors, mask_mod=lambda b, h, p, j: chunk_of(p) == chunk_of(j))
    torch.testing.assert_close(got, formula(*tensors, attn_mask=chunks[:, None] == chunks))


def test_a_module_under_autocast():
    x, head = torch.randn(1, 2, 6, 8), torch.nn.Linear(4, 2)
    u = torch.randn(6, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        got = ad.attention(x, x, x, score_mod=lambda s, b, h, p, j: s + head(u[p] - u[j])[h])
    bias = head((u[:, None] - u).float()).permute(2, 0, 1).double()
    exact = formula(*[x.bfloat16().double()] * 3, attn_mask=bias)
    torch.testing.assert_close(got, exact.bfloat16())


@pytest.mark.parametrize("backend", PLAIN)
def test_sequences_are_strangers(backend, device):
    offsets = torch.tensor([0, 5, 140, 150], device=device)
    weights = torch.tensor([1.0, math.nan, 2.0], device=device, requires_grad=True)
    tensors = qkv((1, 2, 160, 8), device=device)
    for x in tensors:
        x[:, :, 5:140] = x[:, :, 150:] = math.nan
        x.requires_grad_()
    out = ad.attention(
        *tensors, seqlens=ad.Packed(offsets, offsets, 135, 135), backend=backend,
        score_mod=lambda score, b, h, p, j: score * weights[b],
    )  # fmt: skip
    *grads, of_weights = torch.autograd.grad(out, (*tensors, weights), torch.ones_like(out))
    assert all(
        x[:, :, :5].isfinite().all() and x[:, :, 140:].isfinite().all() for x in (out, *grads)
    )
    assert of_weights.isfinite().tolist() == [True, False, True]


@pytest.mark.parametrize("backend", PLAIN)
def test_dropout_has_one_mask_in_both_passes(backend, device, small_tiles):
    q, k, _ = qkv((2, 2, 96, 8), device=device)
    v = torch.eye(96, device=device).repeat(2, 2, 1, 1).requires_grad_()
    attend = functools.partial(ad.attention, q, k, v, mask_mod=window_of(40), backend=backend)
    weights, dropped = attend(), attend(dropout_p=0.25)
    kept = dropped != 0
    assert abs(kept[weights != 0].float().mean() - 0.75) < 0.02
    assert not torch.equal(kept[0], kept[1]) and not torch.equal(kept[:, 0], kept[:, 1])
    assert not torch.equal(dropped, attend(dropout_p=0.25))
    torch.testing.assert_close(dropped, weights * kept / 0.75)
    (grad,) = torch.autograd.grad(dropped.sum(), v)
    torch.testing.assert_close(grad[..., 0], dropped.sum(2))


def test_a_wrong_evaluation_fails_the_first_use_check(empty_cache, monkeypatch):
    monkeypatch.setattr(search._Search, "_evaluated", lambda _, strip, tile: tile == 0)
    with pytest.raises(RuntimeError, match="disagrees with naive"):
        ad.attention(*qkv((1, 1, 300, 8)), mask_mod=window_of(5), backend="chunked_functions")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [*PLAIN, "triton_fused"])
def test_a_cuda_graph_reads_captured_tensors_anew(backend):
    tensors = qkv((2, 2, 300, 64), device="cuda", dtype=torch.float16)
    width, lengths = torch.tensor(5, device="cuda"), torch.tensor([300, 9], device="cuda")
    options = {"mask_mod": window_of(width), "seqlens": ad.KVLengths(lengths)}
    options["score_mod"] = lambda score, b, h, p, j: score * 0.5 + j / width
    ad.attention(*tensors, backend=backend, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ad.attention(*tensors, backend=backend, **options)
    width.fill_(200)
    lengths.fill_(250)
    graph.replay()
    expected = ad.attention(*tensors, backend="naive", **options)
    torch.testing.assert_close(out, expected, atol=4e-3, rtol=4e-3)


@pytest.mark.gpu
def test_a_window_over_a_million_tokens_needs_less_than_twice_its_inputs():
    tensors = qkv((1, 1, 2**20, 64), device="cuda", dtype=torch.float16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ad.attention(*tensors, mask_mod=window_of(256))
    assert torch.cuda.max_memory_allocated() - before < 2 * sum(x.nbytes for x in tensors)
    last = (x[:, :, -1024:].float() for x in tensors)
    expected = formula(*last, window=(255, 0))[:, :, 256:]
    torch.testing.assert_close(out[:, :, -768:].float(), expected, atol=2e-3, rtol=2e-3)
