// A few contiguous rows as one slice. Lanes run along each row in turn, and `reduce` then leaves
// row i's state in lane i.
//
// Alone, a short row spends most of its time waiting for the merge across its lanes, and then for a
// division or a logarithm. A batch shares those.
#pragma once

#include <algorithm>

#include "core/geometry.h"
#include "core/maps/map.h"
#include "cpu/walk/row_slice.h"

namespace normops::cpu::NORMOPS_ISA {

template <class V>
inline constexpr int kLinesAtOnce = std::min(kBatchLines, kWidth<V>);

template <class V>
struct BatchPosition : Position {
  int line;
  int element;           // of its line, in lane 0
  int64_t steps_before;  // with `step`, numbers the batch's vectors
};

// Spreads one line's lane over all, in a vector or a struct of nothing but vectors.
template <class V, class Fields>
NORMOPS_INLINE Fields spread_lane(const Fields& fields, int line) {
  return fieldwise<V>(fields, fields,
                      [&](V x, V) NORMOPS_BODY { return permute(x, splat_index<V>(line)); });
}

using normops::of_line;  // which the overload below would hide

// A pointer is to a vector for each step of the batch.
template <class Value, class V>
NORMOPS_INLINE Value of_line(Value value, const BatchPosition<V>& at) {
  if constexpr (std::is_pointer_v<Value>) {
    return value + at.steps_before;
  } else {
    return spread_lane<V>(value, at.line);
  }
}

// A state for each line of a batch, with lanes along the line.
template <class V, class State>
class LineStates {
 public:
  static constexpr int kLines = kLinesAtOnce<V>;

  // By field. GCC copies a whole struct in 16-byte pieces, and a load that spans two must wait.
  NORMOPS_INLINE void set(int line, const State& state) {
    const auto own = reinterpret<std::array<V, kFields>>(state);
    unrolled<kFields>([&](int field) NORMOPS_BODY { fields_[field][line] = own[field]; });
  }

  NORMOPS_INLINE State get(int line) const {
    return reinterpret<State>(
        array_of<kFields>([&](int field) NORMOPS_BODY { return fields_[field][line]; }));
  }

  // Line i's lanes, merged into lane i. The last of the `lines` stands in for absent ones.
  NORMOPS_INLINE State merged(int lines) const {
    return PlainLanes<V>::template merge_rows<State, kLines>(merged_blocks<kLines>(0, lines));
  }

 private:
  static constexpr int kFields = kFieldCount<State>;

  // Merges each block of kCount lanes into its lane i, for line `first + i`. Lanes pair up as in
  // merge_rows, so a row has the same bits in any batch.
  template <int kCount>
  NORMOPS_INLINE State merged_blocks(int first, int lines) const {
    if constexpr (kCount == 1) {
      return get(std::min(first, lines - 1));
    } else {
      constexpr int kHalf = kCount / 2;
      const State a = merged_blocks<kHalf>(first, lines);
      const State b = merged_blocks<kHalf>(first + kHalf, lines);
      return merge(
          fieldwise<V>(a, b,
                       [](V x, V y) NORMOPS_BODY { return shuffle<SwapBlocks<kHalf, 0>>(x, y); }),
          fieldwise<V>(a, b,
                       [](V x, V y) NORMOPS_BODY { return shuffle<SwapBlocks<kHalf, 1>>(x, y); }));
    }
  }

  V fields_[kFields][kLines];
};

template <class V>
struct RowBatch {
  static constexpr int kMostLines = kLinesAtOnce<V>;

  int64_t offset, stride;
  int64_t length;
  int lines;
  bool prefetches = false;

  static NORMOPS_INLINE bool all(IndexOf<V> condition) { return all_lanes(condition); }

  NORMOPS_INLINE int64_t steps() const { return divide_up(length, kWidth<V>); }
  NORMOPS_INLINE RowBatch prefetching() const { return {offset, stride, length, lines, true}; }

  NORMOPS_INLINE RowBatch part(int64_t begin, int64_t most) const {
    return {offset + begin, stride, smaller(most, length - begin), lines};
  }

  NORMOPS_INLINE RowSlice<V> row(int line) const {
    return {{}, offset + line * stride, 0, length, prefetches};
  }

  template <class Visit>
  NORMOPS_INLINE void for_each_line(const Visit& visit) const {
    if (lines < 1) {
      __builtin_unreachable();
    }
#pragma GCC unroll 1
    for (int line = 0; line < lines; ++line) {
      visit(line);
    }
  }

  // Merges the lanes of by_lane(line) into that line's lane.
  template <class ByLane>
  NORMOPS_INLINE auto merge_lines(const ByLane& by_lane) const {
    using State = decltype(by_lane(0));
    LineStates<V, State> states;
    states.set(0, State{});  // or GCC may warn that it is never set
    for_each_line([&](int line) NORMOPS_BODY { states.set(line, by_lane(line)); });
    if (lines == 1) {
      return PlainLanes<V>::merge_rows(states.get(0));
    }
    return states.merged(lines);
  }

  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State empty, const Absorb& absorb) const {
    return merge_lines([&](int line) NORMOPS_BODY {
      const auto in_line = [&](Position at) NORMOPS_BODY {
        return BatchPosition<V>{at, line, static_cast<int>(at.step) * kWidth<V>, line * steps()};
      };
      return row(line).reduce_by_lane(empty, absorb, in_line);
    });
  }
};

// Calls visit(batch, its first row) on `count` rows of `length`, `stride` apart from `offset` on.
template <class V, class Visit>
NORMOPS_INLINE void for_each_row_batch(int64_t offset, int64_t stride, int64_t length,
                                       int64_t count, int64_t most_lines, const Visit& visit) {
  for (int64_t first = 0; first < count; first += most_lines) {
    const auto lines = static_cast<int>(smaller(most_lines, count - first));
    visit(RowBatch<V>{offset + first * stride, stride, length, lines}, first);
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
