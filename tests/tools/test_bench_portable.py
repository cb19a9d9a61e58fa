import pytest

pytest.importorskip("triton")

from tools import bench_portable


def test_an_unknown_case_is_named(capsys):
    with pytest.raises(SystemExit):
        bench_portable.main(["lama-8k"])
    assert "lama-8k" in capsys.readouterr().err


@pytest.mark.gpu
def test_it_compares_without_gluon(capsys, monkeypatch):
    monkeypatch.setattr("attn_dispatch.backends._runtime.launch.gluon_kernel", None)
    bench_portable.main(["causal-256", "--seconds", "0"])
    assert capsys.readouterr().out.endswith("times flash's speed\n")
