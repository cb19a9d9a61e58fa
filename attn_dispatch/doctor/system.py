"""The GPUs, and the libraries and compilers between them and attention."""

import os
import platform
import re
import shutil
import subprocess
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from attn_dispatch.contract.machine import (
    cudnn_version,
    installed,
    machine_of,
    parse_sm,
    parse_version,
    version_text,
)
from attn_dispatch.dispatch.remedies import OTHER_TORCH, SUPPORTED, reinstall
from attn_dispatch.doctor.findings import Finding, Status, failure

TOOL_SECONDS = 20


def findings() -> Iterator[Finding]:
    checks: tuple[tuple[str, str, Callable[[], Iterator[Finding]]], ...] = (
        ("torch", "torch", _torch),
        ("driver", "torch", _driver),
        ("GPU", "torch", _gpus),
        ("cuDNN", "torch", _cudnn),
        ("Triton", "triton", _triton),
        ("NVRTC", "cuda-bindings", _nvrtc),
        ("nvcc", "nvcc", _nvcc),
    )
    for subject, package, check in checks:
        try:
            yield from check()
        except Exception as error:
            found = failure("machine", subject, error, package)
            # The fallback advice is to disable a backend, which these are not.
            known = found.fix and "ATTN_DISPATCH_DISABLE" not in found.fix
            yield found if known else found._replace(fix=reinstall(package))


def _found(subject: str, status: Status, detail: str, *remedy: str) -> Finding:
    return Finding("machine", subject, status, detail, *remedy)


def _release(subject: str, version: str, detail: str) -> Finding:
    oldest, newest = SUPPORTED[subject.lower()]
    if oldest <= parse_version(version)[:2] <= newest:
        return _found(subject, "ok", detail)
    cause = f"we are tested with {subject} {version_text(oldest)} to {version_text(newest)}"
    fix = f"if a backend fails: {OTHER_TORCH}. It brings its own Triton"
    return _found(subject, "warning", detail, cause, fix)


def _output(*command: str) -> tuple[int, str]:
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=TOOL_SECONDS
    )
    return done.returncode, (done.stdout + done.stderr).strip()


def _architectures() -> list[str]:
    # torch.cuda.get_arch_list() is empty without a GPU.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return str(flags or "").split()


def _torch() -> Iterator[Finding]:
    cuda, hip = torch.version.cuda, torch.version.hip
    build = f"CUDA {cuda}" if cuda else f"ROCm {hip}" if hip else "no CUDA"
    detail = f"{torch.__version__}, {build}, Python {platform.python_version()}"
    targets = _architectures()
    built_for = f"; built for {' '.join(targets)}" if targets else ""
    yield _release("torch", torch.__version__, detail + built_for)


def _driver() -> Iterator[Finding]:
    tool = shutil.which("nvidia-smi")
    if tool is None:
        yield _found("driver", "absent", "no nvidia-smi on the PATH")
        return
    status, text = _output(tool, "--query-gpu=driver_version,name", "--format=csv,noheader")
    if status and "mismatch" in text:
        yield failure("machine", "driver", text, "torch")
    elif status or not text:  # images ship the tool to machines that have no card
        yield _found("driver", "absent", " ".join(text.split()) or "nvidia-smi lists no GPU")
    else:
        version, _, card = text.splitlines()[0].partition(", ")
        yield _found("driver", "ok", version)
        if not torch.cuda.is_available():
            yield _unseen(card)


def _unseen(card: str) -> Finding:
    detail = f"the driver has {card}, and torch does not see it"
    if not torch.version.cuda:
        return _found("GPU", "warning", detail, "this torch was built without CUDA", OTHER_TORCH)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        cause = f"CUDA_VISIBLE_DEVICES={visible!r} hides it"
        return _found("GPU", "warning", detail, cause, "unset CUDA_VISIBLE_DEVICES")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        detail = f"{detail}: {' '.join(str(error).split())}"
    cause = f"the driver cannot start CUDA {torch.version.cuda}, usually because it is older"
    return _found("GPU", "broken", detail, cause, f"update the driver, or {OTHER_TORCH}")


def runs_on(sm: int, targets: Sequence[str]) -> bool:
    """Machine code serves later minor versions, and PTX all later cards, unless it ends in a."""
    for target in targets:
        kind, _, name = target.partition("_")
        built = parse_sm(name)
        in_reach = built // 10 == sm // 10 or (kind == "compute" and name.isdigit())
        if built == sm or (built < sm and in_reach and not name.endswith("a")):
            return True
    return False


def _gpus() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        other = torch.accelerator.current_accelerator(check_available=True)
        yield _found("GPU", "ok", other.type) if other else _found("GPU", "absent", "none in use")
        return
    for index in range(torch.cuda.device_count()):
        with warnings.catch_warnings(action="ignore"):  # torch's own word on the architecture
            machine = machine_of(torch.device("cuda", index))
        memory = torch.cuda.get_device_properties(index).total_memory / 2**30
        kind = "ROCm" if machine.sm is None else f"sm{machine.sm}"
        subject, detail = f"GPU {index}", f"{machine.name}, {kind}, {memory:.0f} GiB"
        if machine.sm is None or runs_on(machine.sm, _architectures()):
            yield _found(subject, "ok", detail)
        else:
            yield _found(subject, "broken", detail, f"torch holds no code for {kind}", OTHER_TORCH)


def _cudnn() -> Iterator[Finding]:
    if torch.version.cuda and (version := cudnn_version()):
        yield _found("cuDNN", "ok", version_text(version))
    else:
        yield _found("cuDNN", "absent", "this torch has none")


def _triton() -> Iterator[Finding]:
    if installed("triton") is None:
        yield _found("Triton", "absent", "not installed")
        return
    import triton

    yield _release("Triton", triton.__version__, triton.__version__)
    # The order in which Triton looks.
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    headers = Path(sysconfig.get_path("include"))
    if compiler is None:
        problem = f"Failed to find C compiler (tried {', '.join(map(repr, names))})"
    elif not (headers / "Python.h").is_file():
        problem = f"{compiler} will find no Python.h in {headers}"
    else:
        version = _output(compiler, "--version")[1].partition("\n")[0]
        yield _found("C compiler", "ok", f"{compiler}: {version}")
        return
    # Our backends launch their own kernels. torch.compile and the ring's merge do need it.
    yield failure("machine", "C compiler", problem, "triton")._replace(status="warning")


def _nvrtc() -> Iterator[Finding]:
    if (bindings := installed("cuda-bindings")) is None:
        yield _found("NVRTC", "absent", "cuda-bindings is not installed")
        return
    from cuda.bindings import nvrtc

    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception:
        if torch.version.cuda and torch.cuda.is_available():
            raise
        yield _found("NVRTC", "absent", "not found; it comes with CUDA builds of torch")
    else:
        yield _found("NVRTC", "ok", f"{major}.{minor}, through cuda-bindings {bindings}")


def _nvcc() -> Iterator[Finding]:
    home = os.environ.get("CUDA_HOME")
    tool = (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")
    if not tool:
        yield _found("nvcc", "absent", "not found, and not needed")
        return
    release = re.search(r"release (\d+)\.\d+", _output(tool, "--version")[1])
    detail, cuda = f"{tool}: {release[0] if release else 'no version'}", torch.version.cuda
    if release and cuda and release[1] != cuda.partition(".")[0]:
        cause = f"torch has CUDA {cuda}. We never call nvcc, but building flash-attn 2 would fail"
        yield _found("nvcc", "warning", detail, cause, f"export CUDA_HOME=/usr/local/cuda-{cuda}")
    else:
        yield _found("nvcc", "ok", detail)
