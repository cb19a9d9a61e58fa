"""The CUDA driver, through ctypes: a launch costs a third of what it does through a binding."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES = 8  # of CUfunction_attribute
_L2_PROMOTION_128 = 2
_TENSOR_MAP_ELEMENTS = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}

TENSOR_MAP_BYTES = 128
Grid = tuple[int, int, int]


class Function(NamedTuple):
    """A kernel that is loaded on one device."""

    name: str
    handle: c_void_p
    threads: int
    shared_bytes: int


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


@functools.cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int) -> None:
    if status:
        name = c_char_p()
        library().cuGetErrorName(status, byref(name))
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"the CUDA driver reported {(name.value or b'').decode() or status}")


@functools.cache
def context_of(index: int) -> c_void_p:
    """torch's context on a device. It need not be current: autograd has threads of its own."""
    device, context = ctypes.c_int(), c_void_p()
    check(library().cuDeviceGet(byref(device), index))
    check(library().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


@contextlib.contextmanager
def _inside(index: int) -> Iterator[None]:
    check(library().cuCtxPushCurrent_v2(context_of(index)))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


def load(code: bytes, name: str, threads: int, shared_bytes: int, index: int) -> Function:
    cuda, module, handle = library(), c_void_p(), c_void_p()
    with _inside(index):
        check(cuda.cuModuleLoadData(byref(module), code))
        check(cuda.cuModuleGetFunction(byref(handle), module, name.encode()))
        check(cuda.cuFuncSetAttribute(handle, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
    return Function(name, handle, threads, shared_bytes)


def takes(function: Function, sizes: Sequence[int], index: int) -> bool:
    """Whether its parameters begin with these sizes. Drivers before CUDA 12.4 cannot deny it."""
    describe = getattr(library(), "cuFuncGetParamInfo", None)
    if describe is None:
        return True
    offset, size = c_size_t(), c_size_t()
    with _inside(index):
        return all(
            not describe(function.handle, c_size_t(place), byref(offset), byref(size))
            and size.value == wanted
            for place, wanted in enumerate(sizes)
        )


def tensor_map_layout(
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The arguments of `cuTensorMapEncodeTiled` before the address, and those after it."""
    rank = len(shape)
    byte_strides = [stride * dtype.itemsize for stride in strides[-2::-1]]
    return (_TENSOR_MAP_ELEMENTS[dtype], rank), (
        (c_uint64 * rank)(*shape[::-1]),
        (c_uint64 * rank)(*byte_strides),
        (c_uint * rank)(*box[::-1]),
        (c_uint * rank)(*[1] * rank),
        *(0, swizzle, _L2_PROMOTION_128, 0),  # not interleaved, and zeros out of bounds
    )


@functools.cache
def zero_word(index: int, stream: int) -> int:
    """The address of an int32 that is 0 between the kernels of one stream.

    It is not torch's memory: a compiled graph's pool may hold nothing that outlives a call.
    """
    address = c_uint64()
    with _inside(index):
        check(library().cuMemAlloc_v2(byref(address), c_size_t(4)))
        check(library().cuMemsetD32Async(address, 0, c_size_t(1), c_void_p(stream)))
    return address.value
