"""`attention()` under torch.compile."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from attn_dispatch.compiled import dropout
from tests.oracle import assert_close, assert_matches, formula
from tests.plugins import plugin
from tests.problems import qkv, random_problem, targets
from tests.refusals import takes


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
    causal = ({"linear": ad.Linear(), "is_causal": True}, {"softcap": 30.0, "is_causal": True})
    forms = ({}, {"attn_mask": layout}, *causal)
    return next((form for form in forms if takes(backend, *tensors, **form)), None)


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


def dropout_problem(device, dtype=torch.float32):
    """With an identity for the values, the output is the weights that dropout left."""
    query, key, _ = qkv((1, 2, 128, 64), kv_len=64, device=device, dtype=dtype)
    return query, key, torch.eye(64).to(query).repeat(1, 2, 1, 1).requires_grad_()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_uses_the_forward_passs_dropout_mask(device, checkpointed):
    query, key, value = dropout_problem(device, torch.bfloat16)

    def twice(*x):
        return torch.stack([ad.attention(*x, dropout_p=0.25) for _ in range(2)])

    function = (lambda *x: checkpoint(twice, *x, use_reentrant=False)) if checkpointed else twice
    weights = compiled(function)(query, key, value)
    weights.sum().backward()
    assert not torch.equal(*weights)
    torch.testing.assert_close(value.grad[..., 0], weights.sum((0, 3)), atol=0.03, rtol=0.02)


def assert_gradients_of_the_mask_drawn(weights, query, key, value, seed, p):
    def gradients(dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in (query, key, value)]
        undropped = formula(*leaves[:2], leaves[2].detach())
        output = (undropped * (weights != 0) / (1 - p)) @ leaves[2]
        return torch.autograd.grad(output, leaves, seed.to(dtype))

    references = gradients(torch.float64), gradients(query.dtype)
    for x, exact, plain in zip((query, key, value), *references, strict=True):
        assert_close(x.grad, exact, plain, query.dtype)


@pytest.fixture
def no_rewinding(monkeypatch):
    """Call it to make setting a global generator's state an error."""

    def forbid():
        for module in (torch, torch.cuda):
            monkeypatch.setattr(module, "set_rng_state", lambda *_: pytest.fail("rewound"))

    return forbid


@pytest.mark.parametrize(("budget", "dynamic"), [(0.0, False), (0.5, False), (0.1, True)])
def test_dropout_under_a_memory_budget(device, budget, dynamic, no_rewinding):
    compiler = "inductor" if device == "cuda" else "aot_eager"  # C++ takes long to compile
    tensors = [x.requires_grad_() for x in dropout_problem(device, torch.bfloat16)]
    with torch._functorch.config.patch(activation_memory_budget=budget):
        function = compiled(lambda *x: ad.attention(*x, dropout_p=0.5), compiler, dynamic=dynamic)
        function(*tensors).sum().backward()  # compiling saves and restores the generator
    for x in tensors:
        x.grad = None
    if budget:  # at 0 torch saves nothing, and itself replays the generator
        no_rewinding()
    weights = function(*tensors)
    weights.backward(seed := torch.randn_like(weights))
    assert_gradients_of_the_mask_drawn(weights, *tensors, seed, 0.5)


@pytest.mark.parametrize("budget", [0.0, 0.1])
def test_dropout_in_a_frozen_layer_under_a_memory_budget(budget):
    query, key, value = (x.detach() for x in dropout_problem("cpu"))
    gain = torch.ones(64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        output = compiled(lambda *x: ad.attention(*x, dropout_p=0.5) * gain)(query, key, value)
        output.sum().backward()
    torch.testing.assert_close(gain.grad, output.sum((0, 1, 2)))


@targets()
def test_every_backend_keeps_its_dropout_mask_for_as_long_as_the_graph(backend, device):
    tensors = [x.requires_grad_() for x in dropout_problem(device, torch.bfloat16)]
    layout = ad.BlockSparse(torch.ones(2, 1), 64)
    forms = ({"dropout_p": 0.5}, {"dropout_p": 0.5, "attn_mask": layout})
    options = next((form for form in forms if takes(backend, *tensors, **form)), None)
    if options is None:
        pytest.skip(f"{backend} has no dropout")
    function = compiled(lambda *x: ad.attention(*x, **options, backend=backend))
    before = set(dropout._kept)
    weights, later = function(*tensors), function(*tensors)
    assert len(dropout._kept.keys() - before) == 2
    weights.backward(seed := torch.randn_like(weights))
    assert_gradients_of_the_mask_drawn(weights, *tensors, seed, 0.5)
    del later
    assert not dropout._kept.keys() - before


def test_dropout_when_a_hook_keeps_copies_of_the_saved_tensors(device):
    tensors = [x.requires_grad_() for x in dropout_problem(device, torch.bfloat16)]
    function = compiled(lambda *x: ad.attention(*x, dropout_p=0.5))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        weights = function(*tensors)
    weights.backward(seed := torch.randn_like(weights))
    assert_gradients_of_the_mask_drawn(weights, *tensors, seed, 0.5)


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


class Picks(torch.nn.Module):
    """A batch, and then a length, that only the data knows."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, x, entries, tokens):
        batch, rows = x[entries], x[:, :, tokens]
        return (
            self.attend(batch, batch, batch, batch[:, :1, None, :, 0] > -1),
            self.attend(batch, x[:1], x[:1]),
            self.attend(rows, rows, rows, is_causal=True),
            self.attend(x, rows, rows, rows[:, :, None, :, 0]),
        )


def picks(device, count):
    x = torch.randn(3, 2, 6, 8, device=device, requires_grad=True)
    return x, torch.arange(3, device=device) < count, torch.arange(6, device=device) < 2 * count - 1


@pytest.mark.parametrize("tool", ["export", "compile"])
def test_sizes_that_depend_on_data(tool, device):
    def sdpa(*arguments, **keywords):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **keywords)

    def with_gradient(function, inputs):
        outputs = function(*inputs)
        return outputs, torch.autograd.grad(sum(x.square().sum() for x in outputs), inputs[0])

    ad.configure(tune="off")
    if tool == "export":
        traced = torch.export.export(Picks(ad.attention), picks(device, 2)).module()
    else:
        traced = compiled(Picks(sdpa))  # which the patch sends through `attention()`
    with ad.patch_sdpa(), ad.record() as decisions:
        for count in (2, 1, 0):
            inputs = picks(device, count)
            with torch.compiler.set_stance("default" if count == 2 else "fail_on_recompile"):
                found = with_gradient(traced, inputs)
            wanted = with_gradient(Picks(ad.attention), inputs)
            torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert len(decisions) == 3 * 2 * 4


def test_a_graph_holds_the_operators_whose_tags_inductor_needs():
    from torch._dynamo.backends.common import aot_autograd

    targets, layout = [], ad.BlockSparse(torch.ones(2, 2), 8)

    def note(graph, _):
        targets.extend(x.target for x in graph.graph.nodes if "attn_dispatch" in str(x.target))
        return graph

    def calls(*x):
        return ad.attention(*x), ad.attention(*x, layout), ad.attention(*x, dropout_p=0.5)

    compiled(calls, aot_autograd(fw_compiler=note))(*qkv())
    assert [torch.Tag.cudagraph_unsafe in x.tags for x in targets] == [False, True, True]
    assert torch.Tag.nondeterministic_seeded in targets[2].tags
    assert torch.ops.attn_dispatch.attention.default not in targets


def test_a_program_exported_without_gradients_can_be_trained():
    class Layer(torch.nn.Module):
        def forward(self, query, key, value):
            return ad.attention(query, key, value)

    program = torch.export.export(Layer(), qkv())
    for form in (program, program.run_decompositions({})):
        assert_matches(form.module(), *qkv())


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_key_that_was_filled_through_views_gets_its_gradient(compiler):
    def filled(query, key, value):
        whole = key.new_empty(key.shape)
        whole[..., :4].copy_(key[..., :4])
        whole[..., 4:].copy_(key[..., 4:])
        return ad.attention(query, whole, value)

    assert_matches(compiled(filled, compiler), *qkv())
