PYTHON ?= python3
VENV ?= .venv
DATA ?= data/multi30k
BIN = $(VENV)/bin

.PHONY: demo test parity lint install-gpu gpu-check

demo: $(VENV)/.has-dev
	$(BIN)/transformer-jax train

test: $(VENV)/.has-dev
	$(BIN)/pytest -q -n 2 -m "not parity and not browser"

# Against PyTorch, transformers and CTranslate2, and in a real browser.
parity: $(VENV)/.has-dev $(VENV)/.has-parity
	$(BIN)/pytest -q -n 2 -m "parity or browser"

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install-gpu: $(VENV)/.has-dev $(VENV)/.has-parity $(VENV)/.has-cuda

gpu-check: $(VENV)/.has-dev $(VENV)/.has-parity
	$(BIN)/python benchmarks/gpu_check.py "$(DATA)"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
