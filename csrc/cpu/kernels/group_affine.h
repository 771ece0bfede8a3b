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
  const S* raised_scale() const { return row(kRaisedScale); }
  const S* raised_shift() const { return row(kRaisedShift); }

  // As ChannelNorms::fill. Returns whether every center is zero.
  bool fill(const GroupNormProblem& problem, int64_t first_channel, int64_t groups,
            const S* group_mean, const S* group_variance) const {
    const ChannelAffine table = *this;  // which the stores below cannot change
    const int64_t size = problem.geometry.channels_per_group();
    const double eps = problem.eps;
    store(row(kWeight) + groups * size, V{});
    store(row(kBias) + groups * size, V{});
    load_parameter<S>(row(kWeight), problem.weight, first_channel, groups * size, 1);
    load_parameter<S>(row(kBias), problem.bias, first_channel, groups * size, 0);
    IndexOf<V> all_folded = V{} == 0;
    for (int64_t first = 0; first < groups; first += kWidth<V>) {
      const int lanes = lanes_for<V>(groups - first);
      const V mean = load(group_mean + first, lanes);
      const V variance = load(group_variance + first, lanes);
      const V inverse = inverse_deviations(variance, eps);
      if (size == 1) {
        all_folded &= table.set(first, mean, variance, inverse) | (lane_numbers<V>() >= lanes);
        continue;
      }
      for (int64_t group = first; group < first + lanes; ++group) {
        const V own_mean = splat<V>(group_mean[group]);
        const V own_variance = splat<V>(group_variance[group]);
        const V own_inverse = splat<V>(inverse[group - first]);
        // What a vector leaves in the next group is overwritten.
        for (int64_t channel = group * size; channel < (group + 1) * size; channel += kWidth<V>) {
          all_folded &= table.set(channel, own_mean, own_variance, own_inverse);
        }
      }
    }
    return all_lanes(all_folded);
  }

  // Fills the raised rows of a table without centers, and returns whether round_raised can take
  // every result. No element then exceeds 2^50, nor any result 2^83, and one that cancels the shift
  // is +0 or above 2^-100.
  bool raise(int64_t channels, int64_t groups, const S* group_variance) const {
    const ChannelAffine table = *this;
    constexpr S kMost = 0x1p32;
    constexpr S kLeastShift = 0x1p-64;
    IndexOf<V> holds = V{} == 0;
    for (int64_t first = 0; first < groups; first += kWidth<V>) {
      holds &= load(group_variance + first, lanes_for<V>(groups - first)) < kMost;
    }
    for (int64_t first = 0; first < channels; first += kWidth<V>) {
      const int lanes = lanes_for<V>(channels - first);
      const V own_scale = load(table.scale() + first, lanes);
      const V own_shift = load(table.shift() + first, lanes);
      holds &= (magnitude(own_scale) + magnitude(own_shift) < kMost &&
                magnitude(own_shift) > kLeastShift) ||
               lane_numbers<V>() >= lanes;
      store(table.row(kRaisedScale) + first, own_scale * kRaise);
      store(table.row(kRaisedShift) + first, own_shift * kRaise);
    }
    return all_lanes(holds);
  }

 private:
  enum Row : uint8_t { kCenter, kScale, kShift, kWeight, kBias, kRows };
  // These take the place of the parameters.
  static constexpr Row kRaisedScale = kWeight, kRaisedShift = kBias;
  static constexpr S kMostDeviations = 4;
  static constexpr S kFarFromOverflow = 0x1p64;

  // As inverse_deviation of each lane.
  static NORMOPS_INLINE V inverse_deviations(V variance, double eps) {
    const auto parts = array_of<kWidth<V> / kWidth<Doubles>>(
        [&](int part) NORMOPS_BODY { return 1 / square_root(doubles_of(variance, part) + eps); });
    return from_doubles<V>(parts) + variance * S{};
  }

  // Sets a vector's worth of channels, and returns which of them have the mean in their shift.
  NORMOPS_INLINE IndexOf<V> set(int64_t channel, V mean, V variance, V inverse) const {
    // Without eps, so that a constant group gives exactly its bias.
    const auto is_near_zero = mean * mean < kMostDeviations * kMostDeviations * variance;
    const V own_scale = load(row(kWeight) + channel) * inverse;
    const V bias = load(row(kBias) + channel);
    const auto folds = is_near_zero && magnitude(mean * own_scale) < kFarFromOverflow;
    store(row(kCenter) + channel, folds ? V{} : mean);
    store(row(kScale) + channel, own_scale);
    store(row(kShift) + channel, folds ? multiply_add(-mean, own_scale, bias) : bias);
    return folds;
  }

  // With room for a vector that begins at the last channel.
  static int64_t row_for(int64_t channels) { return round_up(channels, kWidth<V>) + kWidth<V>; }
  S* row(Row index) const { return table_ + index * row_; }

  S* table_;
  int64_t row_;
};

}  // namespace normops::cpu::NORMOPS_ISA
