"""The benchmark of continuous batching, in its small form."""

import pytest

from tools import bench_batching


def test_it_compares_tokens_and_skips_what_fails(capsys, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda *_: 0)
    broken = bench_batching.Contender("broken", "no_such_attention")
    contenders = [broken, *bench_batching.contenders(has_gpu=False)]
    monkeypatch.setattr(bench_batching, "contenders", lambda has_gpu: contenders)
    assert bench_batching.main(["--tiny", "--skip", "eager"]) == 0
    heading, failed, ours, sdpa, verdict = capsys.readouterr().out.splitlines()
    tokens = heading.split()[-2]
    assert "failed: ValueError" in failed
    assert f"100.0% of {tokens} tokens are eager's choice" in ours
    assert sdpa.endswith("5 of 5 answers equal ours")
    assert verdict.endswith("times the fastest other, sdpa")


def test_lengths_are_checked(capsys):
    with pytest.raises(SystemExit):
        bench_batching.main(["--tiny", "--prompt", "9", "3"])
    assert "LEAST <= MOST" in capsys.readouterr().err
