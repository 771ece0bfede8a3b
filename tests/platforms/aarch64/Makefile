# Builds the CPU engine and its kernels for aarch64, as a server that runs under QEMU, and the
# package with a backend that sends every kernel call there.
OUT := build/aarch64
HERE := tests/platforms/aarch64
include tests/variants.mk

ARM_GCC := aarch64-linux-gnu-g++
# Or, as on a Mac: KERNEL_CXX='clang++ --target=aarch64-linux-gnu'
KERNEL_CXX := $(ARM_GCC)

# As in setup.py, and in the flags that Python and torch add to it.
ARM_FLAGS := -std=c++20 -O2 -DNDEBUG -fwrapv -fPIC -fvisibility=hidden -Icsrc -Wno-psabi $(WARNINGS)
ENGINE_FLAGS := $(ARM_FLAGS) -ftree-vectorize -fopenmp -Wno-maybe-uninitialized
KERNEL_FLAGS := $(ARM_FLAGS) -std=c++17 -DNORMOPS_ISA=baseline -ffp-contract=off -fno-math-errno \
	$(if $(findstring clang,$(KERNEL_CXX)),,-fschedule-insns -fsched-pressure -falign-loops=64)
# The server names the cross compiler's libraries by their paths, so QEMU needs no option for them.
ARM_LOADER := $(realpath $(shell $(ARM_GCC) -print-file-name=ld-linux-aarch64.so.1))

ENGINE := $(filter-out %/dispatch.cpp,$(wildcard csrc/cpu/*.cpp))
RULES := $(HERE)/Makefile tests/variants.mk

package: $(OUT)/server
$(OUT)/library.so: $(patsubst %,$(OUT)/host/%.o,backend connection shared_allocator) \
	$(call built,.,csrc/cpu/runtime.cpp csrc/cpu/fork.cpp)

$(OUT)/server: $(CPU_KERNELS:csrc/cpu/kernels/%.cpp=$(OUT)/kernels/%.o) \
	$(patsubst %.cpp,$(OUT)/engine/%.o,$(ENGINE) $(HERE)/server.cpp)
	@$(ARM_GCC) $^ -o $@ -fopenmp \
		-Wl,--dynamic-linker=$(ARM_LOADER),--disable-new-dtags,-rpath=$(dir $(ARM_LOADER))

$(OUT)/kernels/%.o: csrc/cpu/kernels/%.cpp $(RULES) $(OUT)/kernel_compiler
	@echo "Compiling $< for aarch64"
	@mkdir -p $(@D)
	@$(KERNEL_CXX) $(KERNEL_FLAGS) -MMD -MP -c $< -o $@

$(OUT)/engine/%.o: %.cpp $(RULES)
	@mkdir -p $(@D)
	@$(ARM_GCC) $(ENGINE_FLAGS) -I$(HERE)/torch_stand_ins -MMD -MP -c $< -o $@

$(OUT)/host/%.o: $(HERE)/%.cpp $(RULES)
	@mkdir -p $(@D)
	@$(CXX) $(CPU_FLAGS) -std=c++20 -MMD -MP -c $< -o $@

# Rewritten only when the compiler changes, so that one's objects are never taken for another's.
.PHONY: always
$(OUT)/kernel_compiler: always
	@mkdir -p $(@D)
	@echo '$(KERNEL_CXX)' | cmp -s - $@ || echo '$(KERNEL_CXX)' > $@
