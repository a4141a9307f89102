PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Without bytecode, each process that a test starts compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

INTERPRETER := $(or $(wildcard $(BIN)/python),$(PYTHON))
ifneq ($(shell $(INTERPRETER) -c 'import sys; print(sys.version_info >= (3, 15))' 2>/dev/null),True)
$(error Turnkeep needs Python 3.15 or newer, and $(INTERPRETER) is not. Delete $(VENV) if it exists, and run: make PYTHON=python3.15)
endif

.PHONY: demo test test-services lint bench

demo: $(VENV)/.installed
	@$(BIN)/turnkeep demo $(if $(MODEL),--model '$(MODEL)')

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n auto

test-services: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m services --timeout 1200

lint: $(VENV)/.installed-dev node_modules/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

bench: $(VENV)/.installed-dev
	$(BIN)/python -m pip install -q --disable-pip-version-check uv
	PATH="$(CURDIR)/$(BIN):$$PATH" benchmarks/against_peers/setup_venvs.sh "$(CURDIR)"
	$(BIN)/python benchmarks/against_peers/run.py --modes durable
	$(BIN)/python benchmarks/against_peers/ratios.py
	$(BIN)/python benchmarks/against_peers/crash.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[dev]'
	@touch $@ $(VENV)/.installed

node_modules/.installed: package.json
	npm install --silent --no-package-lock --no-audit --no-fund
	@touch $@
