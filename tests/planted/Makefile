# Builds the package in OUT, with SOURCE compiled from the altered copy in $(OUT)/csrc.
# A kernel is replaced for the instruction set SET alone.
include tests/variants.mk

IS_KERNEL := $(filter $(SOURCE),$(CPU_KERNELS))
REPLACED := $(call built,$(if $(IS_KERNEL),$(SET),.),$(SOURCE))
OTHERS := $(call built,.,$(wildcard csrc/cpu/*.cpp)) \
	$(foreach set,$(INSTRUCTION_SETS),$(call built,$(set),$(CPU_KERNELS)))

# First, so that its inline functions are the ones that the linker keeps.
$(OUT)/library.so: $(OUT)/altered.o $(filter-out $(REPLACED),$(OTHERS))

$(OUT)/altered.o: $(OUT)/$(SOURCE)
	@$(CXX) -I$(OUT)/csrc $(CPU_FLAGS) -w -O1 -c $< -o $@ \
		$(if $(IS_KERNEL),-DNORMOPS_ISA=$(SET) $($(SET)_FLAGS),-fopenmp -std=c++20)
