// Finds where in a row its k highest keys can be, in one read and whatever their order.
//
// The row is cut into segments, and each lane of each keeps its maximum. The k-th highest of those
// maxima is a bound: at least k keys reach it, and fewer than k lanes hold any that pass it.
#pragma once

#include "cpu/kernels/key_search.h"
#include "cpu/stages/lookahead.h"

namespace normops::cpu::NORMOPS_ISA {

// The sizes are in keys.
template <class S>
struct SievePlan {
  static constexpr int kLanes = kWidth<Vector<S>>;
  static constexpr int64_t kLeastDepth = 4;
  static constexpr int64_t kRun = 16 * kLanes;

  int64_t depth;  // vectors in a segment. At 1 there are no maxima, and the bound is exact.
  int64_t maxima;
  int64_t candidates;  // room for those that pass the bound, and for k and a run more
  int64_t searched;    // room to search either

  // A maximum costs about twice what reading a vector again does.
  SievePlan(int64_t length, int64_t k) {
    const int64_t vectors = divide_up(length, kLanes);
    const auto balanced =
        static_cast<int64_t>(std::sqrt(2.0 * static_cast<double>(length) / static_cast<double>(k)));
    depth = std::min(balanced, vectors / divide_up(2 * k, kLanes));
    depth = depth < kLeastDepth ? 1 : depth;
    maxima = depth == 1 ? 0 : divide_up(vectors, depth) * kLanes;
    candidates = std::min(length, k * depth + k + kRun) + kLanes;
    searched = std::max(candidates, (depth == 1 ? length : maxima) + kLanes);
  }

  int64_t keys() const { return maxima + candidates + searched; }
};

template <class T>
class Sieve {
 public:
  using S = Compute<T>;
  using Key = IndexOf<S>;

  // Until it sifts, the row is one segment.
  explicit Sieve(ElementKeys<T> row) : row_(row), segment_length_(row.count) {}

  // Returns the bound. `room` has the plan's keys: the maxima, the candidates, and the rest.
  Key sift(const SievePlan<S>& plan, int64_t k, Key* room) {
    Key* searched = room + plan.maxima + plan.candidates;
    if (plan.depth == 1) {
      return kth_by_histogram(row_, k, searched).key;
    }
    segment_length_ = plan.depth * kLanes;
    maxima_ = {room, plan.maxima};
    const ElementKeys<T> row = row_;
    for (int64_t first = 0; first < row.count; first += segment_length_, room += kLanes) {
      KeyVector<S> highest = KeyVector<S>{} + Keys<S>::kNone;
      for_each_vector(row, segment_at(first), [&](KeyVector<S> keys, int64_t i) NORMOPS_BODY {
        prefetch<Cache::L1>(row.data, i + kNearElements<T>);
        highest = kHigher(highest, keys);
      });
      store_vector(room, highest);
    }
    return kth_highest(maxima_, k, searched);
  }

  KeyList<S> maxima() const { return maxima_; }

  // Calls visit(range) in order for the segments that may have a key of `least` or more, while it
  // returns true. It may raise `least`.
  template <class Visit>
  NORMOPS_INLINE void for_each_reaching(const Key& least, const Visit& visit) const {
    for (int64_t first = 0, i = 0; first < row_.count; first += segment_length_, i += kLanes) {
      const bool is_skipped = maxima_.count > 0 && all_lanes(maxima_.at(i, kLanes) < least);
      if (!is_skipped && !visit(segment_at(first))) {
        return;
      }
    }
  }

 private:
  static constexpr int kLanes = SievePlan<S>::kLanes;

  Range segment_at(int64_t first) const {
    return {first, std::min(first + segment_length_, row_.count)};
  }

  ElementKeys<T> row_;
  int64_t segment_length_;
  KeyList<S> maxima_{nullptr};
};

}  // namespace normops::cpu::NORMOPS_ISA
