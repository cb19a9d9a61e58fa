"""Every backend of gated attention against the float64 recurrence.

Each layer costs a backend that compiles some seconds, so the tests share a few.
"""

import itertools
import math

import pytest
import torch

from tests.backends.gated_cases import Layer, changed, map_gates, poisoned
from tests.oracle import assert_gated_matches, formula, gated_bound, relative_error
from tests.problems import gated_targets, on
from tests.refusals import has_gradients, skip_if_refused

bf16, fp16 = torch.bfloat16, torch.float16
LAYERS = {
    "gdn": Layer(bf16, 128, 128, heads=1, group=2),
    "kda": Layer(bf16, 64, 64, "feature"),
    "mamba2": Layer(bf16, 128, 64, beta=False, l2norm=False, heads=1, group=3),
    "packed-gdn": Layer(bf16, 96, 192, packed=True),
    "packed-kda": Layer(fp16, 32, 48, "feature", group=2, packed=True),
    "gdn32": Layer(key_dim=32, group=2),
    "kda32": Layer(decay="feature", l2norm=False),
    "gla": Layer(bf16, 20, 36, "feature", beta=False, state=False, gates=bf16, layout="bhsd"),
    "delta": Layer(fp16, 256, 256, None, heads=1, state=False, layout="bhsd"),
}
backends = gated_targets()


def layers(*names):
    names = names or list(LAYERS)
    return pytest.mark.parametrize("layer", [LAYERS[name] for name in names], ids=names)


def check(backend, tensors, options, function=None):
    backward = has_gradients(backend, *tensors, **options)
    with torch.set_grad_enabled(backward):
        assert_gated_matches(function or on(backend), *tensors, backward=backward, **options)


def check_forward(backend, tensors, options, function=None):
    skip_if_refused(backend, *tensors, backward=False, **options)
    with torch.no_grad():
        assert_gated_matches(function or on(backend), *tensors, backward=False, **options)


@backends
@layers()
def test_matches_the_recurrence(backend, device, layer):
    lengths = (70, 0, 1, 64, 3) if layer.packed else (150,) if layer.state else (70, 70)
    check(backend, *layer.arguments(device, lengths))


@backends
@layers("gdn32", "kda32")
@pytest.mark.parametrize("length", [1, 2, 17, 64, 65])
def test_short_sequences(backend, device, layer, length):
    tensors, options = layer.arguments(device, (length, length))
    check(backend, tensors, options | {"scale": -0.3})


@backends
@layers("kda", "gdn32", "kda32")
@pytest.mark.parametrize("gate", [-3, -5, -30, -10_000, -math.inf])
def test_strong_decays_are_exact_and_spare_their_neighbours(backend, device, layer, gate):
    tensors, options = layer.arguments(device, (90,))
    decay = options["linear"].decay
    decay[:, :, 0] = gate
    decay[:, [0, 5, 40, 63, 64]] = gate
    decay[torch.rand(decay.shape, device=device) < 0.03] = gate
    decay[:, 0, -1] = 0  # so that the first state has a gradient to compare
    check(backend, tensors, options)


@backends
@layers("kda", "gdn32")
def test_any_strides(backend, device, layer):
    """A convolution leaves a stride of 1 along time. Some caches hold the state transposed."""

    def along_time(x):
        return x.movedim(1, -1).contiguous().movedim(-1, 1)

    tensors, options = layer.arguments(device, (70, 70))
    options = changed(
        map_gates(options, along_time), state=options["linear"].state.mT.contiguous().mT
    )
    check(backend, [along_time(x) for x in tensors], options)


@backends
@layers("gdn32", "packed-kda")
def test_padding_is_skipped_whatever_it_holds(backend, device, layer):
    (query, key, value), options = layer.arguments(device, (70, 30))
    hidden = torch.rand(query.shape[:2], device=device) < 0.3
    hidden[0, :5] = hidden[-1, -5:] = True
    options = map_gates(options, lambda x: poisoned(x, hidden))
    options["linear"].decay[0, 0] = options["linear"].beta[0, 0] = 7
    tensors = query, poisoned(key, hidden), poisoned(value, hidden)
    check(backend, tensors, options | {"attn_mask": ~hidden[:, None, None]})


@backends
@layers("packed-kda")
def test_spare_rows_give_zeros_whatever_they_hold(backend, device, layer):
    tensors, options = layer.arguments(device, (9, 66, 5), spare=7)
    options["seqlens"].cu_q[0] = 4
    spare = torch.ones(1, 87, dtype=torch.bool, device=device)
    spare[:, 4:80] = False
    tensors = [poisoned(x, spare) for x in tensors]
    options = map_gates(options, lambda x: poisoned(x, spare))
    options["linear"].decay[0, -1] = 1
    check(backend, tensors, options)
    assert not on(backend)(*(x.requires_grad_() for x in tensors), **options)[0][spare].any()


@backends
@layers("packed-gdn", "packed-kda")
def test_sequences_are_strangers(backend, device, layer):
    tensors, options = layer.arguments(device, (30, 21, 0, 70))
    skip_if_refused(backend, *tensors, **options)
    second = torch.zeros(1, 121, dtype=torch.bool, device=device)
    second[:, 30:51] = True

    def others(tensors, options):
        options = map_gates(options, lambda x: x.detach().requires_grad_())
        linear = options["linear"]
        rows = [*(x.detach().requires_grad_() for x in tensors), linear.decay, linear.beta]
        first = linear.state.detach().requires_grad_()
        ends = on(backend)(*rows[:3], **changed(options, state=first))
        *grads, grad_first = torch.autograd.grad(ends, [*rows, first], [x.detach() for x in ends])
        assert torch.equal(ends[1][2], first[2]), "an empty sequence returns its own state"
        states = (x[[0, 2, 3]] for x in (ends[1], grad_first))
        return [*(x[~second] for x in (ends[0], *grads)), *states]

    clean = others(tensors, options)
    options["linear"].state[1] = math.nan
    tensors = [poisoned(x, second) for x in tensors]
    dirty = others(tensors, map_gates(options, lambda x: poisoned(x, second)))
    torch.testing.assert_close(dirty, clean)


@backends
@layers("gdn32")
def test_pieces_equal_one_call(backend, device, layer):
    def in_pieces(*tensors, **options):
        outputs, state = [], options["linear"].state
        for rows in itertools.starmap(slice, itertools.pairwise([0, 1, 70, 73, 90])):
            part = changed(map_gates(options, lambda x, rows=rows: x[:, rows]), state=state)
            output, state = on(backend)(*(x[:, rows] for x in tensors), **part)
            outputs.append(output)
        return torch.cat(outputs, 1), state

    check(backend, *layer.arguments(device, (90,)), in_pieces)


@backends
@layers("gdn", "kda", "mamba2", "packed-kda")
@pytest.mark.parametrize("length", [1, 2, 4, 70])
def test_in_place(backend, device, layer, length):
    def in_place(*tensors, linear, **options):
        version = linear.state._version
        output, state = on(backend)(*tensors, linear=linear, **options)
        assert state is linear.state
        assert state._version > version
        return output, state

    tensors, options = layer.arguments(device, (length, 0, 1))
    check_forward(backend, tensors, changed(options, in_place=True), in_place)


@backends
@layers("gdn")
@pytest.mark.parametrize("dtype", [torch.float32, bf16])
def test_in_place_in_a_view_of_a_cache(backend, device, layer, dtype):
    tensors, options = layer.arguments(device, (1, 1))
    cache = torch.randn(2, 3, *options["linear"].state.shape[1:], device=device).to(dtype)
    before, options = cache.clone(), changed(options, state=cache[:, 1].mT, in_place=True)
    skip_if_refused(backend, *tensors, backward=False, **options)
    exact = formula(*(x.double() for x in tensors), **options)
    output, _ = on(backend)(*tensors, **options)
    assert relative_error(output, exact[0]) < gated_bound(bf16)
    assert relative_error(cache[:, 1].mT, exact[1]) < gated_bound(bf16)
    assert torch.equal(cache[:, ::2], before[:, ::2])


@backends
@layers("gdn32")
def test_a_step_leaves_the_callers_state_alone(backend, device, layer):
    tensors, options = layer.arguments(device, (1, 1))
    before = options["linear"].state.clone()
    check_forward(backend, tensors, options)
    assert torch.equal(options["linear"].state, before)


@backends
@layers("gdn32")
def test_compiled(backend, device, layer):
    torch.compiler.reset()
    compiled = torch.compile(on(backend), backend="aot_eager", fullgraph=True)
    check(backend, *layer.arguments(device, (70,)), compiled)
    tensors, options = layer.arguments(device, (1, 1))
    check_forward(backend, tensors, changed(options, in_place=True), compiled)


@gated_targets("cuda")
@layers("gdn", "packed-kda")
def test_steps_in_a_cuda_graph(backend, device, layer):
    tensors, options = layer.arguments(device, (1, 1))
    options, first = changed(options, in_place=True), options["linear"].state.clone()
    skip_if_refused(backend, *tensors, backward=False, **options)
    on(backend)(*tensors, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output, state = on(backend)(*tensors, **options)
    state.copy_(first)
    exact = None, first
    for _ in range(3):
        tensors[2].normal_()
        graph.replay()
        exact = formula(*(x.double() for x in tensors), **changed(options, state=exact[1]))
    assert relative_error(output, exact[0]) < gated_bound(layer.dtype)
    assert relative_error(state, exact[1]) < gated_bound(layer.dtype)


@backends
def test_no_history_is_dropped(backend, device):
    """All that the last token sees has decayed by e^-60."""
    layer = LAYERS["gdn32"]
    tensors, options = layer.arguments(device, (200,))
    options["linear"].beta[:, 10:] = 0
    options["linear"].decay.fill_(-0.3125)
    skip_if_refused(backend, *tensors, **options)
    exact = formula(*(x.double() for x in tensors), **options)[0][:, -1]
    output = on(backend)(*(x.requires_grad_() for x in tensors), **options)[0][:, -1]
    # Rounding an exponent of 60 moves its exponential by 60 times as much.
    assert relative_error(output * 2.0**80, exact * 2.0**80) < 60 * torch.finfo(torch.float32).eps
