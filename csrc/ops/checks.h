// Argument checks. A message names the op, the argument, what came and what is allowed, and each
// exception has the type that PyTorch raises for the same mistake.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

namespace normops {

// Distinct dims, counted from the front, in ascending order.
using Dims = c10::SmallVector<int64_t, 6>;

inline bool contains(const Dims& dims, int64_t dim) {
  return std::find(dims.begin(), dims.end(), dim) != dims.end();
}

// As Python spells it: "float32".
std::string dtype_name(at::ScalarType dtype);

class Checks {
 public:
  explicit Checks(const char* op) : op_(op) {}

  // The start of every message.
  std::string prefix() const;

  void dtype(const char* name, at::ScalarType dtype) const;
  void number(const char* name, double value) const;  // that it is not NaN
  void same_device(const char* name, const at::Tensor& tensor, const char* other_name,
                   const at::Tensor& other) const;
  void shape(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef expected) const;

  // That the storage holds every element. `position` is the argument's in the schema.
  void storage(size_t position, const at::Tensor& tensor) const;

  // For gradients and saved results, which must be just what the forward pass made of `source`.
  void companion(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef expected_shape,
                 at::ScalarType expected_dtype, const char* source_name,
                 const at::Tensor& source) const;

  // Every dim if `dims` is None. Rank 0 accepts 0 and -1, and has no dims.
  Dims dims(const char* name, at::OptionalIntArrayRef dims, int64_t rank) const;

  // The one dim that `dims` must name. It is 0 for rank 0.
  int64_t single_dim(at::IntArrayRef dims, int64_t rank) const;

 private:
  const char* op_;
};

}  // namespace normops
