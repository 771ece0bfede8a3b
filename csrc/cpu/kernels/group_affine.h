// GroupNorm's parameters and statistics, laid out by channel for vector lanes to load.
#pragma once

#include "core/maps/group_norm.h"
#include "cpu/kernels/channel_arrays.h"

namespace normops::cpu::NORMOPS_ISA {

// A ChannelNorm's arguments, as the plain vectors that `of_line` needs.
template <class V>
struct NormLanes {
  V mean, inverse_deviation, weight, bias;

  template <Activation kActivation>
  NORMOPS_INLINE ChannelNorm<kActivation, V> with() const {
    return {mean, inverse_deviation, weight, bias};
  }
};

// What takes a unit's input to its activation's input: a table in the unit's workspace, with a
// column for each channel. Parameters that one thread had converted would reach the others slowly.
template <class S>
struct ChannelNorms {
  static constexpr int64_t kRows = 4;

  S* mean;
  S* inverse_deviation;
  S* weight;
  S* bias;

  ChannelNorms(void* table, int64_t channels)
      : mean(static_cast<S*>(table)),
        inverse_deviation(mean + channels),
        weight(mean + 2 * channels),
        bias(mean + 3 * channels) {}

  // From the statistics of `groups` groups, the first of which starts at `first_channel`.
  void fill(const GroupNormProblem& problem, int64_t first_channel, int64_t groups,
            const S* group_mean, const S* group_variance) const {
    const double eps = problem.eps;
    for (int64_t group = 0; group < groups; ++group) {
      mean[group] = group_mean[group];
      inverse_deviation[group] = normops::inverse_deviation(group_variance[group], eps);
    }
    const int64_t size = problem.geometry.channels_per_group();
    repeat_each(mean, groups, size);
    repeat_each(inverse_deviation, groups, size);
    load_parameter<S>(weight, problem.weight, first_channel, groups * size, 1);
    load_parameter<S>(bias, problem.bias, first_channel, groups * size, 0);
  }

  template <class Channels>
  NORMOPS_INLINE NormLanes<Vector<S>> of(const Channels& lanes) const {
    return {lanes.read(mean), lanes.read(inverse_deviation), lanes.read(weight), lanes.read(bias)};
  }
};

}  // namespace normops::cpu::NORMOPS_ISA
