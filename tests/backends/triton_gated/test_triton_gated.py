"""The kernels' own paths. `tests/backends/test_gated.py` holds what every gated backend does."""

import contextlib
import dataclasses
import itertools
import math
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract import registry
from attn_dispatch.contract.machine import imagined
from tests.backends.gated_cases import Layer, changed, map_gates, poisoned
from tests.backends.triton_workers import SHARED_MEMORY, interpreted, shared_memory_used
from tests.oracle import assert_gated_matches, gated_bound, relative_error
from tests.problems import on

pytest.importorskip("triton")

import triton

from attn_dispatch.backends._runtime import launch
from attn_dispatch.backends.triton_gated import TritonGated, plan, tiles
from tools.offline import launches_of

bf16, fp16 = torch.bfloat16, torch.float16
GDN = Layer(bf16, 128, 128, heads=1, group=2)
KDA = Layer(bf16, 128, 128, "feature")
MAMBA = Layer(bf16, 128, 64, beta=False, l2norm=False, heads=1, group=3)


@contextlib.contextmanager
def on_the_cpu(sm):
    """`attention()` with the tiles of that card. The kernels stand in for `naive`."""
    with (
        mock.patch.object(plan, "machine_of", lambda _: imagined(sm)),
        mock.patch.object(registry.reference(), "prepare", TritonGated().prepare),
        mock.patch.object(registry.reference(), "asserts_lengths", True),
    ):
        ad.configure()
        plan.plan_for.cache_clear()
        yield on("naive")
    ad.configure()


def check_interpreted(layer, lengths, sm=86, gate=None, backward=True, **fields):
    tensors, options = layer.arguments("cpu", lengths, spare=3 * layer.packed)
    if gate is not None:
        options["linear"].decay[:, 5::13] = gate
    if layer.packed:
        spare = torch.arange(sum(lengths) + 3)[None] >= sum(lengths)
        tensors = [poisoned(x, spare) for x in tensors]
        options = map_gates(options, lambda x: poisoned(x, spare))
    if fields.pop("flipped", False):
        fields["state"] = options["linear"].state.mT.contiguous().mT
    with on_the_cpu(sm) as attention, torch.set_grad_enabled(backward):
        assert_gated_matches(attention, *tensors, backward=backward, **changed(options, **fields))


ONE = Layer(heads=1)
INTERPRETED = {
    "packed": (Layer(key_dim=40, value_dim=36, heads=1, group=2, packed=True), (35, 0, 3), {}),
    "shut gates": (ONE, (40,), {"gate": -math.inf}),
    "shut features": (Layer(key_dim=24, decay="feature", heads=1), (40,), {"gate": -math.inf}),
    "mild features": (Layer(fp16, decay="feature", heads=1, group=2), (40,), {}),
    "features without beta": (Layer(decay="feature", beta=False, heads=1), (20,), {"sm": 75}),
    "no decay": (Layer(fp16, decay=None, l2norm=False, heads=1, state=False), (33, 33), {}),
    "many value heads": (Layer(beta=False, l2norm=False, heads=1, group=18), (17,), {}),
    "in place": (ONE, (40,), {"backward": False, "in_place": True}),
    "steps": (Layer(packed=True, group=2), (3, 0, 1), {"backward": False, "in_place": True}),
    "steps without gates": (Layer(decay=None, beta=False), (2,), {"backward": False}),
    "flipped steps": (Layer(decay="feature"), (2,), {"backward": False, "flipped": True}),
}


@pytest.mark.parametrize("name", INTERPRETED)
def test_interpreted(name):
    layer, lengths, more = INTERPRETED[name]
    interpreted(check_interpreted, layer, lengths, **more)


def spoiled(gate, length, device="cpu"):
    layer = dataclasses.replace(ONE, decay="feature" if gate == "features" else "head")
    tensors, options = layer.arguments(device, (length,))
    getattr(options["linear"], "beta" if gate == "beta" else "decay")[0, -1].view(-1)[-1] = 2.5
    return tensors, options


def assertion_in_the_interpreter(gate, length):
    from triton.runtime.interpreter import interpreter_builder as builder

    tensors, options = spoiled(gate, length)
    debug = dataclasses.replace(builder.options, debug=True)
    with on_the_cpu(86) as attention, mock.patch.object(builder, "options", debug):
        try:
            attention(*tensors, **options)
        except Exception as error:
            return str(error)


@pytest.mark.parametrize("length", [2, 20])
@pytest.mark.parametrize("gate", ["decay", "features", "beta"])
def test_the_kernels_assert_their_gates(gate, length):
    message = interpreted(assertion_in_the_interpreter, gate, length)
    assert ("linear.beta" if gate == "beta" else "linear.decay") in message


def train(layer, sm, lengths=(70,)):
    tensors, options = layer.arguments("cpu", lengths)
    with on_the_cpu(sm) as attention:
        attention(*(x.requires_grad_() for x in tensors), **options)[0].sum().backward()


@pytest.mark.parametrize(
    ("sm", "layer"),
    [
        (90, dataclasses.replace(GDN, packed=True)),
        pytest.param(86, MAMBA, marks=pytest.mark.any_torch),
    ],
    ids=["sm90", "sm86"],
)
def test_kernels_compile_within_shared_memory(sm, layer):
    used = dict(shared_memory_used(sm, train, layer, sm))
    assert {"prepare", "scan", "scan_both_ways", "finish"} <= used.keys()
    assert max(used.values()) <= SHARED_MEMORY[sm], used


def test_a_fence_parts_each_copy_from_the_product_that_reads_it(tmp_path):
    launches = launches_of(lambda: train(Layer(bf16, 64, 64, "feature", beta=False), 90))
    squares = next(x for x in launches if x.kernel.__name__ == "square_features")
    code = squares.compile(90).kernel
    assert squares.compile(90).kernel == code  # from the cache

    (path := tmp_path / "kernel.cubin").write_bytes(code)
    listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, path], text=True)
    steps = re.findall(r"DEPBAR\.LE SB0|FENCE\.VIEW\.ASYNC|HGMMA", listing)
    after_waits = {step for before, step in itertools.pairwise(steps) if "DEPBAR" in before}
    assert after_waits == {"FENCE.VIEW.ASYNC"}


def test_the_portable_scans_stand_in_for_hoppers(monkeypatch):
    launched = set()

    def portable_only(kernel, *_):
        if kernel.is_gluon():
            raise launch.CompileError("no such copy")
        launched.add(kernel.__name__)

    monkeypatch.setattr(launch, "launch", portable_only)
    train(GDN, 90)
    assert {"scan", "scan_both_ways"} <= launched


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [GDN, KDA, MAMBA], ids=["gdn", "kda", "mamba2"])
def test_the_portable_scans_on_the_gpu(layer, monkeypatch):
    monkeypatch.setattr(tiles, "choose", tiles.portable)
    monkeypatch.setattr(plan, "plan_for", plan.GatedPlan)
    tensors, options = layer.arguments("cuda", (150,))
    assert_gated_matches(on("triton_gated"), *tensors, **options)


WIDTHS = {
    "gdn": (GDN, [(16, 16), (16, 64), (32, 32), (32, 128), (64, 64), (64, 128), (128, 32),
                  (128, 64)]),
    "mamba2": (MAMBA, [(16, 64), (32, 32), (64, 128), (128, 128), (256, 64)]),
    "kda": (KDA, [(16, 128), (32, 32), (96, 96), (128, 64), (256, 64)]),
}  # fmt: skip


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "key_dim", "value_dim"),
    [(name, *dims) for name, (_, widths) in WIDTHS.items() for dims in widths],
)
def test_narrow_and_uneven_tiles(name, key_dim, value_dim):
    """Tiles shrink with the head dims, and the compiler treats each shape differently."""
    layer = dataclasses.replace(WIDTHS[name][0], key_dim=key_dim, value_dim=value_dim)
    tensors, options = layer.arguments("cuda", (150,))
    options["linear"].decay[:, 100, 0] = -100  # one chunk takes the path for strong decays
    assert_gated_matches(on("triton_gated"), *tensors, **options)


LARGE = {
    "two programs in relay": (GDN, (32_768,)),
    "two warp groups": (dataclasses.replace(GDN, heads=8, packed=True), (700, 0, 1, 90, 2000)),
    "features": (KDA, (32_768,)),
    "a wide state": (dataclasses.replace(GDN, key_dim=256, value_dim=256), (2000,)),
    "many value heads": (dataclasses.replace(MAMBA, group=48), (2000, 2000)),
    # Tiles of 64 by 64 are those that Triton before 3.7.1 gets wrong in a transposed product.
    "square tiles": (dataclasses.replace(MAMBA, key_dim=64), (2000,)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
def test_large_calls_with_heads_that_never_and_always_forget(name):
    layer, lengths = LARGE[name]
    tensors, options = layer.arguments("cuda", lengths)
    linear = options["linear"]
    rates = torch.logspace(-4, 3, linear.decay.shape[2], device="cuda")
    decay = linear.decay * rates.view(-1, *[1] * (linear.decay.ndim - 3))

    def results(backend, convert):
        given = (*tensors, decay, linear.state, *[linear.beta] * layer.beta)
        leaves = [convert(x).detach().requires_grad_() for x in given]
        fields = dict(zip(("decay", "state", "beta"), leaves[3:], strict=False))
        ends = on(backend)(*leaves[:3], **changed(options, **fields))
        torch.manual_seed(1)
        grads = [torch.randn(x.shape, device="cuda").to(bf16).to(x.dtype) for x in ends]
        return *ends, *torch.autograd.grad(ends, leaves, grads)

    pairs = results("triton_gated", lambda x: x), results("chunked_gated", torch.Tensor.double)
    errors = [relative_error(got, exact) for got, exact in zip(*pairs, strict=True)]
    assert all(error <= gated_bound(bf16) for error in errors), errors


def go_wrong(gate, length):
    tensors, options = spoiled(gate, length, "cuda")
    on("triton_gated")(*tensors, **options)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(("gate", "length"), [("decay", 70), ("beta", 1)])
def test_on_a_gpu_a_wrong_gate_is_a_device_side_assertion(gate, length):
    code = f"from {__name__} import go_wrong; go_wrong({gate!r}, {length})"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "device-side assert" in ended.stderr
    assert f"linear.{gate}" in ended.stderr + ended.stdout
