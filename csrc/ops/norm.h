// The arguments that all the norms share.
#pragma once

#include "core/kernels.h"
#include "ops/layout.h"
#include "ops/operator.h"

// How every norm's schema ends.
#define NORMOPS_NORM_OPTIONS                                                         \
  "Tensor? weight=None, Tensor? bias=None, float eps=1e-05, str activation='none', " \
  "float weight_offset=0.0, float negative_slope=0.01)"

namespace normops::ops {

using TwoTensors = std::tuple<Tensor, Tensor>;
using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

// As they were given.
struct NormArguments {
  const OptionalTensor &weight, &bias;
  double eps;
  std::string_view activation;
  double weight_offset, negative_slope;
};

// The same, checked.
struct NormCall {
  Tensor input, weight, bias;  // absent parameters are undefined
  NormOptions options;
  bool is_per_sample;

  // The parameters have one of the two shapes, and both the same. `per_sample` is called only if
  // they do not have the rank of the first, and gives nothing if there can be no such shape.
  static NormCall checked(const Checks& check, const Tensor& input, const NormArguments& given,
                          c10::SymIntArrayRef shared, c10::function_ref<Shape()> per_sample);

  // The gradient of one of the parameters, which is undefined if that is, or is not wanted. No
  // kernel runs on an empty input, so it is then zero.
  Tensor allocate_gradient(const Tensor& parameter, bool wanted) const;
};

}  // namespace normops::ops
