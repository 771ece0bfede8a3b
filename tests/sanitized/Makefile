# Builds the package with the CPU kernels under AddressSanitizer and UndefinedBehaviorSanitizer.
OUT := build/sanitized
include tests/variants.mk

FLAGS := $(SANITIZED_CPU_FLAGS)
LINK_FLAGS := $(SANITIZE) -Wl,--wrap=__asan_loadN,--wrap=__asan_storeN

# The narrowest vectors and the widest. A set between them takes as long again, and differs only
# in intrinsics, which the sanitizers cannot see.
kernels = $(if $(filter $(1),baseline $(WIDEST_SET)),\
	$(CPU_KERNELS:csrc/cpu/kernels/%.cpp=$(OUT)/$(1)/%.o),$(call built,$(1),$(CPU_KERNELS)))
$(OUT)/library.so: $(TENSOR_POOL) $(OUT)/vector_checks.o \
	$(patsubst %.cpp,$(OUT)/%.o,$(wildcard csrc/cpu/*.cpp)) \
	$(foreach set,$(INSTRUCTION_SETS),$(call kernels,$(set)))

package: $(OUT)/probe
$(OUT)/probe: tests/sanitized/probe.cpp $(OUT)/vector_checks.o
	@$(CXX) $(LINK_FLAGS) $(FLAGS) $^ -o $@

$(OUT)/vector_checks.o: tests/sanitized/vector_checks.cpp
	@mkdir -p $(@D)
	@$(CXX) $(CPU_FLAGS) -O2 -c $< -o $@

# $(1) is where the objects go, $(2) where the sources are, and $(3) holds more flags.
define compile
$(OUT)/$(1)/%.o: $(2)/%.cpp tests/sanitized/Makefile tests/variants.mk
	@echo "Compiling $$@"
	@mkdir -p $$(@D)
	@$(CXX) $(FLAGS) $(3) -MMD -MP -c $$< -o $$@
endef
$(eval $(call compile,csrc/cpu,csrc/cpu,-fopenmp -std=c++20))
$(foreach set,$(INSTRUCTION_SETS),\
	$(eval $(call compile,$(set),csrc/cpu/kernels,-DNORMOPS_ISA=$(set) $($(set)_FLAGS))))
