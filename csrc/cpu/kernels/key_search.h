// Finds a Crossing in linear time: a histogram tells its bin, whose keys are then listed apart for
// a finer one.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/sampling.h"
#include "cpu/simd/memory.h"
#include "cpu/simd/selected.h"

namespace normops::cpu::NORMOPS_ISA {

template <class S>
using KeyVector = IndexOf<Vector<S>>;

template <class S>
NORMOPS_INLINE KeyVector<S> padded_keys(KeyVector<S> keys, int lanes) {
  return lane_numbers<Vector<S>>() < lanes ? keys : KeyVector<S>{} + Keys<S>::kNone;
}

// Two sources of keys. Each has a `count`, and at(i, lanes) for a vector of them.
template <class T>
struct ElementKeys {
  using S = Compute<T>;

  const T* data;
  int64_t count;
  BitsOf<S> flip = 0;

  NORMOPS_INLINE KeyVector<S> at(int64_t i, int lanes) const {
    return key_of(load(data + i, lanes), flip);
  }
};

// It has room for a vector past its end.
template <class Scalar>
struct KeyList {
  using S = Scalar;

  IndexOf<S>* data;
  int64_t count = 0;

  NORMOPS_INLINE KeyVector<S> at(int64_t i, int /*lanes*/) const {
    return load_vector<KeyVector<S>>(data + i);
  }

  NORMOPS_INLINE void append(KeyVector<S> keys, KeyVector<S> chosen) {
    store_vector(data + count, pack_selected(keys, chosen));
    count += count_selected(chosen);
  }
};

// Calls visit(keys, index of the first) for the vectors of a range. The last is padded with kNone.
template <class Source, class Visit>
NORMOPS_INLINE void for_each_vector(const Source source, Range range, const Visit& visit) {
  using S = typename Source::S;
  constexpr int kLanes = kWidth<Vector<S>>;
  int64_t i = range.begin;
  for (; i + kLanes <= range.end; i += kLanes) {
    visit(source.at(i, kLanes), i);
  }
  if (i < range.end) {
    const int lanes = partial_lanes<Vector<S>>(range.end - i);
    visit(padded_keys<S>(source.at(i, lanes), lanes), i);
  }
}

template <class Integers, class Choose>
NORMOPS_INLINE auto across_lanes(Integers x, const Choose& choose) {
  if constexpr (kWidth<Integers> == 2) {
    return choose(x[0], x[1]);
  } else {
    using Half = Vector<std::decay_t<decltype(x[0])>, kWidth<Integers> / 2>;
    const auto halves = reinterpret<std::array<Half, 2>>(x);
    return across_lanes(choose(halves[0], halves[1]), choose);
  }
}

inline constexpr auto kLower = [](auto a, auto b) NORMOPS_BODY { return a < b ? a : b; };
inline constexpr auto kHigher = [](auto a, auto b) NORMOPS_BODY { return a > b ? a : b; };

template <class Source, class S = typename Source::S>
KeyRange<S> ends_of(const Source source) {
  KeyVector<S> low = KeyVector<S>{} + Keys<S>::kNan;
  KeyVector<S> high = KeyVector<S>{} + Keys<S>::kNone;
  for_each_vector(source, {0, source.count}, [&](KeyVector<S> keys, int64_t /*i*/) NORMOPS_BODY {
    low = keys == Keys<S>::kNone ? low : kLower(low, keys);
    high = kHigher(high, keys);
  });
  return {across_lanes(low, kLower), across_lanes(high, kHigher)};
}

// Those of a part of the source that lie in `range`. `room` may be where a list is itself.
template <class Source, class S>
KeyList<S> keys_within(KeyRange<S> range, const Source source, Range part, IndexOf<S>* room) {
  KeyList<S> list{room};
  for_each_vector(source, part, [&](KeyVector<S> keys, int64_t /*i*/) NORMOPS_BODY {
    list.append(keys, range.template depth_of<BitsOf<Vector<S>>>(keys) <= range.width());
  });
  return list;
}

template <class S>
class Histogram {
 public:
  // Few keys get few bins, which are quicker to clear and to go through.
  template <class Source, class Weights>
  void fill(const Source source, KeyRange<S> range, const Weights& weights) {
    range_ = range;
    shift_ =
        range.shift_for(static_cast<unsigned>(std::clamp<int64_t>(source.count, 16, kMostBins)));
    used_ = static_cast<int>(range.width() >> shift_) + 1;
    std::fill_n(bins_, used_, 0);
    for (int64_t first = 0; first < source.count; first += kBlock) {
      IndexOf<S> room[kBlock + kLanes];
      add(keys_within(range, source, {first, std::min(first + kBlock, source.count)}, room),
          weights);
    }
  }

  uint64_t total() const { return std::accumulate(bins_, bins_ + used_, uint64_t{0}); }
  KeyRange<S> narrowed(uint64_t& remaining) const {
    return range_.narrowed(bins_, shift_, remaining);
  }

 private:
  using V = Vector<S>;
  static constexpr int kLanes = kWidth<V>;
  static constexpr int kMostBins = 2048;  // half of the L1 cache, or less
  static constexpr int64_t kBlock = 512;

  void add(KeyList<S> list, Counts /*weights*/) {
    const KeyRange<S> range = range_;
    for (int64_t i = 0, shift = shift_; i < list.count; ++i) {
      ++bins_[range.template depth_of<BitsOf<S>>(list.data[i]) >> shift];
    }
  }

  __attribute__((noinline)) void add(KeyList<S> list, const Masses<S> weights) {
    S masses[kBlock];
    BitsOf<S> places[kBlock];
    for_each_vector(list, {0, list.count}, [&](KeyVector<S> keys, int64_t i) NORMOPS_BODY {
      store_vector(masses + i, weights.template of<V>(keys));
      store_vector(places + i, range_.template depth_of<BitsOf<V>>(keys) >> shift_);
    });
#pragma GCC unroll 4
    for (int64_t i = 0; i < list.count; ++i) {
      bins_[places[i]] += static_cast<int64_t>(masses[i]);
    }
  }

  KeyRange<S> range_;
  int shift_, used_;
  uint64_t bins_[kMostBins];
};

// `unlisted` is the weight of keys at range.low that the source lacks, and it then has none there.
// `room` is for as many keys as the source has, and a vector more.
template <class Source, class S, class Weights, class GoalOf>
__attribute__((noinline)) Crossing<S> cross(const Source source, KeyRange<S> range,
                                            const Weights& weights, const GoalOf& goal_of,
                                            IndexOf<S>* room, uint64_t unlisted = 0) {
  Histogram<S> histogram;
  histogram.fill(source, range, weights);
  const uint64_t listed = histogram.total();
  uint64_t remaining = goal_of(listed + unlisted);
  if (remaining > listed) {
    return {range.low, remaining - listed};
  }
  range = histogram.narrowed(remaining);
  if (range.low == range.high) {
    return {range.high, remaining};
  }
  KeyList<S> list = keys_within(range, source, {0, source.count}, room);
  for (range = ends_of(list); range.low < range.high; range = ends_of(list)) {
    histogram.fill(list, range, weights);
    list = keys_within(histogram.narrowed(remaining), list, {0, list.count}, room);
  }
  return {range.high, remaining};
}

// For each of a vector of keys, how many of the list are higher.
template <class S>
NORMOPS_INLINE KeyVector<S> count_higher(KeyList<S> list, KeyVector<S> keys) {
  KeyVector<S> higher{};
  for (int64_t i = 0; i < list.count; ++i) {
    higher = list.data[i] > keys ? higher + 1 : higher;
  }
  return higher;
}

// Up to so many keys, comparing all pairs is quicker than a histogram.
template <class S>
inline constexpr int kFewKeys = 6 * kWidth<Vector<S>>;

template <class Source, class S = typename Source::S>
Crossing<S> kth_by_histogram(const Source source, int64_t k, IndexOf<S>* room) {
  const auto goal_of = [k](uint64_t /*total*/) { return static_cast<uint64_t>(k); };
  return cross(source, ends_of(source), Counts{}, goal_of, room);
}

template <class S>
IndexOf<S> kth_highest(KeyList<S> list, int64_t k, IndexOf<S>* room) {
  if (list.count > kFewKeys<S>) {
    return kth_by_histogram(list, k, room).key;
  }
  KeyVector<S> least = KeyVector<S>{} + Keys<S>::kNan;
  for_each_vector(list, {0, list.count}, [&](KeyVector<S> keys, int64_t /*i*/) NORMOPS_BODY {
    least = count_higher(list, keys) < static_cast<IndexOf<S>>(k) ? kLower(least, keys) : least;
  });
  return across_lanes(least, kLower);
}

}  // namespace normops::cpu::NORMOPS_ISA
