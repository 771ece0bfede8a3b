#include "ops/layer_norm.h"

#include <ATen/ops/zeros_like.h>

#include "autograd/node.h"
#include "autograd/norm.h"
#include "ops/variance.h"

namespace normops::autograd {
namespace {

using ops::LayerNormCall;

Tensor widened(const Tensor& tensor) { return tensor.to(compute_dtype(tensor.scalar_type())); }

// The statistics that only choose the origin and the scale are constants. The rest is measured
// anew.
NormDerivatives derivatives_of(const LayerNormCall& call) {
  const Tensor x = widened(call.input);
  const at::IntArrayRef dims(call.dims);
  const auto [spread, mean] = handle<ops::VarMean<true>>().call(
      x.detach(), dims.empty() ? std::nullopt : at::OptionalIntArrayRef(dims), 0.0, true);
  // An infinity makes the spread NaN, but leaves the other elements of an RMSNorm zero.
  const Tensor size = call.is_centered ? spread : spread.maximum(mean.abs()).nan_to_num(INFINITY);
  Deviations deviations(x, call.is_centered ? mean : Tensor(),
                        size.clamp_min(std::sqrt(std::abs(call.options.eps))));
  Tensor& values = deviations.values;
  if (call.is_centered) {
    values = values.sub(values.mean(dims, true));
  }
  return {call,       call.broadcast_shape(),
          call.dims,  call.is_centered ? Measured::MeanAndVariance : Measured::MeanSquare,
          deviations, values.square().mean(dims, true)};
}

// With kAdds, the inputs start with the two addends, and what is saved is their sum.
template <bool kCentered, bool kAdds>
struct LayerNormFormula {
  static constexpr const char* kNames[2][2] = {
      {"NormopsRmsNormBackward", "NormopsAddRmsNormBackward"},
      {"NormopsLayerNormBackward", "NormopsAddLayerNormBackward"}};
  static constexpr const char* kName = kNames[kCentered][kAdds];
  static constexpr size_t kInputs = kAdds ? 4 : 3, kSavedInputs = kAdds ? 2 : 3;
  static constexpr size_t kSavedOutputs = kAdds ? 1 : 0;
  using Options =
      std::tuple<std::optional<std::vector<int64_t>>, double, std::string, double, double>;

  static Tensors backward(const Tensors& grads, const std::array<Tensor, 3>& saved,
                          std::array<bool, kInputs> wanted,
                          const std::optional<std::vector<int64_t>>& dim, double eps,
                          const std::string& activation, double weight_offset,
                          double negative_slope) {
    const auto& [weight, bias, input] = saved;
    Tensors results(kInputs);
    results[0] = kAdds ? grads.back() : Tensor();
    if (grads[0].defined()) {
      std::tie(results[0], results[kInputs - 2], results[kInputs - 1]) =
          handle<ops::LayerNormBackward>().call(
              grads[0], if_defined(results[0]), input,
              dim.has_value() ? at::OptionalIntArrayRef(*dim) : std::nullopt, if_defined(weight),
              if_defined(bias), eps, activation, weight_offset, negative_slope, kCentered,
              {wanted[0] || wanted[kInputs - 3], wanted[kInputs - 2], wanted[kInputs - 1]});
    }
    results[kInputs - 3] = results[0];
    return results;
  }

  static Options options_of(at::OptionalIntArrayRef dim, const ops::NormArguments& given) {
    return {dim.has_value() ? std::optional(dim->vec()) : std::nullopt, given.eps,
            std::string(given.activation), given.weight_offset, given.negative_slope};
  }
};

// `input` is what was normalized.
template <bool kCentered>
void set_output_tangent(const Tensor& output, const Tensor& input, at::OptionalIntArrayRef dim,
                        const ops::NormArguments& given) {
  auto call = LayerNormCall::checked(Checks(ops::LayerNorm<kCentered>::kName), primal_of(input),
                                     dim, kCentered, given);
  const Tensor weight = std::exchange(call.weight, primal_of(call.weight));
  const Tensor bias = std::exchange(call.bias, primal_of(call.bias));
  const Tensor tangent =
      widened(has_tangent(input) ? tangent_of(input) : at::zeros_like(call.input));
  set_tangent(output, derivatives_of(call)
                          .forward(tangent, tangent_of(weight), tangent_of(bias))
                          .to(output.scalar_type()));
}

template <bool kCentered>
Tensor layer_norm(c10::DispatchKeySet keys, const Tensor& input, at::OptionalIntArrayRef dim,
                  const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                  std::string_view activation, double weight_offset, double negative_slope) {
  using Formula = LayerNormFormula<kCentered, false>;
  Tensor output = run_below<ops::LayerNorm<kCentered>>(keys, input, dim, weight, bias, eps,
                                                       activation, weight_offset, negative_slope);
  if (!is_differentiated(input, weight, bias)) {
    return output;
  }
  const ops::NormArguments given{weight, bias, eps, activation, weight_offset, negative_slope};
  const Tensor parameters[] = {weight.value_or(Tensor()), bias.value_or(Tensor())};
  const Recording<Formula> recording({input, parameters[0], parameters[1]}, {output},
                                     [&] { return Formula::options_of(dim, given); });
  if (has_tangent(input, weight, bias)) {
    set_output_tangent<kCentered>(output, input, dim, given);
  }
  recording.save(parameters[0], parameters[1], input);
  return output;
}

template <bool kCentered>
ops::TwoTensors add_layer_norm(c10::DispatchKeySet keys, const Tensor& input,
                               const Tensor& residual, at::OptionalIntArrayRef dim,
                               const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                               std::string_view activation, double weight_offset,
                               double negative_slope) {
  using Formula = LayerNormFormula<kCentered, true>;
  ops::TwoTensors results = run_below<ops::AddLayerNorm<kCentered>>(
      keys, input, residual, dim, weight, bias, eps, activation, weight_offset, negative_slope);
  if (!is_differentiated(input, residual, weight, bias)) {
    return results;
  }
  const auto& [output, sum] = results;
  const ops::NormArguments given{weight, bias, eps, activation, weight_offset, negative_slope};
  const Tensor parameters[] = {weight.value_or(Tensor()), bias.value_or(Tensor())};
  const Recording<Formula> recording({input, residual, parameters[0], parameters[1]}, {output, sum},
                                     [&] { return Formula::options_of(dim, given); });
  if (has_tangent(input, residual, weight, bias)) {
    // From zeros, so that it is a tensor of its own even if only one addend has a tangent.
    set_tangent(sum, plus(plus(at::zeros_like(sum), tangent_of(input)), tangent_of(residual)));
    set_output_tangent<kCentered>(output, sum, dim, given);
  }
  recording.save(parameters[0], parameters[1], sum);
  return results;
}

// The fused kernel, unless it is itself being differentiated.
ops::ThreeTensors layer_norm_backward(c10::DispatchKeySet keys, const Tensor& grad_output,
                                      const OptionalTensor& grad_sum, const Tensor& input,
                                      at::OptionalIntArrayRef dim, const OptionalTensor& weight,
                                      const OptionalTensor& bias, double eps,
                                      std::string_view activation, double weight_offset,
                                      double negative_slope, bool centered,
                                      std::array<bool, 3> output_mask) {
  using Op = ops::LayerNormBackward;
  if (!is_differentiated(grad_output, grad_sum, input, weight, bias)) {
    return run_below<Op>(keys, grad_output, grad_sum, input, dim, weight, bias, eps, activation,
                         weight_offset, negative_slope, centered, output_mask);
  }
  const LayerNormCall call =
      Op::check(grad_output, grad_sum, input, dim, centered,
                {weight, bias, eps, activation, weight_offset, negative_slope});
  auto [grad, grad_weight, grad_bias] =
      derivatives_of(call).backward(widened(grad_output), output_mask);
  if (output_mask[0]) {
    grad = plus(grad, grad_sum.value_or(Tensor())).to(input.scalar_type());
  }
  return {grad, grad_weight, grad_bias};
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, Autograd, library) {
  library.impl(ops::LayerNorm<true>::kName, TORCH_FN(layer_norm<true>));
  library.impl(ops::LayerNorm<false>::kName, TORCH_FN(layer_norm<false>));
  library.impl(ops::AddLayerNorm<true>::kName, TORCH_FN(add_layer_norm<true>));
  library.impl(ops::AddLayerNorm<false>::kName, TORCH_FN(add_layer_norm<false>));
  library.impl(ops::LayerNormBackward::kName, TORCH_FN(layer_norm_backward));
}

}  // namespace normops::autograd
