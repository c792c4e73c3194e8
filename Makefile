PYTHON ?= python3
VENV ?= .venv
DATA ?= data/multi30k
SCRIPT ?= h100_estimate
BIN = $(VENV)/bin
# XLA's GPU compiler and NVIDIA's assembler, apart from the rest, because JAX warns if it finds them without a GPU.
H100 = $(VENV)/h100
WITH_H100 = JAX_PLATFORMS=cpu PYTHONPATH="$(abspath $(H100))" PATH="$(abspath $(H100))/nvidia/cu13/bin:$$PATH"
TRAINING_SPEED = $(BIN)/python benchmarks/training_speed.py "$(DATA)" --peers allocator

.PHONY: demo test slow-test parity h100-test estimate benchmark lint install-gpu gpu-check

demo: $(VENV)/.has-dev
	$(BIN)/transformer-jax train

test: $(VENV)/.has-dev
	$(BIN)/pytest -q -n 2 -m "not slow and not parity and not browser and not h100"

# Whole runs, also on meshes and in several processes.
slow-test: $(VENV)/.has-dev
	$(BIN)/pytest -q -n 2 -m "slow and not parity"

# Against PyTorch, transformers and CTranslate2; the recipes; and in a real browser.
parity: $(VENV)/.has-dev $(VENV)/.has-parity $(VENV)/.has-recipes
	$(BIN)/pytest -q -n 2 -m "parity or browser"

# These two compile for H100s and need no GPU.
h100-test: $(H100)/.installed
	$(WITH_H100) $(BIN)/pytest -q -n 2 -m h100

estimate: $(H100)/.installed
	$(WITH_H100) $(BIN)/python benchmarks/$(SCRIPT).py $(ARGS)

# The speed tables of docs/benchmarks.md. Run nothing else meanwhile.
benchmark: $(VENV)/.has-dev $(VENV)/.has-parity | $(DATA)
	$(TRAINING_SPEED) --steps 12 --rounds 12
	$(TRAINING_SPEED) --paragraphs 20 --rounds 4
	$(TRAINING_SPEED) --size base --steps 3 --rounds 4
	$(BIN)/python benchmarks/fine_tuning_speed.py "$(DATA)"
	$(BIN)/python benchmarks/decoding_speed.py google-t5/t5-small "$(DATA)/val.en.gz" "$(DATA)/val.de.gz" \
		--source-prefix "translate English to German:" --engines ours ctranslate2 ctranslate2_workers --sentences 200

$(DATA): | $(VENV)/.has-dev
	$(BIN)/transformer-jax download multi30k "$@"

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install-gpu: $(VENV)/.has-dev $(VENV)/.has-parity $(VENV)/.has-cuda13

gpu-check: $(VENV)/.has-dev
	$(BIN)/python benchmarks/gpu_check.py "$(DATA)" $(ARGS)

$(H100)/.installed: $(VENV)/.has-dev
	version=$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)") && \
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(H100) \
		jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version "nvidia-cuda-nvcc==13.*" "nvidia-nvvm==13.*"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
