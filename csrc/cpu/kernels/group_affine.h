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

// What the backward pass needs of the forward one: a table in the unit's workspace, with a column
// for each channel. Parameters that one thread had converted would reach the others slowly.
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

// The forward pass's table, for (x - center) * scale + shift.
//
// A mean near zero is folded into the shift, whose rounding then adds about as much error as the
// mean's own did. Where all are, the subtraction can be left out, and the bits stay the same.
template <class S>
class ChannelAffine {
  using V = Vector<S>;

 public:
  static int64_t bytes_for(int64_t channels) { return kRows * row_for(channels) * sizeof(S); }

  ChannelAffine(void* table, int64_t channels)
      : table_(static_cast<S*>(table)), row_(row_for(channels)) {}

  const S* center() const { return row(kCenter); }
  const S* scale() const { return row(kScale); }
  const S* shift() const { return row(kShift); }

  // As ChannelNorms::fill. Returns whether any center is not zero.
  bool fill(const GroupNormProblem& problem, int64_t first_channel, int64_t groups,
            const S* group_mean, const S* group_variance) const {
    const int64_t size = problem.geometry.channels_per_group();
    const double eps = problem.eps;
    store(row(kWeight) + groups * size, V{});
    store(row(kBias) + groups * size, V{});
    load_parameter<S>(row(kWeight), problem.weight, first_channel, groups * size, 1);
    load_parameter<S>(row(kBias), problem.bias, first_channel, groups * size, 0);
    IndexOf<V> all_folded = V{} == 0;
    for (int64_t group = 0, first = 0; group < groups; ++group, first += size) {
      const V mean = splat<V>(group_mean[group]);
      const V variance = splat<V>(group_variance[group]);
      const V inverse = splat<V>(inverse_deviation(group_variance[group], eps));
      // Without eps, so that a constant group gives exactly its bias.
      const auto is_near_zero = mean * mean < kMostDeviations * kMostDeviations * variance;
      // What a vector leaves in the next group is overwritten.
      for (int64_t channel = first; channel < first + size; channel += kWidth<V>) {
        const V own_scale = load(row(kWeight) + channel) * inverse;
        const V bias = load(row(kBias) + channel);
        const auto folds = is_near_zero && magnitude(mean * own_scale) < kFarFromOverflow;
        store(row(kCenter) + channel, folds ? V{} : mean);
        store(row(kScale) + channel, own_scale);
        store(row(kShift) + channel, folds ? multiply_add(-mean, own_scale, bias) : bias);
        all_folded &= folds;
      }
    }
    return !all_lanes(all_folded);
  }

 private:
  enum Row : uint8_t { kCenter, kScale, kShift, kWeight, kBias, kRows };
  static constexpr S kMostDeviations = 4;
  static constexpr S kFarFromOverflow = 0x1p64;

  // With room for a vector that begins at the last channel.
  static int64_t row_for(int64_t channels) { return round_up(channels, kWidth<V>) + kWidth<V>; }
  S* row(Row index) const { return table_ + index * row_; }

  S* table_;
  int64_t row_;
};

}  // namespace normops::cpu::NORMOPS_ISA
