# Builds the package with the CPU kernels under AddressSanitizer and UndefinedBehaviorSanitizer.
OUT := build/sanitized
include tests/variants.mk

# Compiling takes longer than the tests. Without forced inlining, with the checks as calls, and with
# none on every use of a pointer or a local variable, it is ten times as fast.
FLAGS := $(CPU_FLAGS) $(SANITIZE) -O1 -g1 -DNORMOPS_BODY= \
	--param=asan-instrumentation-with-call-threshold=0 -fno-sanitize-address-use-after-scope \
	-fno-sanitize=alignment,null,object-size,pointer-overflow,vptr
LINK_FLAGS := $(SANITIZE)

# The narrowest vectors and the widest. A set between them takes as long again, and differs only
# in intrinsics, which the sanitizers cannot see.
kernels = $(if $(filter $(1),baseline $(WIDEST_SET)),\
	$(CPU_KERNELS:csrc/cpu/kernels/%.cpp=$(OUT)/$(1)/%.o),$(call built,$(1),$(CPU_KERNELS)))
$(OUT)/library.so: $(patsubst %.cpp,$(OUT)/%.o,$(wildcard csrc/cpu/*.cpp)) \
	$(foreach set,$(INSTRUCTION_SETS),$(call kernels,$(set)))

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
