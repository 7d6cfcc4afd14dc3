# Every target sets up what it needs, in .venv and build/.
PYTHON ?= $(firstword $(shell for p in python3.12 python3.13 python3.14 python3 \
	$(wildcard $(HOME)/.pyenv/versions/3.1[234]*/bin/python); do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$p; done))
ORT ?= $(if $(shell nvidia-smi -L 2>/dev/null),onnxruntime-gpu,onnxruntime)==1.30.0
JOBS ?= $(shell nproc)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

NATIVE := CMakeLists.txt $(shell find cmake include src -type f -not -name '*.pyc')
CXX_FILES := $(shell find benchmarks examples include src tests -name '*.[ch]pp' -o -name '*.h')

.PHONY: demo test lint format bench cpp clean

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed cpp
	$(BIN)/ctest --test-dir build/cpp --output-on-failure -j $(JOBS)
	$(BIN)/python -m pytest -n $(JOBS)

lint: .venv/installed cpp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	cp build/cpp/_native.pyi python/kernship/
	$(BIN)/mypy
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p build/cpp

format: .venv/dependencies
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

bench: .venv/installed
	$(BIN)/python benchmarks/run.py

cpp: .venv/dependencies
	$(BIN)/cmake -S . -B build/cpp -G Ninja -DKERNSHIP_TESTS=ON -DKERNSHIP_PYTHON=ON \
		-DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	$(BIN)/cmake --build build/cpp -j $(JOBS)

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

clean:
	rm -rf .venv build
