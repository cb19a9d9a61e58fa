import logging
import os
import subprocess
import sys

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends._runtime import nvrtc
from attn_dispatch.backends.cuda_linear import plan, scan
from attn_dispatch.backends.cuda_linear.scan import PREFIX, Vectors
from attn_dispatch.contract.machine import imagined
from tests.backends.cuda_linear.calls import ARCHITECTURES, linear_call

ELF = b"\x7fELF"


@pytest.mark.parametrize("sm", ARCHITECTURES)
@pytest.mark.any_torch
def test_compiles_for_every_architecture(sm):
    # Each kernel asserts that the shared memory it uses is what the plan says.
    machine = imagined(sm)
    usual = linear_call(torch.bfloat16, 64, 64, mask_shape=(1, 1, 1, 4096), training=True)
    widest = linear_call(torch.float16, 512, 256, training=True)
    odd = linear_call(torch.float32, 266, 31)
    kernels = [
        scan.kernel(usual, plan.forward_plan(usual, machine).scan, Vectors(8, 8)),
        scan.kernel(usual, plan.forward_plan(usual, machine).scan, Vectors(8, 8), repairs=True),
        scan.kernel(usual, plan.backward_plans(usual, machine)[1].sums, Vectors(8, 8)),
        scan.kernel(widest, plan.backward_plans(widest, machine)[1].scan, Vectors(8, 8)),
        scan.kernel(odd, plan.backward_plans(odd, machine)[0].scan, Vectors(2, 1)),
        PREFIX,
    ]
    for kernel in kernels:
        assert nvrtc.compile_kernel(kernel, f"sm_{sm}").startswith(ELF)
        assert kernel.shared_bytes <= machine.shared_memory


def test_an_error_carries_the_compilers_log():
    with pytest.raises(RuntimeError, match=r'(?s)did not compile.*"absent\.cu"'):
        nvrtc.compile_kernel(PREFIX._replace(source=scan.SOURCES / "absent.cu"), "sm_86")


def test_compiles_with_no_toolkit_in_reach_and_without_cuda_core():
    script = (
        "import sys; sys.modules['cuda.core'] = None;"
        "from attn_dispatch.backends._runtime import nvrtc;"
        "from attn_dispatch.backends.cuda_linear import scan;"
        "print(nvrtc.compile_kernel(scan.PREFIX, 'sm_86')[1:4].decode())"
    )
    environment = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    environment["PATH"] = ""
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"ELF\n"


@pytest.fixture
def compiles(empty_cache, monkeypatch):
    """The architectures that NVRTC has been asked for."""
    asked, compile_kernel = [], nvrtc.compile_kernel

    def noting(kernel, architecture):
        asked.append(architecture)
        return compile_kernel(kernel, architecture)

    monkeypatch.setattr(nvrtc, "compile_kernel", noting)
    return asked


def test_each_gpu_compiles_once(compiles):
    first, other, again = (nvrtc.binary(PREFIX, sm) for sm in (86, 90, 86))
    assert compiles == ["sm_86", "sm_90"]
    assert first == again != other


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("_sources", lambda folder: []),
        ("OPTIONS", {"std": "c++20"}),
        ("compiler_version", lambda: (99, 0)),
    ],
)
def test_a_change_compiles_again(compiles, monkeypatch, name, changed):
    nvrtc.binary(PREFIX, 86)
    monkeypatch.setattr(nvrtc, name, changed)
    nvrtc.binary(PREFIX, 86)
    assert len(compiles) == 2


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-100], lambda x: x[:500] + b"?" + x[501:]]
)
def test_a_damaged_entry_is_rebuilt(compiles, empty_cache, damage):
    code = nvrtc.binary(PREFIX, 86)
    (entry,) = (empty_cache / "cuda_linear").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert nvrtc.binary(PREFIX, 86) == nvrtc.binary(PREFIX, 86) == code
    assert len(compiles) == 2


def test_an_unwritable_cache_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    ad.configure(cache_dir=tmp_path / "file" / "cache")
    with caplog.at_level(logging.WARNING, "attn_dispatch"):
        assert all(nvrtc.binary(PREFIX, sm).startswith(ELF) for sm in (86, 90))
    assert len(caplog.records) == 1
    assert "cannot write" in caplog.text
