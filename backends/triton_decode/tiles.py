"""The shape of a program's tiles, from what a card's registers and shared memory hold."""

from typing import NamedTuple

import torch

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

from .._tiled.host.tiles import width_of

MAX_WIDTH = 512  # of one tile. A wider key has a tail
MAX_HEAD_DIM = MAX_WIDTH + 64
_HOPPER_SHARED_MEMORY = 200_000


class Widths(NamedTuple):
    """How a key and its value are held: see `Variant`."""

    head: int
    tail: int
    value: int
    latent: bool


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    residents: int  # programs that it takes to keep one multiprocessor loading


def widths_for(call: Call, is_latent: bool) -> Widths:
    value = _width(call.value_dim, call.value_dtype)

    def cut_at(head: int, latent: bool) -> Widths:
        tail = _width(call.head_dim - head, call.key_dtype) if call.head_dim > head else 0
        return Widths(head, tail, value, latent)

    apart = cut_at(min(_width(call.head_dim, call.key_dtype), MAX_WIDTH), latent=False)
    together = cut_at(value, latent=True)
    # A value that is a small part of its key could leave a tail that is mostly padding.
    return together if is_latent and together.tail <= together.head else apart


def may_be_latent(call: Call) -> bool:
    """Whether a value that is the view `key[..., :value_dim]` gets a kernel of its own.

    Narrower heads that are all value do not, so that the usual call has one kernel to check.
    """
    is_part = call.value_dim < call.head_dim or call.value_dim == call.head_dim >= MAX_WIDTH
    return is_part and call.key_dtype == call.value_dtype


def tiles_for(call: Call, machine: Machine, widths: Widths, rows: int) -> Tiles:
    """`rows`, a power of two, is how many would fill a tile."""
    itemsize, shared_memory = call.dtype.itemsize, machine.shared_memory
    has_tensor_cores = _has_tensor_cores(call, machine)
    # Without them, each product has a copy of its operands.
    own_value = 0 if widths.latent and has_tensor_cores else widths.value
    tail = widths.tail if 4 * widths.tail > widths.head else 0  # the budgets have room for less
    row_bytes = (widths.head + tail + own_value) * itemsize  # of one key, once widened
    roomy = shared_memory >= _HOPPER_SHARED_MEMORY
    rows_bytes = (65536 if roomy else 32768) if itemsize == 2 else 16384
    rows = max(min(rows, _count(rows_bytes, row_bytes), _most_rows(call, machine, widths)), 16)
    step_bytes = 32768 if roomy else 16384
    keys = max(min(_count(step_bytes, row_bytes), 64 if itemsize == 2 else 32), 16)
    buffers = 3 if roomy and rows <= 64 else 2 if 3 * keys * row_bytes < shared_memory else 1
    # Looking a page up takes its own stages of the pipeline.
    stages = 2 * min(buffers, 2) + 1 if call.page_size and rows < 64 else buffers + 1
    is_deep = roomy and keys * row_bytes == step_bytes
    if call.key_dtype and call.value_dtype and has_tensor_cores and rows == 16:
        keys *= 2  # for as many bytes in flight
    warps = 8 if rows > 64 or _is_crowded(call, machine, widths, rows) else 4
    return Tiles(rows, keys, warps, stages, 1 if rows > 64 or is_deep else 2)


def _most_rows(call: Call, machine: Machine, widths: Widths) -> int:
    roomy = machine.shared_memory >= _HOPPER_SHARED_MEMORY
    most = 128 if roomy else 64
    if not widths.latent:
        return most
    if not _has_tensor_cores(call, machine):
        return 16
    # A latent step reads half the bytes, but its sums take as many registers.
    sums = 16384 if roomy else 8192
    if machine.sm == 90 and not (call.key_dtype or call.bias_shape):
        sums *= 2  # Hopper's own matrix instruction takes no fewer than 64 rows
    return min(most, sums // widths.value)


def _is_crowded(call: Call, machine: Machine, widths: Widths, rows: int) -> bool:
    """Whether four warps would spill."""
    if widths.latent and not _has_tensor_cores(call, machine):
        return widths.head >= 256
    if call.key_dtype or call.value_dtype:
        return max(widths.head, widths.value) == MAX_WIDTH
    return (widths.latent or widths.tail > 0) and rows * widths.value >= 16384


def _has_tensor_cores(call: Call, machine: Machine) -> bool:
    return call.dtype.itemsize == 2 and (machine.sm or 0) >= 80


def _count(budget: int, row_bytes: int) -> int:
    """The most rows, a power of two, that a budget holds."""
    return 1 << (budget // row_bytes).bit_length() - 1


def _width(dim: int, narrow: torch.dtype | None) -> int:
    """Bytes are held as two parts, each of a width that a matrix instruction takes."""
    return max(width_of(dim), 32 if narrow else 16)
