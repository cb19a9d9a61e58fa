"""From the text of an error to its cause and the command that mends it."""

import importlib.metadata
import re
from typing import NamedTuple

import torch

from attn_dispatch.contract.backend import Backend
from attn_dispatch.contract.machine import installed, version_text
from attn_dispatch.contract.requirements import packages, pip_install


class Remedy(NamedTuple):
    cause: str
    fix: str


_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir"
_REBUILD = f"{_REINSTALL} --no-build-isolation --no-binary {{package}} {{package}}"
_DISABLE = "export ATTN_DISPATCH_DISABLE={name}"
_AVOID = f"{{upgrade}}, or {_DISABLE}"
_TORCH_INDEX = "--index-url https://download.pytorch.org/whl/{cuda}"

# The first match wins. {0} is the pattern's group.
_KNOWN = {
    r"(?s)flash_attn_2_cuda.*(?:undefined symbol|cannot open shared)": Remedy(
        "flash-attn 2 was built for another torch or CUDA; flash-attn 4 and xformers import it too",
        f"FLASH_ATTENTION_FORCE_BUILD=TRUE {_REINSTALL} --no-build-isolation flash-attn",
    ),
    r"flash_attn\.cute is an old copy": Remedy(
        "flash-attn 2 was installed after flash-attn 4, over its files",
        f"{_REINSTALL} flash-attn-4",
    ),
    r"mslk": Remedy(
        "xformers 0.0.36 and later need mslk, and the one on PyPI is an empty placeholder",
        pip_install(f"mslk {_TORCH_INDEX}", upgrade=True),
    ),
    r"xformers has no operators.*libcudart\.so\.(\d+)": Remedy(
        "xformers was built for CUDA {0}, whose runtime is not on the library path",
        f"{_REINSTALL} xformers {_TORCH_INDEX}",
    ),
    r"Requires Flash-Attention version": Remedy(
        "xformers refuses this version of flash-attn 2",
        pip_install("xformers flash-attn", upgrade=True),
    ),
    r"undefined symbol|Symbol not found|DLL load failed": Remedy(
        "{package} was built for another torch", _REBUILD
    ),
    r"(lib[\w.+-]+): cannot open shared object": Remedy(
        "{package} was built against {0}, which this machine lacks", _REBUILD
    ),
    r"No module named '([\w.]+)'": Remedy(
        "{package} is incomplete: {0} is missing", "{upgrade} && pip check"
    ),
    r"no kernel image|invalid device function": Remedy(
        "{package} holds no code for this GPU's architecture",
        f"env -u TORCH_CUDA_ARCH_LIST {_REBUILD}",
    ),
    r"driver version is insufficient|on your system is too old|unsupported toolchain": Remedy(
        "the NVIDIA driver is older than the CUDA that {package} was built with",
        "update the driver (on Ubuntu: sudo ubuntu-drivers install), then reboot",
    ),
    r"Driver/library version mismatch": Remedy(
        "the NVIDIA driver was updated, and the old one is still loaded", "sudo reboot"
    ),
    r"cuDNN version incompatibility|CUDNN_STATUS_SUBLIBRARY": Remedy(
        "another cuDNN on the library path hides the one that ships with torch",
        "unset LD_LIBRARY_PATH",
    ),
    r"Failed to find C compiler": Remedy(
        "Triton builds its launcher with a C compiler, and there is none",
        "sudo apt-get install gcc, or export CC=/path/to/a/compiler",
    ),
    r"Python\.h": Remedy(
        "Triton builds its launcher against Python's headers, which are missing",
        "sudo apt-get install python3-dev",
    ),
    r"out of memory": Remedy("other programs hold the device's memory", "nvidia-smi, and stop one"),
    r"OutOfResources|out of resource": Remedy(
        "the kernel needs more shared memory than this GPU has", _AVOID
    ),
    r"(?i)compil|ptxas|nvrtc|CalledProcessError": Remedy("the kernel failed to compile", _AVOID),
    r"DisagreementError": Remedy("it returns wrong results on this machine", _AVOID),
    r"the process died": Remedy("it crashes the process on this machine", _AVOID),
    r"no answer within": Remedy(
        "it hangs, or compiles very slowly",
        "attn-dispatch doctor --timeout 900, or export ATTN_DISPATCH_DISABLE={name}",
    ),
    r"ImportError": Remedy("{package} cannot be imported", "{reinstall}"),
}
_UNKNOWN = Remedy("it fails on this machine", _AVOID)
# The releases that we are tested with.
SUPPORTED = {"torch": ((2, 11), (2, 16)), "triton": ((3, 6), (3, 9))}
_OLDEST, _NEWEST = map(version_text, SUPPORTED["torch"])
OTHER_TORCH = (
    f"pip install --force-reinstall 'torch>={_OLDEST},<={_NEWEST}.99', "
    "from the index for your GPU at pytorch.org"
)


def reinstall(package: str) -> str:
    """The same release again, and nothing else."""
    version = installed(package)
    return f"{_REINSTALL} {package}" + (f"=={version}" if version else "")


def package_of(backend: Backend) -> str:
    """The distribution that holds a backend's kernels."""
    if required := packages(backend.requires):
        return next(iter(required))
    module = type(backend).__module__.partition(".")[0]
    if module == "attn_dispatch":
        return "torch"
    return importlib.metadata.packages_distributions().get(module, [module])[0]


def remedy(error: str, name: str, package: str) -> Remedy:
    """`error` is the exception's type and text; `name` is the backend that raised it."""
    matches = ((re.search(pattern, error), known) for pattern, known in _KNOWN.items())
    groups, (cause, fix) = next(((m.groups(), known) for m, known in matches if m), ((), _UNKNOWN))
    if package in SUPPORTED and _REBUILD in fix:  # PyPI has no source for these
        fix = OTHER_TORCH
    elif package in SUPPORTED and fix == _AVOID:  # a newer one would break what is built on it
        fix = _DISABLE
    words = {
        "name": name,
        "package": package,
        "cuda": "cu" + (torch.version.cuda or "XXX").replace(".", ""),
        "upgrade": pip_install(package, upgrade=True),
        "reinstall": reinstall(package),
    }
    return Remedy(*(text.format(*groups, **words) for text in (cause, fix)))
