"""Triton's names that are private, experimental or differ between releases, under ours.

Gluon's are None where this Triton lacks them: a kernel that uses one then fails to compile, and
the portable kernels run.
"""

import pkgutil
from typing import Any

from triton.language.core import builtin as builtin

_GLUON = "triton.experimental.gluon"
_HOPPER = f"{_GLUON}.language.nvidia.hopper"


def _first(*names: str) -> Any:
    for name in names:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
    return None


gl = _first(f"{_GLUON}.language")
GluonSource = _first(f"{_GLUON}._runtime:GluonASTSource")

# The second name of each is that of Triton 3.6 and 3.7. From 3.9 on it only raises an error.
group_barrier = _first(f"{_GLUON}.language:barrier", f"{_GLUON}.language:thread_barrier")
tma_load = _first(f"{_HOPPER}:tma.async_load", f"{_HOPPER}:tma.async_copy_global_to_shared")
tma_store = _first(f"{_HOPPER}:tma.async_store", f"{_HOPPER}:tma.async_copy_shared_to_global")
async_load = _first(
    f"{_HOPPER}:async_copy.async_load", f"{_HOPPER}:async_copy.async_copy_global_to_shared"
)


def _tma_add(target: Any, corner: Any, tile: Any, _semantic: Any = None) -> None:
    """Triton 3.6 has the instruction, but Gluon has no word for it."""
    kind = pkgutil.resolve_name("triton._C.libtriton:ir.DESCRIPTOR_REDUCE_KIND.ADD")
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(kind, target.handle, corner, tile.handle)


tma_add = _first(f"{_HOPPER}:tma.async_atomic_add") or builtin(_tma_add)
