"""The `sitecustomize` of every Python process under `attn-dispatch run`, which adds `install(...)`.

Any interpreter may run this, so it imports nothing of ours until the process imports torch.
"""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def install(folder: str, prefix: str) -> None:
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if sys.prefix == prefix:  # another environment may lack us
        # We import torch ourselves, and are of no use until that import has ended too.
        sys.meta_path.insert(0, _After(("torch", "attn_dispatch"), lambda: _patch(folder)))
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


def _patch(folder: str) -> None:
    from attn_dispatch.integrations import sdpa
    from attn_dispatch.reporting import journal

    journal.keep(folder)
    sdpa.hold(folder)
    sys.meta_path.insert(0, _After(("torch.nn.attention.bias",), sdpa.teach_causal_bias))


class _After:
    """Acts once the first of some modules has been imported.

    Importing them ourselves would fix settings that a script has yet to make in `os.environ`.
    """

    def __init__(self, names: tuple[str, ...], action: Callable[[], None]) -> None:
        self._names, self._action, self._is_finding = names, action, False

    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        if name not in self._names or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            is_first = self in sys.meta_path
            if is_first:
                sys.meta_path.remove(self)
            execute(module)
            if is_first:
                self._action()

        spec.loader.exec_module = execute_and_act
        return spec
