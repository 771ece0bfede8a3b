// Autocast as PyTorch has it. On CUDA, the norms and the softmaxes give float32. InstanceNorm, the
// extrema, and every op on the CPU, are left alone.
#include <torch/headeronly/version.h>

#include "ops/group_norm.h"
#include "ops/l2_normalize.h"
#include "ops/layer_norm.h"
#include "ops/softmax.h"

namespace normops::ops {
namespace {

constexpr auto kAutocast = c10::DispatchKey::AutocastCUDA;

bool is_eligible(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cuda() && tensor.is_floating_point() &&
         tensor.scalar_type() != at::kDouble;
}

Tensor widened(const Tensor& tensor) {
  return is_eligible(tensor) ? tensor.to(at::kFloat) : tensor;
}

// A parameter that is not in the input's dtype must be float32.
OptionalTensor beside(const Tensor& input, const OptionalTensor& parameter) {
  const bool suits = !parameter.has_value() || !parameter->defined() ||
                     parameter->scalar_type() == input.scalar_type();
  return suits ? parameter : widened(*parameter);
}

// These two widen as they read, so they need no copy.
ThreeTensors group_norm(const Tensor& input, int64_t num_groups, const OptionalTensor& weight,
                        const OptionalTensor& bias, double eps, std::string_view activation,
                        double weight_offset, double negative_slope) {
  const c10::impl::ExcludeDispatchKeyGuard guard(kAutocast);
  if (is_eligible(input) && input.element_size() == 2) {
    return handle<WidenedGroupNorm>().call(input, num_groups, beside(input, weight),
                                           beside(input, bias), eps, activation, weight_offset,
                                           negative_slope);
  }
  const Tensor wide = widened(input);
  return handle<GroupNorm>().call(wide, num_groups, beside(wide, weight), beside(wide, bias), eps,
                                  activation, weight_offset, negative_slope);
}

template <bool kLogarithmic>
Tensor softmax(const Tensor& input, at::IntArrayRef axes, std::optional<at::ScalarType> dtype) {
  const c10::impl::ExcludeDispatchKeyGuard guard(kAutocast);
  return handle<Softmax<kLogarithmic>>().call(
      input, axes, is_eligible(input) ? dtype.value_or(at::kFloat) : dtype);
}

template <bool kCentered>
Tensor layer_norm(const Tensor& input, at::OptionalIntArrayRef dim, const OptionalTensor& weight,
                  const OptionalTensor& bias, double eps, std::string_view activation,
                  double weight_offset, double negative_slope) {
  const c10::impl::ExcludeDispatchKeyGuard guard(kAutocast);
  const Tensor wide = widened(input);
  return handle<LayerNorm<kCentered>>().call(wide, dim, beside(wide, weight), beside(wide, bias),
                                             eps, activation, weight_offset, negative_slope);
}

// The sum keeps its dtype, as that of `input + residual` does.
template <bool kCentered>
TwoTensors add_layer_norm(const Tensor& input, const Tensor& residual, at::OptionalIntArrayRef dim,
                          const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                          std::string_view activation, double weight_offset,
                          double negative_slope) {
  const c10::impl::ExcludeDispatchKeyGuard guard(kAutocast);
  using Op = AddLayerNorm<kCentered>;
  if (is_eligible(input) && input.element_size() == 2) {
    Checks(Op::kName).companion("residual", residual, input.sym_sizes(), input.scalar_type(),
                                "input", input);
    const Tensor sum = input.add(residual);
    return {layer_norm<kCentered>(sum, dim, weight, bias, eps, activation, weight_offset,
                                  negative_slope),
            sum};
  }
  return handle<Op>().call(input, residual, dim, beside(input, weight), beside(input, bias), eps,
                           activation, weight_offset, negative_slope);
}

Tensor l2_normalize(const Tensor& input, at::OptionalIntArrayRef dim, double eps) {
  const c10::impl::ExcludeDispatchKeyGuard guard(kAutocast);
  return handle<L2Normalize>().call(widened(input), dim, eps);
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, AutocastCUDA, library) {
  library.impl(GroupNorm::kName, TORCH_FN(group_norm));
  library.impl(LayerNorm<true>::kName, TORCH_FN(layer_norm<true>));
  library.impl(AddLayerNorm<true>::kName, TORCH_FN(add_layer_norm<true>));
  if (TORCH_VERSION_MINOR >= 12) {  // before which autocast leaves RMSNorm alone
    library.impl(LayerNorm<false>::kName, TORCH_FN(layer_norm<false>));
    library.impl(AddLayerNorm<false>::kName, TORCH_FN(add_layer_norm<false>));
  }
  library.impl(Softmax<false>::kName, TORCH_FN(softmax<false>));
  library.impl(Softmax<true>::kName, TORCH_FN(softmax<true>));
  library.impl(L2Normalize::kName, TORCH_FN(l2_normalize));
}

}  // namespace normops::ops
