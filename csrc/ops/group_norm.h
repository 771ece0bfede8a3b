#pragma once

#include "ops/norm.h"

namespace normops::ops {

struct GroupNormCall : NormCall {
  int64_t groups;

  static GroupNormCall checked(const Checks& check, const Tensor& input, int64_t num_groups,
                               const NormArguments& given);

  std::array<c10::SymInt, 2> statistics_shape() const { return {input.sym_size(0), groups}; }
  // Of a mean or a variance, or of the gradient of one.
  void check_statistic(const Checks& check, const char* name, const Tensor& statistic) const;
};

struct GroupStatistics {
  Tensor mean, variance;
  Tensor scale{}, offset{};  // optional: see Statistics in core/kernels.h
  bool given = false;        // rather than to be computed

  static GroupStatistics allocate_for(const GroupNormCall& call);
};

// InstanceNorm's group count. An input without channels is left for the checks to refuse.
inline int64_t channel_groups(const Tensor& input) {
  return input.dim() < 2 ? 1
                         : std::max<int64_t>(input.sym_size(1).guard_int(__FILE__, __LINE__), 1);
}

// Whether kernels can take this tensor as it lies in memory.
bool has_group_layout(const Tensor& tensor);

// Whether each sample is contiguous, with gaps between them. With one pixel, the kernels would take
// channels as last, which they do only for dense memory. It makes no view, since the direct binding
// asks above autograd, and before the storage is checked.
inline bool has_only_gaps_between_samples(const Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) {
    return false;
  }
  int64_t elements = 1;
  for (int64_t dim = tensor.dim() - 1; dim > 0; elements *= tensor.size(dim--)) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != elements) {
      return false;
    }
  }
  return tensor.dim() > 2 && elements > tensor.size(1);
}

// The input must have a group layout, and the output the same one. The output may be the input,
// or undefined to compute only the statistics.
void launch_group_norm(const GroupNormCall& call, const Tensor& output,
                       const GroupStatistics& statistics);

// The second form is for autocast: its output is float32 also for a 16-bit input.
template <bool kWidens>
struct GroupNormOp {
  static constexpr const char* kName = kWidens ? "_widened_group_norm" : "group_norm";
  static constexpr const char* kSchema = "(Tensor input, int num_groups, " NORMOPS_NORM_OPTIONS
                                         " -> (Tensor output, Tensor mean, Tensor variance)";

  static ThreeTensors run(const Tensor& input, int64_t num_groups, const OptionalTensor& weight,
                          const OptionalTensor& bias, double eps, std::string_view activation,
                          double weight_offset, double negative_slope);
};

using GroupNorm = GroupNormOp<false>;
using WidenedGroupNorm = GroupNormOp<true>;

struct GroupNormInPlace {
  static constexpr const char* kName = "group_norm_";
  static constexpr const char* kSchema = "(Tensor(a!) input, int num_groups, " NORMOPS_NORM_OPTIONS
                                         " -> (Tensor mean, Tensor variance)";

  static TwoTensors run(Tensor& input, int64_t num_groups, const OptionalTensor& weight,
                        const OptionalTensor& bias, double eps, std::string_view activation,
                        double weight_offset, double negative_slope);
};

// A group for each channel. Unlike GroupNorm, it keeps its dtype under autocast.
struct InstanceNorm {
  static constexpr const char* kName = "instance_norm";
  static constexpr const char* kSchema =
      "(Tensor input, " NORMOPS_NORM_OPTIONS " -> (Tensor output, Tensor mean, Tensor variance)";

  static ThreeTensors run(const Tensor& input, const OptionalTensor& weight,
                          const OptionalTensor& bias, double eps, std::string_view activation,
                          double weight_offset, double negative_slope);
};

// With statistics that are given, such as running ones.
struct ApplyInstanceNorm {
  static constexpr const char* kName = "apply_instance_norm";
  static constexpr const char* kSchema =
      "(Tensor input, Tensor mean, Tensor variance, " NORMOPS_NORM_OPTIONS " -> Tensor";

  static Tensor run(const Tensor& input, const Tensor& mean, const Tensor& variance,
                    const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                    std::string_view activation, double weight_offset, double negative_slope);
};

struct GroupNormBackward {
  static constexpr const char* kName = "_group_norm_backward";
  static constexpr const char* kSchema =
      "(Tensor grad_output, Tensor? grad_mean, Tensor? grad_variance, Tensor mean, "
      "Tensor variance, Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, "
      "str activation, bool[3] output_mask, float weight_offset=0.0, float negative_slope=0.01, "
      "bool statistics_given=False) -> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)";

  // The incoming gradients, and the statistics of the forward pass.
  struct Incoming {
    Tensor grad_output;               // in the dtype of either form's output
    Tensor grad_mean, grad_variance;  // may be undefined
    Tensor mean, variance;

    void check(const Checks& check, const GroupNormCall& call) const;
  };

  // A gradient is undefined if it is masked out, or its parameter is absent.
  static ThreeTensors run(const Tensor& grad_output, const OptionalTensor& grad_mean,
                          const OptionalTensor& grad_variance, const Tensor& mean,
                          const Tensor& variance, const Tensor& input, int64_t num_groups,
                          const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                          std::string_view activation, std::array<bool, 3> output_mask,
                          double weight_offset, double negative_slope, bool statistics_given);
};

}  // namespace normops::ops
