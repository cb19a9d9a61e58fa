"""Mends two faults in the PTX that Triton emits. Either would give wrong numbers in silence."""

import re
from pathlib import Path
from typing import Any

import triton
from triton.compiler import make_backend
from triton.runtime.cache import get_cache_manager

from attn_dispatch.contract.machine import parse_version

_PRODUCT = re.compile(r"\b(wgmma\.mma_async|tcgen05\.mma)\b")
_WAIT = re.compile(r"\bcp\.async\.wait_group\s+\d+;")
_WIDE_PRODUCT = re.compile(r"\bmul\.wide\.u32\s+(%rd\d+),")
_UPPER_HALF = re.compile(r"\bshl\.b64\s+(%rd\d+), %rd\d+, (?:3[2-9]|[4-6]\d);")
_OR = re.compile(r"\bor\.b64\s+(%rd\d+), (%rd\d+), (%rd\d+);")
_FILE = "mended.cubin"


def mend(compiled: Any, options: dict[str, Any], is_gluon: bool) -> None:
    """Assemble it again if need be. The result is kept beside it in Triton's cache."""
    target, is_old = compiled.metadata.target, parse_version(triton.__version__) < (3, 7, 1)
    if (ptx := compiled.asm.get("ptx")) is None:
        if is_old:
            raise RuntimeError("before Triton 3.7.1, TRITON_STORE_BINARY_ONLY must be off")
        return
    mended = with_lanes_apart(ptx)
    if is_old and 90 <= target.arch < 120 and not is_gluon:
        mended = _fenced(mended)
    if mended == ptx:
        return
    cache = get_cache_manager(compiled.hash)
    if (path := cache.get_file(_FILE)) is None:
        backend = make_backend(target)
        cubin = backend.make_cubin(mended, {}, backend.parse_options(options), target.arch)
        path = cache.put(cubin, _FILE)
    compiled.kernel = Path(path).read_bytes()


def with_lanes_apart(ptx: str) -> str:
    """LLVM packs two 32-bit results into one register, and trusts the lower not to overflow.

    It may, if nothing reads it. Its excess then lands in the upper one, which is read.
    """
    lower, upper = set(_WIDE_PRODUCT.findall(ptx)), set(_UPPER_HALF.findall(ptx))

    def cut(packing: re.Match[str]) -> str:
        both, *halves = packing.groups()
        low, high = sorted(halves, key=upper.__contains__)
        if low not in lower or high not in upper:
            return packing[0]
        return f"{{ .reg .b64 low; and.b64 low, {low}, 0xffffffff; or.b64 {both}, low, {high}; }}"

    return _OR.sub(cut, ptx)


def _fenced(ptx: str) -> str:
    """On sm90 and sm100, a product reads shared memory by another path than `cp.async` writes it.

    Having waited for the copy is not enough: nothing keeps it from reading the tile before.
    """
    return _WAIT.sub(r"\g<0> fence.proxy.async.shared::cta;", ptx) if _PRODUCT.search(ptx) else ptx
