#include "ops/l2_normalize.h"

#include "ops/launch.h"
#include "ops/layout.h"

namespace normops::ops {
namespace {

Dims check_forward(const Checks& check, const Tensor& input, at::OptionalIntArrayRef dim,
                   double eps) {
  check.dtype("input", input.scalar_type());
  check.number("eps", eps);
  return check.dims("dim", dim, input.dim());
}

Tensor run_pass(const Tensor& input, const Tensor& grad, const Dims& dims, double eps) {
  return run_map(input, grad, dims, input.scalar_type(),
                 [&](const Problem& problem) { launch(input, L2NormalizeArgs{problem, eps}); });
}

}  // namespace

Tensor L2Normalize::run(const Tensor& input, at::OptionalIntArrayRef dim, double eps) {
  const Dims dims = check_forward(Checks(kName), input, dim, eps);
  return run_pass(input, {}, dims, eps);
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
  return run_pass(input, grad_output, dims, eps);
}

TORCH_LIBRARY_FRAGMENT(normops, library) {
  define<L2Normalize>(library);
  define<L2NormalizeBackward>(library);
}

}  // namespace normops::ops
