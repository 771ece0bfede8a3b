#include "ops/backend.h"

#include <torch/library.h>

#include "cpu/dispatch.h"
#include "cuda/entry_points.h"

namespace normops {

Backend::Backend(const at::Tensor& tensor) : kernels_(cpu::instruction_set().kernels) {
#ifdef NORMOPS_WITH_CUDA
  if (tensor.is_cuda()) {
    guard_.reset_device(tensor.device());
    kernels_ = &cuda::kKernels;
    return;
  }
#endif
  TORCH_INTERNAL_ASSERT(tensor.is_cpu());
}

DType kernel_dtype(at::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble:
      return DType::Float64;
    case at::kHalf:
      return DType::Float16;
    case at::kBFloat16:
      return DType::BFloat16;
    default:
      TORCH_INTERNAL_ASSERT(dtype == at::kFloat);
      return DType::Float32;
  }
}

TORCH_LIBRARY(normops, library) {
  library.def("_cpu_instruction_set() -> str",
              []() -> std::string { return cpu::instruction_set().name; });
}

}  // namespace normops
