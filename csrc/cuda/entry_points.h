// The CUDA kernels. They run on the current device and stream, and never wait for either.
#pragma once

#include "core/kernels.h"

namespace normops::cuda {

extern const Kernels kKernels;

void group_norm(const GroupNormArgs& args);
void group_norm_backward(const GroupNormBackwardArgs& args);
void softmax(const SoftmaxArgs& args);
void softmax_backward(const SoftmaxArgs& args);
void l2_normalize(const L2NormalizeArgs& args);
void l2_normalize_backward(const L2NormalizeArgs& args);
void extrema(const ExtremaArgs& args);
void truncated_normal(const TruncatedNormalArgs& args);

}  // namespace normops::cuda
