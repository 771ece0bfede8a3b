#include "ops/group_norm.h"

#include "ops/launch.h"
#include "ops/layout.h"

namespace normops::ops {
namespace {

Tensor contiguous_if_defined(const Tensor& tensor) {
  return tensor.defined() ? tensor.contiguous() : tensor;
}

// The input must have a group layout, or only such gaps.
Problem problem_of(const GroupNormCall& call, const Tensor& grad, const Tensor& result) {
  // Taken first: writing to a copy-on-write tensor moves its data, and it may be the input.
  const auto written = to_write<Role::Full>(result);
  const Tensor& input = call.input;
  const int64_t samples = input.size(0);
  const int64_t channels = input.size(1);
  const int64_t pixels = input.numel() / (samples * channels);
  const int64_t span = channels / call.groups;
  const Geometry geometry = channels > 1 && input.stride(1) == 1
                                ? Geometry{samples, pixels, channels, span}
                                : Geometry{samples * channels, pixels, 1, span};
  const Strides strides = input.is_non_overlapping_and_dense()
                              ? Strides::dense(geometry)
                              : Strides{{{channels, pixels}, {samples, input.stride(0)}}, 1};
  return {geometry,
          strides,
          to_read<Role::Full>(input),
          to_read<Role::Full>(grad),
          written,
          call.is_per_sample ? samples * channels : channels};
}

// Keeps the parameters' buffers alive.
struct ContiguousParameters {
  Tensor weight, bias;

  explicit ContiguousParameters(const GroupNormCall& call)
      : weight(contiguous_if_defined(call.weight)), bias(contiguous_if_defined(call.bias)) {}

  Norm<Role::PerChannel> norm(const GroupNormCall& call) const {
    return {call.options, to_read<Role::PerChannel>(weight), to_read<Role::PerChannel>(bias)};
  }
};

// `result` itself if kernels can write it, or else a contiguous stand-in.
Tensor writable_for(const Tensor& result) {
  return has_group_layout(result) ? result
                                  : allocate(result.sym_sizes(), result.scalar_type(), result);
}

// The same for the output, in the layout that a sample alone would have, and so with its bits.
Tensor writable_for(const Tensor& output, const Tensor& input) {
  if (input.is_non_overlapping_and_dense()) {
    return writable_for(output);
  }
  const Tensor sample = input.narrow(0, 0, 1);
  if (sample.is_contiguous() || !has_group_layout(sample)) {
    return output;
  }
  at::DimVector strides(sample.strides());
  strides[0] = sample.numel();
  return output.new_empty_strided(output.sizes(), strides);
}

Tensor normalized(GroupNormCall call, at::ScalarType dtype, const GroupStatistics& statistics) {
  const Tensor input = call.input;
  Tensor output = allocate_like(input, dtype);
  if (!input.is_meta() && input.numel() > 0) {
    const Tensor target = writable_for(output, input);
    call.input = has_only_gaps_between_samples(input) ? input : laid_out_like(input, target);
    launch_group_norm(call, target, statistics);
    if (!target.is_same(output)) {
      output.copy_(target);
    }
  }
  return output;
}

ThreeTensors measured(const GroupNormCall& call, at::ScalarType dtype) {
  const GroupStatistics statistics = GroupStatistics::allocate_for(call);
  return {normalized(call, dtype, statistics), statistics.mean, statistics.variance};
}

}  // namespace

GroupNormCall GroupNormCall::checked(const Checks& check, const Tensor& input, int64_t num_groups,
                                     const NormArguments& given) {
  check.dtype("input", input.scalar_type());
  TORCH_CHECK(input.dim() >= 2, check.prefix(), "input must have shape [N, C, *], but got ",
              input.sym_sizes());
  TORCH_CHECK(
      num_groups > 0 && (input.sym_size(1) % num_groups).sym_eq(0).expect_true(__FILE__, __LINE__),
      check.prefix(), "num_groups must be positive and divide the ", input.sym_size(1),
      " channels of the input, but got ", num_groups);
  const auto per_sample = [&] { return Shape{input.sym_size(0), input.sym_size(1)}; };
  return {NormCall::checked(check, input, given, {input.sym_size(1)}, per_sample), num_groups};
}

void GroupNormCall::check_statistic(const Checks& check, const char* name,
                                    const Tensor& statistic) const {
  check.companion(name, statistic, statistics_shape(), compute_dtype(input.scalar_type()), "input",
                  input);
}

GroupStatistics GroupStatistics::allocate_for(const GroupNormCall& call) {
  const auto one = [&] {
    const Tensor statistic =
        allocate(call.statistics_shape(), compute_dtype(call.input.scalar_type()), call.input);
    // No kernel runs on empty groups, whose mean is 0 / 0.
    return !statistic.is_meta() && call.input.numel() == 0 ? statistic.fill_(NAN) : statistic;
  };
  return {one(), one()};
}

// Samples outermost, and channels next or innermost. The order of the other dims does not matter.
bool has_group_layout(const Tensor& tensor) {
  const int64_t sample = tensor.numel() / tensor.size(0);
  return tensor.is_non_overlapping_and_dense() &&
         (tensor.size(0) == 1 || tensor.stride(0) == sample) &&
         (tensor.size(1) == 1 || tensor.stride(1) == 1 ||
          tensor.stride(1) == sample / tensor.size(1));
}

void launch_group_norm(const GroupNormCall& call, const Tensor& output,
                       const GroupStatistics& statistics) {
  // Given statistics are only read, and so must not be taken out of copy-on-write.
  const auto per_line = [&](const Tensor& statistic) {
    const auto read = to_read<Role::PerLine>(statistic);
    return statistics.given ? Output<Role::PerLine>{const_cast<void*>(read.data), read.dtype}
                            : to_write<Role::PerLine>(statistic);
  };
  launch(call.input, GroupNormArgs{problem_of(call, {}, output),
                                   ContiguousParameters(call).norm(call),
                                   {per_line(statistics.mean), per_line(statistics.variance),
                                    per_line(statistics.scale), per_line(statistics.offset)},
                                   statistics.given});
}

template <bool kWidens>
ThreeTensors GroupNormOp<kWidens>::run(const Tensor& input, int64_t num_groups,
                                       const OptionalTensor& weight, const OptionalTensor& bias,
                                       double eps, std::string_view activation,
                                       double weight_offset, double negative_slope) {
  const auto call =
      GroupNormCall::checked(Checks(kName), input, num_groups,
                             {weight, bias, eps, activation, weight_offset, negative_slope});
  const at::ScalarType dtype = input.scalar_type();
  return measured(call, kWidens ? compute_dtype(dtype) : dtype);
}

ThreeTensors InstanceNorm::run(const Tensor& input, const OptionalTensor& weight,
                               const OptionalTensor& bias, double eps, std::string_view activation,
                               double weight_offset, double negative_slope) {
  return measured(
      GroupNormCall::checked(Checks(kName), input, channel_groups(input),
                             {weight, bias, eps, activation, weight_offset, negative_slope}),
      input.scalar_type());
}

Tensor ApplyInstanceNorm::run(const Tensor& input, const Tensor& mean, const Tensor& variance,
                              const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                              std::string_view activation, double weight_offset,
                              double negative_slope) {
  const Checks check(kName);
  const auto call =
      GroupNormCall::checked(check, input, channel_groups(input),
                             {weight, bias, eps, activation, weight_offset, negative_slope});
  call.check_statistic(check, "mean", mean);
  call.check_statistic(check, "variance", variance);
  return normalized(call, input.scalar_type(),
                    {mean.contiguous(), variance.contiguous(), {}, {}, /*given=*/true});
}

void GroupNormBackward::Incoming::check(const Checks& check, const GroupNormCall& call) const {
  const Tensor& input = call.input;
  const at::ScalarType wide = compute_dtype(input.scalar_type());
  const bool is_wide = grad_output.defined() && grad_output.scalar_type() == wide;
  check.companion("grad_output", grad_output, input.sym_sizes(),
                  is_wide ? wide : input.scalar_type(), "input", input);
  call.check_statistic(check, "mean", mean);
  call.check_statistic(check, "variance", variance);
  if (grad_mean.defined()) {
    call.check_statistic(check, "grad_mean", grad_mean);
  }
  if (grad_variance.defined()) {
    call.check_statistic(check, "grad_variance", grad_variance);
  }
}

ThreeTensors GroupNormBackward::run(const Tensor& grad_output, const OptionalTensor& grad_mean,
                                    const OptionalTensor& grad_variance, const Tensor& mean,
                                    const Tensor& variance, const Tensor& input, int64_t num_groups,
                                    const OptionalTensor& weight, const OptionalTensor& bias,
                                    double eps, std::string_view activation,
                                    std::array<bool, 3> output_mask, double weight_offset,
                                    double negative_slope, bool statistics_given) {
  const Checks check(kName);
  GroupNormCall call = GroupNormCall::checked(
      check, input, num_groups, {weight, bias, eps, activation, weight_offset, negative_slope});
  const Incoming incoming{grad_output, grad_mean.value_or(Tensor()),
                          grad_variance.value_or(Tensor()), mean, variance};
  incoming.check(check, call);

  const Tensor grad_input = output_mask[0] ? allocate_like(input, input.scalar_type()) : Tensor();
  const Tensor grad_weight = call.allocate_gradient(call.weight, output_mask[1]);
  const Tensor grad_bias = call.allocate_gradient(call.bias, output_mask[2]);
  if (input.is_meta() || input.numel() == 0) {
    return {grad_input, grad_weight, grad_bias};
  }

  const Tensor target = grad_input.defined() ? writable_for(grad_input) : Tensor();
  const bool has_gaps = has_only_gaps_between_samples(input);
  call.input = has_gaps || has_group_layout(input) ? input : input.contiguous();
  const Tensor grad = has_gaps ? grad_output.contiguous() : laid_out_like(grad_output, call.input);
  constexpr auto kPerLine = to_read<Role::PerLine>;
  launch(input,
         GroupNormBackwardArgs{problem_of(call, grad, target),
                               ContiguousParameters(call).norm(call),
                               {kPerLine(mean.contiguous()), kPerLine(variance.contiguous())},
                               kPerLine(contiguous_if_defined(incoming.grad_mean)),
                               kPerLine(contiguous_if_defined(incoming.grad_variance)),
                               to_write<Role::PerChannel>(grad_weight),
                               to_write<Role::PerChannel>(grad_bias),
                               statistics_given});
  if (!target.is_same(grad_input)) {
    grad_input.copy_(target);
  }
  return {grad_input, grad_weight, grad_bias};
}

TORCH_LIBRARY_FRAGMENT(normops, library) {
  define<GroupNorm>(library);
  define<WidenedGroupNorm>(library);
  define<InstanceNorm>(library);
  define<ApplyInstanceNorm>(library);
  define<GroupNormBackward>(library);
}

}  // namespace normops::ops
