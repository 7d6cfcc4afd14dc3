# Every target sets up what it needs, in .venv and build/.
PYTHON ?= $(firstword $(shell for p in python3.12 python3.13 python3.14 python3 \
	$(wildcard $(HOME)/.pyenv/versions/3.1[234]*/bin/python); do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$p; done))
ORT ?= $(if $(shell nvidia-smi -L 2>/dev/null),onnxruntime-gpu,onnxruntime)==1.30.0
JOBS ?= $(shell nproc)
FUZZERS ?= cubin expr op safetensors
FUZZ_CXX ?= clang++-16
FUZZ_SECONDS ?= 1200
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY ?= 1

NATIVE := CMakeLists.txt $(shell find cmake include src -type f -not -name '*.pyc')
CXX_FILES := $(shell find benchmarks examples include src tests -name '*.[ch]pp' -o -name '*.[ch]')
CUDA_FILES := $(shell find kernels tests/simulator -name '*.cu' -o -name '*.cuh')
SIDE_ENVIRONMENTS := $(foreach group,languages servers tirx,.venv/$(group)/installed)

.PHONY: demo check test packages cpp-tests style lint format bench cpp sanitize fuzz clean
.PHONY: test-languages test-servers test-tirx bytecode

demo: .venv/installed
	$(BIN)/python examples/demo.py

# The quick loop.
check: style cpp-tests bytecode
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal -q -m 'not tensorrt and not gpu' tests/core tests/released

test: bytecode cpp-tests sanitize $(SIDE_ENVIRONMENTS) .venv/cuda
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal
	$(MAKE) --no-print-directory --output-sync -j 2 test-languages test-servers test-tirx

# The tests run side by side, so threads within PyTorch would only get in each other's way.
check test: export OMP_NUM_THREADS ?= 1

test-languages: .venv/installed .venv/languages/installed
	.venv/languages/bin/python -m pytest -n $(JOBS) --dist loadfile tests/environments/languages

test-servers: .venv/installed .venv/servers/installed
	.venv/servers/bin/python -m pytest tests/environments/servers

test-tirx: .venv/installed .venv/tirx/installed .venv/cuda
	CUDA_PATH="$(CURDIR)/.venv/cuda" .venv/tirx/bin/python -m pytest -n $(JOBS) tests/environments/tirx

# Many tests start a new Python, which compiles the package afresh if it may not write bytecode.
bytecode: .venv/installed
	$(BIN)/python -m compileall -q python kernels

packages: .venv/installed cpp
	$(BIN)/python -m pytest tests/environments/packages

cpp-tests: cpp
	$(BIN)/ctest --test-dir build/cpp --output-on-failure -j $(JOBS)

style: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

lint: style cpp
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES) $(CUDA_FILES)
	cp build/cpp/_native.pyi python/kernship/
	$(BIN)/mypy
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p build/cpp

format: .venv/dependencies
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES) $(CUDA_FILES)

bench: .venv/installed
	$(BIN)/python benchmarks/run.py

cpp: .venv/dependencies
	$(BIN)/cmake -S . -B build/cpp -G Ninja -DKERNSHIP_TESTS=ON -DKERNSHIP_PYTHON=ON \
		-DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" \
		-DTENSORRT_INCLUDE_DIR="$$(echo "$(CURDIR)"/.venv/lib/*/site-packages/kernel_lens/include/tensorrt)"
	$(BIN)/cmake --build build/cpp -j $(JOBS)

sanitize: cpp
	$(BIN)/cmake --build build/cpp -j $(JOBS) --target sanitize

fuzz: .venv/dependencies
	$(BIN)/cmake -S . -B build/fuzz -G Ninja -DKERNSHIP_TESTS=ON -DKERNSHIP_LIBFUZZER=ON \
		-DCMAKE_CXX_COMPILER=$(FUZZ_CXX) -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	$(BIN)/cmake --build build/fuzz -j $(JOBS) --target $(FUZZERS:=_fuzzer)
	cd build/fuzz && for name in $(FUZZERS); do mkdir -p corpus/$$name && \
		tests/fuzz/$${name}_fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=10 corpus/$$name || exit 1; done

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "kernship needs Python 3.12 or later; pass PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/dependencies: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -r pyproject.toml --group dev '$(ORT)'
	touch $@

.venv/installed: .venv/dependencies $(NATIVE)
	$(BIN)/uv pip install --python $(BIN)/python --no-build-isolation --no-deps --reinstall \
		--config-settings build-dir=build/dev --editable .
	touch $@

# These groups need other releases of TVM, the CUDA toolkit or protobuf than each other. So each gets
# an environment that sees the main one's packages behind its own.
.venv/%/installed: .venv/dependencies
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	printf '%s\n' torch cuda-python ml-dtypes numpy > $(@D)/inherited
	$(BIN)/uv pip install --python $(@D)/bin/python --compile-bytecode --excludes $(@D)/inherited --group $*
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(@D)/lib/*/site-packages)/zz_main.pth"
	touch $@

# PyPI's CUDA headers, laid out as the toolkit that TVM looks for.
.venv/cuda: | .venv/dependencies
	mkdir -p $@/targets
	cd $@/targets && ln -s ../../lib/*/site-packages/nvidia/cu13 x86_64-linux

clean:
	rm -rf .venv build
