"""Adds a fence that Triton leaves out before 3.7.1.

On sm90 and sm100, a product reads shared memory by another path than `cp.async` writes it. Having
waited for the copy is not enough: without a fence, nothing keeps it from reading the tile before.
"""

import re
from pathlib import Path
from typing import Any

import triton
from triton.compiler import make_backend
from triton.runtime.cache import get_cache_manager

from attn_dispatch.contract.machine import parse_version

_PRODUCT = re.compile(r"\b(wgmma\.mma_async|tcgen05\.mma)\b")
_WAIT = re.compile(r"\bcp\.async\.wait_group\s+\d+;")
_FILE = "fenced.cubin"


def mend(compiled: Any, options: dict[str, Any]) -> None:
    """Assemble it again if need be. The result is kept beside it in Triton's cache."""
    target = compiled.metadata.target
    if parse_version(triton.__version__) >= (3, 7, 1) or not 90 <= target.arch < 120:
        return
    if (ptx := compiled.asm.get("ptx")) is None:
        raise RuntimeError("before Triton 3.7.1, TRITON_STORE_BINARY_ONLY must be off on this card")
    if not (_PRODUCT.search(ptx) and _WAIT.search(ptx)):
        return
    cache = get_cache_manager(compiled.hash)
    if (path := cache.get_file(_FILE)) is None:
        backend, ptx = make_backend(target), _WAIT.sub(r"\g<0> fence.proxy.async.shared::cta;", ptx)
        cubin = backend.make_cubin(ptx, {}, backend.parse_options(options), target.arch)
        path = cache.put(cubin, _FILE)
    compiled.kernel = Path(path).read_bytes()
