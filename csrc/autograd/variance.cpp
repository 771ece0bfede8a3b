#include "ops/variance.h"

#include "autograd/node.h"

namespace normops::autograd {
namespace {

// The derivatives in ATen ops, which serve forward mode and every higher order.
struct VarianceSlopes {
  Tensor slopes;  // of the spread by each element, in the compute type
  Tensor count;   // of each line's elements, with the reduced dims kept

  VarianceSlopes(const Tensor& input, at::OptionalIntArrayRef dim, double correction, bool root) {
    const Tensor x = input.to(compute_dtype(input.scalar_type()));
    // Without a correction, a standard deviation cannot overflow.
    const auto [deviation, mean] = handle<ops::VarMean<true>>().call(x, dim, 0.0, true);
    count = counts_like(mean, x, dim);
    const Tensor rough = x.mul(0.5).sub(mean, 0.5);  // halved, so as not to overflow
    const Tensor halves = rough.sub(rough.div(count).sum(dim, true));  // the mean was rounded
    const Tensor freedom = count.sub(correction).clamp_min(0);
    // Where the deviation is 0, so is its gradient, as in PyTorch.
    slopes = root ? halves.div(deviation.masked_fill(deviation.eq(0), INFINITY))
                        .div(count.mul(freedom).sqrt().mul(0.5))
                  : halves.div(freedom).mul(4);
  }

  static Tensor counts_like(const Tensor& per_line, const Tensor& x, at::OptionalIntArrayRef dim) {
    c10::SymInt elements = 1;
    for (const int64_t reduced : Checks(ops::VarMeanBackward::kName).dims("dim", dim, x.dim())) {
      elements *= x.sym_size(reduced);
    }
    return per_line.new_ones_symint(per_line.sym_sizes()).mul(elements);
  }

  Tensor with_kept_dims(const Tensor& grad) const { return grad.reshape_symint(count.sym_sizes()); }
};

template <bool kRoot>
struct VarMeanFormula {
  static constexpr const char* kName = kRoot ? "NormopsStdMeanBackward" : "NormopsVarMeanBackward";
  static constexpr size_t kInputs = 1, kSavedInputs = 1, kSavedOutputs = 0;
  using Options = std::tuple<std::optional<std::vector<int64_t>>, double, bool>;

  static Tensors backward(const Tensors& grads, const std::array<Tensor, 1>& saved,
                          std::array<bool, 1> /*wanted*/,
                          const std::optional<std::vector<int64_t>>& dim, double correction,
                          bool keepdim) {
    const Tensor& input = saved[0];
    const auto dims = dim.has_value() ? at::OptionalIntArrayRef(*dim) : std::nullopt;
    if (grads[0].defined()) {
      const OptionalTensor grad_mean = grads[1].defined() ? OptionalTensor(grads[1]) : std::nullopt;
      return {handle<ops::VarMeanBackward>().call(grads[0], grad_mean, input, dims, correction,
                                                  keepdim, kRoot)};
    }
    // The mean's gradient alone is finite whatever the input.
    const auto lines = reduced_shape(input, Checks(kName).dims("dim", dims, input.dim()), true);
    const Tensor grad = grads[1].reshape_symint(lines).to(compute_dtype(input.scalar_type()));
    const Tensor shares = grad.div(VarianceSlopes::counts_like(grad, input, dims));
    return {shares.to(input.scalar_type()).expand_symint(input.sym_sizes()).contiguous()};
  }
};

template <bool kRoot>
std::tuple<Tensor, Tensor> var_mean(c10::DispatchKeySet keys, const Tensor& input,
                                    at::OptionalIntArrayRef dim, double correction, bool keepdim) {
  auto results = run_below<ops::VarMean<kRoot>>(keys, input, dim, correction, keepdim);
  const auto& [spread, mean] = results;
  const Recording<VarMeanFormula<kRoot>> recording({input}, {spread, mean}, [&] {
    return std::tuple(dim.has_value() ? std::optional(dim->vec()) : std::nullopt, correction,
                      keepdim);
  });
  if (has_tangent(input)) {
    const Tensor slopes = VarianceSlopes(primal_of(input), dim, correction, kRoot).slopes;
    const Tensor tangent = tangent_of(input).to(slopes.scalar_type());
    set_tangent(spread, slopes.mul(tangent).sum(dim, keepdim).to(input.scalar_type()));
    set_tangent(mean, tangent.mean(dim, keepdim).to(input.scalar_type()));
  }
  recording.save(input);
  return results;
}

// The fused kernel, unless it is itself being differentiated.
Tensor var_mean_backward(c10::DispatchKeySet keys, const Tensor& grad_spread,
                         const OptionalTensor& optional_grad_mean, const Tensor& input,
                         at::OptionalIntArrayRef dim, double correction, bool keepdim, bool root) {
  const Tensor grad_mean = optional_grad_mean.value_or(Tensor());
  if (!is_differentiated(grad_spread, grad_mean, input)) {
    return run_below<ops::VarMeanBackward>(keys, grad_spread, optional_grad_mean, input, dim,
                                           correction, keepdim, root);
  }
  ops::VarMeanBackward::check(grad_spread, grad_mean, input, dim, correction, keepdim);
  const VarianceSlopes line(input, dim, correction, root);
  Tensor total = line.slopes.mul(line.with_kept_dims(grad_spread));
  if (grad_mean.defined()) {
    total = total.add(line.with_kept_dims(grad_mean).div(line.count));
  }
  return total.to(input.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(normops, library) {
  for (const bool root : {false, true}) {
    with_flag(root, [&](auto flag) {
      using Op = ops::VarMean<flag.value>;
      define<Op>(library);
      library.impl(Op::kName, c10::DispatchKey::Autograd, TORCH_FN(var_mean<flag.value>));
    });
  }
  define<ops::VarMeanBackward>(library);
  library.impl(ops::VarMeanBackward::kName, c10::DispatchKey::Autograd,
               TORCH_FN(var_mean_backward));
}

}  // namespace normops::autograd
