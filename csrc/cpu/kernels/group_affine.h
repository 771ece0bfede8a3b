// GroupNorm's parameters and statistics, laid out by channel for vector lanes to load.
#pragma once

#include <algorithm>

#include "core/maps/group_norm.h"
#include "cpu/kernels/group_tiling.h"

namespace normops::cpu::NORMOPS_ISA {

// Weight and bias in the compute type, with ones and zeros for those that are absent.
template <class S>
class AffineParameters {
 public:
  explicit AffineParameters(const GroupNormProblem& problem)
      : channels_(problem.geometry.channels), values_(2 * channels_ * sizeof(S)) {
    fill(values_.as<S>(), problem.weight, 1);
    fill(values_.as<S>() + channels_, problem.bias, 0);
  }

  const S* weight() const { return values_.as<S>(); }
  const S* bias() const { return values_.as<S>() + channels_; }

 private:
  void fill(S* values, ChannelVector<const void> given, S neutral) const {
    if (given.data == nullptr) {
      std::fill_n(values, channels_, neutral);
      return;
    }
    with_dtype(given.dtype, [&](auto element) {
      convert(values, static_cast<const decltype(element)*>(given.data), channels_);
    });
  }

  int64_t channels_;
  Scratch values_;
};

// The backward pass's sums over a channel.
using ChannelTotals = GradientSums<double>;

// The same over a group, with each channel's gradient times its weight.
template <class S>
NORMOPS_INLINE ChannelTotals weighted_totals(const ChannelTotals* totals, int64_t channels,
                                             const S* weights, int64_t weight_stride = 1) {
  ChannelTotals weighted{};
  for (int64_t channel = 0; channel < channels; ++channel) {
    weighted = merge(weighted, totals[channel].weighted(weights[channel * weight_stride]));
  }
  return weighted;
}

// What takes a unit's input to its activation's input, by channel.
template <class S>
struct ChannelNorms {
  S* mean;
  S* inverse_deviation;
  const S* weight;
  const S* bias;

  // Repeats each group's statistics over its channels, so that lanes can load them.
  void spread(const GroupNormProblem& problem, int64_t groups, const S* group_mean,
              const S* group_variance) const {
    const int64_t size = problem.geometry.channels_per_group();
    for (int64_t group = 0; group < groups; ++group) {
      std::fill_n(mean + group * size, size, group_mean[group]);
      std::fill_n(inverse_deviation + group * size, size,
                  normops::inverse_deviation(group_variance[group], problem.eps));
    }
  }

  template <Activation kActivation, class Channels>
  NORMOPS_INLINE ChannelNorm<kActivation, Vector<S>> of(const Channels& lanes) const {
    return {lanes.read(mean), lanes.read(inverse_deviation), lanes.read(weight), lanes.read(bias)};
  }
};

}  // namespace normops::cpu::NORMOPS_ISA
