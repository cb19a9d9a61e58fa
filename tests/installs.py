"""Packages that are really broken, written into a folder that goes on the path."""

import contextlib
import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from attn_dispatch.backends import fla, flash_attn2, flash_attn4, xformers
from attn_dispatch.contract import machine

ROOT = Path(__file__).parent.parent
SYMBOL = "_ZN3c105ErrorC2ENS_14SourceLocationESs"  # c10::Error, under the old C++ string ABI

# What a kernel's `attend` does before it returns `out`, and what we should then say of it.
FAULTS = {
    "compile": (
        "subprocess.run(['cc', '-xc', '-fsyntax-only', '-'], input=b'#include <cutlass/no.h>', "
        "capture_output=True, check=True)",
        "CalledProcessError",
        "failed to compile",
    ),
    "image": (
        "raise RuntimeError('CUDA error: no kernel image is available for execution')",
        "no kernel image",
        "no code for this GPU",
    ),
    "numbers": ("out = out * 1.25", "disagrees with naive", "wrong results"),
    "symbol": (None, f"undefined symbol: {SYMBOL}", "built for another torch"),
}
FATAL = {"crash": "ctypes.string_at(0)", "hang": "time.sleep(600)"}


def install(site, distribution, version, files=None, entry_point=None):
    """What pip leaves behind: the files, and a dist-info folder."""
    info = f"{distribution.replace('-', '_')}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n"
    files = {**(files or {}), f"{info}/METADATA": metadata}
    if entry_point:
        files[f"{info}/entry_points.txt"] = f"[attn_dispatch.backends]\n{entry_point}\n"
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(textwrap.dedent(text))
    importlib.invalidate_caches()
    machine.installed.cache_clear()


def build_library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-xc", "-shared", "-fPIC", "-", "-xnone", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True)


def build_for_another_torch(path):
    build_library(path, f"extern int {SYMBOL}; int *used = &{SYMBOL};")


def install_plugin(site, fault, mended=False):
    """The plugin `acme_<fault>`, whose kernel module has that fault."""
    name = f"acme_{fault}"
    statement = None if mended else FATAL.get(fault) or FAULTS[fault][0]
    files = {
        f"{name}.py": f"""
            import attn_dispatch as ad

            class Acme(ad.Backend):
                name = "{name}"
                requires = (ad.Installed("{name}"),)

                def run(self, call, inputs):
                    from {name}_kernel import attend

                    return ad.Outputs(attend(*inputs[:3], call.scale))

                def estimate(self, call, machine):
                    return 1e-9
            """,
        f"{name}_kernel.py": f"""
            import ctypes, subprocess, time

            def attend(query, key, value, scale):
                out = (query @ key.mT * scale).softmax(-1) @ value
                {statement or "pass"}
                return out
            """,
    }
    extension = site / f"{name}_kernel.so"  # found before the .py
    if fault == "symbol" and not mended:
        build_for_another_torch(extension)
    else:
        extension.unlink(missing_ok=True)
    install(site, name, "1.0", files, f"{name} = {name}:Acme")


def install_flash_attn_2_for_another_torch(site):
    build_for_another_torch(site / "flash_attn_2_cuda.so")
    files = {
        "flash_attn/__init__.py": "from flash_attn import flash_attn_interface",
        "flash_attn/flash_attn_interface.py": "import flash_attn_2_cuda",
    }
    install(site, "flash-attn", "2.8.3", files)


@contextlib.contextmanager
def on_the_path(site):
    """Put a folder first on the path, with the real optional packages out of sight."""

    def forget():
        for cached in (
            machine.installed,
            fla._function,
            flash_attn2._interface,
            flash_attn4._interface,
            xformers.fmha,
        ):
            cached.cache_clear()
        shadowed = ("flash_attn", "xformers", "acme", "fla.")
        names = [name for name in sys.modules if f"{name}.".startswith(shadowed)]
        return {name: sys.modules.pop(name) for name in names}

    real = forget()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setattr(sys, "dont_write_bytecode", True)
        try:
            yield site
        finally:
            forget()
            sys.modules.update(real)


def python(script, site=None, **variables):
    """Run a program in a new process, with `site` on its path."""
    path = os.pathsep.join(map(str, [*([site] if site else []), ROOT, *sys.path]))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    command = [sys.executable, "-B", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done
