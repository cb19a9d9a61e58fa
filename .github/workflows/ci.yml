name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: torch ${{ matrix.torch || 'newest' }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        torch: ["", "2.11"]
    env:
      TORCH: ${{ matrix.torch }}
      PIP_NO_CACHE_DIR: "1" # torch's CUDA build is large, and the runner's disk is not
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.torch == ''
        run: make newest lint
      - run: make demo test
