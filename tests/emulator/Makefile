# Builds the package with the CUDA kernels, compiled for the host, in place of the CPU's, and the
# probe.
OUT := build/emulated
HERE := tests/emulator
include tests/variants.mk

# $(HERE) comes first, so that its files in cuda/ are the ones found.
FLAGS := $(COMMON_FLAGS) -O1 -g1 -fno-strict-aliasing -Wno-unknown-pragmas -I$(HERE) -Icsrc \
	-isystem $(shell .ci/cuda-include)
# With the sanitizers' checks, inlining everything takes three times as long to compile as inlining
# the small functions, and runs slower.
FLAGS += -DNORMOPS_BODY= -finline-small-functions -fpartial-inlining -fipa-sra
FLAGS += $(if $(filter avx%,$(WIDEST_SET)),-mfma)
LINK_FLAGS := $(SANITIZE) -lboost_context

objects = $(patsubst %,$(OUT)/%.o,$(1))
COMMON := $(call objects,csrc/cuda/plan.cpp csrc/cuda/thresholds.cpp $(HERE)/scheduler.cpp)
KERNELS := $(call objects,$(wildcard csrc/cuda/kernels/*.cu) csrc/cuda/backend.cpp $(HERE)/backend.cpp)

package: $(OUT)/probe
$(OUT)/library.so: $(KERNELS) $(COMMON) $(TENSOR_POOL) \
	$(call built,.,$(filter-out %/dispatch.cpp,$(wildcard csrc/cpu/*.cpp)))

$(OUT)/probe: $(call objects,$(HERE)/probe.cpp) $(COMMON)
	@$(CXX) $^ -o $@ $(LINK_FLAGS)

$(OUT)/%.o: % $(HERE)/Makefile tests/variants.mk
	@echo "Compiling $< for the host"
	@mkdir -p $(@D)
	@$(CXX) $(FLAGS) $(SANITIZE) -MMD -MP -x c++ -c $< -o $@

# It runs between any two steps of any thread, and touches no memory of the kernels'.
$(call objects,$(HERE)/scheduler.cpp): SANITIZE := -O2
