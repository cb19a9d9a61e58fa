import json
import os
from types import SimpleNamespace

import pytest
import torch

from attn_dispatch.cli import main
from attn_dispatch.doctor import examine
from tests import installs
from tests.installs import FAULTS, install, install_plugin, on_the_path


@pytest.fixture
def site(tmp_path, empty_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site").mkdir()
    with on_the_path(tmp_path / "site") as folder:
        yield folder


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["doctor", *arguments])
        out, err = capsys.readouterr()
        rows = json.loads(out)["findings"] if "--json" in arguments else []
        found = {row["subject"]: SimpleNamespace(**row) for row in rows}
        return SimpleNamespace(status=stop.value.code, out=out, err=err, found=found)

    return run


@pytest.mark.any_torch
def test_each_broken_package_is_a_finding_with_its_cause_and_fix(site, doctor):
    for fault in (*FAULTS, "crash"):
        install_plugin(site, fault)
    install(site, "acme-typo", "1.0", entry_point="acme_typo = acme_absent:Acme")
    installs.install_flash_attn_2_for_another_torch(site)
    names = [f"acme_{fault}" for fault in (*FAULTS, "crash", "typo")]
    done = doctor("--json", "--backend", ",".join([*names, "flash_attn2"]))
    assert done.status == 1
    assert json.loads(done.out)["broken"] == sorted([*names, "flash_attn2"])
    for fault, (_, error, cause) in FAULTS.items():
        finding = done.found[f"acme_{fault}"]
        assert error in finding.detail
        assert cause in finding.cause
        assert "pip install" in finding.fix
        assert f"acme_{fault}" in finding.fix
    assert "Segmentation fault" in done.found["acme_crash"].detail
    assert "acme_absent is missing" in done.found["acme_typo"].cause
    assert "FLASH_ATTENTION_FORCE_BUILD" in done.found["flash_attn2"].fix


def test_a_healthy_machine_exits_with_0_and_names_each_settings_source(site, doctor, monkeypatch):
    install_plugin(site, "crash")
    (site.parent / "attn-dispatch.toml").write_text('disable = ["acme_crash"]')
    monkeypatch.setenv("ATTN_DISPATCH_TUNE", "off")
    done = doctor("--backend", "torch_sdpa,acme-crash", "--backend", "FLASH_ATTN2")
    lines = [" ".join(line.split()) for line in done.out.splitlines()]
    assert done.status == 0
    assert "ok tune off (ATTN_DISPATCH_TUNE)" in lines
    assert "ok strict False (default)" in lines
    assert "absent acme_crash disabled by attn-dispatch.toml: disable" in lines
    assert "ok torch_sdpa ran forward and backward on cpu" in lines
    assert lines[-1] == "Nothing is broken."
    for subject in ("torch", "driver", "GPU", "cuDNN", "Triton", "NVRTC", "nvcc", "cache"):
        assert any(line.partition(" ")[2].startswith(f"{subject} ") for line in lines), subject
    assert torch.__version__ in done.out


@pytest.mark.any_torch
def test_a_bad_setting_is_a_finding_and_backends_still_run(site, doctor, monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_TUNE", "[red]of")
    done = doctor("--json", "--backend", "naive")
    assert json.loads(done.out)["broken"] == ["settings"]
    assert "ATTN_DISPATCH_TUNE: '[red]of'" in done.found["settings"].detail
    assert done.found["naive"].status == "ok"


@pytest.mark.any_torch
def test_a_plugin_that_crashes_at_import_is_named(site, doctor):
    crash = {"acme.py": "import os, signal; os.kill(os.getpid(), signal.SIGSEGV)"}
    install(site, "acme", "1.0", crash, "acme = acme")
    done = doctor("--json")
    assert done.status == 1
    assert "acme.py, line 1" in done.found["discovery"].detail
    assert done.found["torch"].status == "ok"


def test_a_hang_ends_at_the_time_limit(site):
    install_plugin(site, "hang")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(installs.ROOT)])}
    assert examine._work(environment, 1, "acme_hang") == ([], "no answer within 1 s")


@pytest.mark.any_torch
def test_bad_arguments(site, doctor):
    assert "positive number of seconds, got 0" in doctor("--timeout", "0").err
    done = doctor("--backend", "cudn")
    assert (done.status, "Did you mean 'cudnn'?" in done.err) == (2, True)


@pytest.mark.gpu
def test_the_gpu_and_torchs_kernels_are_found_healthy(doctor):
    done = doctor("--json", "--backend", "cudnn,cuda_linear")
    assert done.status == 0, done.out
    assert torch.cuda.get_device_name(0) in done.found["GPU 0"].detail
    assert done.found["cuda_linear"].detail.startswith("ran forward and backward on cuda:0")
    for subject in ("driver", "cuDNN", "Triton", "C compiler", "NVRTC"):
        assert done.found[subject].status == "ok"
