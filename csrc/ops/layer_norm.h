// LayerNorm, and RMSNorm, which is not centered.
#pragma once

#include "ops/norm.h"

namespace normops::ops {

struct LayerNormCall : NormCall {
  Dims dims;
  bool is_centered;

  static LayerNormCall checked(const Checks& check, const Tensor& input,
                               at::OptionalIntArrayRef dim, bool is_centered,
                               const NormArguments& given);

  // That of a parameter, with a 1 for each dim that it is broadcast along.
  Shape broadcast_shape() const;
};

template <bool kCentered>
struct LayerNorm {
  static constexpr const char* kName = kCentered ? "layer_norm" : "rms_norm";
  static constexpr const char* kSchema =
      "(Tensor input, int[1]? dim, " NORMOPS_NORM_OPTIONS " -> Tensor";

  static Tensor run(const Tensor& input, at::OptionalIntArrayRef dim, const OptionalTensor& weight,
                    const OptionalTensor& bias, double eps, std::string_view activation,
                    double weight_offset, double negative_slope);
};

template <bool kCentered>
struct AddLayerNorm {
  static constexpr const char* kName = kCentered ? "add_layer_norm" : "add_rms_norm";
  static constexpr const char* kSchema =
      "(Tensor input, Tensor residual, int[1]? dim, " NORMOPS_NORM_OPTIONS
      " -> (Tensor output, Tensor sum)";

  static TwoTensors run(const Tensor& input, const Tensor& residual, at::OptionalIntArrayRef dim,
                        const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                        std::string_view activation, double weight_offset, double negative_slope);
};

// For all four. `input` is what was normalized, and `grad_sum` is added to its gradient.
struct LayerNormBackward {
  static constexpr const char* kName = "_layer_norm_backward";
  static constexpr const char* kSchema =
      "(Tensor grad_output, Tensor? grad_sum, Tensor input, int[1]? dim, Tensor? weight, "
      "Tensor? bias, float eps, str activation, float weight_offset, float negative_slope, "
      "bool centered, bool[3] output_mask) -> "
      "(Tensor grad_input, Tensor grad_weight, Tensor grad_bias)";

  static LayerNormCall check(const Tensor& grad_output, const OptionalTensor& grad_sum,
                             const Tensor& input, at::OptionalIntArrayRef dim, bool centered,
                             const NormArguments& given);

  // A gradient is undefined if it is masked out, or its parameter is absent.
  static ThreeTensors run(const Tensor& grad_output, const OptionalTensor& grad_sum,
                          const Tensor& input, at::OptionalIntArrayRef dim,
                          const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                          std::string_view activation, double weight_offset, double negative_slope,
                          bool centered, std::array<bool, 3> output_mask);
};

}  // namespace normops::ops
