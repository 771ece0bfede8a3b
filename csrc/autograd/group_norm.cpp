#include "ops/group_norm.h"

#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <cfloat>

#include "autograd/node.h"
#include "autograd/norm.h"

namespace normops::autograd {
namespace {

using ops::GroupNormCall;
using ops::ThreeTensors;

// NormDerivatives on [N, groups, channels, pixels] views, with the statistics as results too.
class GroupDerivatives {
 public:
  GroupDerivatives(const GroupNormCall& call, const Tensor& mean, const Tensor& variance,
                   bool statistics_given)
      : call_(call),
        shape_{call.input.sym_size(0), call.groups, call.input.sym_size(1) / call.groups,
               c10::multiply_integers(call.input.sym_sizes().slice(2))},
        total_(by_group(variance).detach().add(call.options.eps).abs()),
        deviations_(by_element(call.input), by_group(mean), total_.sqrt()),
        norm_(call, {call.is_per_sample ? shape_[0] : 1, shape_[1], shape_[2], 1}, {2, 3},
              statistics_given ? Measured::Nothing : Measured::MeanAndVariance, deviations_,
              statistics_given ? scaled(by_group(variance)) : remeasure(by_group(variance))) {}

  ThreeTensors backward(const ops::GroupNormBackward::Incoming& incoming,
                        std::array<bool, 3> wanted) const {
    auto [grad, grad_weight, grad_bias] = norm_.backward(by_element(incoming.grad_output), wanted);
    if (wanted[0]) {
      grad = like_input(plus(grad, through_statistics(incoming.grad_mean, incoming.grad_variance)));
    }
    return {grad, grad_weight, grad_bias};
  }

  // For when the output takes no gradient. A zero one would not do: in a constant group with no
  // eps, it would meet an infinite 1 / std.
  Tensor backward_of_statistics(const Tensor& grad_mean, const Tensor& grad_variance) const {
    return like_input(through_statistics(grad_mean, grad_variance).expand_symint(shape_))
        .contiguous();
  }

  // The tangents of output, mean and variance. Undefined tangents are zero.
  ThreeTensors forward(const Tensor& input_tangent, const Tensor& weight_tangent,
                       const Tensor& bias_tangent, at::ScalarType output_dtype) const {
    const Tensor tangent =
        input_tangent.defined() ? by_element(input_tangent) : at::zeros_like(deviations_.values);
    return {ungrouped(norm_.forward(tangent, weight_tangent, bias_tangent)).to(output_dtype),
            tangent.mean({2, 3}),
            tangent.mul(deviations_.values).mean({2, 3}).mul(2).div(deviations_.scale.flatten(1))};
  }

 private:
  Tensor scaled(const Tensor& variance) const {
    return variance.mul(deviations_.scale).mul(deviations_.scale);
  }

  // The scaled variance. Where it has overflowed or underflowed, the group is measured again.
  Tensor remeasure(const Tensor& variance) {
    const double least = total_.scalar_type() == at::kDouble ? DBL_MIN : FLT_MIN;
    const Tensor is_lost = total_.lt(least).logical_or(total_.isinf());
    Tensor& values = deviations_.values;
    values = values.sub(values.mean({2, 3}, true).masked_fill(is_lost.logical_not(), 0));
    return at::where(is_lost, values.square().mean({2, 3}, true),
                     scaled(variance.masked_fill(is_lost, 0)));
  }

  Tensor by_element(const Tensor& tensor) const {
    return widened_to_shape(tensor, call_.input, shape_);
  }

  static Tensor by_group(const Tensor& statistic) { return statistic.unsqueeze(2).unsqueeze(3); }

  Tensor ungrouped(const Tensor& grouped) const {
    return grouped.reshape_symint(call_.input.sym_sizes());
  }

  Tensor like_input(const Tensor& grouped) const {
    return ungrouped(grouped).to(call_.input.scalar_type());
  }

  // Undefined if both gradients are.
  Tensor through_statistics(const Tensor& grad_mean, const Tensor& grad_variance) const {
    Tensor total = grad_mean.defined() ? by_group(grad_mean) : Tensor();
    if (grad_variance.defined()) {
      total = plus(total,
                   deviations_.values.mul(by_group(grad_variance).mul(2)).div(deviations_.scale));
    }
    return total.defined() ? total.div(shape_[2] * shape_[3]) : total;
  }

  const GroupNormCall& call_;
  std::array<c10::SymInt, 4> shape_;
  Tensor total_;  // the size of variance + eps
  Deviations deviations_;
  NormDerivatives norm_;
};

template <bool kGiven>
struct GroupNormFormula {
  static constexpr const char* kName =
      kGiven ? "NormopsApplyInstanceNormBackward" : "NormopsGroupNormBackward";
  static constexpr size_t kInputs = 3, kSavedInputs = kGiven ? 5 : 3,
                          kSavedOutputs = kGiven ? 0 : 2;
  using Options = std::tuple<int64_t, double, std::string, double, double>;

  static Tensors backward(const Tensors& grads, const std::array<Tensor, 5>& saved,
                          std::array<bool, 3> wanted, int64_t groups, double eps,
                          const std::string& activation, double weight_offset,
                          double negative_slope) {
    const auto& [input, weight, bias, mean, variance] = saved;
    if (!grads[0].defined()) {
      const GroupNormCall call{{input, {}, {}, {eps}, false}, groups};
      return {wanted[0] ? GroupDerivatives(call, mean, variance, kGiven)
                              .backward_of_statistics(grads[1], grads[2])
                        : Tensor(),
              wanted[1] ? at::zeros_like(weight) : Tensor(),
              wanted[2] ? at::zeros_like(bias) : Tensor()};
    }
    const auto of_statistic = [&](size_t index) {
      return kGiven ? std::nullopt : if_defined(grads[index]);
    };
    auto [grad_input, grad_weight, grad_bias] = handle<ops::GroupNormBackward>().call(
        grads[0], of_statistic(1), of_statistic(2), mean, variance, input, groups,
        if_defined(weight), if_defined(bias), eps, activation, wanted, weight_offset,
        negative_slope, kGiven);
    return {std::move(grad_input), std::move(grad_weight), std::move(grad_bias)};
  }
};

// `results` has the output, and then the statistics unless they were given.
template <class Op, bool kGiven>
void record_group_norm(at::TensorList results, const Tensor& input, int64_t num_groups,
                       const Tensor& mean, const Tensor& variance,
                       const ops::NormArguments& given) {
  const Tensor weight = given.weight.value_or(Tensor());
  const Tensor bias = given.bias.value_or(Tensor());
  const Recording<GroupNormFormula<kGiven>> recording({input, weight, bias}, results, [&] {
    return std::tuple(num_groups, given.eps, std::string(given.activation), given.weight_offset,
                      given.negative_slope);
  });
  if (has_tangent(input, weight, bias)) {
    auto call = GroupNormCall::checked(Checks(Op::kName), primal_of(input), num_groups, given);
    call.weight = primal_of(weight);
    call.bias = primal_of(bias);
    const auto [of_output, of_mean, of_variance] =
        GroupDerivatives(call, mean, variance, kGiven)
            .forward(tangent_of(input), tangent_of(weight), tangent_of(bias),
                     results[0].scalar_type());
    set_tangent(results[0], of_output);
    if (!kGiven) {
      set_tangent(mean, of_mean);
      set_tangent(variance, of_variance);
    }
  }
  // Without an activation, only the bias's shape and dtype matter. So it may change in place before
  // the backward pass, as PyTorch's may: its data is saved with a version counter of its own.
  const bool ignores_bias =
      given.activation == "none" && bias.defined() && results[0].requires_grad();
  recording.save(input, weight, ignores_bias ? bias.variable_data() : bias, mean, variance);
}

template <class Op>
ThreeTensors group_norm(c10::DispatchKeySet keys, const Tensor& input, int64_t num_groups,
                        const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                        std::string_view activation, double weight_offset, double negative_slope) {
  ThreeTensors results = run_below<Op>(keys, input, num_groups, weight, bias, eps, activation,
                                       weight_offset, negative_slope);
  const auto& [output, mean, variance] = results;
  record_group_norm<Op, false>({output, mean, variance}, input, num_groups, mean, variance,
                               {weight, bias, eps, activation, weight_offset, negative_slope});
  return results;
}

ThreeTensors instance_norm(c10::DispatchKeySet keys, const Tensor& input,
                           const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                           std::string_view activation, double weight_offset,
                           double negative_slope) {
  ThreeTensors results = run_below<ops::InstanceNorm>(keys, input, weight, bias, eps, activation,
                                                      weight_offset, negative_slope);
  const auto& [output, mean, variance] = results;
  record_group_norm<ops::InstanceNorm, false>(
      {output, mean, variance}, input, ops::channel_groups(input), mean, variance,
      {weight, bias, eps, activation, weight_offset, negative_slope});
  return results;
}

Tensor apply_instance_norm(c10::DispatchKeySet keys, const Tensor& input, const Tensor& mean,
                           const Tensor& variance, const OptionalTensor& weight,
                           const OptionalTensor& bias, double eps, std::string_view activation,
                           double weight_offset, double negative_slope) {
  using Op = ops::ApplyInstanceNorm;
  TORCH_CHECK(!is_differentiated(mean, variance), Checks(Op::kName).prefix(),
              "mean and variance must not need a derivative. Detach them");
  Tensor output = run_below<Op>(keys, input, mean, variance, weight, bias, eps, activation,
                                weight_offset, negative_slope);
  record_group_norm<Op, true>({output}, input, ops::channel_groups(input), mean, variance,
                              {weight, bias, eps, activation, weight_offset, negative_slope});
  return output;
}

// The fused kernel, unless it is itself being differentiated.
ThreeTensors group_norm_backward(c10::DispatchKeySet keys, const Tensor& grad_output,
                                 const OptionalTensor& grad_mean,
                                 const OptionalTensor& grad_variance, const Tensor& mean,
                                 const Tensor& variance, const Tensor& input, int64_t num_groups,
                                 const OptionalTensor& weight, const OptionalTensor& bias,
                                 double eps, std::string_view activation,
                                 std::array<bool, 3> output_mask, double weight_offset,
                                 double negative_slope, bool statistics_given) {
  using Op = ops::GroupNormBackward;
  if (!is_differentiated(grad_output, grad_mean, grad_variance, mean, variance, input, weight,
                         bias)) {
    return run_below<Op>(keys, grad_output, grad_mean, grad_variance, mean, variance, input,
                         num_groups, weight, bias, eps, activation, output_mask, weight_offset,
                         negative_slope, statistics_given);
  }
  const Checks check(Op::kName);
  const auto call = GroupNormCall::checked(
      check, input, num_groups, {weight, bias, eps, activation, weight_offset, negative_slope});
  const Op::Incoming incoming{grad_output, grad_mean.value_or(Tensor()),
                              grad_variance.value_or(Tensor()), mean, variance};
  incoming.check(check, call);
  return GroupDerivatives(call, mean, variance, statistics_given).backward(incoming, output_mask);
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, Autograd, library) {
  library.impl(ops::GroupNorm::kName, TORCH_FN(group_norm<ops::GroupNorm>));
  library.impl(ops::WidenedGroupNorm::kName, TORCH_FN(group_norm<ops::WidenedGroupNorm>));
  library.impl(ops::InstanceNorm::kName, TORCH_FN(instance_norm));
  library.impl(ops::ApplyInstanceNorm::kName, TORCH_FN(apply_instance_norm));
  library.impl(ops::GroupNormBackward::kName, TORCH_FN(group_norm_backward));
}

}  // namespace normops::autograd
