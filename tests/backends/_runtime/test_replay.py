"""Recorded launches, against a driver that notes what it is given."""

import ctypes
import struct

import pytest
import torch

from attn_dispatch import torch_private
from attn_dispatch.backends._runtime import driver, replay
from attn_dispatch.backends._runtime.replay import Pointer, Recordings, TensorMap

KERNEL = driver.Function("kernel", None, 128, 0)
TABLE = torch.arange(4)


class Driver:
    def __init__(self):
        self.launches, self.encoded, self.status = [], 0, 0

    def cuTensorMapEncodeTiled(self, place, element, rank, address, *layout):
        assert place.value % 64 == 0
        ctypes.c_uint64.from_address(place.value).value = address.value
        self.encoded += 1
        return 0

    def cuTensorMapReplaceAddress(self, place, address):
        ctypes.c_uint64.from_address(place.value).value = address.value
        return 0

    def cuLaunchKernelEx(self, config, handle, parameters, extra):
        words = [ctypes.c_uint64.from_address(place).value for place in parameters]
        self.launches.append((config._obj.stream, words))
        return self.status

    def __getattr__(self, name):
        return lambda *arguments: 0


@pytest.fixture
def cuda(monkeypatch):
    fake = Driver()
    monkeypatch.setattr(driver, "library", lambda: fake)
    monkeypatch.setattr(torch_private, "raw_stream", lambda index: 7)
    monkeypatch.setattr(torch_private, "current_gpu", lambda: 0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: torch_private.raw_stream(index))
    fake.marked = []
    monkeypatch.setattr(TABLE, "record_stream", fake.marked.append)
    return fake


def body(first, absent, second):
    result, small, large = first.new_empty(3), first.new_empty(5), first.new_empty(1000)
    layout = driver.tensor_map_layout(first.dtype, (4, 8), (8, 1), (4, 8), 0)
    tensors = (first, second[1:], result, small, large, TABLE)
    parameters = [[struct.pack("i", 5)], TensorMap(Pointer(second, -32), layout)]
    replay.add(KERNEL, (2, 1, 1), parameters + [[Pointer(x)] for x in tensors])
    replay.add(KERNEL, (0, 1, 1), [])
    return None, result


def test_each_replay_points_at_its_own_tensors(cuda):
    recordings, same = Recordings(), torch.empty(4, 8)
    calls = [(same, same), (torch.empty(4, 8), torch.empty(4, 8)), (same, same)]
    for index, (first, second) in enumerate(calls):
        nothing, result = recordings.run((first, None, second), None if index else body)
        stream, (five, described, *pointers, small, large, table) = cuda.launches[index]
        assert (nothing, result.shape, stream, five) == (None, (3,), 7, 5)
        assert described == second.data_ptr() - 32
        assert pointers == [first.data_ptr(), second[1:].data_ptr(), result.data_ptr()]
        assert (large - small, table) == (512, TABLE.data_ptr())
    assert len(cuda.launches) == 3


def test_launches_that_are_put_off_keep_their_order_and_abandoned_ones_never_run(cuda):
    def add(number):
        replay.add(KERNEL, (1, 1, 1), [[struct.pack("i", number)]])

    def mixed(first):
        replay.put_off(lambda: add(1))
        with replay.abandoned(first.device):
            replay.put_off(pytest.fail)
        add(2)
        replay.put_off(lambda: add(3))
        return ()

    cuda.cuLaunchKernelEx = lambda _, __, given, ___: cuda.launches.append(
        ctypes.c_int.from_address(given[0]).value
    )
    Recordings().run((torch.empty(1),), mixed)
    assert cuda.launches == [1, 2, 3]


def test_in_tests_the_results_and_the_scratch_begin_as_nan(cuda, monkeypatch):
    def launch(config, handle, parameters, extra):
        *_, result, small, large, _ = (ctypes.c_uint64.from_address(x).value for x in parameters)
        cuda.launches += [ctypes.string_at(address, 12) for address in (result, small, large)]

    monkeypatch.setattr(cuda, "cuLaunchKernelEx", launch)
    Recordings().run((torch.empty(4, 8), None, torch.empty(4, 8)), body)
    assert cuda.launches == [b"\xff" * 12] * 3


def test_a_tensor_that_moves_is_described_once(cuda):
    recordings, first = Recordings(), torch.empty(4, 8)
    for second in torch.empty(3, 4, 8):
        recordings.run((first, None, second), body)
    assert cuda.encoded == 1


def test_each_stream_and_each_capture_has_a_zero_of_its_own(cuda, monkeypatch):
    def counting(_):
        replay.add(KERNEL, (1, 1, 1), [[Pointer(replay.ZERO)]])
        return ()

    monkeypatch.setattr(driver, "zero_word", lambda index, stream: 1000 + stream)
    recordings, tensor = Recordings(), torch.empty(1)
    for stream, capturing in [(7, False), (8, False), (8, True), (8, False)]:
        monkeypatch.setattr(torch_private, "raw_stream", lambda index, stream=stream: stream)
        monkeypatch.setattr(torch_private, "is_capturing", lambda capturing=capturing: capturing)
        recordings.run((tensor,), counting)
    first, second, captured, again = (words[0] for _, words in cuda.launches)
    assert (first, second, again) == (1007, 1008, 1008)
    assert captured not in (0, 1007, 1008)


def test_other_strides_or_alignment_need_a_recording_of_their_own(cuda):
    recordings, plain = Recordings(), torch.empty(4, 8)
    recordings.run((plain, None, plain), body)
    shifted = torch.empty(33)[1:].view(4, 8)
    for other in (shifted, torch.empty(8, 4).T, plain[:3]):
        assert recordings.run((plain, None, other)) is None
    recordings.run((shifted, None, plain), body)
    assert cuda.launches[-1][1][2] == shifted.data_ptr()


@pytest.mark.parametrize(("status", "error"), [(2, torch.OutOfMemoryError), (209, RuntimeError)])
def test_a_failed_launch_raises(cuda, status, error):
    cuda.status = status
    with pytest.raises(error, match="the CUDA driver reported"):
        Recordings().run((torch.empty(4, 8), None, torch.empty(4, 8)), body)


def test_a_constant_outlives_the_launches_of_every_stream(cuda, monkeypatch):
    recordings, tensor = Recordings(), torch.empty(4, 8)
    for stream in (7, 7, 8):
        monkeypatch.setattr(torch_private, "raw_stream", lambda index, stream=stream: stream)
        recordings.run((tensor, None, tensor), body)
    assert cuda.marked == [7, 8]


def test_a_recording_serves_no_other_dtype(cuda):
    recordings, x = Recordings(), torch.empty(4, 8)
    recordings.run((x, None, x), body)
    assert recordings.run((x, None, x))
    assert recordings.run((x, None, x.view(torch.int32))) is None
