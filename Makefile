# Each target installs what it needs into .venv. VENV=path uses that environment as it is.
PYTHON ?= python3
VENV = .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n 2
needs = $(if $(filter .venv,$(VENV)),$(addprefix .venv/installed-,$(1)))

EMULATION = qemu-user $(foreach t,aarch64-linux-gnu arm-linux-gnueabihf riscv64-linux-gnu,gcc-$(t)) \
    $(foreach a,arm64 armhf riscv64,libc6-dev-$(a)-cross)
install = dpkg --status $(1) > /dev/null 2>&1 || \
    (apt-get update && apt-get install --yes --no-install-recommends $(1))

.PHONY: chart demo demo-phonemes emulation fuzz gpu-check gpu-wheels layer-table lint matrix-check stress test test-full versions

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
	$(PYTEST) -m "not slow and not platforms"

test-full: lint emulation $(call needs,full openvino)
	$(PYTEST) -m "not platforms"

emulation:
	$(call install,$(EMULATION))

include tools/platforms/platforms.mk

chart:
	$(PYTHON) benchmarks/chart.py > docs/speed.svg

layer-table: $(call needs,full openvino)
	mkdir -p build
	for threads in 1 2; do \
	    $(BIN)/recurra bench stream sequence batch ragged train train-ragged drop-in float16 int8 \
	        --threads $$threads --json > build/bench$$threads.json || exit; \
	done
	$(BIN)/python benchmarks/layer_table.py build/bench1.json build/bench2.json

# Each feature once, on the oldest and on the newest releases that pyproject.toml allows (12 GB).
versions:
	$(or $(OLDEST),python3.11) tests/support/versions.py oldest build/oldest
	$(or $(NEWEST),python3.13) tests/support/versions.py newest build/newest

# On a processor with AMX or bfloat16 dot products: tests their real instructions, and times them.
matrix-check: $(call needs,dev)
	$(BIN)/python -m pytest tests/backends/cpu/test_matrix_engines.py tests/torch/test_bfloat16.py
	$(BIN)/python benchmarks/matrix_engines.py $(ARGS)

stress: $(call needs,dev)
	$(BIN)/python tests/support/stress.py $(ARGS)

fuzz: $(call needs,dev)
	$(BIN)/python tests/support/file_fuzzer.py $(ARGS)

# These two need no .venv. Fetch the wheels where there is a network, and take .whl to the GPU.
gpu-wheels:
	rm -rf .whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
	    $(foreach n,17 24 27 28,--platform manylinux_2_$(n)_x86_64) --platform manylinux2014_x86_64 \
	    --dest .whl --requirement tools/gpu_check/wheels.txt

gpu-check:
	$(if $(wildcard .whl/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile \
	    --upgrade --target build/site .whl/*.whl)
	PYTHONPATH=build/site:src:tests/support:tests/backends/cuda $(PYTHON) -m tools.gpu_check $(ARGS)

.venv/installed-core: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet "pip>=25.1"
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/installed-openvino: PIP_FLAGS = --no-deps
.venv/installed-%: .venv/installed-core
	.venv/bin/python -m pip install --quiet $(PIP_FLAGS) --group $*
	touch $@
