# Each target sets up what it needs in .venv. TORCH picks a release, as in `make test TORCH=torch==2.13.0`.
PYTHON ?= python3
TORCH ?= torch
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?

BIN := .venv/bin
CPP := $(shell find torch_ferrum/csrc tests/sanitizers -name "*.cpp" -o -name "*.h")
METAL := $(wildcard torch_ferrum/mps/*.metal torch_ferrum/mps/*.h tests/support/metal_emulator/native/*)
OLDEST_PYTHON := $(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)

# Fails, with the advice $(2), unless $(1) is a Python that is new enough.
require-python = @$(1) -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(OLDEST_PYTHON)".split("."))))' \
	|| { echo "torch_ferrum needs Python $(OLDEST_PYTHON) or later, and $(1) is not. $(2)" >&2; exit 1; }

.PHONY: run test oldest-triton sanitize lint kernels

run: .venv/installed-models kernels
	$(BIN)/ferrum generate "$(PROMPT)" --model $(MODEL) $(ARGS)

# The processes share the cores, so their idle threads must not spin. ARGS="-n 0" keeps to one.
test: .venv/installed-dev kernels
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

# The tests compile with the newest Triton, whose language accepts more.
oldest-triton: .venv/installed-dev kernels .venv/oldest/triton
	PYTHONPATH=.venv/oldest $(BIN)/python -m pytest tests/backends/test_triton_offline.py tests/backends/test_triton_runtime.py -n auto $(ARGS)

sanitize: .venv/installed-dev kernels
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/sanitizers/check_kernels.py -n auto --dist loadgroup $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP) $(METAL)

kernels: .venv/installed-tools
	$(BIN)/python setup.py --quiet build_ext --inplace

.venv/oldest/triton: | .venv/installed-tools
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/oldest "triton==3.6.*"

.venv/installed-tools:
	$(call require-python,$(PYTHON),Name another as in: make PYTHON=python$(OLDEST_PYTHON))
	test -d .venv || $(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(call require-python,$(BIN)/python,Remove .venv and try again.)
	$(BIN)/python -m pip install --quiet "setuptools>=77" ninja
	touch $@

.venv/installed-models .venv/installed-dev: .venv/installed-%: .venv/installed-tools pyproject.toml
	$(call require-python,$(BIN)/python,Remove .venv and try again.)
	$(BIN)/python -m pip install --no-build-isolation "$(TORCH)" --editable ".[$*]"
	touch $@
