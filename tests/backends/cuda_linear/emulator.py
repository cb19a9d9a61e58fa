"""Runs cuda_linear's own C++ on CPU tensors, compiled by g++ against emulated_ptx.h."""

import ctypes
import shutil
import subprocess
from pathlib import Path

from attn_dispatch.backends.cuda_linear import compiler

# A misaligned access is a fault on a GPU, so it is one here too.
FLAGS = "-std=c++17 -O1 -w -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE"
FLAGS += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"
ENTRY = """
extern "C" bool launch(int blocks, int threads, const void* argument, int size) {{
  return emulator::launch(linear_{name}, blocks, threads, argument, size);
}}
"""


class Emulator:
    def __init__(self, folder):
        self.folder = folder
        self.libraries = {}
        shutil.copy(Path(__file__).with_name("emulated_ptx.h"), folder / "ptx.cuh")

    def load(self, kernel, sm):
        """As `driver.load`."""
        if (kernel, sm) not in self.libraries:
            path = self.folder / f"{len(self.libraries)}.so"
            includes = [f"-I{self.folder}", f"-I{compiler.SOURCES}"]
            command = ["g++", *FLAGS.split(), f"-DSM={sm}", *includes, "-o", path, "-xc++", "-"]
            source = kernel.text + ENTRY.format(name=kernel.name)
            subprocess.run(command, input=source, text=True, check=True)
            self.libraries[kernel, sm] = ctypes.CDLL(path)
        function = self.libraries[kernel, sm].launch
        function.restype = ctypes.c_bool

        def launch(blocks, argument):
            finished = function(blocks, kernel.threads, argument, len(argument))
            assert finished, "a deadlock, or an argument of the wrong size"

        return launch
