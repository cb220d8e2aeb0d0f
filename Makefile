# Needs only Python 3.11 or newer. Everything is installed into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist loadfile

.PHONY: demo test lint benchmark

# make demo TEXT=book.txt
demo: $(VENV)/.demo
	$(BIN)/python docs/examples/char_language_model.py $(if $(TEXT),"$(TEXT)")

# Tests of PyTorch files are skipped unless torch has been installed as well.
test: $(VENV)/.test
	$(PYTEST) --ignore tests/multi_device
	JAX_NUM_CPU_DEVICES=4 $(PYTEST) tests/multi_device

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/.demo
	$(BIN)/python -m benchmarks $(SUITES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e '.[tf]'
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e '.[test,dev,tf,onnx,examples]'
	touch $@
