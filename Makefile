# Each target installs what it needs into .venv. VENV=path uses that environment as it is.
PYTHON ?= python3
VENV = .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n 2
needs = $(if $(filter .venv,$(VENV)),$(addprefix .venv/installed-,$(1)))

.PHONY: demo demo-phonemes lint test test-full

demo: $(call needs,demo)
	$(BIN)/python examples/char_model.py

demo-phonemes: $(call needs,core)
	$(BIN)/python examples/phonemes.py

lint: $(call needs,dev)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m "not slow"

test-full: lint $(call needs,full openvino)
	$(PYTEST)

.venv/installed-core: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet "pip>=25.1"
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/installed-openvino: PIP_FLAGS = --no-deps
.venv/installed-%: .venv/installed-core
	.venv/bin/python -m pip install --quiet $(PIP_FLAGS) --group $*
	touch $@
