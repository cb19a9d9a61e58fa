"""Each run that imports torch takes seconds, so each test asks several things of it."""

import json
import shlex
import signal
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from attn_dispatch.bench import workloads
from attn_dispatch.cli import main

pytestmark = pytest.mark.any_torch

ATTEND = """
import torch
from torch.nn.functional import scaled_dot_product_attention

def attend(length=20):
    x = torch.randn(1, 2, length, 8)
    return scaled_dot_product_attention(x, x, x, is_causal=True)
"""


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("neighbour.py").write_text(ATTEND)

    def command(line, body):
        source = f"import os, sys\n{textwrap.dedent(body)}"
        Path("script.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as stop:
            main(["run", *shlex.split(line)])
        assert signal.getsignal(signal.SIGTERM) == handler
        out, err = capfd.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return command


def test_a_failed_scripts_threads_and_forks_are_reported_and_saved(run, tmp_path):
    body = """
        import importlib.util, threading
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        from neighbour import attend
        assert not {"torch._dynamo", "triton"} & sys.modules.keys()
        threads = [threading.Thread(target=attend, args=[n]) for n in (20, 21, 21)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        if not os.fork():
            attend(24), attend(100), os._exit(0)
        os.wait(), os.mkdir("away"), os.chdir("away"), print("done")
        1 / 0
    """
    result = run("--save calls.toml script.py", body)
    done, _, _, first, *rest = result.out.splitlines()
    assert (result.status, done, first.split()[0]) == (1, "done", "4"), result.err
    assert first.endswith("cpu float32 q=(1,2,20..24,8) kv=(1,2,20..24,8) causal")
    assert any("q=(1,2,100,8)" in line for line in rest) and "ZeroDivisionError" in result.err
    saved = [
        (case.spec.shape, case.spec.causal) for case in workloads.load(tmp_path / "calls.toml")
    ]
    assert saved == [((1, 2, 2, 24, 24, 8), True), ((1, 2, 2, 100, 100, 8), True)]


def test_torchruns_workers_share_one_report(run):
    body = """
        import attn_dispatch
        from neighbour import attend
        attend(20 + int(os.environ["RANK"])), print("noise")
    """
    result = run(
        "--json torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 script.py", body
    )
    (row,) = json.loads(result.out)["calls"]
    assert (result.status, row["count"]) == (0, 2) and "q=(1,2,20..21,8)" in row["call"]
    assert "noise" in result.err


def test_sigterm_reaches_the_program_and_its_calls_are_saved(run, tmp_path):
    body = """
        import signal, time
        from neighbour import attend
        from torch.nn.attention.bias import CausalBias
        assert CausalBias.__torch_function__.__name__ == "recognise"
        attend(), attend(), os.kill(os.getppid(), signal.SIGTERM), time.sleep(60)
    """
    result = run("--json --save calls.toml -m script", body)
    assert (result.status, json.loads(result.out)["calls"][0]["count"]) == (143, 2)
    assert len(workloads.load(tmp_path / "calls.toml")) == 1


@pytest.mark.parametrize("program", ["script.py", "-m script"])
def test_whatever_follows_the_program_is_the_programs(run, program):
    result = run(f"{program} --json --help -m 'a b' -- c", "print(sys.argv[1:], __name__)")
    assert result.out.startswith("['--json', '--help', '-m', 'a b', '--', 'c'] __main__")
    assert "No attention calls" in result.out


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("sys.exit(3)", 3, ""),
        ("sys.exit('halted')", 1, "halted"),
        ("raise KeyboardInterrupt", 130, ""),
    ],
)
def test_a_script_that_stops_early_keeps_its_status_and_its_report(run, ending, status, said):
    result = run("script.py", f"from neighbour import attend; attend(); {ending}")
    assert result.status == status and "q=(1,2,20,8)" in result.out
    assert said in result.err


def test_a_script_pickles_its_classes(run):
    assert run("script.py", "import pickle\nclass Own: pass\npickle.dumps(Own())").status == 0


def test_a_command_by_its_path(run):
    Path("job.sh").write_text("#!/bin/sh\nexit 7")
    Path("job.sh").chmod(0o700)
    assert run("./job.sh", "").status == 7
    assert run(f"{sys.executable} script.py", "sys.exit(5)").status == 5


def test_a_run_with_no_calls_keeps_an_earlier_recording(run):
    Path("calls.toml").write_text("# earlier")
    result = run("--save calls.toml script.py", "1 / 0")
    assert Path("calls.toml").read_text() == "# earlier" and "left as it was" in result.err


def test_the_users_own_sitecustomize_still_runs(run, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run("script.py", "").out.startswith("mine")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("missing.py", "no file or command missing.py"),
        (".", "is a directory"),
        ("--save nowhere/calls.toml script.py", "no folder"),
        ("--save script.py script.py", "the script itself"),
        ("--save script.py torchrun script.py", "the script itself"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(run, line, cause):
    result = run(line, "print('ran')")
    assert result.status == 2 and cause in result.err and not result.out
