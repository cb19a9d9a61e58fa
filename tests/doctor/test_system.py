import re
import sys

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract.machine import installed
from attn_dispatch.dispatch import remedies
from attn_dispatch.doctor import probe, settings, system
from tests.installs import ROOT
from tests.plugins import plugin

needs_cuda_torch = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


@pytest.fixture
def survey(tmp_path, monkeypatch):
    """The findings on a machine whose only programs are these shell scripts."""
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in ("CC", "CUDA_HOME", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)

    def run(**tools):
        for name, script in tools.items():
            tool = tmp_path / name.replace("_", "-")
            tool.write_text(f"#!/bin/sh\n{script}\n")
            tool.chmod(0o755)
        found = {}
        for finding in system.findings():
            found.setdefault(finding.subject, finding)
        return found

    return run


@needs_cuda_torch
def test_an_nvcc_of_another_cuda_is_only_a_warning(survey):
    found = survey(nvcc="echo 'Cuda compilation tools, release 11.8, V11.8.89'")["nvcc"]
    assert (found.status, "release 11.8" in found.detail) == ("warning", True)
    assert survey(nvcc=f"echo release {torch.version.cuda}")["nvcc"].status == "ok"


@pytest.mark.skipif(not installed("triton"), reason="needs Triton")
def test_a_missing_c_compiler_is_a_warning(survey):
    found = survey()["C compiler"]
    assert found.status == "warning"
    assert "apt-get install gcc" in found.fix


def test_a_driver_that_was_updated_without_a_reboot(survey):
    script = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
    found = survey(nvidia_smi=script)["driver"]
    assert (found.status, found.fix) == ("broken", "sudo reboot")


def test_nvidia_smi_without_a_card_is_not_broken(survey):
    assert survey(nvidia_smi="echo 'No devices were found'; exit 6")["driver"].status == "absent"


@needs_cuda_torch
@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU here")
def test_a_card_that_torch_does_not_see(survey, monkeypatch):
    found = survey(nvidia_smi="echo '470.57.02, Tesla T4'")
    assert (found["driver"].detail, found["GPU"].status) == ("470.57.02", "broken")
    assert "Tesla T4" in found["GPU"].detail
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert survey()["GPU"].status == "warning"


@pytest.mark.parametrize(
    ("sm", "targets", "expected"),
    [
        (70, "sm_75 sm_80 compute_120", False),
        (89, "sm_75 sm_86", True),
        (80, "sm_75 sm_86", False),
        (120, "sm_90 sm_100", False),
        (120, "sm_90 compute_90", True),
        (120, "compute_90a", False),
        (90, "sm_90a", True),
        (103, "sm_100a", False),
        (103, "sm_100f", True),
    ],
)
def test_which_cards_a_build_runs_on(sm, targets, expected):
    assert system.runs_on(sm, targets.split()) == expected


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    ad.configure(cache_dir=tmp_path / "file" / "cache")
    cache = list(settings.findings())[-1]
    assert (cache.status, "ATTN_DISPATCH_CACHE_DIR" in cache.fix) == ("warning", True)


def test_a_stored_pass_is_not_trusted(empty_cache):
    factor = [1]
    plugin("drifts", effect=lambda call, outputs: ad.Outputs(outputs.output * factor[0]))
    ad.attention(
        *torch.randn(3, 2, 2, 192, 64, requires_grad=True), is_causal=True, backend="drifts"
    )
    assert probe.run("drifts").status == "ok"
    factor[0] = 2
    assert probe.run("drifts").cause == "it returns wrong results on this machine"


def test_a_full_gpu_is_not_a_broken_install():
    def fill(call, outputs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    plugin("crowded", effect=fill)
    assert probe.run("crowded").status == "warning"


def test_every_known_error_is_on_the_troubleshooting_page():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    assert [pattern for pattern in remedies._KNOWN if not re.search(pattern, page)] == []


def test_torch_is_never_rebuilt_from_source():
    fix = remedies.remedy("RuntimeError: no kernel image is available", "cudnn", "torch").fix
    assert "pytorch.org" in fix


@pytest.mark.parametrize("package", ["torch", "triton", "xformers"])
@pytest.mark.parametrize(
    "error", ["CompilationError", "No module named 'x'", "Requires Flash-Attention version", "mslk"]
)
def test_no_fix_moves_torch_or_triton(package, error):
    fix = remedies.remedy(error, "some_backend", package).fix
    assert "triton" not in fix
    assert "pip install" not in fix or f"torch=={installed('torch')}" in fix


def test_a_release_that_we_are_not_tested_with_is_a_warning(survey, monkeypatch):
    assert survey()["torch"].status == "ok"
    monkeypatch.setattr(torch, "__version__", "2.17.0")
    found = survey()["torch"]
    assert (found.status, "2.11 to 2.16" in found.cause) == ("warning", True)


@pytest.mark.skipif(not installed("cuda-bindings"), reason="needs cuda-bindings")
def test_bindings_that_do_not_import_are_broken(survey, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert survey()["NVRTC"].status == "broken"
