"""Descriptions of machines, real or imagined. Requirements read these, never the live GPU."""

import functools
import importlib.metadata
import importlib.util
import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attn_dispatch.errors import ConfigError, choices, reraise_interruption

Version = tuple[int, ...]


class _Architecture(NamedTuple):
    shared_memory: int
    multiprocessors: int
    half_flops: float
    float_flops: float  # without tensor cores
    bandwidth: float


# Shared memory is the limit for one block. The rest describes a typical card, for estimates.
_ARCHITECTURES = {
    50: _Architecture(49152, 56, 1e13, 9e12, 5e11),
    70: _Architecture(98304, 80, 1.1e14, 1.4e13, 8.5e11),
    75: _Architecture(65536, 68, 5.5e13, 1.3e13, 5.5e11),
    80: _Architecture(166912, 108, 2.8e14, 2e13, 1.7e12),
    86: _Architecture(101376, 82, 7e13, 3.5e13, 8.5e11),
    87: _Architecture(166912, 16, 4e13, 5.3e12, 1.8e11),
    89: _Architecture(101376, 128, 1.6e14, 8e13, 9e11),
    90: _Architecture(232448, 132, 7.5e14, 5.4e13, 3e12),
    100: _Architecture(232448, 148, 1.5e15, 7.5e13, 7e12),
    110: _Architecture(232448, 20, 2e14, 8e12, 2.5e11),
    120: _Architecture(101376, 170, 2.1e14, 1.05e14, 1.5e12),
    121: _Architecture(101376, 48, 1e14, 3e13, 2.5e11),
}

# Each pattern is searched in a card's name, in lower case and with spaces and dashes removed.
_CARDS = {
    r"p100": 60,
    r"gtx10[5-8]0|p40": 61,
    r"v100|titanv": 70,
    r"(?<![a-z])(nvidia|tesla)*t4$|rtx20[6-8]0|gtx16[56]0|titanrtx|quadrortx": 75,
    r"a[18]00(?!0)|a30$": 80,
    r"rtx30[5-9]0|a10g?$|a40$|a2$|a16$|a1000|rtxa[2-6][05]00|rtxa[45]00": 86,
    r"orin": 87,
    r"rtx40[5-9]0|l4$|l20?$|l40s?$|ada": 89,
    r"h[128]00|h20$": 90,
    r"b[12]00": 100,
    r"b300": 103,
    r"thor": 110,
    r"rtx50[5-9]0|rtxpro": 120,
    r"gb10$|dgxspark": 121,
}
_CARD_EXAMPLES = ("v100", "t4", "rtx 2080 ti", "a100", "rtx 3090", "l4", "rtx 4090", "h100",
                  "h200", "b200", "rtx 5090")  # fmt: skip
# The cuDNN of torch 2.11's CUDA wheels; it stands in when this torch has none.
_OLDEST_BUNDLED_CUDNN = (9, 19, 0)


def parse_version(text: str) -> Version:
    """The leading numbers of a version: "2.11.0+cu130" gives (2, 11, 0)."""
    numbers = re.match(r"\d+(\.\d+)*", text.strip())
    if numbers is None:
        raise ConfigError(f"{text!r} is not a version such as '9.1.0'")
    return tuple(map(int, numbers[0].split(".")))


_TORCH = parse_version(torch.__version__)


def version_text(version: Version) -> str:
    return ".".join(map(str, version))


def parse_sm(given: str | float) -> int:
    """Read "sm_86", "sm86", "8.6" or 86 as 86."""
    found = re.fullmatch(r"(?:sm)?(\d{1,2})\.?(\d)[af]?", re.sub(r"[\s_-]", "", str(given).lower()))
    if found is None or int(found[1]) < 3:
        raise ConfigError(f"{given!r} is not an sm version such as 86, '8.6' or 'sm_86'")
    return int(found[1] + found[2])


@functools.cache
def installed(distribution: str) -> str | None:
    """The version of an installed distribution, found without importing it."""
    if distribution == "triton":
        return _triton_version()
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _triton_version() -> str | None:
    """By its module, which pytorch-triton, triton-windows and others provide too."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return None
    found = re.search(rb"__version__\s*=\s*['\"]([^'\"]+)", Path(spec.origin).read_bytes())
    return found[1].decode() if found else None


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU to ask `explain` about. `cudnn` defaults to this torch's own."""

    sm: int
    cudnn: str | None = None


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A device and the libraries that drive it."""

    device: str  # torch's device type; ROCm calls itself "cuda" too
    name: str
    sm: int | None = None  # set on NVIDIA cards only
    torch: Version = _TORCH
    cudnn: Version | None = None
    torch_has_flash: bool = True  # Windows builds lack it
    shared_memory: int = 0  # bytes that one block may use
    multiprocessors: int = 1
    half_flops: float = 1e12  # of 16-bit matrix products, each second
    float_flops: float = 5e11
    bandwidth: float = 1e11  # bytes each second
    launch: float = 5e-6  # seconds of host time for one operator

    @property
    def platform(self) -> str:
        return "rocm" if self.device == "cuda" and self.sm is None else self.device


def cudnn_version() -> Version | None:
    """Raises if a cuDNN on the library path does not match this torch."""
    if not (number := torch.backends.cudnn.version()):
        return None
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return (major, *divmod(rest, 100))


def _nvidia(sm: int, name: str, cudnn: Version | None) -> Machine:
    typical = _ARCHITECTURES[max((known for known in _ARCHITECTURES if known <= sm), default=50)]
    return Machine(device="cuda", name=name, sm=sm, cudnn=cudnn, **typical._asdict())


@functools.cache
def machine_of(device: torch.device) -> Machine:
    """Describe the device that a tensor lies on."""
    if device.type in ("cpu", "meta"):
        flops = 5e10 * torch.get_num_threads()
        return Machine(
            device="cpu",
            name=f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})",
            half_flops=flops,
            float_flops=flops,
            bandwidth=2e10,
            launch=3e-6,
        )
    if device.type != "cuda":
        return Machine(device=device.type, name=device.type)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Machine(device="cuda", name=card.name, half_flops=2e14, bandwidth=2e12)
    try:
        cudnn = cudnn_version()
    except RuntimeError as error:
        reraise_interruption(error)
        cudnn = None
    return replace(
        _nvidia(10 * card.major + card.minor, card.name, cudnn),
        torch_has_flash=torch.backends.cuda.is_flash_attention_available(),
        shared_memory=card.shared_memory_per_block_optin,
        multiprocessors=card.multi_processor_count,
    )


def imagined(gpu: str | float | Gpu) -> Machine:
    """Describe a GPU, named by its sm version or its model, under a CUDA build of this torch."""
    if not isinstance(gpu, Gpu):
        gpu = Gpu(_sm_of(str(gpu)))
    sm = parse_sm(gpu.sm)
    bundled = installed("nvidia-cudnn-cu13") or installed("nvidia-cudnn-cu12")
    cudnn = gpu.cudnn or bundled
    return _nvidia(sm, f"sm{sm}", parse_version(cudnn)[:3] if cudnn else _OLDEST_BUNDLED_CUDNN)


def _sm_of(name: str) -> int:
    squeezed = re.sub(r"[\s_-]", "", name.lower())
    if re.match(r"sm|[\d.]+$", squeezed):
        return parse_sm(name)
    for pattern, sm in _CARDS.items():
        if re.search(pattern, squeezed):
            return sm
    raise ConfigError(
        f"unknown GPU {name!r}. {choices(name.lower(), _CARD_EXAMPLES)}, or as 'sm86'"
    )
