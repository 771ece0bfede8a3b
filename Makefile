# Every target sets up its own virtual environment and builds what is out of date.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
PY := $(VENV)/bin/python

CXX_FILES := $(shell find csrc -name '*.h' -o -name '*.cpp')
# glibc keeps freed memory, so that the benchmark compares kernels and not page faults.
WARM_ALLOCATOR := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184

.PHONY: run test test-large test-install bench build lint tidy format clean

run: build
	$(PY) -m torch_normops

test: build
	$(PY) -m pytest -q $(ARGS)

test-large: build
	$(PY) -m pytest -q -m large

test-install: $(VENV)/.dev
	$(PY) -m pytest -q -m install $(ARGS)

bench: build
	$(WARM_ALLOCATOR) $(PY) -m benchmarks.run $(ARGS)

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
	rm -rf build dist *.egg-info torch_normops/_C*.so torch_normops/_build.json

$(PY):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.lint: $(VENV)/.dev
$(VENV)/.%: requirements-%.txt | $(PY)
	$(PY) -m pip install --quiet -r requirements-$*.txt
	@touch $@
