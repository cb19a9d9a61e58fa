"""`mask_mod` and `score_mod` as arguments: what is traced, what is refused, and other tools."""

import functools
import itertools
import math
import pickle
import random

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attn_dispatch as ad
from attn_dispatch.dispatch.buckets import kind_of
from attn_dispatch.frontend import retracing
from attn_dispatch.frontend.tracing import Trace
from tests.functions import random_mask_mod, window_of
from tests.oracle import assert_matches, formula
from tests.problems import on, qkv

WIDTH = 3


def halved(score, b, h, p, j):
    return score / 2


FUNCTIONS = {"mask_mod": window_of(4), "score_mod": halved}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


def assert_right(tensors, **options):
    torch.testing.assert_close(ad.attention(*tensors, **options), formula(*tensors, **options))


def test_nothing_is_stale(device, monkeypatch):
    tensors, module = qkv(device=device), torch.nn.Module()
    module.width, module.table = 2, torch.zeros(16, device=device)
    number, inside = 1, torch.tensor(1)  # which may stay on the CPU

    def with_defaults(b, h, p, j, width=2, *, more=0):
        return p - j < width + more

    bound = functools.partial(with_defaults, more=1)
    functions = [
        lambda b, h, p, j: p - j < number,
        lambda b, h, p, j: p - j < inside,
        lambda b, h, p, j: p - j < WIDTH,
        lambda b, h, p, j: p - j < module.width + module.table[j],
        bound,
    ]
    for step in range(3):
        for function in functions:
            assert_right(tensors, mask_mod=function)
        number += 2
        inside += 2
        monkeypatch.setitem(globals(), "WIDTH", 5 + step)
        module.width, module.table = step, module.table + torch.arange(16, device=device) % 3
        with_defaults.__defaults__, bound.keywords["more"] = (4 + step,), step


@pytest.mark.any_torch
def traced(kind, function, make):
    operands = {}
    return make(kind, torch.zeros(1), operands, None).program_of(function), operands


def assert_retraced(kind, function):
    text, operands = traced(kind, function, Trace)
    for _ in range(2):
        again = traced(kind, function, retracing.trace_for)
        assert again[0] == text and list(again[1]) == list(operands)
        for found, wanted in zip(again[1].values(), operands.values(), strict=True):
            torch.testing.assert_close(found, wanted, rtol=0, atol=0)
            assert found.requires_grad == wanted.requires_grad


@pytest.mark.any_torch
def test_a_remembered_trace_is_the_one_that_would_be_written(monkeypatch):
    monkeypatch.setattr(retracing, "MOST_OPERATIONS", 300)
    rng = random.Random(0)
    for _ in range(60):
        assert_retraced("mask_mod", random_mask_mod(rng, "cpu"))
    a, c = torch.randn(9, 9, requires_grad=True), torch.randn(9, 9)
    tables = [(a, c), (c, a), (a, a), (c.clone(), c.double()), (a.detach(), c[:5])]
    for (first, second), number, turn in itertools.product(tables, (1, 1.0, -0.0, 0.0), range(4)):

        def score_mod(score, b, h, p, j, first=first, second=second, number=number, turn=turn):
            row = first[h]
            score += row[p] * (second * 2 if turn == 1 else second)[h, j]
            if turn == 2:
                score = score + torch.stack([score, row[j]]).sum()
            return (score.clamp(max=number, min=-9) if turn == 3 else score * number) + row[j]

        assert_retraced("score_mod", score_mod)


def test_a_repeated_function_is_not_written_out_again(monkeypatch):
    traced("mask_mod", window_of(4), retracing.trace_for)
    monkeypatch.setattr(Trace, "_emit", None)
    assert traced("mask_mod", window_of(4), retracing.trace_for)[1]["number_small:0"] == 4


def test_a_memoised_helper_works_at_every_call():
    bucket = functools.cache(lambda distance: distance.abs() // 4)
    for _ in range(3):
        assert_retraced("mask_mod", lambda b, h, p, j: bucket(p - j) < 1)


def test_twenty_closures_at_twenty_lengths_are_one_kind_of_call():
    def call_of(n):
        document, gain = torch.arange(100 + n) // n, n / 7
        return ad.explain(
            *qkv((1, 1, 100 + n, 8)),
            mask_mod=lambda b, h, p, j: (document[p] == document[j]) & (p - j < n),
            score_mod=lambda score, b, h, p, j: score * gain,
        ).call

    calls = [call_of(n) for n in range(1, 21)]
    assert len({(kind_of(call), call.mask_mod, call.score_mod) for call in calls}) == 1
    assert pickle.loads(pickle.dumps(calls[0])) == calls[0]


def chained(score, b, h, p, j, table):
    score += table[h][p][j]
    shown = p >= j
    shown |= j < 2
    return score.masked_fill(~shown, -math.inf) + torch.zeros_like(score) + table[1, -1][j]


def low_rank(score, b, h, p, j, table):
    pair = torch.stack([table[h, :, p] @ table[h, :, j] / 16, score])
    return pair.max(0).values + torch.nn.functional.gelu(table[0, ..., j].mean())


def two_layers(score, b, h, p, j, table):
    hidden = torch.nn.functional.linear((p - j).to(score.dtype)[None] / 16, table[0, :, :1])
    return score + (table[1, :2] @ hidden.tanh())[h]


TWINS = {
    chained: lambda s, b, h, p, j, table: (s + table[h, p, j] + table[1, -1, j]).where(
        (p >= j) | (j < 2), -math.inf
    ),
    low_rank: lambda s, b, h, p, j, table: (
        s.maximum(table.mT @ table / 16) + torch.nn.functional.gelu(table[0].mean(0))
    ),
    two_layers: lambda s, b, h, p, j, table: (
        s + (((p - j)[..., None] / 16 * table[0, :, 0]).tanh() @ table[1, :2].T).permute(2, 0, 1)
    ),
}


@pytest.mark.parametrize("backend", ["naive", "chunked_functions"])
@pytest.mark.parametrize("function", TWINS)
def test_functions_that_only_make_sense_on_scalars(function, backend, device):
    def reference(*tensors, score_mod):
        return formula(*tensors, score_mod=functools.partial(TWINS[function], **score_mod.keywords))

    table = torch.randn(2, 16, 16, device=device, requires_grad=True)
    score_mod, tensors = functools.partial(function, table=table), qkv((2, 2, 16, 8), device=device)
    assert_matches(on(backend), *tensors, score_mod=score_mod, reference=reference)


def test_explain_names_what_is_outside_the_pointwise_set():
    table = torch.randn(2, 16, 16)
    tensors = qkv(device="meta")
    decision = ad.explain(*tensors, score_mod=functools.partial(low_rank, table=table), gpu="sm90")
    assert "score_mod runs in plain PyTorch" in str(decision) and "torch.stack" in str(decision)
    assert "torch.stack" in decision.to_dict()["call"]["score_mod"]
    plain = ad.explain(*tensors, score_mod=functools.partial(chained, table=table))
    assert "plain PyTorch" not in str(plain) and "score_mod" in str(plain)


def without_gradient(score, b, h, p, j):
    with torch.no_grad():
        return score * 2


@pytest.mark.any_torch
@pytest.mark.parametrize(
    ("name", "function", "error", "words"),
    [
        ("score_mod", lambda s, b, h, p, j: s if p > j else 0, TypeError, r"torch\.where\(p >= j"),
        ("mask_mod", lambda b, h, p, j: p > j and j > 0, TypeError, r"torch\.where"),
        ("mask_mod", lambda b, h, p, j: j < [3, 4][h], TypeError, "a list's index"),
        ("score_mod", lambda s, b, h, p, j: math.tanh(s), TypeError, "math.exp"),
        ("mask_mod", lambda b, h, p, j: p - j, TypeError, "scalar bool, got a 0-D .*int64"),
        ("score_mod", lambda s, b, h, p, j: s > 0, TypeError, "scalar score"),
        ("score_mod", lambda s, b, h, p, j: s * torch.ones(3), TypeError, "got a 1-D"),
        ("score_mod", lambda s, b, h, p, j: None, TypeError, "got NoneType"),
        ("score_mod", window_of(3), TypeError, r"score_mod is called with \(score, b, h, p, j\)"),
        ("mask_mod", torch.ones(16, 16).bool(), TypeError, "pass it as attn_mask"),
        ("mask_mod", "v0: bool = lt(p, j)", TypeError, "must be a function"),
        ("mask_mod", lambda b, h, p, j: torch.ones(4)[p, j] > 0, IndexError, "2 indices to a 1-D"),
        ("mask_mod", lambda b, h, p, j: torch.ones(4)[p / 2] > 0, IndexError, r"use \.long"),
        ("mask_mod", lambda b, h, p, j: torch.ones(4)[p] > 0, IndexError, "out of bounds"),
        ("score_mod", without_gradient, ValueError, "use detach"),
    ],
)
def test_a_bad_function_is_named(name, function, error, words):
    with pytest.raises(error, match=words):
        ad.attention(*qkv(), **{name: function})
    assert_right(qkv(), **FUNCTIONS)  # no mode is left on, and no backend is blamed
    assert ad.explain(*qkv(), **FUNCTIONS).chosen == "chunked_functions"


def test_constant_functions_and_joined_masks():
    tensors, first = qkv(), lambda b, h, p, j: j < 2
    assert not ad.attention(*tensors, mask_mod=ad.or_masks()).any()
    for everything in (ad.and_masks(), lambda b, h, p, j: True):
        torch.testing.assert_close(ad.attention(*tensors, mask_mod=everything), formula(*tensors))
    uniform = ad.attention(*tensors, score_mod=lambda score, b, h, p, j: 0.0)
    torch.testing.assert_close(uniform, tensors[2].mean(2, keepdim=True).expand_as(uniform))
    joined = ad.and_masks(ad.or_masks(window_of(3), first), lambda b, h, p, j: j <= p)
    ones = torch.ones(16, 16).bool()
    dense = (ones.triu(-2) | (torch.arange(16) < 2)).tril()
    torch.testing.assert_close(ad.attention(*tensors, mask_mod=joined), formula(*tensors, dense))
    with pytest.raises(TypeError, match="must be a function, got Tensor"):
        ad.and_masks(first, dense)


def test_beams_and_batch_dimensions_keep_their_b():
    q, (k, v) = torch.randn(2, 3, 2, 1, 8), torch.randn(2, 2, 1, 2, 16, 8)
    options = {"mask_mod": lambda b, h, p, j: j <= b + h + p}
    flat = (x.expand(2, 3, -1, -1, -1).flatten(0, 1) for x in (q, k, v))
    found = ad.attention(q, k, v, **options)
    torch.testing.assert_close(found.flatten(0, 1), formula(*flat, **options))


def test_a_causal_bias_does_not_move_p():
    tensors, dense = qkv((1, 2, 4, 8), kv_len=9), torch.ones(4, 9).tril(5).bool()
    found = ad.attention(*tensors, causal_lower_right(4, 9), mask_mod=window_of(2))
    torch.testing.assert_close(found, formula(*tensors, dense, mask_mod=window_of(2)))


@pytest.mark.parametrize("sizes", [((0, 2, 4, 8), 4), ((1, 2, 0, 8), 4), ((1, 2, 4, 8), 0)])
def test_nothing_to_attend(sizes):
    tensors = qkv(*sizes)
    assert torch.equal(ad.attention(*tensors, **FUNCTIONS), torch.zeros_like(tensors[0]))


@pytest.mark.any_torch
@each_function
def test_whatever_does_not_list_it_refuses_it(name):
    tensors, given = qkv(), {name: FUNCTIONS[name]}
    decision = ad.explain(*tensors, gpu="sm90", **given)
    assert decision.eligible.keys() == {
        "naive",
        "chunked_functions",
        "triton_fused",
        "triton_decode",
    }
    for backend, reasons in decision.rejected.items():
        assert (name in {reason.got for reason in reasons}) == (backend != "triton_sparse"), backend
    sharded = ad.parallel.explain(*tensors, ranks=2, **given)
    assert sharded.chosen is None
    assert all(sharded.rejected[x][0].got == name for x in ("ring", "all_to_all"))

    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **keywords):
            return super().__torch_function__(*arguments, **keywords)

    with pytest.raises(TypeError, match=f"SDPA, which cannot take {name}"):
        ad.attention(tensors[0].as_subclass(Own), *tensors[1:], **given)
    with pytest.raises(ValueError, match=f"linear attention cannot take {name}$"):
        ad.attention(*tensors, linear=ad.Linear(), **given)
    with pytest.raises(ValueError, match=f"symbolic_trace cannot take {name}"):
        torch.fx.symbolic_trace(lambda q: ad.attention(q, q, q, **given))


@pytest.mark.any_torch
@each_function
def test_dtensors_onnx_and_repairs_refuse_it(name, monkeypatch):
    from attn_dispatch import api
    from attn_dispatch.backends._shared import repairs
    from attn_dispatch.compiled import for_onnx, operators
    from attn_dispatch.compiled.signature import Signature
    from attn_dispatch.frontend import dtensor

    tensors, given = qkv((2, 4, 16, 4), kv_heads=2), {name: FUNCTIONS[name], "enable_gqa": True}
    with pytest.raises(ValueError, match=f"DTensors cannot take {name}"):
        dtensor.attention(*api.parted(api.arguments_of(*tensors, **given)), api.attend_sorted)
    call = ad.explain(*tensors, **given).call
    for repair in (repairs.split_batch(lambda _: 1), repairs.repeat_kv_heads):
        with pytest.raises(NotImplementedError, match=name):
            repair(call, lambda _: None)
    assert repairs.fold_query_heads(call, lambda same: same) is call
    monkeypatch.setattr(operators, "attention", lambda *x: for_onnx.attention(Signature(*x)))
    with pytest.raises(ValueError, match=f"ONNX export cannot take {name}"):
        ad.attention(*(x.to("meta") for x in tensors), **given)


@pytest.mark.any_torch
def test_rules_and_saved_workloads(tmp_path):
    ad.configure(rules=[{"when": {"score_mod": True}, "prefer": "naive"}])
    with ad.record() as decisions:
        for name, function in FUNCTIONS.items():
            ad.attention(*qkv(), **{name: function})
    assert [x.chosen for x in decisions] == ["chunked_functions", "naive"]
    assert pickle.loads(pickle.dumps(decisions[0])).call == decisions[0].call
    decisions.report().save_workloads(tmp_path / "calls.toml")
    text = (tmp_path / "calls.toml").read_text()
    assert all(f"a {name} cannot be made again" in text for name in FUNCTIONS)
    assert "call-" not in text


def learned(score, b, h, p, j, slopes, gain):
    return gain * score - slopes[h] * abs(p - j) / 8


def learned_options(device="cpu"):
    slopes, gain = (torch.rand(n, device=device, requires_grad=True) for n in ((2,), ()))
    score_mod = functools.partial(learned, slopes=slopes, gain=gain)
    return {"mask_mod": window_of(5), "score_mod": score_mod}


def counted(*tensors, **options):
    with FlopCounterMode(display=False) as counter:
        out = ad.attention(*tensors, **options)
    assert counter.get_total_flops() == 4 * 2 * 16 * 16 * 8
    return out


@pytest.mark.parametrize(
    "route", [functools.partial(checkpoint, ad.attention, use_reentrant=False), counted]
)
def test_gradients_under_a_checkpoint_and_a_counter(route, device):
    assert_matches(route, *qkv(device=device), **learned_options(device))


def test_an_operation_outside_the_set_in_a_compiled_checkpoint():
    q, table = torch.randn(1, 2, 16, 8), torch.randn(2, 16, 16, requires_grad=True)

    def attend(q):
        return ad.attention(q, q, q, score_mod=functools.partial(low_rank, table=table))

    def checkpointed(q):
        return checkpoint(attend, q, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    found, expected = (
        (out := f(q), torch.autograd.grad(out.sum(), table)) for f in (compiled, attend)
    )
    torch.testing.assert_close(found, expected)


def test_a_reentrant_checkpoint_and_an_inference_tensor():
    with torch.inference_mode():
        document = torch.arange(16) // 5
    tensors, options = qkv(requires_grad=True), learned_options()
    options["mask_mod"] = lambda b, h, p, j: document[p] == document[j]
    slopes = options["score_mod"].keywords["slopes"]
    (expected,) = torch.autograd.grad(formula(*tensors, **options).sum(), slopes)
    attend = functools.partial(ad.attention, **options)
    checkpoint(attend, *tensors, use_reentrant=True).sum().backward()
    torch.testing.assert_close(slopes.grad, expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_second_derivatives_and_transforms():
    q, k, v = qkv((1, 2, 4, 2), dtype=torch.float64)

    def loss(attend, slopes):
        score_mod = functools.partial(learned, slopes=slopes, gain=0.5)
        return attend(q, k, v, score_mod=score_mod, mask_mod=window_of(3)).square().sum()

    ours, exact = (functools.partial(loss, attend) for attend in (ad.attention, formula))
    slopes = torch.rand(2, dtype=torch.float64)
    for derivative in (
        torch.autograd.functional.hessian,
        functools.partial(torch.autograd.functional.jacobian, vectorize=True),
        lambda f, x: torch.func.grad(f)(x),
    ):
        expected = derivative(exact, slopes)
        torch.testing.assert_close(derivative(ours, slopes), expected)
    several = torch.rand(3, 2, dtype=torch.float64)
    torch.testing.assert_close(torch.vmap(ours)(several), torch.stack([*map(exact, several)]))


def test_one_compiled_graph_serves_new_closures_and_lengths(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    def attend(function, q, width, gain, document, slopes):
        def mask_mod(b, h, p, j):
            return (abs(p - j) < width) & (document[p] == document[j])

        def score_mod(score, b, h, p, j):
            return torch.where(j > p, gain * score, score - slopes[h])

        return function(q, q, q, mask_mod=ad.and_masks(mask_mod), score_mod=score_mod)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, fullgraph=True, backend=counter)
    slopes = torch.rand(2, device=device, requires_grad=True)
    for n in range(3, 7):
        q = torch.randn(1, 2, 17 + n, 8, device=device, requires_grad=True)
        given = q, n, n / 7, torch.arange(17 + n, device=device) // 9, slopes
        found, expected = compiled(ad.attention, *given), attend(formula, *given)
        grads = (torch.autograd.grad(x.square().sum(), (q, slopes)) for x in (found, expected))
        torch.testing.assert_close(
            (found, next(grads)), (expected, next(grads)), atol=1e-4, rtol=1e-4
        )
    assert counter.frame_count <= 2


def test_an_exported_program_reads_its_parameters():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(2, 16, 16))

        def forward(self, q):
            return ad.attention(q, q, q, score_mod=functools.partial(low_rank, table=self.table))

    layer, q = Layer(), torch.randn(1, 2, 16, 8)
    exported = torch.export.export(layer, (q,)).module()
    with torch.no_grad():
        for module in (layer, exported):
            module.table.copy_(torch.linspace(-1, 1, 512).view(2, 16, 16))
    torch.testing.assert_close(exported(q), layer(q))
