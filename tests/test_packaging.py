"""What users install holds everything, and runs away from the clone."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {
    "attn_dispatch": "attn_dispatch",
    "backends": "attn_dispatch/backends",
    "configs": "attn_dispatch/configs",
}


@pytest.mark.any_torch
def test_a_wheel_holds_every_file_and_runs_the_demo_from_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    wanted = {
        f"{packaged}/{file.relative_to(source / folder).as_posix()}"
        for folder, packaged in FOLDERS.items()
        for file in (source / folder).rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert not wanted - set(wheel.namelist())
        wheel.extractall(site)
    demo = subprocess.run(
        [sys.executable, "-m", "attn_dispatch", "demo", "--json", "--device", "cpu"],
        cwd=site,  # first on the path, ahead of any other install
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    assert json.loads(demo.stdout)
