# Every target sets up what it needs: in .venv, or with TORCH=2.11 in .venv-2.11.
PYTHON ?= python3
TORCH ?=
PYTEST_ARGS ?=

VENV := .venv$(if $(TORCH),-$(TORCH))
BIN := $(VENV)/bin
PINS := $(if $(TORCH),'torch==$(TORCH).*')
# The oldest torch is tested with the oldest transformers.
DEV_PINS := $(PINS) $(if $(filter 2.11,$(TORCH)),'transformers==5.17.*')

.PHONY: demo test lint lint-imports dev newest

demo: $(VENV)/.package
	@$(BIN)/attn-dispatch demo

test: dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

lint: dev lint-imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The linter reads folders, so it gets a copy with backends/ inside the package, as installed.
lint-imports: dev
	rm -rf build/imports && mkdir -p build/imports
	cp -R attn_dispatch build/imports && cp -R backends build/imports/attn_dispatch
	cd build/imports && "$(abspath $(BIN))/lint-imports" --no-cache --config ../../pyproject.toml

dev: $(VENV)/.dev

# Moves an existing .venv to today's releases, and fails if pip offers only an older torch.
newest: | $(BIN)/pip
	$(BIN)/pip install --upgrade -r requirements-newest.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, torch takes some minutes."
	@$(BIN)/pip install --quiet --disable-pip-version-check $(PINS) -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(DEV_PINS) -e '.[dev]'
	touch $@ $(VENV)/.package
