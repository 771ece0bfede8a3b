// Between GroupNorm's arrays of one value per channel and the lanes of a vector of elements.
#pragma once

#include "cpu/walk/row_slice.h"

namespace normops::cpu::NORMOPS_ISA {

// Which channels the lanes of a slice hold: all the same one...
template <class V>
struct OneChannel {
  int64_t channel;

  NORMOPS_INLINE V read(const ScalarOf<V>* per_channel) const {
    return splat<V>(per_channel[channel]);
  }
};

// ...one each...
template <class V>
struct ChannelStrip {
  int64_t first;
  int count;
  int repeated = 0;  // leading lanes that the strip before has summed already

  NORMOPS_INLINE V read(const ScalarOf<V>* per_channel) const {
    return load(per_channel + first, count);
  }
  NORMOPS_INLINE void add_to(ScalarOf<V>* per_channel, V sums) const {
    if (__builtin_expect(repeated != 0, 0)) {  // without the branch, whole strips are 5% slower
      sums = lane_numbers<V>() >= repeated ? sums : V{};
    }
    store(per_channel + first, read(per_channel) + sums, count);
  }
};

// ...a few over and over...
template <class V>
struct RepeatedChannels {
  const PackedLanes<V>& lanes;

  NORMOPS_INLINE V read(const ScalarOf<V>* per_channel) const {
    return permute(load(per_channel, lanes.inner()), lanes.column());
  }
  NORMOPS_INLINE void add_to(ScalarOf<V>* per_channel, V sums) const {
    ChannelStrip<V>{0, lanes.inner()}.add_to(per_channel, sums);
  }
};

// ...or a few in turn. The arrays must be followed by a vector's worth of readable memory.
template <class V>
struct ChannelRun {
  int64_t first;
  IndexOf<V> of_lane;  // counted from `first`

  NORMOPS_INLINE V read(const ScalarOf<V>* per_channel) const {
    return permute(load(per_channel + first), of_lane);
  }
};

// Finds the ChannelRun at any element of consecutive channels of up to kMostPixels.
template <class V>
class ChannelRuns {
 public:
  static constexpr int64_t kMostPixels = 4 * kWidth<V> - 1;

  explicit ChannelRuns(int64_t pixels)
      : pixels_(pixels), reciprocal_((int64_t{1} << kShift) / pixels + 1) {
    for (int element = 0; element < kMostPixels + kWidth<V>; ++element) {
      channel_of_[element] = static_cast<Index>(element * reciprocal_ >> kShift);
    }
  }

  NORMOPS_INLINE ChannelRun<V> at(int64_t first_channel, int64_t element) const {
    const int64_t channel = element * reciprocal_ >> kShift;
    ChannelRun<V> run{first_channel + channel, {}};
    std::memcpy(&run.of_lane, channel_of_ + (element - channel * pixels_), sizeof run.of_lane);
    return run;
  }

 private:
  using Index = IndexOf<ScalarOf<V>>;
  static constexpr int kShift = 32;  // the quotient is exact while element * pixels < 2^kShift

  int64_t pixels_, reciprocal_;
  Index channel_of_[kMostPixels + kWidth<V>];
};

}  // namespace normops::cpu::NORMOPS_ISA
