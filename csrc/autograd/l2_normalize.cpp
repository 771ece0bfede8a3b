#include "ops/l2_normalize.h"

#include "autograd/node.h"
#include "ops/backend.h"

namespace normops::autograd {
namespace {

using OptionalDims = std::optional<std::vector<int64_t>>;

struct L2NormalizeFormula {
  static constexpr const char* kName = "NormopsL2NormalizeBackward";
  static constexpr size_t kInputs = 1, kSavedInputs = 1, kSavedOutputs = 0;
  using Options = std::tuple<OptionalDims, double>;

  static Tensors backward(const Tensors& grads, const std::array<Tensor, 1>& saved,
                          std::array<bool, 1> /*wanted*/, const OptionalDims& dim, double eps) {
    const auto dims = dim.has_value() ? at::OptionalIntArrayRef(*dim) : std::nullopt;
    return {handle<ops::L2NormalizeBackward>().call(grads[0], saved[0], dims, eps)};
  }
};

Tensor l2_normalize(c10::DispatchKeySet keys, const Tensor& input, at::OptionalIntArrayRef dim,
                    double eps) {
  Tensor output = run_below<ops::L2Normalize>(keys, input, dim, eps);
  const Recording<L2NormalizeFormula> recording({input}, output, [&] {
    return std::tuple(dim.has_value() ? OptionalDims(dim->vec()) : std::nullopt, eps);
  });
  if (has_tangent(input)) {
    // The Jacobian is symmetric.
    const Tensor tangent = tangent_of(input).to(input.scalar_type());
    set_tangent(output,
                handle<ops::L2NormalizeBackward>().call(tangent, primal_of(input), dim, eps));
  }
  recording.save(input);
  return output;
}

// The fused kernel, unless it is itself being differentiated: then the same formula in ATen ops.
Tensor l2_normalize_backward(c10::DispatchKeySet keys, const Tensor& grad_output,
                             const Tensor& input, at::OptionalIntArrayRef dim, double eps) {
  if (!needs_grad(grad_output, input) && !has_tangent(grad_output, input)) {
    return run_below<ops::L2NormalizeBackward>(keys, grad_output, input, dim, eps);
  }
  ops::L2NormalizeBackward::check(grad_output, input, dim, eps);
  const Tensor x = input.to(compute_dtype(input.scalar_type()));
  const Tensor grad = grad_output.to(x.scalar_type());
  const Tensor unit = handle<ops::L2Normalize>().call(x, dim, 0.0);
  // The norm as x . unit squares nothing, and float64 has room for that of any narrower x.
  const Tensor norm = x.to(at::kDouble).mul(unit).sum(dim, true);
  const Tensor floored = norm.lt(eps).logical_or(norm.eq(0));
  const Tensor divisor = norm.masked_fill(floored, eps > 0 ? eps : INFINITY);
  const Tensor projection = unit.mul(grad).sum(dim, true).masked_fill(floored, 0);
  return grad.sub(unit.mul(projection)).div(divisor).to(input.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, Autograd, library) {
  library.impl(ops::L2Normalize::kName, TORCH_FN(l2_normalize));
  library.impl(ops::L2NormalizeBackward::kName, TORCH_FN(l2_normalize_backward));
}

}  // namespace normops::autograd
