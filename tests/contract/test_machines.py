"""Machines that break other attention libraries: other GPUs, other toolkits, broken installs."""

import importlib
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends import xformers
from attn_dispatch.contract import registry
from attn_dispatch.contract.machine import imagined, installed, machine_of
from attn_dispatch.dispatch.choose import Choice
from attn_dispatch.dispatch.problem import Problem
from attn_dispatch.dispatch.store import Store
from tests import installs
from tests.installs import FAULTS, install, on_the_path, python
from tests.oracle import assert_matches
from tests.plugins import chosen, only, plugin
from tests.problems import qkv

SMS = [70, 75, 80, 86, 89, 90, 100, 120]


@pytest.fixture
def site(tmp_path, empty_cache):
    (tmp_path / "site").mkdir()
    with on_the_path(tmp_path / "site") as folder:
        yield folder


def warnings_in(caplog):
    ours = (record for record in caplog.records if record.name == "attn_dispatch")
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


def explain(gpu, kind="dense", dim=64, training=False):
    def meta(*shape, dtype=torch.float16):
        return torch.empty(shape, dtype=dtype, device="meta")

    options = {
        "dense": {"is_causal": True},
        "masked": {"attn_mask": meta(2, 1, 1024, 1024, dtype=torch.bool)},
        "sparse": {"attn_mask": ad.BlockSparse(torch.eye(16, dtype=torch.bool), 64)},
        "linear": {"is_causal": True, "linear": ad.Linear()},
        "decode": {"seqlens": ad.KVLengths(meta(2, dtype=torch.int32))},
    }[kind]
    query = meta(2, 8, 1 if kind == "decode" else 1024, dim).requires_grad_(training)
    key = meta(2, 2, 1024, dim)
    return ad.explain(query, key, key, enable_gqa=True, gpu=gpu, **options)


def codes(decision, name):
    return {reason.code for reason in decision.rejected.get(name, ())}


@pytest.mark.parametrize("kind", ["dense", "masked", "sparse", "linear", "decode"])
@pytest.mark.parametrize("sm", SMS)
def test_every_gpu_has_a_backend_other_than_naive(sm, kind):
    ad.configure(disable=["flash_attn2", "flash_attn4", "xformers"])
    for training in (False, True):
        assert explain(sm, kind, training=training).eligible.keys() - {"naive"}


def test_a_hopper_kernel_is_rejected_on_sm120():
    assert "sm" not in codes(explain("sm90"), "flash_attn4")
    assert "sm" in codes(explain("RTX 5090"), "flash_attn4")


def test_no_precompiled_kernel_is_offered_to_a_gpu_of_the_future():
    decision = explain("sm130")
    for name in (
        "cudnn",
        "torch_flash",
        "torch_efficient",
        "flash_attn2",
        "flash_attn4",
        "xformers",
    ):
        assert "sm" in codes(decision, name), name


@pytest.mark.parametrize(
    ("card", "sm"),
    [
        *[("NVIDIA A2", 86), ("A16", 86), ("RTX A1000 Laptop GPU", 86), ("A100 80GB PCIe", 80)],
        *[("NVIDIA L20", 89), ("Jetson AGX Orin", 87), ("NVIDIA Thor", 110), ("GB10", 121)],
    ],
)
def test_cards_by_name(card, sm):
    assert imagined(card).sm == sm


@pytest.mark.parametrize(
    ("card", "lanes", "gigahertz"),
    [("RTX 3090", 10496, 1.7), ("RTX 4090", 16384, 2.52), ("RTX 5090", 21760, 2.41)],
)
def test_a_geforce_card_does_a_multiply_add_in_each_lane_and_cycle(card, lanes, gigahertz):
    assert imagined(card).float_flops == pytest.approx(2e9 * lanes * gigahertz, rel=0.05)


@pytest.mark.parametrize("sm", [80, 86, 89, 90, 120, 121])
def test_flash_attn_2_trains_no_wide_head_with_dropout_on_cards_of_little_shared_memory(sm):
    def is_refused(dim, dropout_p):
        call = explain(sm, dim=dim, training=True).call.but(dropout_p=dropout_p)
        reasons = registry.backends()["flash_attn2"].rejections(call, imagined(sm))
        return "head_dim" in {reason.code for reason in reasons}

    assert is_refused(200, 0.1) == is_refused(256, 0.1) == (sm not in (80, 90))
    assert not (is_refused(192, 0.1) or is_refused(256, 0.0))


def test_triton_is_found_under_any_distributions_name(site):
    install(site, "pytorch-triton", "3.7.1", {"triton/__init__.py": "__version__ = '3.7.1'"})
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "triton", raising=False)
        assert installed("triton") == "3.7.1"


def test_a_torch_without_its_private_names_and_a_backend_that_does_not_import():
    script = """
        import sys, torch
        del torch._fused_sdp_choice, torch._scaled_dot_product_cudnn_attention
        del torch._C._dynamo.guards._empty_strided_cuda, torch._C._autograd._get_sequence_nr
        del torch._C._is_any_autocast_enabled, torch._C._DisableAutocast
        del torch._C._current_graph_task_id
        sys.modules["attn_dispatch.backends._shared.flash_common"] = None
        import attn_dispatch as ad
        from attn_dispatch.doctor import probe
        from tests.oracle import formula

        x = torch.randn(1, 2, 8, 4)
        with ad.record() as decisions:
            torch.testing.assert_close(ad.attention(x, x, x), formula(x, x, x))
        rejected = decisions[0].rejected
        assert decisions[0].chosen == "torch_sdpa" and "flash_common" not in rejected
        assert "flash_common" in rejected["torch_flash"][0].got
        assert "torch_flash" in [x.subject for x in probe.plan() if "broken" in x]
        cudnn = ad.explain(*[x.half()] * 3, gpu="h100").rejected["cudnn"]
        assert "_scaled_dot_product_cudnn_attention" in str(cudnn)
    """
    assert "torch_flash" in python(script).stderr


def test_cudnn_is_rejected_on_sm70():
    assert codes(explain("V100"), "cudnn") == {"sm"}


@pytest.mark.parametrize("sm", [86, 89])
def test_cudnn_is_eligible_on_consumer_cards_from_version_9(sm):
    assert "cudnn" in explain(ad.Gpu(sm, cudnn="9.0.0")).eligible
    assert codes(explain(ad.Gpu(sm, cudnn="8.9.7")), "cudnn") == {"version"}


@pytest.mark.parametrize("kind", ["dense", "sparse", "linear", "decode"])
def test_rocm_is_not_taken_for_an_nvidia_card(kind, monkeypatch):
    class Card:
        name, major, minor = "AMD Instinct MI300X", 9, 4

    call = explain("sm90", kind).call
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Card)
    machine = machine_of.__wrapped__(torch.device("cuda", 0))
    decision = Choice(call, machine, None, call.is_causal).decision
    assert decision.eligible.keys() <= {"naive", "torch_sdpa", "gather_sparse", "chunked_linear"}
    for name in ("cudnn", "cuda_linear", "flash_attn2", "flash_attn4", "xformers"):
        assert "device" in codes(decision, name), name


@pytest.mark.gpu
def test_our_kernels_run_beside_a_useless_nvcc_and_with_no_c_compiler(tmp_path):
    for tool in ("nvcc", "ptxas"):
        (tmp_path / "bin").mkdir(exist_ok=True)
        (tmp_path / "bin" / tool).write_text("#!/bin/sh\necho 'release 10.2, V10.2.89'; exit 1")
        (tmp_path / "bin" / tool).chmod(0o755)
    script = """
        import torch, attn_dispatch as ad
        from tests.oracle import assert_matches
        from tests.problems import on, qkv

        tensors = qkv((1, 2, 256, 64), device="cuda", dtype=torch.float16)
        sparse = ad.BlockSparse(torch.eye(4, dtype=torch.bool), 64)
        assert_matches(on("triton_sparse"), *tensors, attn_mask=sparse, backward=False)
        linear = {"is_causal": True, "linear": ad.Linear()}
        assert_matches(on("cuda_linear"), *tensors, backward=False, **linear)
    """
    path = f"{tmp_path / 'bin'}:/usr/bin:/bin"
    caches = {"TRITON_CACHE_DIR": str(tmp_path), "ATTN_DISPATCH_CACHE_DIR": str(tmp_path)}
    python(script, PATH=path, CUDA_HOME=str(tmp_path), CC=str(tmp_path / "no-cc"), **caches)


@pytest.mark.skipif(not torch.version.cuda, reason="NVRTC comes with CUDA builds of torch")
def test_a_cache_moved_to_another_gpu_is_not_used_there(empty_cache):
    from attn_dispatch.backends._runtime import nvrtc
    from attn_dispatch.backends.cuda_linear import scan

    assert nvrtc.binary(scan.PREFIX, 86) != nvrtc.binary(scan.PREFIX, 90)
    Store(empty_cache, imagined(86)).put("check", {"passed": 1})
    assert Store(empty_cache, imagined(86)).get("check")
    assert not Store(empty_cache, imagined(90)).get("check")


def test_a_new_length_at_every_call_is_not_planned_each_time(empty_cache):
    planned = plugin("planner", plans_per_shape=True)
    plugin("steady", guess=1.0)
    only("planner", "steady")
    names = [chosen(*qkv((1, 2, 1, 8), kv_len=length)) for length in range(300, 340)]
    assert names == ["planner"] * 2 + ["steady"] * 38
    assert len({call.kv_len for call in planned if call.kv_len >= 300}) == 2


@pytest.mark.gpu
def test_a_new_length_at_every_call_does_not_go_to_cudnn(empty_cache):
    only("cudnn", "torch_flash", tune="off")
    shapes = ((1, 2, length, 64) for length in range(1030, 1060))
    names = [chosen(*qkv(shape, device="cuda", dtype=torch.float16)) for shape in shapes]
    assert names.count("cudnn") <= 2


def test_two_threads_each_get_the_backend_that_they_force():
    together = threading.Barrier(2, timeout=30)

    def forcing(name):
        with ad.use_backend(name):
            together.wait()
            ran = chosen(*qkv())
            together.wait()
        return ran

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(forcing, ["naive", "torch_sdpa"])) == ["naive", "torch_sdpa"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_package_warns_once_and_returns_when_mended(fault, site, device, caplog):
    name, (_, error, cause) = f"acme_{fault}", FAULTS[fault]
    installs.install_plugin(site, fault)
    ad.register(importlib.import_module(name).Acme)
    only(name, "naive", tune="stored")
    tensors = qkv((1, 2, 64, 32), device=device)
    with torch.no_grad():
        for length in (64, 64, 48):
            assert_matches(ad.attention, *(x[:, :, :length] for x in tensors), backward=False)
    [warning] = warnings_in(caplog)
    assert all(words in warning for words in (name, error, cause, "pip install"))
    [reason] = ad.explain(*tensors).rejected[name]
    assert (reason.code, error in reason.got, "pip install" in reason.fix) == ("failed", True, True)

    installs.install_plugin(site, fault, mended=True)
    sys.modules.pop(f"{name}_kernel", None)
    only(name, "naive", tune="stored")  # as a new process would, it reads the same cache
    assert chosen(*tensors) == name
    assert len(warnings_in(caplog)) == 1


def first_use(name, caplog):
    """A real backend's rejection, after its first use on an H100 whose tensors are the CPU's."""
    only(name, "naive", rules=[{"prefer": [name]}])
    call = explain("sm90").call.but(q_len=64, kv_len=64)
    inputs = Problem(call, torch.device("cpu")).inputs()
    decision = Choice(call, replace(imagined("sm90"), name="H100"), None, True, inputs).decision
    [reason], [warning] = decision.rejected[name], warnings_in(caplog)
    assert decision.chosen == "naive"
    assert reason.fix in warning
    return reason


@pytest.mark.parametrize("name", ["flash_attn2", "flash_attn4"])
def test_flash_attn_built_for_another_torch(name, site, caplog):
    installs.install_flash_attn_2_for_another_torch(site)
    install(site, "flash-attn-4", "4.0.0b36", {"flash_attn/cute/interface.py": ""})
    reason = first_use(name, caplog)
    assert "undefined symbol" in reason.got
    assert reason.fix.endswith("--no-build-isolation flash-attn")


def test_flash_attn_2_installed_over_flash_attn_4(site, caplog):
    old = {
        "flash_attn/__init__.py": "",
        "flash_attn/cute/interface.py": "def _flash_attn_bwd(q): ...",
    }
    install(site, "flash-attn-4", "4.0.0b36", old)
    assert first_use("flash_attn4", caplog).fix.endswith("flash-attn-4")


def test_xformers_without_the_cuda_runtime_that_it_links(site, caplog):
    runtime = site.parent / "runtime" / "libcudart.so.7"
    installs.build_library(runtime, "int launch;", f"-Wl,-soname,{runtime.name}")
    installs.build_library(site / "xformers/_C.so", "extern int launch; int *p = &launch;", runtime)
    loader = """
        import ctypes, pathlib
        try:
            ctypes.CDLL(pathlib.Path(__file__).with_name("_C.so"))
        except OSError as error:
            _cpp_library_load_exception = RuntimeError("xFormers can't load its extensions")
            _cpp_library_load_exception.__cause__ = error
    """
    install(
        site, "xformers", "0.0.35", {"xformers/__init__.py": "", "xformers/_cpp_lib.py": loader}
    )
    reason = first_use("xformers", caplog)
    assert "libcudart.so.7: cannot open shared object file" in reason.got
    assert "xformers --index-url https://download.pytorch.org/whl/cu" in reason.fix


def test_xformers_0_0_36_without_mslk(site, caplog):
    ops = "_MSLK_ERROR = ModuleNotFoundError(\"No module named 'mslk.attention'\")"
    files = {"xformers/__init__.py": "", "xformers/_cpp_lib.py": "", "xformers/ops.py": ops}
    install(site, "xformers", "0.0.36", files)
    assert "pip install -U mslk --index-url" in first_use("xformers", caplog).fix


@pytest.mark.parametrize("imported_first", [False, True])
def test_xformers_imports_beside_flash_attn_4_alone(imported_first, site):
    if installed("flash-attn"):
        pytest.skip("flash-attn 2 is installed")
    ops = """
        import importlib.util
        if importlib.util.find_spec("flash_attn"):
            import flash_attn.flash_attn_interface
        memory_efficient_attention = fmha = "usable"
    """
    files = {"xformers/__init__.py": "", "xformers/_cpp_lib.py": "", "xformers/ops.py": ops}
    install(site, "xformers", "0.0.35", files)
    install(site, "flash-attn-4", "4.0.0b36", {"flash_attn/acme.py": "VERSION = 4"})
    with pytest.raises(ModuleNotFoundError, match="flash_attn_interface"):
        importlib.import_module("xformers.ops")
    if not imported_first:
        del sys.modules["flash_attn"]
    assert xformers.fmha() == "usable"
    assert importlib.import_module("flash_attn.acme").VERSION == 4


@pytest.mark.gpu
@pytest.mark.skipif(
    not (installed("xformers") and installed("flash-attn-4")), reason="needs both packages"
)
@pytest.mark.parametrize("order", ["xformers,flash_attn4", "flash_attn4,xformers"])
def test_the_real_xformers_and_flash_attn_4_load_in_either_order(order):
    script = f"""
        from attn_dispatch.contract import registry
        for name in "{order}".split(","):
            registry.backends()[name].load()
        print("loaded")
    """
    assert python(script).stdout == "loaded\n"
