"""Real worker processes, and really broken backends that reach them as plugins."""

import subprocess
import sys

import pytest
import torch

from attn_dispatch.bench.contenders import Lineup, choose_lineup
from attn_dispatch.bench.session import BenchPlan, Session
from attn_dispatch.bench.timing import Track
from attn_dispatch.bench.worker import TaskError, Worker
from attn_dispatch.bench.workloads import CALL_MODES, Case
from attn_dispatch.contract import registry
from tests.bench.cases import CPU, spec_of

PLUGIN = """
import os, torch, attn_dispatch as ad

def backend(name, run):
    ad.register(type(name, (ad.Backend,), {"name": name, "run": run, "__module__": __name__}))

def runs_out(self, call, inputs):
    raise torch.OutOfMemoryError("tried to allocate 1 TiB")

def wrong_when_long(self, call, inputs):
    out = torch.nn.functional.scaled_dot_product_attention(*inputs[:3]).nan_to_num()
    return ad.Outputs(out * 2 if call.kv_len > 400 else out)

backend("dies", lambda self, call, inputs: os._exit(9))
backend("runs_out", runs_out)
backend("wrong", wrong_when_long)
"""


@pytest.fixture
def broken_plugins(tmp_path, monkeypatch):
    (tmp_path / "bench_faults.py").write_text(PLUGIN)
    info = tmp_path / "bench_faults-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: bench-faults\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[attn_dispatch.backends]\nfaults = bench_faults\n")
    registry.backends()  # this process has then looked for plugins, and will not find these
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.any_torch
def test_a_crash_an_oom_and_wrong_numbers_each_cost_one_contender(broken_plugins):
    spec = spec_of("plain", shape=[1, 2, 2, 8, 500, 16], dv=None)
    lineup = Lineup(("naive", "dies", "runs_out", "wrong", "sdpa"))
    with Session(
        BenchPlan([Case("c", "g", spec)], CALL_MODES, lineup, CPU, seconds=0), 1
    ) as session:
        ((_, failures),) = session.compile()
        setup, result = session.time()
    assert sorted(failures) == [
        "forward, dies: the process died with exit status 9",
        "forward, runs_out: OutOfMemoryError: tried to allocate 1 TiB",
        "forward, wrong: the output is off by 1; the limit is 1.6e-05",
    ]
    statuses = {timing.contender: timing.status for timing in result.timings}
    assert statuses == {
        **dict.fromkeys(["naive", "sdpa"], "ok"),
        **dict.fromkeys(["dies", "runs_out"], "failed"),
        "wrong": "wrong",
    }
    assert [t.contender for t in result.timings if t.wall] == ["naive", "sdpa"]
    assert setup.versions["torch"] == torch.__version__


LOCKING = """
import multiprocessing, torch
from attn_dispatch.bench.worker import Worker

def lock(track):
    globals()["held"] = multiprocessing.RLock()  # as tqdm does

if __name__ == "__main__":
    worker = Worker(torch.device("cpu"), patience=300)
    worker.run(lock)
    worker.close()
"""


@pytest.mark.any_torch
def test_a_worker_leaves_no_semaphore_behind(tmp_path):
    (tmp_path / "locking.py").write_text(LOCKING)
    done = subprocess.run([sys.executable, tmp_path / "locking.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_silent_worker_is_stopped():
    worker = Worker(CPU, patience=0.01)
    with pytest.raises(TaskError, match=r"no progress for 0\.01 s"):
        worker.run(Track.race, [], 1.0)
    worker.close()


@pytest.mark.gpu
def test_kernel_time_and_memory_on_a_gpu():
    spec = spec_of("causal", shape=[2, 8, 8, 1024, 1024, 64], dtype="float16", train=True)
    lineup = choose_lineup(["sdpa*", "aten_flash", "naive"], [])
    plan = BenchPlan([Case("c", "g", spec)], CALL_MODES, lineup, torch.device("cuda"), seconds=0)
    with Session(plan, 1) as session:
        _, *results = session.time()
    assert [result.mode for result in results] == list(CALL_MODES)
    for result in results:
        ran = [timing for timing in result.timings if timing.status != "unsupported"]
        assert {"naive", "sdpa"} <= {timing.contender for timing in ran}
        assert all(t.status == "ok" and t.kernel > 0 and t.peak_bytes >= 2**21 for t in ran), ran
