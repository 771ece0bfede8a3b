#pragma once

#include "ops/operator.h"

namespace normops::ops {

// The arguments that the forward and the backward operator share.
struct LogitsCall {
  const Tensor& logits;
  Tensor target;
  at::OptionalIntArrayRef dim;
  double temperature;
  std::optional<double> softcap;
  int64_t ignore_index;
  Tensor weight;

  // `has_total` is whether that result, or its gradient, takes part.
  Dims check(const Checks& check, bool has_total) const;
};

// A result that is not asked for is undefined. The last two are for the backward pass.
struct LogProbs {
  static constexpr const char* kName = "log_probs";
  static constexpr const char* kSchema =
      "(Tensor logits, Tensor? target, int[1]? dim, float temperature=1.0, float? softcap=None, "
      "int ignore_index=-100, bool entropy=False, bool total=False, Tensor? weight=None) -> "
      "(Tensor log_prob, Tensor logsumexp, Tensor entropy, Tensor total, Tensor maximum, "
      "Tensor log_sum)";
  using Results = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

  static Results run(const Tensor& logits, const OptionalTensor& target,
                     at::OptionalIntArrayRef dim, double temperature, std::optional<double> softcap,
                     int64_t ignore_index, bool entropy, bool total, const OptionalTensor& weight);
};

// It folds nothing, so `logits` and `weight` may have only some classes, from `first_class` on.
// `grad_logsumexp` must include what comes through the total: -grad_total times all the weights.
struct LogProbsBackward {
  static constexpr const char* kName = "_log_probs_backward";
  static constexpr const char* kSchema =
      "(Tensor? grad_log_prob, Tensor? grad_logsumexp, Tensor? grad_entropy, Tensor? grad_total, "
      "Tensor logits, Tensor? target, int[1]? dim, float temperature, float? softcap, "
      "int ignore_index, Tensor? weight, Tensor? entropy, Tensor maximum, Tensor log_sum, "
      "int first_class=0) -> Tensor";

  struct Lines {
    Tensor grad_log_prob, grad_logsumexp, grad_entropy, grad_total, entropy, maximum, log_sum;
  };

  static Dims check(const LogitsCall& call, const Lines& lines);
  static Tensor run(const OptionalTensor& grad_log_prob, const OptionalTensor& grad_logsumexp,
                    const OptionalTensor& grad_entropy, const OptionalTensor& grad_total,
                    const Tensor& logits, const OptionalTensor& target, at::OptionalIntArrayRef dim,
                    double temperature, std::optional<double> softcap, int64_t ignore_index,
                    const OptionalTensor& weight, const OptionalTensor& entropy,
                    const Tensor& maximum, const Tensor& log_sum, int64_t first_class);
};

}  // namespace normops::ops
