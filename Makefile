# Each target but gpu-check sets up its own virtual environment and builds what is out of date.
PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
ACTIVE_PATH := $(PATH)
export PATH := $(abspath $(VENV))/bin:$(PATH)
PY := $(VENV)/bin/python

CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# glibc keeps freed memory, so that the benchmark compares kernels and not page faults.
WARM_ALLOCATOR := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184

.PHONY: run test test-slow test-models test-large test-install test-emulated test-cuda-build gpu-check bench bench-overhead bench-models build lint tidy format clean

run: build
	$(PY) -m torch_normops

test: build
	$(PY) -m pytest -q $(ARGS)

test-slow: build
	$(PY) -m pytest -q -m slow $(ARGS)

test-models: build $(VENV)/.models
	$(PY) -m pytest -q -m models $(ARGS)

test-large: build
	$(PY) -m pytest -q -m large

test-install: $(VENV)/.dev
	$(PY) -m pytest -q -m install $(ARGS)

test-emulated: build
	$(MAKE) -j$$(nproc) -f tests/emulator/Makefile
	$(PY) -m pytest -q tests/emulator $(ARGS)

# The kernels are always compiled afresh, because the tests read what the compiler says of them.
test-cuda-build: export PATH := $(abspath $(CUDA_VENV))/bin:$(ACTIVE_PATH)
test-cuda-build: $(CUDA_VENV)/.ready
	@rm -rf build/cuda/kept build/cuda/temp*/csrc/cuda/kernels
	@mkdir -p build/cuda/kept
	NORMOPS_CUDA=1 TORCH_CUDA_ARCH_LIST="8.0;9.0" \
	NVCC_APPEND_FLAGS="-Xptxas=-v --keep --keep-dir=$(abspath build/cuda/kept)" \
	python setup.py build --build-lib build/cuda --build-temp build/cuda/temp \
		> build/cuda/build.log 2>&1 || { cat build/cuda/build.log; exit 1; }
	python -m pytest -q -o "pythonpath=build/cuda tests" tests/cuda_build

gpu-check: export PATH := $(ACTIVE_PATH)
gpu-check:
	$(PYTHON) tests/gpu_check.py

bench: build $(VENV)/.bench
	$(WARM_ALLOCATOR) $(PY) -m benchmarks.run $(ARGS)

bench-overhead: build
	$(PY) -m benchmarks.overhead $(ARGS)

bench-models: build $(VENV)/.models
	$(WARM_ALLOCATOR) $(PY) -m benchmarks.models $(ARGS)

# ninja prints each long command line, so the log is shown only if the build fails.
build: $(VENV)/.dev
	@echo "Building (a few minutes the first time; the log is build/build.log)"
	@mkdir -p build
	@$(PY) setup.py build_ext --inplace > build/build.log 2>&1 || { cat build/build.log; exit 1; }

lint: $(VENV)/.lint
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(CXX_FILES)

tidy: $(VENV)/.lint
	.ci/tidy

format: $(VENV)/.lint
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist *.egg-info torch_normops/*.so torch_normops/_build.json

$(PY):
	$(PYTHON) -m venv $(VENV)

$(CUDA_VENV)/.ready: requirements-cuda.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet -r $<
	@touch $@

$(VENV)/.lint $(VENV)/.bench $(VENV)/.models: $(VENV)/.dev
$(VENV)/.%: requirements-%.txt | $(PY)
	$(PY) -m pip install --quiet -r requirements-$*.txt
	@touch $@
