"""The plugin of docs/plugins.md, installed by pip and found through its entry point."""

import re
import subprocess
import sys

import pytest

from tests.installs import ROOT, python


@pytest.mark.any_torch
def test_the_documented_plugin_installs_and_runs(tmp_path):
    page = (ROOT / "docs" / "plugins.md").read_text()
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    for name, text in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (project / name).write_text(text)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, project]
    subprocess.run(pip, check=True)
    script = """
        from tests.oracle import assert_matches
        from tests.problems import on, qkv
        from attn_dispatch.doctor import probe

        assert_matches(on("tiny"), *qkv((2, 2, 9, 16), kv_len=12), is_causal=True)
        print(probe.run("tiny").status)
    """
    assert python(script, site).stdout == "ok\n"
