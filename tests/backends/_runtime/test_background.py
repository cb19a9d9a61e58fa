"""Kernels compile beside their caller, and leave no trace in its process."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from attn_dispatch.backends._runtime import background


def test_the_caller_waits_for_the_first_part_alone():
    done, may_end = [], threading.Event()

    def work(release):
        done.append("first")
        release()
        may_end.wait()
        return "second"

    future = background.begin(work)
    assert done == ["first"] and not future.done()
    may_end.set()
    assert future.result() == "second"


def test_work_that_fails_early_releases_its_caller():
    assert isinstance(background.begin(lambda release: 1 / 0).exception(), ZeroDivisionError)


def test_after_the_main_thread_has_returned_the_caller_does_the_work(monkeypatch):
    monkeypatch.setattr(ThreadPoolExecutor, "submit", mock.Mock(side_effect=RuntimeError))
    assert background.begin(lambda release: threading.get_ident()).result() == threading.get_ident()


def test_compiling_side_by_side_keeps_the_warning_filters(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    from attn_dispatch.backends._runtime import launch, replay
    from attn_dispatch.contract.machine import imagined
    from tests.backends.triton_cases import Case, train_once
    from tools.offline import launches_of

    launches = launches_of(lambda: train_once(Case((1, 1, 1, 16, 16, 16), sm=80)))[:2]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(launch, "machine_of", lambda _: imagined("sm80"))
    warnings.resetwarnings()
    with replay.abandoned(torch.device("cpu")):
        for kernel, variant, arguments in launches:
            launch.launch(kernel, (1, 1, 1), variant, *arguments)
    warnings.simplefilter("error", BytesWarning)
    assert all(future.result().kernel for future in launch._compiled.values())
    assert [rule[2] for rule in warnings.filters] == [BytesWarning]
