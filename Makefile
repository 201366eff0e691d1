PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-cuda gpu-check lint bench docs

demo: $(VENV)/.base
	$(BIN)/python -m lodtensor demo

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2

test-cuda: $(VENV)/.test
	$(BIN)/python -m pytest tests/cuda

# This installs nothing, so that it works offline. It needs the extras cuda and bench.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
ON_CARD = $(GPU_PYTHON) -m pytest -q --gpu
SANITIZE = compute-sanitizer --error-exitcode 1 --report-api-errors no --tool

GPU_STAGES = gpu-tests gpu-memcheck gpu-racecheck gpu-synccheck gpu-bench
.PHONY: $(GPU_STAGES)

# A stage that fails does not stop the others, so that one run reports everything.
gpu-check:
	$(GPU_PYTHON) -c "from lodtensor.jit import arrays; print(arrays.gpu().card())"
	$(MAKE) --no-print-directory --keep-going -j1 $(GPU_STAGES)

gpu-tests:
	timeout 260 $(ON_CARD) tests/cuda

gpu-memcheck:
	compute-sanitizer --version
	timeout 100 $(SANITIZE) memcheck $(ON_CARD) --no-pool \
		tests/cuda/test_ops.py tests/cuda/test_cells.py tests/cuda/test_bodies.py -k "not full_sizes"

gpu-racecheck:
	timeout 50 $(SANITIZE) racecheck $(ON_CARD) tests/cuda/test_cells.py -k "one_loop or real_size"

gpu-synccheck:
	timeout 40 $(SANITIZE) synccheck $(ON_CARD) tests/cuda/test_cells.py -k "one_loop or real_size"

gpu-bench:
	timeout 140 $(GPU_PYTHON) -m pytest -q --benchmark-quiet bench/test_cuda.py

lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m pytest bench -q --benchmark-quiet

docs: $(VENV)/.base
	$(BIN)/python docs/build_api.py > docs/api.md

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
