"""What happens when a kernel does not compile, or Triton launches in a way that we do not know."""

import functools
from unittest import mock

import pytest
import torch

import attn_dispatch as ad
from tests.backends.triton_cases import CAUSAL, FUSED, SPARSE, Case, check, tiles_of, train_once
from tests.backends.triton_decode import cases as decoding
from tests.oracle import assert_matches
from tests.problems import on

pytest.importorskip("triton")

from attn_dispatch.backends._runtime import driver, launch, replay
from attn_dispatch.backends.triton_fused import plan

DENSE = Case((1, 2, 1, 200, 200, 64), options=CAUSAL | {"softcap": 30.0}, sinks=True)


@pytest.fixture
def failing(monkeypatch):
    """`failing(rule)` makes the kernels that it holds for fail to compile."""
    compile_kernel = launch.compile_kernel

    def compile_or_fail(rule, kernel, *arguments, **keywords):
        if rule(kernel):
            raise AttributeError("no such copy")
        return compile_kernel(kernel, *arguments, **keywords)

    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(launch, "_has_stepped_down", False)
    plan.plan_for.cache_clear()
    yield lambda rule: monkeypatch.setattr(
        launch, "compile_kernel", functools.partial(compile_or_fail, rule)
    )
    plan.plan_for.cache_clear()


def test_portable_tiles_stand_in_for_hoppers_with_one_warning(monkeypatch, caplog):
    launched = []

    def portable_only(kernel, grid, variant, *_):
        if kernel.is_gluon():
            raise launch.CompileError("no such copy")
        launched.append((kernel.__name__, getattr(variant, "tma", False)))

    monkeypatch.setattr(launch, "launch", portable_only)
    monkeypatch.setattr(launch, "_has_stepped_down", False)
    for case in (DENSE, SPARSE["block 128"]):
        launched.clear()
        train_once(case)
        kernels = ("attend", "query_gradient", "key_value_gradients")
        assert {(name, False) for name in kernels} <= set(launched)
    (warning,) = caplog.messages
    assert "portable" in warning and "no such copy" in warning


@pytest.mark.parametrize("sm", [80, 90])
def test_with_no_tiles_left_the_dispatcher_gets_the_error(monkeypatch, sm):
    monkeypatch.setattr(launch, "launch", mock.Mock(side_effect=launch.CompileError("broken")))
    with pytest.raises(launch.CompileError, match="broken"):
        train_once(Case(DENSE.shape, sm=sm))


@pytest.mark.gpu
def test_the_portable_kernels_run_when_gluons_fail(failing, caplog):
    failing(lambda kernel: kernel.is_gluon())
    qkv, options = DENSE.build("cuda")
    with ad.record() as decisions:
        assert_matches(on("triton_fused"), *qkv, enable_gqa=True, **options)
    assert decisions[0].chosen == "triton_fused"
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert sum("no such copy" in message for message in caplog.messages) == is_hopper


@pytest.mark.gpu
def test_the_next_backend_runs_when_every_kernel_fails(failing, empty_cache):
    failing(lambda kernel: True)
    ad.configure(rules=[{"prefer": ["triton_fused", "torch_flash"]}])
    qkv, options = Case(DENSE.shape, options=CAUSAL).build("cuda")
    with ad.record() as decisions:
        assert_matches(ad.attention, *qkv, enable_gqa=True, **options)
    assert decisions[0].chosen == "torch_flash"
    assert "no such copy" in decisions[0].rejected["triton_fused"][0].got


@pytest.mark.gpu
def test_tritons_own_launcher_takes_over_from_replay(monkeypatch, caplog):
    monkeypatch.setattr(driver, "takes", lambda *_: False)
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(launch, "_can_replay", True)
    monkeypatch.setattr(replay, "add", mock.Mock(side_effect=AssertionError("replayed")))
    with tiles_of(10 * torch.cuda.get_device_capability()[0]):
        for case in (FUSED["packed"], FUSED["dense mask"], FUSED["causal"], SPARSE["skewed"]):
            check(case, "cuda")
    decoding.check(decoding.CASES["pages of 16"], "cuda")
    assert sum("own launcher" in message for message in caplog.messages) == 1
