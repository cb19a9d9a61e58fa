"""Importing other people's packages where a plain `import` would fail or mislead."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from attn_dispatch.contract.machine import installed


@functools.cache
def fmha() -> Any:
    """`xformers.ops.fmha`, or an ImportError that says why it has no operators."""
    with _flash_attn_4_hidden():
        library = importlib.import_module("xformers._cpp_lib")
        if failure := getattr(library, "_cpp_library_load_exception", None):
            raise ImportError(f"xformers has no operators: {failure.__cause__ or failure}")
        ops = importlib.import_module("xformers.ops")
    if not hasattr(ops, "memory_efficient_attention"):
        cause = getattr(ops, "_MSLK_ERROR", None)
        raise ImportError(f"xformers keeps its attention in mslk, which did not import: {cause}")
    return ops.fmha


@contextlib.contextmanager
def _flash_attn_4_hidden() -> Iterator[None]:
    """xformers takes any `flash_attn` for version 2, and fails to import beside 4 alone."""
    if installed("flash-attn") or not installed("flash-attn-4"):
        yield
        return
    modules: dict[str, Any] = sys.modules
    hidden, modules["flash_attn"] = modules.get("flash_attn"), None
    try:
        yield
    finally:
        del modules["flash_attn"]
        if hidden is not None:
            modules["flash_attn"] = hidden
