#include "ops/checks.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cmath>
#include <numeric>

namespace normops {

std::string dtype_name(at::ScalarType dtype) {
  return dtype == at::ScalarType::Undefined ? "None" : std::string(c10::getDtypeNames(dtype).first);
}

std::string Checks::prefix() const { return c10::str("normops::", op_, ": "); }

void Checks::dtype(const char* name, at::ScalarType dtype) const {
  TORCH_CHECK_NOT_IMPLEMENTED(
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16,
      prefix(), name, " must be float32, float64, float16 or bfloat16, but got ",
      dtype_name(dtype));
}

void Checks::number(const char* name, double value) const {
  TORCH_CHECK(!std::isnan(value), prefix(), name, " must be a number, but got nan");
}

void Checks::same_device(const char* name, const at::Tensor& tensor, const char* other_name,
                         const at::Tensor& other) const {
  TORCH_CHECK(tensor.device() == other.device(), prefix(), name, " must be on the same device as ",
              other_name, " (", other.device(), "), but is on ", tensor.device());
}

void Checks::shape(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef expected) const {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  const auto agree = [](const c10::SymInt& a, const c10::SymInt& b) {
    return a.sym_eq(b).expect_true(__FILE__, __LINE__);
  };
  TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), expected.begin(), expected.end(), agree),
              prefix(), name, " must have shape ", expected, ", but got ", sizes);
}

void Checks::storage(size_t position, const at::Tensor& tensor) const {
  if (!tensor.has_storage() || tensor.numel() == 0) {
    return;
  }
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  const auto name = [&] {
    const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(c10::str("normops::", op_).c_str(), "");
    return op.schema().arguments()[position].name();
  };
  TORCH_CHECK(tensor.storage().nbytes() >= needed, prefix(), name(), " needs a storage of ", needed,
              " bytes, but its storage has ", tensor.storage().nbytes(), ". Was it freed?");
}

void Checks::companion(const char* name, const at::Tensor& tensor,
                       c10::SymIntArrayRef expected_shape, at::ScalarType expected_dtype,
                       const char* source_name, const at::Tensor& source) const {
  TORCH_CHECK(tensor.defined(), prefix(), name, " must be a tensor, but got None");
  shape(name, tensor, expected_shape);
  TORCH_CHECK(tensor.scalar_type() == expected_dtype, prefix(), name, " must be ",
              dtype_name(expected_dtype), ", but got ", dtype_name(tensor.scalar_type()));
  same_device(name, tensor, source_name, source);
}

Dims Checks::dims(const char* name, at::OptionalIntArrayRef dims, int64_t rank) const {
  Dims result;
  if (!dims.has_value()) {
    result.resize(rank);
    std::iota(result.begin(), result.end(), 0);
    return result;
  }
  TORCH_CHECK(!dims->empty(), prefix(), name,
              " must name at least one dim, or be None for all of them, but got []");
  const int64_t extent = std::max<int64_t>(rank, 1);
  for (const int64_t dim : *dims) {
    TORCH_CHECK_INDEX(-extent <= dim && dim < extent, prefix(), name, " must be in [", -extent,
                      ", ", extent - 1, "] for a tensor of rank ", rank, ", but got ", *dims);
    const int64_t wrapped = dim < 0 ? dim + extent : dim;
    TORCH_CHECK(!contains(result, wrapped), prefix(), name, " must name each dim once, but got ",
                *dims, " for a tensor of rank ", rank);
    result.push_back(wrapped);
  }
  std::sort(result.begin(), result.end());
  return rank == 0 ? Dims{} : result;
}

int64_t Checks::single_dim(at::IntArrayRef dims, int64_t rank) const {
  TORCH_CHECK(dims.size() == 1, prefix(), "dim must name one dim, but got ", dims);
  const Dims wrapped = this->dims("dim", dims, rank);
  return wrapped.empty() ? 0 : wrapped[0];
}

}  // namespace normops
