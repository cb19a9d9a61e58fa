# `make dev && .venv/bin/pre-commit install`. The tools are those of .venv, as in `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: layers
        name: the order of the layers
        entry: make lint-imports
        language: system
        files: ^(attn_dispatch|backends)/.*\.py$
        pass_filenames: false
