"""Generated functions give what torch gives, one operation at a time."""

import math
import random

import pytest
import torch

from attn_dispatch.contract.program import POINTWISE
from attn_dispatch.frontend.tracing import Trace
from tests.backends.interpreting import on
from tests.backends.triton_workers import shared_memory_used
from tests.functions import random_mask_mod

pytest.importorskip("triton")

SIDE = 16
INTEGERS = [0, 1, -1, 2, -2, 3, -7, 13, 31, 32, 63, 64, -100, 127, 2**31 + 5, -(2**40)]
FLOATS = [0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 3.5, -7.25, 0.1, 1e-4, 3.0, 30.0, -0.9]
SPECIAL = [math.inf, -math.inf, math.nan]
DIVISIONS = ("floor_divide", "remainder", "fmod")


def operation(name, first, second):
    """`torch.<name>` on a value for each query, and on one for each key."""

    def applied(p, j):
        operands = (first[p], second[j]) if POINTWISE[name] > 1 else (first[p],)
        return getattr(torch, name)(*[first[p] > second[j]][: name == "where"], *operands)

    return applied


def run(kind, function, device, make, given):
    """Launch `one_tile` for each variant that `make` gives. Returns what it wrote, and the sums."""
    from attn_dispatch.backends._runtime import launch, replay
    from attn_dispatch.backends._tiled.arguments import Captured, Table
    from attn_dispatch.backends._tiled.functions import generate
    from tests.backends._tiled import one_tile

    score, extras = scores(device), {}
    typed = generate.typed(Trace(kind, score, extras).program_of(function), extras)
    sums = {n: torch.zeros(x.shape, device=device) for n, x in extras.items() if x.requires_grad}
    tables = [
        Table(x, sums.get(n), tuple(x.shape) or None, x.stride() or None) for n, x in extras.items()
    ]
    found = torch.empty_like(score)

    def body(_):
        for functions in make(generate, typed):
            arguments = (score, given, found, Captured(tuple(tables) or None, None))
            launch.launch(one_tile.evaluate, (1, 1, 1), one_tile.Variant(**functions), *arguments)

    replay.run_unrecorded((score,), body) if score.is_cuda else body(None)
    return found, list(sums.values())


def masks(generate, typed):
    return [{"mask_mod": generate.mask(typed)}]


def new_scores(generate, typed):
    return [{"score_mod": generate.score(typed)}]


def gradients(generate, typed):
    learned = tuple(name for name, _ in typed.operands if name.startswith("captured"))
    return [{"score_gradient": generate.score_gradient(typed, x, learned)} for x in (False, True)]


def bounds(generate, typed):
    return [
        {"tile_bounds": generate.tile_bounds(typed), "run_bounds": generate.run_bounds(typed, "j")}
    ]


def scores(device):
    return torch.linspace(-1, 1, SIDE**2, device=device).view(SIDE, SIDE)


def grid(device):
    return torch.arange(SIDE, device=device)[:, None], torch.arange(SIDE, device=device)


def check_values(dtype, device):
    values = torch.tensor(FLOATS + SPECIAL if dtype.is_floating_point else INTEGERS).to(
        device, dtype
    )
    checked = 0
    for name in POINTWISE:
        divides_integers = name in DIVISIONS and not dtype.is_floating_point
        others = values | 1 if divides_integers and dtype != torch.bool else values
        applied = operation(name, values, others)
        try:
            operation(name, values.cpu(), others.cpu())(*grid("cpu"))
            expected = applied(*grid(device)).expand(SIDE, SIDE)
        except (RuntimeError, TypeError):  # torch lacks it for this dtype, on some device
            continue

        def is_right(b, h, p, j, applied=applied, expected=expected):
            found, wanted = applied(p, j), expected[p, j]
            return (found == wanted) | (found.isnan() & wanted.isnan())

        def as_score(score, b, h, p, j, applied=applied):
            return applied(p, j).float()

        if expected.is_floating_point():
            found = run("score_mod", as_score, device, new_scores, None)[0]
            close = {
                "rtol": 4
                * torch.finfo(expected.dtype if expected.itemsize < 8 else torch.float32).eps,
                "atol": 1e-30,
            }
            torch.testing.assert_close(
                found,
                expected.float(),
                equal_nan=True,
                msg=lambda text, name=name: f"{name}: {text}",
                **close,
            )
        else:
            assert run("mask_mod", is_right, device, masks, None)[0].all(), name
        checked += 1
    assert checked > 40


def check_gradients(device):
    gradient = torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(0)).to(device)
    for name in POINTWISE:
        pair = [
            torch.linspace(*ends, SIDE, device=device).requires_grad_()
            for ends in ((0.11, 0.83), (0.31, 0.11))
        ]
        function, arity = getattr(torch, name), POINTWISE[name]

        def score_mod(score, b, h, p, j, pair=pair, function=function, arity=arity):
            a, c = pair[0][p] + score / 16, pair[1][j]
            return function(*[a > c, a, c][-arity:] if arity > 1 else [a]).float() + score * score

        if name.startswith("bitwise"):
            continue
        found, sums = run("score_mod", score_mod, device, gradients, gradient)
        leaves = [x.detach().double().requires_grad_() for x in (scores(device), *pair)]
        result = score_mod(leaves[0], 0, 0, *grid(device), pair=leaves[1:])
        if name == "floor_divide":  # autograd refuses it
            result = leaves[0].square().float()
        expected = torch.autograd.grad(result, leaves, gradient, materialize_grads=True)
        for got, wanted in zip([found, *sums], expected, strict=True):
            torch.testing.assert_close(
                got.double(),
                wanted,
                rtol=2e-4,
                atol=2e-4,
                msg=lambda text, name=name: f"{name}: {text}",
            )


def check_bounds(device):
    rng, decided, count = random.Random(0), 0, 24 if device == "cpu" else 8
    torch.manual_seed(0)
    b, h = torch.tensor(1, device=device), torch.tensor(0, device=device)
    for _ in range(count):
        function, top = random_mask_mod(rng, device), rng.randrange(-32, 200)
        found = run("mask_mod", function, device, bounds, top)[0].bool()
        p, j = top + grid(device)[0], torch.arange(SIDE**2, device=device).view(SIDE, 1, SIDE)
        shown = function(b, h, p, j).expand(SIDE, SIDE, SIDE).flatten(1)
        for sure, possible in found[:2], found[2:4]:
            assert shown[sure].all() and not shown[~possible].any()
        decided += (found[0] | ~found[1]).sum()
    assert decided > 0.3 * count * SIDE


def compile_every_operation():
    floats, integers = torch.tensor(FLOATS + SPECIAL, requires_grad=True), torch.tensor(INTEGERS)

    def score_mod(score, b, h, p, j):
        for name in POINTWISE:
            if not name.startswith("bitwise"):
                score = score + operation(name, floats, floats)(p, j)
        return score

    def mask_mod(b, h, p, j):
        shown = torch.sigmoid(floats[p].double().reciprocal() / floats[j]).sqrt().square() > 0.5
        for name in POINTWISE:
            shown = shown ^ (operation(name, integers, integers)(p, j) > 0)
        return shown

    run("score_mod", score_mod, "cpu", lambda *x: gradients(*x)[:1], scores("cpu"))
    run("mask_mod", mask_mod, "cpu", masks, None)
    run("mask_mod", mask_mod, "cpu", bounds, 0)


@pytest.mark.any_torch
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"]
)
def test_each_operation_gives_what_torch_gives(dtype, device):
    on(device, check_values, getattr(torch, dtype))


@pytest.mark.any_torch
def test_each_derivative_is_autograd_s(device):
    on(device, check_gradients)


@pytest.mark.any_torch
def test_bounds_never_contradict_the_function(device):
    on(device, check_bounds)


@pytest.mark.any_torch
def test_every_operation_compiles():
    assert len(shared_memory_used(75, compile_every_operation)) == 3
