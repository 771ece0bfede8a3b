// From tensors to the kernels of their device.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/kernels.h"

namespace normops {

const Kernels& kernels_for(const at::Tensor& tensor);

// The dtype must have passed check_dtype.
DType kernel_dtype(at::ScalarType dtype);

inline at::ScalarType compute_dtype(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

// Null for an undefined tensor.
inline const void* data_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

inline void* mutable_data_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

}  // namespace normops
