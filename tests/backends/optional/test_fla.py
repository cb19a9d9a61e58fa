"""The backend against a stand-in, the stand-in against fla's signatures, and fla on a GPU."""

import importlib
import inspect
import math

import pytest
import torch
import torch.nn.functional as F

import attn_dispatch as ad
from attn_dispatch.backends import fla
from attn_dispatch.contract.machine import installed
from attn_dispatch.dispatch.rank import PLAUSIBLE_SLACK
from tests.backends.optional import fla_stand_in as stand_in
from tests.installs import install, on_the_path
from tests.oracle import assert_gated_matches
from tests.problems import on
from tests.refusals import takes

NAME = "fla_on_cpu"
RECURRENCES = {
    "gdn": {"decay": "head", "beta": True, "l2norm": True},
    "kda": {"decay": "feature", "beta": True, "l2norm": True},
    "mamba2": {"decay": "head"},
    "delta": {"beta": True},
    "plain": {},
}
needs_fla = pytest.mark.skipif(not installed("fla-core"), reason="needs fla-core")


def call(length, decay=None, beta=False, dim=16, dtype=torch.bfloat16, device="cpu", **gated):
    """Two value heads for each key head, a state in and out, and some decays that end all."""
    with torch.device(device):
        query, key = F.normalize(torch.randn(2, 2, 2, length, dim), dim=-1).to(dtype)
        value = torch.randn(2, 4, length, 2 * dim).to(dtype)
        logs = -torch.rand(2, 4, length, *[dim] * (decay == "feature")) / 8
        logs[:, 0, 1::7], logs[:, 1, 2::5], logs[0, 2] = -math.inf, -1e4, -30
        gates = logs if decay else None, torch.rand(2, 4, length) if beta else None
        linear = ad.Gated(*gates, state=torch.randn(2, 4, dim, 2 * dim), return_state=True, **gated)
    return (query, key, value), {"linear": linear, "is_causal": True, "enable_gqa": True}


@pytest.fixture
def stood_in(tmp_path):
    with on_the_path(tmp_path):
        install(tmp_path, "fla-core", "0.6.2", stand_in.files())
        requires = [need for need in fla.Fla.requires if not isinstance(need, ad.Sm)]
        ad.register(type("OnCpu", (fla.Fla,), {"name": NAME, "requires": requires}))
        yield


@pytest.mark.parametrize("name", RECURRENCES)
def test_chunks_and_steps(stood_in, name):
    tensors, options = call(20, **RECURRENCES[name])
    assert_gated_matches(on(NAME), *tensors, scale=0.7, **options)
    tensors, options = call(3, dtype=torch.float32, **RECURRENCES[name])
    with torch.no_grad():
        assert_gated_matches(on(NAME), *tensors, backward=False, **options)


def test_padding_is_skipped(stood_in):
    tensors, options = call(20, **RECURRENCES["gdn"])
    assert_gated_matches(on(NAME), *tensors, attn_mask=torch.rand(2, 1, 1, 20) < 0.6, **options)


def test_a_state_is_written_in_place(stood_in):
    tensors, options = call(2, **RECURRENCES["gdn"])
    expected = on("naive")(*tensors, **options)[1]
    options["linear"] = ad.Gated(**vars(options["linear"]) | {"in_place": True})
    on(NAME)(*tensors, **options)
    torch.testing.assert_close(options["linear"].state, expected)


def decision(length, training=False, gpu="H100", **keys):
    tensors, options = call(length, device="meta", **keys)
    tensors[0].requires_grad_(training)
    return ad.explain(*tensors, gpu=gpu, **options)


@pytest.mark.parametrize(
    ("length", "keys", "code"),
    [
        (100, RECURRENCES["kda"], None),
        (16, {"dtype": torch.float32}, None),
        (17, {"dtype": torch.float32}, "dtype"),
        (4, {"dtype": torch.float16, "training": True}, "dtype"),
        (100, {"decay": "feature"}, "feature"),
        (100, {"l2norm": True}, "feature"),
        (100, {"dim": 256}, "head_dim"),
        (100, {"gpu": "T4"}, "sm"),
        (2**23, {}, "seqlen"),
    ],
)
def test_what_it_refuses(stood_in, length, keys, code):
    reasons = decision(length, **keys).rejected.get("fla", ())
    assert [reason.code for reason in reasons] == ([code] if code else [])


@pytest.mark.parametrize(
    ("triton", "gpu", "name", "is_refused"),
    [
        ("3.7.0", "H100", "mamba2", True),
        ("3.7.1", "H100", "mamba2", False),
        ("3.6.0", "A100", "mamba2", False),
        ("3.6.0", "H100", "gdn", False),
    ],
)
def test_the_backward_pass_that_triton_miscompiles(
    stood_in, monkeypatch, triton, gpu, name, is_refused
):
    monkeypatch.setattr(fla, "installed", lambda _: triton)
    assert ("fla" in decision(100, True, gpu, **RECURRENCES[name]).rejected) == is_refused


@pytest.mark.parametrize("length", [1, 512])
def test_a_small_call_does_not_wait_for_its_tuner(stood_in, length):
    """It is not measured beside a rival that takes 50 microseconds."""
    assert decision(length, **RECURRENCES["gdn"]).eligible["fla"] > 4 * 50e-6 + PLAUSIBLE_SLACK


@needs_fla
@pytest.mark.parametrize("family", stand_in.FUNCTIONS)
def test_signatures_are_the_real_ones(family):
    module = importlib.import_module(f"fla.ops.{family}")
    for function in stand_in.FUNCTIONS[family]:
        ours, real = (
            [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
            for f in (function, getattr(module, function.__name__))
        )
        assert ours == real[: len(ours)]


@pytest.mark.gpu
@needs_fla
@pytest.mark.parametrize("name", ["gdn", "kda", "mamba2"])
def test_the_real_step(name):
    tensors, options = call(3, dim=64, device="cuda", **RECURRENCES[name])
    with torch.no_grad():
        assert_gated_matches(on("fla"), *tensors, backward=False, **options)


@pytest.mark.gpu
@needs_fla
@pytest.mark.parametrize("name", ["gdn", "kda", "mamba2"])
def test_the_real_chunks(name, monkeypatch):
    from triton.runtime.autotuner import Autotuner

    # Tuning takes a minute a case, and any configuration must give the same numbers.
    prune = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda *given: prune(*given)[:1])
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda self, key, configs, tune: tune())
    tensors, options = call(150, dim=64, device="cuda", **RECURRENCES[name])
    backward = takes("fla", *tensors, **options)
    with torch.set_grad_enabled(backward):
        assert_gated_matches(on("fla"), *tensors, backward=backward, **options)
