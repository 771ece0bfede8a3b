# Each target but gpu-check sets up its own virtual environment and builds what is out of date.
PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
ACTIVE_PATH := $(PATH)
export PATH := $(abspath $(VENV))/bin:$(PATH)
PY := $(VENV)/bin/python
# Most modules of torch and the others are never imported, so each is compiled on first use.
PIP_INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

CORES := $(shell getconf _NPROCESSORS_ONLN)
# Workers share the cores, so OpenMP threads must sleep between kernels instead of spinning.
PYTEST := OMP_WAIT_POLICY=passive $(PY) -m pytest -q
PARALLEL_PYTEST := $(PYTEST) -n auto --maxprocesses 4 --dist worksteal
CASES ?= 100000
SEED ?= $(shell date +%s)
# glibc keeps freed blocks of up to 32 MB, whose page faults took up to a third of the tests' time.
build tidy test test-%: export MALLOC_MMAP_THRESHOLD_ := 33554432
build tidy test test-%: export MALLOC_TRIM_THRESHOLD_ := 1073741824
build test test-%: export PYTHONPATH := $(abspath tests/startup)$(addprefix :,$(PYTHONPATH))

CXX_FILES := $(shell find benchmarks csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# glibc keeps freed memory, so that the benchmark compares kernels and not page faults.
WARM_ALLOCATOR := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184

.PHONY: run build wheel clean lint tidy format figures
.PHONY: bench bench-overhead bench-linear bench-models bench-backend gpu-check
.PHONY: test test-slow test-models test-large test-long test-install test-sanitized test-planted
.PHONY: test-platforms test-avx512 test-matrix test-emulated test-cuda-build

run: build
	$(PY) -m torch_normops

test: build $(VENV)/.bench
	$(PARALLEL_PYTEST) $(ARGS)

test-slow: build $(VENV)/.bench
	$(PARALLEL_PYTEST) -m slow $(ARGS)

test-models: build $(VENV)/.models
	$(PYTEST) -m models $(ARGS)

# A failure keeps its tensors alive, so a second test would run out of memory.
test-large: build
	THP_MEM_ALLOC_ENABLE=1 $(PYTEST) --exitfirst -m large $(ARGS)

test-long: build
	NORMOPS_TEST_CASES=$(CASES) NORMOPS_TEST_SEED=$(SEED) $(PARALLEL_PYTEST) -m long $(ARGS)

test-install: $(VENV)/.dev
	$(PYTEST) -m install $(ARGS)

test-sanitized: build
	$(MAKE) -j$(CORES) -f tests/sanitized/Makefile
	$(PARALLEL_PYTEST) tests/sanitized $(ARGS)

test-planted: build
	$(PARALLEL_PYTEST) tests/planted $(ARGS)

test-platforms: build
	$(MAKE) -j$(CORES) -f tests/platforms/aarch64/Makefile
	$(PARALLEL_PYTEST) tests/platforms $(ARGS)

test-avx512: build
	$(MAKE) -j$(CORES) -f tests/avx512/Makefile
	$(PYTEST) tests/avx512 $(ARGS)

test-matrix: export PATH := $(ACTIVE_PATH)
test-matrix:
	.ci/matrix $(ARGS)

test-emulated: build
	$(MAKE) -j$(CORES) -f tests/emulator/Makefile
	$(PYTEST) tests/emulator $(ARGS)

# The kernels are always compiled afresh, because the tests read what the compiler says of them.
# torch would put ccache before nvcc, and a cache hit leaves no PTX to read.
test-cuda-build: export PATH := $(abspath $(CUDA_VENV))/bin:$(ACTIVE_PATH)
test-cuda-build: $(CUDA_VENV)/.ready
	@rm -rf build/cuda/kept build/cuda-objects*/csrc/cuda/kernels
	@mkdir -p build/cuda/kept
	NORMOPS_CUDA=1 TORCH_CUDA_ARCH_LIST="8.0;9.0" TORCH_NO_COMPILER_WRAPPER=1 \
	NVCC_APPEND_FLAGS="-Xptxas=-v --keep --keep-dir=$(abspath build/cuda/kept)" \
	python setup.py build --build-lib build/cuda --build-temp build/cuda-objects \
		> build/cuda/build.log 2>&1 || { cat build/cuda/build.log; exit 1; }
	python -m pytest -q -o "pythonpath=build/cuda tests" tests/cuda_build

gpu-check: export PATH := $(ACTIVE_PATH)
gpu-check:
	$(PYTHON) tests/gpu_check $(ARGS)

bench: build $(VENV)/.bench
	$(PY) -m benchmarks.run --allocator warm $(ARGS)

bench-overhead: build
	$(PY) -m benchmarks.overhead $(ARGS)

bench-linear: build
	$(PY) -m benchmarks.linear $(ARGS)

bench-models: build $(VENV)/.models
	$(PY) -m benchmarks.models $(ARGS)

figures: build $(VENV)/.bench $(VENV)/.models
	$(PY) -m benchmarks.figures $(ARGS)

bench-backend: build $(VENV)/.bench
	$(WARM_ALLOCATOR) $(PY) -m benchmarks.backend $(ARGS)

# ninja prints each long command line, so the log is shown only if the build fails. Progress goes to
# stderr.
build: $(VENV)/.dev
	@echo "Building (about four minutes on two cores the first time; the log is build/build.log)"
	@mkdir -p build
	@$(PY) setup.py build_ext --inplace > build/build.log || { cat build/build.log; exit 1; }

wheel: $(VENV)/.dev
	$(PY) -m building.wheel $(ARGS)

lint: $(VENV)/.lint $(VENV)/.bench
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
	$(CUDA_VENV)/bin/python $(PIP_INSTALL) -r $<
	@touch $@

$(VENV)/.lint $(VENV)/.bench $(VENV)/.models: $(VENV)/.dev
$(VENV)/.%: requirements-%.txt | $(PY)
	$(PY) $(PIP_INSTALL) -r requirements-$*.txt
	@touch $@
