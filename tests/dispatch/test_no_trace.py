"""First calls beside other threads, signal handlers and forks."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract import locks
from attn_dispatch.dispatch import store
from tests.oracle import formula
from tests.plugins import chosen, only, plugin
from tests.problems import qkv

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_another_threads_draws_are_those_of_a_run_without_trials(dropout_p):
    tensors, drawn = qkv((1, 2, 300, 8), kv_len=600), []

    def draw_elsewhere(call, outputs):
        if call.kv_len < 600 or not call.dropout_p:  # a real call's dropout is the program's draw
            with ThreadPoolExecutor(1) as other:
                drawn.append(other.submit(torch.rand, 1).result())

    for name in ("first", "second"):
        plugin(name, effect=draw_elsewhere)
    only("first", "second")
    torch.manual_seed(5)
    ad.attention(*tensors, dropout_p=dropout_p)
    torch.manual_seed(5)
    assert len(drawn) > 4
    assert drawn == [torch.rand(1) for _ in drawn]


@pytest.fixture(params=[TimeoutError, RuntimeError, ValueError, MemoryError])
def alarm(request):
    """The class that the caller's handler raises."""

    def handler(number, frame):
        raise request.param("the caller's deadline")

    before = signal.signal(signal.SIGALRM, handler)
    yield request.param
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("moment", ["check", "timing", "first run", "warm run"])
def test_the_callers_exception_reaches_it_and_no_backend_is_blamed(alarm, moment, caplog):
    tensors, armed = qkv((1, 1, 4, 8), kv_len=600), []

    def ring(call, outputs):
        if armed and (moment == "check") == (call.kv_len < 600):
            signal.raise_signal(armed.pop())

    plugin("innocent", effect=ring)
    plugin("rival", guess=2e-9)
    only("innocent", "rival", tune="auto" if moment == "timing" else "off")
    if moment == "warm run":
        ad.attention(*tensors)
    armed.append(signal.SIGALRM)
    with pytest.raises(alarm, match="deadline"):
        ad.attention(*tensors)
    torch.testing.assert_close(ad.attention(*tensors), formula(*tensors))
    assert "innocent" in ad.explain(*tensors).eligible
    assert not caplog.messages


@pytest.mark.parametrize("step", ["read_bytes", "write_text"])
def test_nor_is_the_cache(alarm, step, monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(alarm, match="deadline"):
        patch.setattr(Path, step, lambda *_, **__: signal.raise_signal(signal.SIGALRM))
        ad.attention(*qkv())
    assert not caplog.messages


def first_call_of_a_child():
    torch.set_num_threads(1)
    tensors = qkv((1, 3, 5, 4))
    torch.testing.assert_close(ad.attention(*tensors), formula(*tensors))
    assert ad.explain(*tensors).because == "measured"


def child_status():
    child = multiprocessing.get_context("fork").Process(target=first_call_of_a_child)
    child.start()
    child.join(60)
    child.kill()
    child.join()
    return child.exitcode


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_another_thread_measures_runs(monkeypatch):
    monkeypatch.setattr(locks, "FORK_WAIT_SECONDS", 0.01)
    parent, inside, forked = os.getpid(), threading.Event(), threading.Event()

    def linger(call, outputs):
        if os.getpid() == parent:
            inside.set()
            forked.wait()

    plugin("first", effect=linger)
    plugin("second")
    only("first", "second")
    with ThreadPoolExecutor(1) as other:
        measuring = other.submit(chosen, *qkv())
        inside.wait()
        status = child_status()
        forked.set()
    assert (status, measuring.result() in ("first", "second")) == (0, True)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_waits_for_the_store_to_be_written(monkeypatch):
    inside, forking, replace = threading.Event(), threading.Event(), os.replace

    def slow_replace(*paths):
        inside.set()
        forking.wait()
        replace(*paths)

    monkeypatch.setattr(store.os, "replace", slow_replace)
    os.register_at_fork(before=forking.set)  # the last to be registered is the first to run
    plugin("first")
    plugin("second")
    only("first", "second")
    with ThreadPoolExecutor(1) as other:
        other.submit(chosen, *qkv())
        inside.wait()
        assert child_status() == 0
