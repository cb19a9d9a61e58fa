"""The `sitecustomize` of every Python process under `attn-dispatch run`, which adds `install(...)`.

Any interpreter may run this, so it imports nothing of ours until the process imports torch.
"""

import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any


def install(folder: str, prefix: str) -> None:
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if sys.prefix == prefix:  # another environment may lack us
        sys.meta_path.insert(0, _AfterTorch(folder))
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


class _AfterTorch:
    """Importing torch sooner would fix settings that a script makes first, in `os.environ`."""

    def __init__(self, folder: str) -> None:
        self._folder, self._is_finding = folder, False

    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        # We import torch ourselves, and are of no use until that import has ended too.
        if name not in ("torch", "attn_dispatch") or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            if self not in sys.meta_path:
                execute(module)
                return
            sys.meta_path.remove(self)
            execute(module)
            from attn_dispatch import patch_sdpa
            from attn_dispatch.reporting import journal

            journal.keep(self._folder)
            patch_sdpa()

        spec.loader.exec_module = execute_and_patch
        return spec
