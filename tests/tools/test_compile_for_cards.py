"""The command that compiles the benchmark's kernels for other cards."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from attn_dispatch.bench import workloads
from attn_dispatch.contract.machine import imagined, machine_of

pytest.importorskip("triton")

from attn_dispatch.backends.triton_fused import plan
from tools import compile_for_cards, offline
from tools.imagined_card import call_of, launches_on, triton_backends
from tools.offline import Footprint, Launch

CASES = {x.name: x.spec for x in workloads.load() if isinstance(x.spec, workloads.CallSpec)}
TILED = ["attend", "query_gradient", "key_value_gradients", "_add_parts", "_add_parts"]


def launches(case, sm, training=False):
    fused = triton_backends()["triton_fused"]
    return launches_on(imagined(sm), fused, *call_of(CASES[case], training))


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for Triton's, in this process."""
    footprint = mock.Mock(return_value=Footprint(4096, 40, 0))
    monkeypatch.setattr(offline, "footprint", footprint)
    monkeypatch.setattr(offline, "compilers", lambda _: ThreadPoolExecutor(1))
    return footprint


def test_the_host_code_of_every_case_runs_and_each_kernel_is_compiled_once(compiler):
    kernels = compile_for_cards.kernels_of(imagined(86), CASES, list(triton_backends()))
    compiled = [each.args[1].identity for each in compiler.call_args_list]
    assert len(set(compiled)) == len(compiled) == len(kernels)
    ours = {"triton_fused", "triton_sparse", "triton_decode", "triton_gated"}
    assert ours <= {kernel.backend for kernel in kernels} and "fla" not in triton_backends()
    covered = {case for kernel in kernels for case in kernel.cases}
    assert covered >= {name for name, spec in CASES.items() if not spec.linear}
    assert any({"llama-8k", "causal-4k"} <= set(kernel.cases) for kernel in kernels)


def test_each_card_gets_its_own_tiles_and_none_is_remembered():
    found = {sm: launches("llama-8k", sm, training=True) for sm in (80, 86)}
    assert [x.kernel.__name__ for x in found[80]] == TILED
    assert found[80][0].variant.stages > found[86][0].variant.stages
    assert plan.machine_of is machine_of and not plan.plan_for.cache_info().currsize


def test_a_card_without_bfloat16_gets_the_case_in_float16(compiler):
    kernels = compile_for_cards.kernels_of(imagined(75), {"it": CASES["gpt2-1k"]}, ["triton_fused"])
    assert {kernel.name for kernel in kernels} == set(TILED)


def test_a_footprint_is_read_from_the_machine_code():
    (launch,), machine = launches("tiny-call", 86), imagined(86)
    free = offline.footprint(machine, launch)
    assert free.shared_memory > 0 and free.registers > 32 and free[2:] == (0, None)
    capped = launch._replace(variant=launch.variant._replace(registers=32))
    used = offline.footprint(replace(machine, shared_memory=64), capped)
    assert used.registers == 32 and used.spilled > 0
    assert used.fault == f"takes {used.shared_memory} bytes of shared memory, of 64"


def test_a_kernel_that_does_not_compile_is_a_fault():
    (launch,) = launches("tiny-call", 86)
    odd = launch._replace(variant=launch.variant._replace(own=48))
    fault = offline.footprint(imagined(86), odd).fault
    assert fault.startswith("does not compile") and "power of 2" in fault


def test_too_much_tensor_memory_is_a_fault(monkeypatch):
    compiled = SimpleNamespace(metadata=SimpleNamespace(shared=0, tmem_size=576), kernel=b"")
    monkeypatch.setattr(Launch, "compile", lambda *_: compiled)
    monkeypatch.setattr(offline, "_registers_and_stack", lambda _: (0, 0))
    assert "576 columns" in offline.footprint(imagined(100), Launch(None, None, ())).fault


@pytest.mark.any_torch
@pytest.mark.parametrize(
    ("used", "status", "row"),
    [
        (Footprint(4096, 255, 24), 0, "sm86 triton_fused 1 0 4096 of 101376 1 24"),
        (Footprint(200000, 40, 0, "too large"), 1, "sm86 triton_fused 1 1 200000 of 101376 0 0"),
    ],
)
def test_a_fault_fails_the_command_and_a_spill_does_not(compiler, capsys, used, status, row):
    compiler.return_value = used
    arguments = ["flux*", "llama-1b", "--cards", "RTX 3090", "8.6", "--backends", "triton_fused"]
    assert compile_for_cards.main(arguments) == status
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1].split() == row.split() and compiler.call_count == 1
    assert ("flux-4608: FAILED, too large" in printed) == bool(status)
    assert "nothing to compile for llama-1b" in printed


@pytest.mark.any_torch
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("lama-8k", "lama-8k"),
        ("--cards voodoo", "voodoo"),
        ("--jobs 0", "at least 1"),
        ("llama-8k --cards sm86 --backends triton_gated", "none of these backends"),
    ],
)
def test_bad_arguments_are_named(compiler, capsys, arguments, cause):
    with pytest.raises(SystemExit):
        compile_for_cards.main(arguments.split())
    assert cause in capsys.readouterr().err
