# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint lint-imports

demo: .venv/.package
	$(BIN)/attn-dispatch demo

test: .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/.dev lint-imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The linter reads folders, so it gets a copy with backends/ inside the package, as installed.
lint-imports: .venv/.dev
	rm -rf build/imports && mkdir -p build/imports
	cp -R attn_dispatch build/imports && cp -R backends build/imports/attn_dispatch
	cd build/imports && "$(abspath $(BIN))/lint-imports" --no-cache --config ../../pyproject.toml

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.package
