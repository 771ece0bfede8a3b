#pragma once

#include "ops/operator.h"

// A setting's tensor, if it is given, has a value for each row, and takes the place of its number.
#define NORMOPS_FILTERS_SCHEMA                                                              \
  "int[1] dim=[-1], float temperature=1.0, int top_k=0, float top_p=1.0, float min_p=0.0, " \
  "Tensor? row_temperature=None, Tensor? row_top_k=None, Tensor? row_top_p=None, "          \
  "Tensor? row_min_p=None) -> Tensor"

namespace normops::ops {

struct FilterLogits {
  static constexpr const char* kName = "filter_logits";
  static constexpr const char* kSchema = "(Tensor logits, " NORMOPS_FILTERS_SCHEMA;

  static Tensor run(const Tensor& logits, at::IntArrayRef dim, double temperature, int64_t top_k,
                    double top_p, double min_p, const OptionalTensor& row_temperature,
                    const OptionalTensor& row_top_k, const OptionalTensor& row_top_p,
                    const OptionalTensor& row_min_p);
};

struct Sample {
  static constexpr const char* kName = "sample";
  static constexpr const char* kSchema =
      "(Tensor logits, Tensor seeds, SymInt step=0, " NORMOPS_FILTERS_SCHEMA;

  static Tensor run(const Tensor& logits, const Tensor& seeds, c10::SymInt step,
                    at::IntArrayRef dim, double temperature, int64_t top_k, double top_p,
                    double min_p, const OptionalTensor& row_temperature,
                    const OptionalTensor& row_top_k, const OptionalTensor& row_top_p,
                    const OptionalTensor& row_min_p);
};

}  // namespace normops::ops

#undef NORMOPS_FILTERS_SCHEMA
