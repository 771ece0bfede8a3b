#include "cpu/kernels/entry_points.h"

namespace normops::cpu::NORMOPS_ISA {

// constexpr, because a static initializer would run at import on a CPU without these instructions.
extern constexpr Kernels kKernels{
    group_norm,   group_norm_backward,   softmax, softmax_backward,
    l2_normalize, l2_normalize_backward, extrema, truncated_normal,
};

}  // namespace normops::cpu::NORMOPS_ISA
