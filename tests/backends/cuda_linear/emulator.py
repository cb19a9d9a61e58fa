"""Runs cuda_linear's own C++ on CPU tensors, compiled by g++ against emulated_ptx.h."""

import ctypes
import shutil
import subprocess
from pathlib import Path

from attn_dispatch.backends._runtime import driver
from attn_dispatch.backends.cuda_linear import scan

# A misaligned access is a fault on a GPU, so it is one here too.
FLAGS = "-std=c++17 -O1 -w -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE"
FLAGS += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"
ENTRY = """
extern "C" bool launch(int blocks, int threads, const void* argument, int size) {{
  return emulator::launch(linear_{name}, blocks, threads, argument, size);
}}
"""


# Thirteen `Rows`, five pointers and the sizes; one pointer and the sizes.
ARGUMENT_BYTES = {"scan": 13 * 32 + 5 * 8 + scan.SIZES.size, "prefix": 8 + scan.PREFIX_SIZES.size}


class Emulator:
    """It stands in for the CUDA driver too."""

    def __init__(self, folder):
        self.folder = folder
        self.libraries = {}
        shutil.copy(Path(__file__).with_name("emulated_ptx.h"), folder / "ptx.cuh")

    def load(self, kernel, sm):
        """As `nvrtc.load`."""
        if (kernel, sm) not in self.libraries:
            path = self.folder / f"{len(self.libraries)}.so"
            includes = [f"-I{self.folder}", f"-I{kernel.source.parent}"]
            command = ["g++", *FLAGS.split(), f"-DSM={sm}", *includes, "-o", path, "-xc++", "-"]
            source = kernel.text + ENTRY.format(name=kernel.name)
            subprocess.run(command, input=source, text=True, check=True)
            self.libraries[kernel, sm] = ctypes.CDLL(path)
        function = self.libraries[kernel, sm].launch
        function.restype = ctypes.c_bool
        handle = function, ARGUMENT_BYTES[kernel.name]
        return driver.Function(kernel.name, handle, kernel.threads, kernel.shared_bytes)

    def cuLaunchKernelEx(self, config, handle, parameters, extra):
        (function, size), config = handle, config._obj
        finished = function(config.grid[0], config.block[0], ctypes.c_void_p(parameters[0]), size)
        assert finished, "a deadlock, or an argument of the wrong size"
        return 0

    def __getattr__(self, name):
        return lambda *arguments: 0
