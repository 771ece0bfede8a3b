#include "ops/norm.h"

namespace normops::ops {
namespace {

Activation check_activation(const Checks& check, std::string_view name) {
  constexpr std::pair<std::string_view, Activation> kActivations[] = {
      {"none", Activation::None}, {"relu", Activation::Relu}, {"leaky_relu", Activation::LeakyRelu},
      {"silu", Activation::Silu}, {"gelu", Activation::Gelu}, {"gelu_tanh", Activation::GeluTanh}};
  for (const auto& [known, activation] : kActivations) {
    if (name == known) {
      return activation;
    }
  }
  TORCH_CHECK(false, check.prefix(),
              "activation must be 'none', 'relu', 'leaky_relu', 'silu', 'gelu' or 'gelu_tanh', "
              "but got '",
              name, "'");
}

void check_parameter(const Checks& check, const char* name, const Tensor& parameter,
                     c10::SymIntArrayRef shape, const Tensor& input) {
  if (!parameter.defined()) {
    return;
  }
  check.shape(name, parameter, shape);
  const at::ScalarType dtype = parameter.scalar_type();
  TORCH_CHECK(dtype == input.scalar_type() || dtype == at::kFloat, check.prefix(), name,
              " must have the input's dtype (", dtype_name(input.scalar_type()),
              ") or float32, but got ", dtype_name(dtype));
  check.same_device(name, parameter, "input", input);
}

NormOptions check_options(const Checks& check, const NormArguments& given, const Tensor& weight) {
  check.number("eps", given.eps);
  check.number("weight_offset", given.weight_offset);
  check.number("negative_slope", given.negative_slope);
  TORCH_CHECK(weight.defined() || given.weight_offset == 0, check.prefix(),
              "weight_offset must be 0 without a weight, but got ", given.weight_offset);
  return {given.eps, check_activation(check, given.activation), given.weight_offset,
          given.negative_slope};
}

}  // namespace

NormCall NormCall::checked(const Checks& check, const Tensor& input, const NormArguments& given,
                           c10::SymIntArrayRef shared, c10::function_ref<Shape()> per_sample) {
  Tensor weight = given.weight.value_or(Tensor());
  Tensor bias = given.bias.value_or(Tensor());
  const Tensor& first = weight.defined() ? weight : bias;
  const auto has_rank = [&](size_t rank) { return static_cast<size_t>(first.dim()) == rank; };
  const Shape other = first.defined() && !has_rank(shared.size()) ? per_sample() : Shape();
  const bool is_per_sample = !other.empty() && has_rank(other.size());
  const c10::SymIntArrayRef shape = is_per_sample ? other : shared;
  check_parameter(check, "weight", weight, shape, input);
  check_parameter(check, "bias", bias, shape, input);
  const NormOptions options = check_options(check, given, weight);
  return {input, std::move(weight), std::move(bias), options, is_per_sample};
}

Tensor NormCall::allocate_gradient(const Tensor& parameter, bool wanted) const {
  if (!wanted || !parameter.defined()) {
    return {};
  }
  const Tensor grad = allocate(parameter.sym_sizes(), parameter.scalar_type(), parameter);
  return !input.is_meta() && input.numel() == 0 ? grad.zero_() : grad;
}

}  // namespace normops::ops
