#include "ops/l2_normalize.h"

#include "ops/backend.h"
#include "ops/layout.h"

namespace normops::ops {
namespace {

Dims check_forward(const Checks& check, const Tensor& input, at::OptionalIntArrayRef dim,
                   double eps) {
  check.dtype("input", input.scalar_type());
  check.eps(eps);
  return check.dims("dim", dim, input.dim());
}

}  // namespace

Tensor L2Normalize::run(const Tensor& input, at::OptionalIntArrayRef dim, double eps) {
  const Dims dims = check_forward(Checks(kName), input, dim, eps);
  return run_map(input, {}, dims, input.scalar_type(), [&](const MapBuffers& buffers) {
    Backend(input)->l2_normalize({buffers, kernel_dtype(input.scalar_type()), eps});
  });
}

Dims L2NormalizeBackward::check(const Tensor& grad_output, const Tensor& input,
                                at::OptionalIntArrayRef dim, double eps) {
  const Checks check(kName);
  Dims dims = check_forward(check, input, dim, eps);
  check.companion("grad_output", grad_output, input.sym_sizes(), input.scalar_type(), "input",
                  input);
  return dims;
}

Tensor L2NormalizeBackward::run(const Tensor& grad_output, const Tensor& input,
                                at::OptionalIntArrayRef dim, double eps) {
  const Dims dims = check(grad_output, input, dim, eps);
  return run_map(input, grad_output, dims, input.scalar_type(), [&](const MapBuffers& buffers) {
    Backend(input)->l2_normalize_backward({buffers, kernel_dtype(input.scalar_type()), eps});
  });
}

TORCH_LIBRARY_FRAGMENT(normops, library) {
  define<L2Normalize>(library);
  define<L2NormalizeBackward>(library);
}

}  // namespace normops::ops
