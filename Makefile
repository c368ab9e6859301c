PYTHON ?= python$(shell cat .python-version)
# A command to run the tests under, such as an emulated CUDA device.
RUNNER ?=
ARGS ?=

VENV := .venv
BIN := $(VENV)/bin
# Prints torch's major CUDA version, or 12, which the tests can compile for without a GPU.
CUDA_MAJOR := $(BIN)/python -c 'import torch; print((torch.version.cuda or "12").split(".")[0])'

.PHONY: example test lint fuzz benchmark conda

example: $(VENV)/has-examples
	$(BIN)/python examples/gcn.py $(ARGS)

# Idle threads must not spin, since the tests fill the cores with processes.
test: $(VENV)/has-dev
	OMP_WAIT_POLICY=passive $(RUNNER) $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# 6,000 cases for each test and library: over 100,000 with the CPU libraries alone. Large calls get a tenth as many.
fuzz: $(VENV)/has-dev
	FUZZ_CASES=6000 $(RUNNER) $(BIN)/python -m pytest -n auto tests/test_fuzz.py tests/test_fuzz_large.py $(ARGS)

benchmark: $(VENV)/has-dev
	$(BIN)/python -m benchmarks $(ARGS)

conda:
	bash conda-recipe/build_and_test.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-examples: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[examples]'
	if command -v nvidia-smi; then $(BIN)/python -m pip install --quiet -e ".[cu$$($(CUDA_MAJOR))]"; fi
	touch $@

$(VENV)/has-dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	if [ "$$(uname)" = Linux ]; then $(BIN)/python -m pip install --quiet -e ".[cu$$($(CUDA_MAJOR))]"; fi
	touch $@ $(VENV)/has-examples
