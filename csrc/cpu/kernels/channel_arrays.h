// Work on GroupNorm's arrays of one value per channel. Where channels are short, that would take as
// long as the elements do unless it too is done in vectors.
#pragma once

#include <algorithm>

#include "core/kernels.h"
#include "cpu/walk/row_slice.h"

namespace normops::cpu::NORMOPS_ISA {

// Some channels of a parameter in the compute type, or `neutral` if it is absent.
template <class S>
void load_parameter(S* values, ChannelVector<const void> given, int64_t first, int64_t count,
                    S neutral) {
  if (given.data == nullptr) {
    std::fill_n(values, count, neutral);
    return;
  }
  with_dtype(given.dtype, [&](auto element) {
    convert(values, static_cast<const decltype(element)*>(given.data) + first, count);
  });
}

// Repeats each of the first `count` values so many times, in place.
template <class S>
void repeat_each(S* values, int64_t count, int64_t times) {
  using V = Vector<S>;
  if (times == 1) {
    return;
  }
  for (int64_t index = count - 1; index >= 0; --index) {
    const V value = splat<V>(values[index]);
    for (int64_t i = 0; i < times; i += kWidth<V>) {
      store(values + index * times + i, value, lanes_for<V>(times - i));
    }
  }
}

// Sums terms(read) over some channels, in double. read(per_channel) gives one channel's value, or a
// vector of them.
template <template <class> class Sums, class Terms>
NORMOPS_INLINE Sums<double> sum_over_channels(int64_t channel, int64_t count, const Terms& terms) {
  const int64_t end = channel + count;
  const auto read_one = [&](const auto* per_channel)
                            NORMOPS_BODY { return double{per_channel[channel]}; };
  const auto read_vector = [&](const auto* per_channel) NORMOPS_BODY {
    return from_lanes<Doubles>([&](int lane) { return read_one(per_channel + lane); });
  };
  Sums<double> total{};
  if (count >= 2 * kWidth<Doubles>) {
    Sums<Doubles> lanes{};
    for (; channel + kWidth<Doubles> <= end; channel += kWidth<Doubles>) {
      lanes = merge(lanes, terms(read_vector));
    }
    total = lane_of(PlainLanes<Doubles>::merge_rows(lanes), 0);
  }
  for (; channel < end; ++channel) {
    total = merge(total, terms(read_one));
  }
  return total;
}

}  // namespace normops::cpu::NORMOPS_ISA
