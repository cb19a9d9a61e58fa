"""Launch a Triton kernel cheaply, compiled for its arguments' types and never for their values.

`kernel[grid](...)` inspects every argument at every call, and compiles again when a length
becomes 1 or a multiple of 16. Here the rules are fixed:

- The kernel's last parameter, and its only `tl.constexpr`, is a named tuple: the variant. Its
  `warps` and `stages` fields, and `registers` (a cap) if it has one, also go to the compiler.
- An int is int32, a float is float32, a tensor is a pointer of unknown alignment, and None is None.
- A `View` is an aligned tensor with its strides, a `Strided` is any tensor with its strides, and a
  `Descriptor` is read by TMA.
- Named tuples of these nest. A `Descriptor` must not be nested.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton._utils import canonicalize_dtype
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.language import constexpr, str_to_ty
from triton.runtime import driver
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

ALIGNMENT = 16  # bytes in the widest load
MAX_ROW_STRIDE = 2**22  # offsets within a tile of up to 256 rows stay in int32

Grid = tuple[int, int, int]

_compiled: dict[Hashable, Any] = {}


class View(NamedTuple):
    """A 4-D tensor whose rows are contiguous and aligned, with strides in elements. See `view`."""

    pointer: Any
    batch_stride: Any  # int64
    head_stride: Any  # int64
    row_stride: Any  # int32

    @property
    def dtype(self) -> Any:
        return self.pointer.dtype


class Strided(NamedTuple):
    """Any 4-D tensor, with int64 strides that are 0 where it broadcasts. See `strided`."""

    pointer: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any
    column_stride: Any

    @property
    def dtype(self) -> Hashable:
        return Strided, self.pointer.dtype


class Descriptor(TensorDescriptor):  # type: ignore[misc]
    """A TMA descriptor of a tensor that `is_viewable`. Its block must follow from the variant."""

    def __post_init__(self) -> None:
        """Skip Triton's checks, which repeat ours and take longer than the launch."""

    @property
    def dtype(self) -> Hashable:
        return Descriptor, self.base.dtype


def is_viewable(tensor: Tensor) -> bool:
    """Whether every row of a 4-D tensor is contiguous and starts on a 16-byte boundary."""
    batch, head, row, column = tensor.stride()
    misaligned = ((batch | head | row) * tensor.element_size() | tensor.data_ptr()) % ALIGNMENT
    return column == 1 and not misaligned and row < MAX_ROW_STRIDE


def view(tensor: Tensor) -> View:
    """The kernel argument for a tensor that `is_viewable`."""
    return View(tensor, *tensor.stride()[:3])


def strided(tensor: Tensor) -> Strided:
    """The kernel argument for a mask or a bias."""
    return Strided(tensor, *broadcast_strides(tensor))


def broadcast_strides(tensor: Tensor) -> list[int]:
    return [
        step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]


def launch(kernel: Any, grid: Grid, device: torch.device, variant: Any, *args: Any) -> Any:
    """Run `kernel(*args, variant)` on the current stream of `device`; return what was compiled."""
    if not isinstance(kernel, triton.JITFunction):  # TRITON_INTERPRET=1
        kernel[grid](*args, variant)
        return None
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, device, variant, *args)
    key = (kernel.fn, device.index, variant, _types(args))
    if (compiled := _compiled.get(key)) is None:
        target = driver.active.get_current_target()
        compiled = _compiled[key] = compile_kernel(kernel, target, variant, *args)
    _run(compiled, grid, device.index, variant, args)
    return compiled


def launcher(kernel: Any, variant: Any) -> Callable[..., None]:
    """`run(grid, device, *args)`: a quicker `launch`, for arguments whose types never change."""
    by_device: dict[int, Any] = {}

    def run(grid: Grid, device: torch.device, *args: Any) -> None:
        index = device.index
        compiled = by_device.get(index)
        if compiled is not None and index == torch.cuda.current_device():
            _run(compiled, grid, index, variant, args)
        else:
            by_device[index] = launch(kernel, grid, device, variant, *args)

    return run


def current_stream(index: int) -> int:
    stream: int = driver.active.get_current_stream(index)
    return stream


def compile_kernel(kernel: Any, target: GPUTarget, variant: Any, *args: Any) -> Any:
    """Compile what `launch` would run. This needs no GPU."""
    types = [*(_signature(arg, kernel.is_gluon()) for arg in args), "constexpr"]
    # Triton 3.6 cannot build a shape from a constant's fields unless they are constants too.
    constants: dict[tuple[int, ...], Any] = {(len(args),): variant._make(map(constexpr, variant))}
    hints = {}
    for path, leaf in _leaves(args, ()):
        if leaf is None:
            constants[path] = None
        elif isinstance(leaf, View):
            divisors = (ALIGNMENT, *[ALIGNMENT // leaf.dtype.itemsize] * 3)
            hints |= {(*path, i): [["tt.divisibility", n]] for i, n in enumerate(divisors)}
    signature = dict(zip(kernel.arg_names, types, strict=True))
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(
        kernel, signature, constants, hints
    )
    options = {"num_warps": variant.warps, "num_stages": variant.stages}
    if registers := getattr(variant, "registers", None):
        options["maxnreg"] = registers
    return triton.compile(source, target=target, options=options)


def _run(compiled: Any, grid: Grid, index: int, variant: Any, args: tuple[Any, ...]) -> None:
    run = compiled.run  # this loads the kernel, and so must come before `function` is read
    stream = current_stream(index)
    no_hooks = (None, None, None)
    run(*grid, stream, compiled.function, compiled.packed_metadata, *no_hooks, *args, variant)


def _types(args: tuple[Any, ...]) -> tuple[Hashable, ...]:
    return tuple(
        [
            getattr(arg, "dtype", None) or (_types(arg) if isinstance(arg, tuple) else type(arg))
            for arg in args
        ]
    )


def _signature(arg: Any, is_gluon: bool = False) -> Any:
    if isinstance(arg, View):
        return View(_signature(arg.pointer), "i64", "i64", "i32")
    if isinstance(arg, Strided):
        return Strided(_signature(arg.pointer), "i64", "i64", "i64", "i64")
    if isinstance(arg, tuple):
        return type(arg)(*map(_signature, arg))
    if isinstance(arg, Descriptor):
        dtype, block = canonicalize_dtype(arg.base.dtype), list(arg.block_shape)
        layout = f",{NVMMASharedLayout.get_default_for(block, str_to_ty(dtype, None))!r}"
        return f"tensordesc<{dtype}{block}{layout if is_gluon else ''}>"
    if isinstance(arg, Tensor):
        return mangle_type(arg)
    return {int: "i32", float: "fp32", type(None): "constexpr"}[type(arg)]


def _leaves(
    args: tuple[Any, ...], prefix: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], Any]]:
    for index, arg in enumerate(args):
        if isinstance(arg, tuple) and not isinstance(arg, View):
            yield from _leaves(arg, (*prefix, index))
        else:
            yield (*prefix, index), arg
