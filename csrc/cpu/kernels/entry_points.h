// The kernels of one instruction set.
#pragma once

#include "core/kernels.h"

namespace normops::cpu::NORMOPS_ISA {

void group_norm(const GroupNormArgs& args);
void group_norm_backward(const GroupNormBackwardArgs& args);
void softmax(const SoftmaxArgs& args);
void softmax_backward(const SoftmaxArgs& args);
void l2_normalize(const L2NormalizeArgs& args);
void l2_normalize_backward(const L2NormalizeArgs& args);
void extrema(const ExtremaArgs& args);
void truncated_normal(const TruncatedNormalArgs& args);

}  // namespace normops::cpu::NORMOPS_ISA
