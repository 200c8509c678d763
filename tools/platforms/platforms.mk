# `make test-platforms`: other systems and processors, from x86-64 Debian 12 with micromamba.
# Each part can be made alone. PLATFORMS is the folder for their Pythons.
PLATFORMS = build/platforms
PARTS = test-exports test-windows test-arm test-macos test-conda test-workflow
TOOLS = qemu-system-arm wine wine64 gcc-mingw-w64-x86-64-win32 clang-19 lld-19 llvm-19 nodejs chromium
pytest_on = tools/platforms/python.sh $(1) $(PLATFORMS) -m pytest -p no:cacheprovider \
    -m "not slow and not platforms" $(ARGS)

# Under qemu a kernel takes seconds to compile, so Arm gets what depends on the processor.
# qemu 7.2 aborts when a forked child starts a thread.
RUNTIME = -k "not forked" tests/base/test_system.py tests/jit/test_loading.py tests/train/test_threads.py \
    tests/backends/cpu/test_algorithms.py tests/stack/test_weight_dtypes.py \
    tests/onnx/whole/test_session.py::test_arrays_of_any_strides
ARM = $(RUNTIME) tests/jit/test_cache.py tests/backends/cpu/test_functions.py \
    tests/net/test_stream.py tests/onnx/test_sweep.py

.PHONY: test-platforms platform-tools $(PARTS)

test-platforms: $(PARTS)

test-exports: $(PLATFORMS)/windows.ready $(call needs,dev)
	WINEPREFIX=$(abspath $(PLATFORMS))/wine $(BIN)/python -m pytest -m platforms $(ARGS)

test-windows: $(PLATFORMS)/windows.ready
	$(call pytest_on,windows) --sample 2

test-arm: $(PLATFORMS)/arm.ready
	$(call pytest_on,arm) --sample 1 $(ARM)

test-macos: $(PLATFORMS)/arm.ready
	$(call pytest_on,arm) --sample 1 -p as_macos $(RUNTIME)

test-conda: $(PLATFORMS)/conda.ready
	$(call pytest_on,conda) --sample 2 tests/base tests/onnx/test_session.py tests/onnx/test_sweep.py

test-workflow: $(PLATFORMS)/actionlint.ready
	$(PLATFORMS)/actionlint/bin/actionlint .github/workflows/*.yml

platform-tools: emulation
	$(call install,$(TOOLS))

$(PLATFORMS)/%.ready: | platform-tools $(call needs,core)
	PYTHON=$(abspath $(BIN))/python tools/platforms/setup.sh $* $(PLATFORMS)
