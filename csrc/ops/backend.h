// From tensors to the kernels of their device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "core/kernels.h"

namespace normops {

// `Backend(tensor)->softmax(...)` runs a kernel with the tensor's device as the current one.
class Backend {
 public:
  explicit Backend(const at::Tensor& tensor);

  const Kernels* operator->() const { return kernels_; }

 private:
  c10::OptionalDeviceGuard guard_;
  const Kernels* kernels_;
};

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
