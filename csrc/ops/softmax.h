#pragma once

#include "ops/checks.h"
#include "ops/operator.h"

namespace normops::ops {

template <bool kLogarithmic>
struct Softmax {
  static constexpr const char* kName = kLogarithmic ? "log_softmax" : "softmax";
  static constexpr const char* kSchema =
      "(Tensor input, int[1] axes, ScalarType? dtype=None) -> Tensor";

  static Tensor run(const Tensor& input, at::IntArrayRef axes, std::optional<at::ScalarType> dtype);
};

template <bool kLogarithmic>
struct SoftmaxBackward {
  static constexpr const char* kName = kLogarithmic ? "_log_softmax_backward" : "_softmax_backward";
  static constexpr const char* kSchema =
      "(Tensor grad_output, Tensor output, int[1] axes, ScalarType input_dtype) -> Tensor";

  static Dims check(const Tensor& grad_output, const Tensor& output, at::IntArrayRef axes,
                    at::ScalarType input_dtype);
  static Tensor run(const Tensor& grad_output, const Tensor& output, at::IntArrayRef axes,
                    at::ScalarType input_dtype);
};

}  // namespace normops::ops
