"""`attention()` under torch.compile."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from tests.oracle import assert_matches
from tests.plugins import plugin
from tests.problems import is_eligible, qkv, random_problem, targets


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize("seed", range(4, 16))
def test_random_calls_match_the_formula(seed):
    tensors, options = random_problem(seed, "cpu")
    assert_matches(compiled(ad.attention, dynamic=bool(seed % 2)), *tensors, **options)


def options_for(backend, tensors):
    """The plainest call that a backend takes."""
    layout = ad.BlockSparse(torch.ones(2, 2).tril(), 64)
    forms = ({}, {"attn_mask": layout}, {"linear": ad.Linear(), "is_causal": True})
    return next((form for form in forms if is_eligible(backend, *tensors, **form)), None)


@targets()
def test_every_backend_under_inductor(backend, device):
    tensors = qkv((1, 2, 128, 64), device=device, dtype=torch.bfloat16)
    options = options_for(backend, tensors)
    backward = options is not None
    if not backward:
        tensors, options = (tensors[0][:, :, :1], *tensors[1:]), {}
    mode = "reduce-overhead" if device == "cuda" else None
    function = compiled(
        lambda *x: ad.attention(*x, **options, backend=backend), "inductor", mode=mode
    )
    for _ in range(3):  # warm up, record, replay
        torch.compiler.cudagraph_mark_step_begin()
        fresh = [torch.randn_like(x) for x in tensors]
        assert_matches(lambda *x, **_: function(*x), *fresh, backward=backward, **options)


def test_one_graph_serves_every_length(device):
    function = compiled(ad.attention, dynamic=True)
    for length in range(70, 270, 10):
        tensors = qkv((3, 2, length, 64), device=device, dtype=torch.bfloat16)
        with torch.compiler.set_stance("fail_on_recompile" if length > 70 else "default"):
            assert_matches(function, *tensors, is_causal=True)


def test_use_backend_reaches_a_graph_that_was_compiled_before():
    plugin("red", guess=100.0)
    function, tensors = compiled(ad.attention), qkv()
    with ad.record() as decisions:
        function(*tensors)
        with ad.use_backend("red"):
            function(*tensors)
        function(*tensors)
    assert [decision.chosen == "red" for decision in decisions] == [False, True, False]


def test_gradients_are_right_when_the_backend_changes_before_backward():
    function, tensors = compiled(ad.attention), qkv((1, 2, 16, 24), requires_grad=True)
    outputs = []
    for name in ("naive", "torch_sdpa"):
        ad.configure(backend=name)
        outputs.append(function(*tensors))
    wanted = torch.autograd.grad(ad.attention(*tensors).sum(), tensors)
    for output in outputs:
        torch.testing.assert_close(torch.autograd.grad(output.sum(), tensors), wanted)


def test_use_backend_inside_a_graph():
    def function(x):
        with ad.use_backend("naive"):
            x = ad.attention(x, x, x)
        return ad.attention(x, x, x)

    with ad.record() as decisions:
        compiled(function)(qkv()[0])
    assert [decision.because == "forced" for decision in decisions] == [True, False]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_uses_the_forward_passs_dropout_mask(device, checkpointed):
    query, key, _ = qkv((1, 2, 128, 64), kv_len=64, device=device, dtype=torch.bfloat16)
    value = torch.eye(64).to(query).repeat(1, 2, 1, 1).requires_grad_()

    def twice(*x):
        return torch.stack([ad.attention(*x, dropout_p=0.25) for _ in range(2)])

    function = (lambda *x: checkpoint(twice, *x, use_reentrant=False)) if checkpointed else twice
    weights = compiled(function)(query, key, value)
    weights.sum().backward()
    assert not torch.equal(*weights)
    torch.testing.assert_close(value.grad[..., 0], weights.sum((0, 3)), atol=0.03, rtol=0.02)


def test_autocast(device):
    tensors = qkv((1, 2, 128, 64), device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        found, wanted = compiled(ad.attention)(*tensors), ad.attention(*tensors)
    grads = [torch.autograd.grad(x.sum(), tensors) for x in (found, wanted)]
    torch.testing.assert_close((found, grads[0]), (wanted, grads[1]), atol=0.02, rtol=0.02)


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, query, key, value):
            return ad.attention(query, key, value, is_causal=True)

    tensors = qkv()
    exported = torch.export.export(Layer(), tensors).module()
    torch.testing.assert_close(exported(*tensors), Layer()(*tensors))
