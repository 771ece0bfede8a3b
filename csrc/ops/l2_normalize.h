#pragma once

#include "ops/checks.h"
#include "ops/operator.h"

namespace normops::ops {

struct L2Normalize {
  static constexpr const char* kName = "l2_normalize";
  static constexpr const char* kSchema =
      "(Tensor input, int[1]? dim=None, float eps=0.0) -> Tensor";

  static Tensor run(const Tensor& input, at::OptionalIntArrayRef dim, double eps);
};

struct L2NormalizeBackward {
  static constexpr const char* kName = "_l2_normalize_backward";
  static constexpr const char* kSchema =
      "(Tensor grad_output, Tensor input, int[1]? dim, float eps) -> Tensor";

  static Dims check(const Tensor& grad_output, const Tensor& input, at::OptionalIntArrayRef dim,
                    double eps);
  static Tensor run(const Tensor& grad_output, const Tensor& input, at::OptionalIntArrayRef dim,
                    double eps);
};

}  // namespace normops::ops
