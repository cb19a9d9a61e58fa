# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.package
	$(BIN)/attn-dispatch demo

test: .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.package
