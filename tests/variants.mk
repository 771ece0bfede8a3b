# Shared by the builds of the package in which other kernels stand in for the CPU's. Each sets OUT
# and lists its objects as prerequisites of $(OUT)/library.so. Run them from the repository's root,
# after the ordinary build, whose operators they reuse, less any object named in REPLACED.
FACTS := $(shell python -c 'import torch, torch_normops; print(torch.__path__[0], torch.__version__, torch.ops.normops._cpu_instruction_set())')
TORCH := $(word 1,$(FACTS))
BUILT := $(wildcard build/temp.*-torch-$(word 2,$(FACTS)))
WIDEST_SET := $(word 3,$(FACTS))
built = $(patsubst %.cpp,$(BUILT)/$(1)/%.o,$(2))
OPERATORS := $(call built,.,csrc/operators.cpp)

WARNINGS := -Wall -Wextra $(if $(filter 1,$(NORMOPS_WERROR)),-Werror)
COMMON_FLAGS := -std=c++17 -fPIC -ffp-contract=off $(WARNINGS)
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all

# The CPU kernels, for each of setup.py's instruction sets in its link order.
CPU_KERNELS := $(wildcard csrc/cpu/kernels/*.cpp)
CPU_FLAGS := $(COMMON_FLAGS) -Wno-psabi -fno-math-errno -fvisibility=hidden -Icsrc \
	-isystem $(TORCH)/include
# Compiling takes longer than the tests. Without forced inlining, with the checks as calls, and with
# none on every use of a pointer or a local variable, it is ten times as fast.
SANITIZED_CPU_FLAGS := $(CPU_FLAGS) $(SANITIZE) -O1 -g1 -DNORMOPS_BODY= \
	--param=asan-instrumentation-with-call-threshold=0 -fno-sanitize-address-use-after-scope \
	-fno-sanitize=alignment,null,object-size,pointer-overflow,vptr
INSTRUCTION_SETS := baseline $(if $(filter x86_64,$(shell uname -m)),avx2 avx512)
avx2_FLAGS := -march=x86-64-v3
avx512_FLAGS := -march=x86-64-v4

.PHONY: package
package: $(OUT)/library.so
	@rm -rf $(OUT)/torch_normops
	@cp -r torch_normops $(OUT)/torch_normops
	@cp $< $(OUT)/torch_normops/_C.*so

$(OUT)/library.so: $(OPERATORS)
	@$(CXX) -shared $(filter-out $(OPERATORS),$^) $(filter-out $(REPLACED),$(OPERATORS)) -o $@ \
		$(LINK_FLAGS) -L$(TORCH)/lib -lc10 -ltorch_cpu

# For the builds that are sanitized.
TENSOR_POOL := $(OUT)/tensor_pool.o
$(TENSOR_POOL): tests/pools/guarded.cpp tests/pools/pool.h tests/variants.mk
	@mkdir -p $(@D)
	@$(CXX) $(CPU_FLAGS) $(SANITIZE) -std=c++20 -O1 -c $< -o $@

-include $(shell find $(OUT) -name '*.d' 2>/dev/null)
