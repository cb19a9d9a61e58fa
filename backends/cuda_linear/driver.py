"""Loading and launching through the CUDA driver, in torch's context and on its current stream."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from attn_dispatch import torch_private
from attn_dispatch.machine import machine_of

from . import compiler
from .compiler import Kernel

Launch = Callable[[int, bytes], None]  # takes the count of blocks, and the kernel's one argument


@functools.cache
def load(kernel: Kernel, device: torch.device) -> Launch:
    """Compile a kernel for this device if need be, and load it there."""
    from cuda.bindings import driver

    sm = machine_of(device).sm
    assert sm is not None
    code = compiler.binary(kernel, sm)
    # Neither the tensors' device nor any context need be current: autograd has its own threads.
    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
    _checked(driver.cuCtxPushCurrent(context))
    try:
        module = _checked(driver.cuModuleLoadData(code))
        function = _checked(driver.cuModuleGetFunction(module, f"linear_{kernel.name}".encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    finally:
        driver.cuCtxPopCurrent()
    index, block = device.index, (kernel.threads, 1, 1, kernel.shared_bytes)

    def launch(blocks: int, argument: bytes) -> None:
        stream = torch_private.raw_stream(index)
        pointers = ctypes.c_char_p(argument)  # its address is that of an array of one pointer
        driver.cuCtxPushCurrent(context)
        try:
            address = ctypes.addressof(pointers)
            _checked(driver.cuLaunchKernel(function, blocks, 1, 1, *block, stream, address, 0))
        finally:
            driver.cuCtxPopCurrent()

    return launch


def _checked(result: tuple[Any, ...]) -> Any:
    """The driver's functions return a status, then any value."""
    status = result[0]
    if status:
        out_of_memory = status.name == "CUDA_ERROR_OUT_OF_MEMORY"
        kind = torch.OutOfMemoryError if out_of_memory else RuntimeError
        raise kind(f"cuda_linear: the CUDA driver reported {status.name}")
    return result[-1]
