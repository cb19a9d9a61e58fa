"""Work out a pass's launches once, and repeat them with other addresses.

A *body* is host code that only allocates tensors and calls `add`. It runs once for each layout of
its tensors, on meta stand-ins, so it can compute nothing with torch. Any real tensor that it
passes to a kernel is a constant. What it allocates and does not return shares one scratch buffer.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from ctypes import addressof, byref, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract.flat import Tensors

from . import driver
from .driver import TENSOR_MAP_BYTES, Function, Grid, LaunchConfig

MOST_LAYOUTS = 16  # of one body
_SCRATCH_ALIGNMENT = 512
_WORD = 8


class Pointer(NamedTuple):
    tensor: Tensor
    skipped_bytes: int = 0


@dataclass(frozen=True)
class TensorMap:
    start: Pointer
    layout: tuple[tuple[Any, ...], tuple[Any, ...]]  # from `driver.tensor_map_layout`


# A structure is its fields end to end, with each pointer on a multiple of 8 bytes.
Parameter = TensorMap | Sequence[bytes | Pointer]
Body = Callable[..., Sequence[Tensor | None]]

# Pass this for an int32 that is 0 when a kernel starts. The kernel must leave it so.
ZERO = torch.empty(1, dtype=torch.int32, device="meta")


class _Launch(NamedTuple):
    function: Function
    grid: Grid
    parameters: Sequence[Parameter]


class _Session(NamedTuple):
    device: torch.device
    launches: list[_Launch]
    calls: list[Callable[[], object]] | None  # in their place, if nothing is recorded
    put_off: list[Callable[[], None]]


_session: ContextVar[_Session] = ContextVar("attn_dispatch_launches")


def device() -> torch.device:
    """Where the running body's kernels will run."""
    return _session.get().device


def add(function: Function, grid: Grid, parameters: Sequence[Parameter]) -> None:
    session = _session.get()
    if session.put_off:
        put_off(functools.partial(add, function, grid, parameters))
    elif all(grid):
        session.launches.append(_Launch(function, grid, parameters))


def put_off(adding: Callable[[], None]) -> None:
    """Have it add its launch, in this place, when the body has ended."""
    _session.get().put_off.append(adding)


def is_recording() -> bool:
    return _session.get().calls is None


def add_call(grid: Grid, launch: Callable[[], object]) -> None:
    """`add`, inside `run_unrecorded`."""
    calls = _session.get().calls
    if all(grid) and calls is not None:
        calls.append(launch)


def run_unrecorded(tensors: Tensors, body: Body) -> Sequence[Tensor | None]:
    """Run a body on the real tensors, with kernels that launch themselves."""
    assert tensors[0] is not None
    calls: list[Callable[[], object]] = []
    with torch.cuda.device(tensors[0].device), torch.no_grad():
        with _inside(_Session(tensors[0].device, [], calls, [])):
            results = body(*tensors)
        for launch in calls:
            launch()
    return results


@contextlib.contextmanager
def abandoned(where: torch.device) -> Iterator[None]:
    """A body in here launches nothing, and waits for none of the kernels that it has compiled."""
    with _inside(session := _Session(where, [], [], [])):
        yield
        session.put_off.clear()


@contextlib.contextmanager
def _inside(session: _Session) -> Iterator[None]:
    token = _session.set(session)
    try:
        yield
        steps = session.put_off.copy()
        session.put_off.clear()
        for adding in steps:
            adding()
    finally:
        _session.reset(token)


def size_of(parameter: Parameter) -> int:
    if isinstance(parameter, TensorMap):
        return TENSOR_MAP_BYTES
    return sum(_WORD if isinstance(field, Pointer) else len(field) for field in parameter)


class Recordings:
    """What one body launches, for each layout that it has met. The first tensor is never None."""

    def __init__(self) -> None:
        self._known: list[tuple[list[Any], _Recording]] = []

    def run(self, tensors: Tensors, body: Body | None = None) -> list[Any] | None:
        """Launch, and return the body's results. Without `body`, a new layout gives None."""
        addresses: list[int] = []
        layout: list[Any] = []
        for tensor in tensors:
            if tensor is None:
                layout.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                layout += tensor.shape, tensor.stride(), tensor.dtype, address & 15
        for known, recording in self._known:  # there are few, so this beats hashing
            if known == layout:
                return recording.replay(tensors[0], addresses)
        if body is None:
            return None
        recording = _Recording(body, tensors)
        self._known = [(layout, recording), *self._known[: MOST_LAYOUTS - 1]]
        return recording.replay(tensors[0], addresses)


def stand_ins(tensors: Tensors) -> list[Tensor | None]:
    return [None if x is None else _stand_in(x) for x in tensors]


def _stand_in(tensor: Tensor) -> Tensor:
    """A meta tensor of the same layout, as far from a 16-byte boundary."""
    room = torch.empty(1 << 56, dtype=tensor.dtype, device="meta")
    return room.as_strided(tensor.shape, tensor.stride(), tensor.data_ptr() % 16 // tensor.itemsize)


def _empty_beside(
    like: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return like.new_empty_strided(shape, strides, dtype=dtype)


class _Recording:
    """Addresses are numbered: the inputs, the results, the scratch buffer, then `ZERO`."""

    def __init__(self, body: Body, tensors: Tensors) -> None:
        assert tensors[0] is not None
        self._index = tensors[0].get_device()
        launches: list[_Launch] = []
        with (
            _inside(_Session(tensors[0].device, launches, None, [])),
            torch_private.unobserved()
            if torch_private.dispatch_modes()
            else contextlib.nullcontext(),
        ):
            given = stand_ins(tensors)
            results = body(*given)
        self._results = [
            None if x is None else (tuple(x.shape), x.stride(), x.dtype) for x in results
        ]
        named = [x for x in (*given, *results) if x is not None]
        # For each meta storage: the number of an address, and the bytes from there to its start.
        self._places = {x.untyped_storage(): (i, -x.data_ptr()) for i, x in enumerate(named)}
        self._scratch, self._scratch_bytes = len(named), 0
        self._uses_zero = False
        self._constants: list[Tensor] = []
        self._pointers: list[tuple[Any, int, int, int]] = []  # words, which, number, offset
        self._maps: list[tuple[int, int, c_void_p, tuple[Any, ...]]] = []
        self._launches = [self._packed(launch) for launch in launches]
        self._addresses: list[int] = []  # those that the parameters hold
        self._stream: int | None = None
        self._lock = threading.Lock()  # the parameters are rewritten in place
        self._context, self._popped = driver.context_of(self._index), byref(c_void_p())
        self._cuda = driver.library()
        del self._places

    def _locate(self, pointer: Pointer) -> tuple[int, int]:
        tensor, storage = pointer.tensor, pointer.tensor.untyped_storage()
        if tensor is ZERO:
            self._uses_zero = True
            return self._scratch + 1, 0
        if storage not in self._places:
            self._places[storage] = self._scratch, self._scratch_bytes
            self._scratch_bytes += -(-storage.nbytes() // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        number, start = self._places[storage]
        return number, start + tensor.data_ptr() + pointer.skipped_bytes

    def _packed(self, launch: _Launch) -> tuple[LaunchConfig, tuple[Any, ...]]:
        function, grid, parameters = launch
        sizes = [-(-size_of(parameter) // _WORD) * _WORD for parameter in parameters]
        block = bytearray(sum(sizes) + TENSOR_MAP_BYTES * sizes.count(TENSOR_MAP_BYTES))
        words, base = memoryview(block).cast("Q"), addressof(ctypes.c_char.from_buffer(block))
        starts, end = [], 0
        for parameter, size in zip(parameters, sizes, strict=True):
            if isinstance(parameter, TensorMap):
                end += -(base + end) % TENSOR_MAP_BYTES
                start = c_void_p()
                arguments = c_void_p(base + end), *parameter.layout[0], start, *parameter.layout[1]
                self._maps.append((*self._locate(parameter.start), start, arguments))
            else:
                self._write(parameter, block, words, end)
            starts.append(base + end)
            end += size
        config = LaunchConfig(grid, (function.threads, 1, 1), function.shared_bytes)
        table = (c_void_p * len(starts))(*starts)
        table.block = block  # type: ignore[attr-defined]  # which must live as long
        return config, (byref(config), function.handle, table, None)

    def _write(
        self, fields: Sequence[bytes | Pointer], block: bytearray, words: Any, place: int
    ) -> None:
        for field in fields:
            if not isinstance(field, Pointer):
                block[place : place + len(field)] = field
                place += len(field)
                continue
            if field.tensor.is_meta:
                self._pointers.append((words, place // _WORD, *self._locate(field)))
            else:
                self._constants.append(field.tensor)
                words[place // _WORD] = field.tensor.data_ptr() + field.skipped_bytes
            place += _WORD

    def replay(self, like: Any, addresses: list[int]) -> list[Any]:
        allocate = torch_private.empty_on_current_gpu
        if type(like) is not Tensor or torch_private.current_gpu() != self._index:
            allocate = functools.partial(_empty_beside, like)
        results: list[Tensor | None] = []
        for blank in self._results:
            if blank is None:
                results.append(None)
            else:
                results.append(result := allocate(*blank))
                addresses.append(result.data_ptr())
        if self._scratch_bytes:
            scratch = allocate((self._scratch_bytes,), (1,), torch.uint8)
        addresses.append(scratch.data_ptr() if self._scratch_bytes else 0)
        stream = torch_private.raw_stream(self._index)
        if not self._uses_zero:
            addresses.append(0)
        elif stream and torch_private.is_capturing():  # graphs may be replayed side by side
            addresses.append((_zero := like.new_zeros(1, dtype=torch.int32)).data_ptr())
        else:
            addresses.append(driver.zero_word(self._index, stream))

        cuda = self._cuda
        with self._lock:
            cuda.cuCtxPushCurrent_v2(self._context)
            try:
                if addresses != self._addresses or stream != self._stream:
                    self._point_at(addresses, stream)
                for _, arguments in self._launches:
                    if status := cuda.cuLaunchKernelEx(*arguments):
                        driver.check(status)
            finally:
                cuda.cuCtxPopCurrent_v2(self._popped)
        return results

    def _point_at(self, addresses: list[int], stream: int) -> None:
        before, self._addresses = self._addresses, []
        for words, which, number, offset in self._pointers:
            words[which] = addresses[number] + offset
        for number, offset, start, arguments in self._maps:
            start.value = addresses[number] + offset
            if not before:
                driver.check(self._cuda.cuTensorMapEncodeTiled(*arguments))
            elif addresses[number] != before[number]:
                driver.check(self._cuda.cuTensorMapReplaceAddress(arguments[0], start))
        if stream != self._stream:
            for config, _ in self._launches:
                config.stream = stream
            # Their owner may drop them while this stream still has the launches queued.
            for constant in self._constants:
                constant.record_stream(torch.cuda.current_stream(self._index))
        self._addresses, self._stream = addresses, stream
