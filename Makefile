PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-cuda test-arm test-newest gpu-check lint bench docs

demo: $(VENV)/.base
	$(BIN)/python -m lodtensor demo

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-cuda: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 -m "" tests/cuda

# These two run only tests that need no PyTorch. TESTS="..." picks others.
PORT_PACKAGES = hypothesis pytest pytest-xdist safetensors
KERNEL_TESTS = formulas int8 numerics sequence_ops
CORE_TESTS = cell compile files guards holders one_meaning promises tensor traces

# The newest Python that numba supports, from conda-forge unless NEWEST_PYTHON names one.
NEWEST = 3.14
NEWEST_PYTHON ?= $(or $(shell command -v python$(NEWEST)),$(VENV)/conda-$(NEWEST)/bin/python)

test-newest: TESTS = $(CORE_TESTS:%=tests/test_%.py)
test-newest: $(VENV)/$(NEWEST)/.ready
	$(VENV)/$(NEWEST)/bin/python -m pytest -n 2 --dist worksteal $(TESTS)

$(VENV)/conda-$(NEWEST)/bin/python:
	micromamba create -y -q -p $(abspath $(VENV))/conda-$(NEWEST) -c conda-forge python=$(NEWEST)

$(VENV)/$(NEWEST)/.ready: pyproject.toml | $(NEWEST_PYTHON)
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e . $(PORT_PACKAGES)
	touch $@

# Debian's arm64 Python, emulated. It needs `apt-get install qemu-user-static mmdebstrap`.
ARM = $(abspath $(VENV))/arm
ARM_CPU ?= neoverse-n1

test-arm: TESTS = $(KERNEL_TESTS:%=tests/test_%.py)
test-arm: $(ARM)/.ready
	PYTHONPATH=$(CURDIR) QEMU_CPU=$(ARM_CPU) NUMBA_CPU_NAME=$(ARM_CPU) \
		$(ARM)/usr/bin/emulated -m pytest $(TESTS)

# The script passes for the interpreter, so that the processes that tests start are emulated too.
$(ARM)/usr/bin/emulated:
	rm -rf $(ARM) && mkdir -p $(ARM)
	mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm $(ARM)
	printf '#!/bin/sh\nexec qemu-aarch64-static -L "%s" -0 "$$0" "%s" "$$@"\n' \
		$(ARM) $(ARM)/usr/bin/python3 > $@
	chmod +x $@

$(ARM)/.ready: pyproject.toml $(ARM)/usr/bin/emulated
	$(PYTHON) -m pip install -q --upgrade --target $(ARM)/usr/lib/python3/dist-packages \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--python-version 3.11 --only-binary :all: . $(PORT_PACKAGES)
	touch $@

# This installs nothing, so that it works offline. It needs the extras cuda and bench.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
ON_CARD = $(GPU_PYTHON) -m pytest -q --gpu
SANITIZE = compute-sanitizer --error-exitcode 1 --report-api-errors no --tool
LOOP_TESTS = tests/cuda/test_cells.py tests/cuda/test_teams.py -k "one_loop or real_size or split"

GPU_STAGES = gpu-tests gpu-memcheck gpu-racecheck gpu-synccheck gpu-bench
.PHONY: $(GPU_STAGES)

# A stage that fails does not stop the others, so that one run reports everything.
gpu-check:
	$(GPU_PYTHON) -c "from lodtensor.jit import arrays; print(arrays.gpu().card())"
	$(MAKE) --no-print-directory --keep-going -j1 $(GPU_STAGES)

gpu-tests:
	timeout 260 $(ON_CARD) -n auto --dist worksteal -m "" tests/cuda

gpu-memcheck:
	compute-sanitizer --version
	timeout 100 $(SANITIZE) memcheck $(ON_CARD) --no-pool \
		tests/cuda/test_ops.py tests/cuda/test_cells.py tests/cuda/test_bodies.py \
		tests/cuda/test_teams.py -k "not full_sizes"

gpu-racecheck:
	timeout 50 $(SANITIZE) racecheck $(ON_CARD) $(LOOP_TESTS)

gpu-synccheck:
	timeout 40 $(SANITIZE) synccheck $(ON_CARD) $(LOOP_TESTS)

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
