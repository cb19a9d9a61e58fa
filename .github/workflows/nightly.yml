# Finds out that the next torch or Triton breaks us before it is released.
name: Nightly torch

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # A CUDA build, because it brings the Triton and the NVRTC that the tests compile with.
      - run: |
          python -m venv .venv
          .venv/bin/pip install --pre torch --index-url https://download.pytorch.org/whl/nightly/cu132
      - run: make dev
      - name: Installing the rest kept the nightly torch
        run: .venv/bin/pip show torch | grep '^Version:.*dev'
      - run: make demo test
