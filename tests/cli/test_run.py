import json
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.nn.functional as F

from attn_dispatch import torch_private
from attn_dispatch.bench import workloads
from attn_dispatch.cli import main

PRELUDE = """
import os, sys, threading
import torch
from torch.nn.functional import scaled_dot_product_attention

def attend(length=20):
    x = torch.randn(1, 2, length, 8)
    return scaled_dot_product_attention(x, x, x, is_causal=True)
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line, body="attend()"):
        Path("script.py").write_text(PRELUDE + textwrap.dedent(body))
        argv, path = sys.argv[:], sys.path[:]
        with pytest.raises(SystemExit) as stop:
            main(["run", *shlex.split(line)])
        assert (sys.argv, sys.path, F.scaled_dot_product_attention) == (
            argv,
            path,
            torch_private.sdpa,
        )
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return command


def test_the_report_follows_the_scripts_output(run):
    result = run("script.py", "[attend(n) for n in (20, 21, 24, 100)]; print('done')")
    done, _, _, first, *rest = result.out.splitlines()
    assert (result.status, done, first.split()[0]) == (0, "done", "3")
    assert first.endswith("cpu float32 q=(1,2,20..24,8) kv=(1,2,20..24,8) causal")
    assert any("q=(1,2,100,8)" in line for line in rest)


def test_whatever_follows_the_script_is_the_scripts(run):
    result = run("script.py --json --help -x 'a b' -- c", "print(sys.argv[1:], __name__)")
    assert result.out.startswith("['--json', '--help', '-x', 'a b', '--', 'c'] __main__")
    assert "No attention calls" in result.out


def test_json_stands_alone_and_counts_every_thread(run):
    body = """
        threads = [threading.Thread(target=attend) for _ in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print("noise")
    """
    result = run("--json script.py", body)
    assert sum(row["count"] for row in json.loads(result.out)["calls"]) == 3
    assert "noise" in result.err


@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit(3)", 3), ("sys.exit('no')", "no"), ("1 / 0", 1), ("raise KeyboardInterrupt", 130)],
)
def test_a_script_that_stops_early_keeps_its_status_and_its_report(run, ending, status):
    result = run("script.py", f"attend(); {ending}")
    assert result.status == status and "q=(1,2,20,8)" in result.out
    assert ("ZeroDivisionError" in result.err) == (status == 1)


def test_saved_calls_are_a_workloads_file(run, tmp_path):
    run("--save calls.toml script.py", "attend(); os.mkdir('away'); os.chdir('away')")
    (case,) = workloads.load(tmp_path / "calls.toml")
    assert (case.spec.shape, case.spec.causal) == ((1, 2, 2, 20, 20, 8), True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("missing.py", "missing.py"),
        (".", "is a directory"),
        ("--save nowhere/calls.toml script.py", "no folder"),
        ("--save script.py script.py", "the script itself"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(run, line, cause):
    result = run(line, "print('ran')")
    assert result.status == 2 and cause in result.err and not result.out


@pytest.mark.any_torch
def test_a_script_finds_its_neighbours_and_pickles_its_classes(tmp_path):
    (tmp_path / "neighbour.py").write_text("LENGTH = 33")
    body = (
        "import neighbour, pickle\nclass Own: pass\npickle.dumps(Own())\nattend(neighbour.LENGTH)"
    )
    script = tmp_path / "saved on windows.py"
    script.write_text(PRELUDE + body, encoding="utf-8-sig", newline="\r\n")
    command = [sys.executable, "-m", "attn_dispatch.cli", "run", script]
    assert "q=(1,2,33,8)" in subprocess.check_output(command, text=True)
