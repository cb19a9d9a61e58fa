"""Launch a Triton kernel from a body of `replay`, compiled for its arguments' types alone.

`kernel[grid](...)` inspects every argument at every call, and compiles again when a length
becomes 1 or a multiple of 16. Here the rules are fixed:

- The kernel's last parameter, and its only `tl.constexpr`, is a named tuple: the variant. Its
  `warps` and `stages` go to the compiler, as do `registers` (a cap) and `asserts` if it has them.
- An int is int32, a float is float32, a tensor is a pointer of unknown alignment, and None is None.
- A `View` is an aligned tensor with its strides, a `Strided` is any tensor with its strides, and a
  `Descriptor` is read by TMA.
- Tuples of these nest. A `Descriptor` must not be nested.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import struct
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from attn_dispatch.contract.flat import Tensors
from attn_dispatch.contract.machine import Machine, machine_of
from attn_dispatch.contract.strides import ALIGNMENT, MAX_ROW_STRIDE
from attn_dispatch.errors import logger
from attn_dispatch.options.scaled import FLOAT8

from . import background, driver, mending, replay
from .driver import Grid
from .releases import GluonSource, gl
from .replay import Parameter, Pointer, TensorMap

_Path = tuple[int, ...]  # to an argument inside named tuples
_int32, _int64, _float32 = (struct.Struct(code).pack for code in "iqf")
_SPARE: list[Parameter] = [[bytes(8)]] * 2  # in case a later Triton adds more scratch pointers
_TENSOR_MEMORY = 512  # columns, on the cards that have any
_ELEMENTS = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bool: "u1",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}

# Each is a compiled kernel, or why there is none.
_compiled: dict[Hashable, Future[Any]] = {}
_loaded: dict[Hashable, driver.Function] = {}
_can_replay = True
_has_stepped_down = False
_Tiles = TypeVar("_Tiles")


class CompileError(RuntimeError):
    """A kernel did not compile for this card, or does not fit it."""


class _UnknownConvention(Exception):
    """This Triton passes a kernel its arguments in a way that `parameters` does not know."""


class View(NamedTuple):
    """A 4-D tensor whose rows are contiguous and aligned, with strides in elements. See `view`."""

    pointer: tl.tensor
    batch_stride: int  # int64
    head_stride: int  # int64
    row_stride: int  # int32

    @property
    def dtype(self) -> Any:
        return self.pointer.dtype


class Strided(NamedTuple):
    """Any 4-D tensor, with int64 strides that are 0 where it broadcasts. See `strided`."""

    pointer: tl.tensor
    batch_stride: int
    head_stride: int
    row_stride: int
    column_stride: int

    @property
    def dtype(self) -> Hashable:
        return Strided, self.pointer.dtype


@dataclass
class Descriptor(TensorDescriptor):  # type: ignore[misc]
    """A TMA descriptor of a tensor that `is_viewable`. Its block must follow from the variant."""

    skipped_bytes: int = 0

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
    """The kernel argument for a tensor that `is_viewable`. Floats of 8 bits are read as bytes."""
    tensor = tensor.view(torch.uint8) if tensor.dtype in FLOAT8 else tensor
    return View(tensor, *tensor.stride()[:3])


def strided(tensor: Tensor) -> Strided:
    """The kernel argument for a mask or a bias."""
    return Strided(tensor, *broadcast_strides(tensor))


def tiles_of(tensor: Tensor, rows: int, width: int, is_ragged: bool) -> Descriptor:
    """TMA stops at a tensor's last row only, and what lies past a sequence's end may be NaN.

    So a ragged one has an extra dimension that slides it along its rows: any can be the last.
    """
    if not is_ragged:
        return Descriptor(tensor, tensor.shape, tensor.stride(), [1, 1, rows, width])
    length, row_stride = tensor.shape[2], tensor.stride(2)
    shape, strides = (length + 1, *tensor.shape), (row_stride, *tensor.stride())
    behind = length * row_stride * tensor.itemsize
    return Descriptor(tensor, shape, strides, [1, 1, 1, rows, width], skipped_bytes=-behind)


def viewable(tensor: Tensor | None) -> Tensor | None:
    """The tensor, or a copy if a view or a descriptor could not read it."""
    if tensor is None or (is_viewable(tensor) and 0 not in tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def broadcast_strides(tensor: Tensor) -> list[int]:
    return [
        step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]


def run(recordings: replay.Recordings, tensors: Tensors, body: replay.Body) -> Any:
    """Run a body. Tensors on the CPU are for Triton's interpreter, which needs the real ones."""
    global _can_replay
    assert tensors[0] is not None
    if not tensors[0].is_cuda:
        return body(*tensors)
    if _can_replay:
        try:
            return recordings.run(tensors, body)
        except _UnknownConvention as error:
            _can_replay = False
            logger.warning(
                "Triton %s launches kernels in a way that is new (%s). Its own launcher takes "
                "over, which costs the host more time",
                *(triton.__version__, error),
            )
    return replay.run_unrecorded(tensors, body)


def launch(kernel: Any, grid: Grid | Callable[[int], Grid], variant: Any, *args: Any) -> None:
    """Add `kernel(*args, variant)` to the body. `grid` may follow from its shared memory.

    A body's kernels compile side by side, so a `CompileError` comes when it ends.
    """
    if not isinstance(kernel, triton.JITFunction):  # TRITON_INTERPRET=1
        kernel[grid](*args, variant)
        return
    device = replay.device()
    key = (kernel.fn, device, variant, _types(args))
    if key not in _compiled:
        # Triton 3.6 swaps the process's warning filters while it parses, so that part is awaited.
        work = functools.partial(_compile_to_fit, kernel, machine_of(device), variant, args)
        _compiled[key] = background.begin(work)
    replay.put_off(functools.partial(_add, key, grid, variant, args))


def _add(
    key: Hashable, grid: Grid | Callable[[int], Grid], variant: Any, args: tuple[Any, ...]
) -> None:
    if isinstance(compiled := _compiled[key].result(), str):
        raise CompileError(compiled)
    grid = grid(compiled.metadata.shared) if callable(grid) else grid
    if not replay.is_recording():
        replay.add_call(grid, functools.partial(compiled[grid], *_for_triton(args), variant))
        return
    if key not in _loaded:
        _loaded[key] = _load(compiled, replay.device(), args)
    replay.add(_loaded[key], grid, parameters(compiled.metadata, args) + _SPARE)


def gluon_kernel(name: str, module: str, package: str | None) -> Any:
    """Gluon is experimental: its import may fail."""
    try:
        return getattr(importlib.import_module(module, package), name)
    except (ImportError, AttributeError) as error:
        raise CompileError(f"Gluon did not import: {error}") from error


def stepping_down(run_with: Callable[[_Tiles], Any], chosen: _Tiles, portable: _Tiles) -> Any:
    """Run with the chosen tiles, or with the portable ones if those do not compile."""
    global _has_stepped_down
    try:
        return run_with(chosen)
    except CompileError as error:
        if portable == chosen:
            raise
        found = run_with(portable)
        if not _has_stepped_down:
            _has_stepped_down = True
            logger.warning(
                "the portable kernels stand in for Hopper's, and are slower. With Triton %s, %s",
                *(triton.__version__, error),
            )
        return found


def compile_ahead(tensors: Tensors, body: replay.Body) -> list[Future[Any]]:
    """Start to compile what `run` would launch. Returns every compile that is under way."""
    assert tensors[0] is not None
    if not tensors[0].is_cuda:  # the interpreter would run the kernels
        return []
    with only_compiling(tensors[0].device), torch.no_grad():
        body(*replay.stand_ins(tensors))  # a compile holds its arguments until it ends
    return [compiling for compiling in list(_compiled.values()) if not compiling.done()]


@contextlib.contextmanager
def only_compiling(device: torch.device) -> Iterator[None]:
    with contextlib.suppress(CompileError), replay.abandoned(device):
        yield


def compiled_count() -> int:
    return len(_compiled)


def _compile_to_fit(
    kernel: Any, machine: Machine, variant: Any, args: tuple[Any, ...], parsed: Callable[[], None]
) -> Any:
    try:
        target = GPUTarget("cuda", machine.sm, 32)
        compiled = compile_kernel(kernel, target, variant, *args, parsed=parsed)
        fault = misfit(compiled, machine)
    except Exception as error:
        return f"{kernel.__name__} did not compile: {_root_cause(error)}"
    return f"{kernel.__name__} did not compile: OutOfResources: it {fault}" if fault else compiled


def misfit(compiled: Any, machine: Machine) -> str | None:
    if (shared := compiled.metadata.shared) > machine.shared_memory:
        return f"takes {shared} bytes of shared memory, of {machine.shared_memory}"
    if (columns := getattr(compiled.metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY:
        return f"takes {columns} columns of tensor memory, of {_TENSOR_MEMORY}"
    return None


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each function that it passes through."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"


def _load(compiled: Any, device: torch.device, args: tuple[Any, ...]) -> driver.Function:
    """A wrong guess at Triton's calling convention would be an illegal address, so make sure."""
    try:
        metadata, code = compiled.metadata, compiled.kernel
        sizes = list(map(replay.size_of, parameters(metadata, args)))
        needs_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    except (AttributeError, LookupError, TypeError, StopIteration) as error:
        raise _UnknownConvention(_root_cause(error)) from error
    threads = 32 * metadata.num_warps
    function = driver.load(code, metadata.name, threads, metadata.shared, device.index)
    if needs_scratch or not driver.takes(function, sizes, device.index):
        raise _UnknownConvention(f"{metadata.name} takes other parameters than were expected")
    return function


class _Address(NamedTuple):
    """A tensor's stand-in for Triton's launcher, at an address that may lie before its storage."""

    tensor: Tensor
    skipped_bytes: int

    def data_ptr(self) -> int:
        return self.tensor.data_ptr() + self.skipped_bytes


def _for_triton(args: tuple[Any, ...]) -> Iterator[Any]:
    for arg in args:
        if arg is replay.ZERO:
            yield torch.zeros_like(arg, device=replay.device())
        elif isinstance(arg, Descriptor):
            yield replace(arg, base=_Address(arg.base, arg.skipped_bytes))  # type: ignore[call-arg]
        else:
            yield arg


def parameters(metadata: Any, args: tuple[Any, ...]) -> list[Parameter]:
    """The arguments as the compiled kernel takes them: flat, then two scratch pointers."""
    found: list[Parameter] = []
    _flatten(args, iter(metadata.tensordesc_meta or ()), found)
    return [*found, [_int64(0)], [_int64(0)]]


def _flatten(args: tuple[Any, ...], boxes: Iterator[Any], found: list[Parameter]) -> None:
    for arg in args:
        if isinstance(arg, int):
            found.append([_int32(arg)])
        elif isinstance(arg, float):
            found.append([_float32(arg)])
        elif isinstance(arg, View):
            found += [Pointer(arg[0])], [_int64(arg[1])], [_int64(arg[2])], [_int32(arg[3])]
        elif isinstance(arg, Strided):
            found += [Pointer(arg[0])], *([_int64(stride)] for stride in arg[1:])
        elif isinstance(arg, tuple):
            _flatten(arg, boxes, found)
        elif isinstance(arg, Descriptor):
            box = next(boxes)
            layout = driver.tensor_map_layout(
                arg.base.dtype, arg.shape, arg.strides, box["block_size"], box["swizzle"]
            )
            found.append(TensorMap(Pointer(arg.base, arg.skipped_bytes), layout))
            found += *([_int32(n)] for n in arg.shape), *([_int64(n)] for n in arg.strides)
        elif arg is not None:
            found.append([Pointer(arg)])


def compile_kernel(
    kernel: Any,
    target: GPUTarget,
    variant: Any,
    *args: Any,
    parsed: Callable[[], None] = lambda: None,
) -> Any:
    """Compile what `launch` would run, with no need of a GPU. `parsed` is called on the way."""
    types = [*(_signature(arg, kernel.is_gluon()) for arg in args), "constexpr"]
    # Triton 3.6 cannot build a shape from a constant's fields unless they are constants too.
    constants: dict[_Path, Any] = {(len(args),): variant._make(map(tl.constexpr, variant))}
    hints: dict[_Path, Any] = {}
    for path, leaf in _leaves(args, ()):
        if leaf is None:
            constants[path] = None
        elif isinstance(leaf, View):
            divisors = (ALIGNMENT, *[ALIGNMENT // leaf.dtype.itemsize] * 3)
            hints |= {(*path, i): [["tt.divisibility", n]] for i, n in enumerate(divisors)}
    signature = dict(zip(kernel.arg_names, types, strict=True))
    source = (GluonSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, hints)
    make_ir = source.make_ir

    def parse(*given: Any) -> Any:
        module = make_ir(*given)
        parsed()
        return module

    source.make_ir = parse
    options = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "enable_fp_fusion": True,  # off by default from Triton 3.9
        "debug": getattr(variant, "asserts", False),
        "sanitize_overflow": False,
    }
    if registers := getattr(variant, "registers", None):
        options["maxnreg"] = registers
    compiled = triton.compile(source, target=target, options=options)
    mending.mend(compiled, options, kernel.is_gluon())
    return compiled


def _types(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        [
            getattr(arg, "dtype", None) or (_types(arg) if isinstance(arg, tuple) else type(arg))
            for arg in args
        ]
    )


def _signature(arg: Any, is_gluon: bool = False) -> Any:
    if isinstance(arg, View):
        return View._make([_signature(arg.pointer), "i64", "i64", "i32"])
    if isinstance(arg, Strided):
        return Strided._make([_signature(arg.pointer), "i64", "i64", "i64", "i64"])
    if isinstance(arg, tuple):
        return getattr(arg, "_make", tuple)(_signature(field, is_gluon) for field in arg)
    if isinstance(arg, Descriptor):
        dtype, block = _ELEMENTS[arg.base.dtype], list(arg.block_shape)
        if not is_gluon:
            return f"tensordesc<{dtype}{block}>"
        layout = gl.NVMMASharedLayout.get_default_for(block, tl.str_to_ty(dtype, None))
        return f"tensordesc<{dtype}{block},{layout!r}>"
    if isinstance(arg, Tensor):
        return f"*{_ELEMENTS[arg.dtype]}"
    return {int: "i32", float: "fp32", type(None): "constexpr"}[type(arg)]


def _leaves(args: tuple[Any, ...], prefix: _Path) -> Iterator[tuple[_Path, Any]]:
    for index, arg in enumerate(args):
        if isinstance(arg, tuple) and not isinstance(arg, View):
            yield from _leaves(arg, (*prefix, index))
        else:
            yield (*prefix, index), arg
