"""NVRTC, behind a cache on disk."""

import enum
import functools
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attn_dispatch.contract.machine import machine_of
from attn_dispatch.errors import logger, reraise_interruption
from attn_dispatch.settings import config

from . import driver

OPTIONS = {"std": "c++17"}
_DIGEST_BYTES = hashlib.sha256().digest_size

# An upper-case name becomes a macro, and a nested tuple a namespace.
Constants = tuple[tuple[str, "int | enum.Enum | Constants"], ...]


class Kernel(NamedTuple):
    """A backend's CUDA file, the constants that it is compiled with, and the size of its blocks."""

    source: Path  # in the backend's csrc/, beside all that it includes
    function: str
    constants: Constants
    threads: int
    shared_bytes: int = 0

    @property
    def name(self) -> str:
        return self.source.stem

    @property
    def text(self) -> str:
        enums: dict[type[enum.Enum], None] = {}
        lines = list(_declarations(self.constants, enums))
        types = (
            f"enum class {kind.__name__} {{ {', '.join(x.name.lower() for x in kind)} }};"
            for kind in enums
        )
        return "\n".join([*types, *lines, f'#include "{self.source.name}"', ""])


def _declarations(constants: Constants, enums: dict[type[enum.Enum], None]) -> Iterator[str]:
    """Lines of C++. The enumerations that they use are added to `enums`."""
    for name, value in constants:
        constant = "k" + name.title().replace("_", "")
        if isinstance(value, tuple):
            yield from (f"namespace {name} {{", *_declarations(value, enums), "}")
        elif isinstance(value, enum.Enum):
            enums[type(value)] = None
            yield f"constexpr auto {constant} = {type(value).__name__}::{value.name.lower()};"
        elif name.isupper():
            yield f"#define {name} {value:d}"
        else:
            yield f"constexpr {type(value).__name__} {constant} = {value:d};"


@functools.cache
def load(kernel: Kernel, device: torch.device) -> driver.Function:
    """Compile a kernel for this device if need be, and load it there."""
    sm = machine_of(device).sm
    assert sm is not None
    code = binary(kernel, sm)
    return driver.load(code, kernel.function, kernel.threads, kernel.shared_bytes, device.index)


def binary(kernel: Kernel, sm: int) -> bytes:
    """Machine code for one architecture: from the cache, or compiled and put there."""
    csrc = kernel.source.parent
    key = repr((kernel.text, _sources(csrc), OPTIONS, sm, compiler_version()))
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    path = Path(config.settings().cache_dir) / csrc.parent.name / f"{kernel.name}-sm{sm}-{digest}"
    code = _read(path)
    if code is None:
        code = compile_kernel(kernel, f"sm_{sm}")
        _write(path, code)
    return code


def compile_kernel(kernel: Kernel, architecture: str) -> bytes:
    """A cubin for "sm_86", or PTX for "compute_86"."""
    nvrtc = _nvrtc()
    options = {**OPTIONS, "gpu-architecture": architecture, "include-path": kernel.source.parent}
    flags = [os.fsencode(f"--{name}={value}") for name, value in options.items()]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(kernel.text.encode(), b"kernel.cu", 0, [], []))

    def fetched(part: str) -> bytes:
        (size,) = _checked(getattr(nvrtc, f"nvrtcGet{part}Size")(program))
        buffer = bytearray(size)
        _checked(getattr(nvrtc, f"nvrtcGet{part}")(program, buffer))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = fetched("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"{kernel.source.name} did not compile: {status.name}\n{log}")
        return fetched("CUBIN" if architecture.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compiler_version() -> tuple[int, int]:
    major, minor = _checked(_nvrtc().nvrtcVersion())
    return major, minor


def _nvrtc() -> Any:
    # Not through cuda-core, whose releases need other bindings than the ones that torch pins.
    from cuda.bindings import nvrtc

    return nvrtc


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed: {result[0].name}")
    return result[1:]


@functools.cache
def _sources(folder: Path) -> list[tuple[str, bytes]]:
    return [(path.name, path.read_bytes()) for path in sorted(folder.glob("*.cu*"))]


def _read(path: Path) -> bytes | None:
    """An entry is its code's digest, then the code: the driver may crash on a damaged binary."""
    try:
        entry = path.read_bytes()
    except OSError as error:
        reraise_interruption(error)
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest == hashlib.sha256(code).digest():
        return code
    logger.warning("the cached kernel %s is damaged; it is compiled again", path)
    return None


_unwritable: set[Path] = set()


def _write(path: Path, code: bytes) -> None:
    if path.parent in _unwritable:
        return
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
    except OSError as error:
        reraise_interruption(error)
        _unwritable.add(path.parent)
        logger.warning("cannot write to %s (%s): kernels are kept in memory", path.parent, error)
