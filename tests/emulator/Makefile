# Builds the package with the CUDA kernels, compiled for the host, in place of the CPU's, and the
# probe. Run it from the repository's root, after the ordinary build, whose operators it reuses.
OUT := build/emulated
HERE := tests/emulator
TORCH := $(shell python -c 'import torch; print(torch.__path__[0], torch.__version__)')
OPERATORS := $(wildcard build/temp.*-torch-$(lastword $(TORCH))/csrc)
CUDA_INCLUDE := $(shell .ci/cuda-include)

# $(HERE) comes first, so that its cuda/launch.cuh is the one found.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
FLAGS := -std=c++17 -O1 -g1 -fPIC -ffp-contract=off -fno-strict-aliasing -Wall -Wextra \
	-Wno-unknown-pragmas $(if $(filter 1,$(NORMOPS_WERROR)),-Werror) -I$(HERE) -Icsrc -isystem $(CUDA_INCLUDE)

objects = $(patsubst %,$(OUT)/%.o,$(1))
COMMON := $(call objects,csrc/cuda/plan.cpp $(HERE)/scheduler.cpp)
KERNELS := $(call objects,$(wildcard csrc/cuda/kernels/*.cu) csrc/cuda/entry_points.cpp $(HERE)/backend.cpp)
REUSED := $(wildcard $(OPERATORS)/ops/*.o $(OPERATORS)/autograd/*.o) $(OPERATORS)/cpu/runtime.o

.PHONY: all
all: $(OUT)/probe $(OUT)/library.so
	@rm -rf $(OUT)/torch_normops
	@cp -r torch_normops $(OUT)/torch_normops
	@cp $(OUT)/library.so $(OUT)/torch_normops/_C.*so

$(OUT)/library.so: $(KERNELS) $(COMMON) $(REUSED)
	@$(CXX) -shared $(SANITIZE) $^ -o $@ -lboost_context -L$(firstword $(TORCH))/lib -lc10 -ltorch_cpu

$(OUT)/probe: $(call objects,$(HERE)/probe.cpp) $(COMMON)
	@$(CXX) $(SANITIZE) $^ -o $@ -lboost_context

$(OUT)/%.o: % $(HERE)/Makefile
	@echo "Compiling $< for the host"
	@mkdir -p $(@D)
	@$(CXX) $(FLAGS) $(SANITIZE) -MMD -x c++ -c $< -o $@

# It runs between any two steps of any thread, and touches no memory of the kernels'.
$(call objects,$(HERE)/scheduler.cpp): SANITIZE := -O2

-include $(shell find $(OUT) -name '*.d' 2>/dev/null)
