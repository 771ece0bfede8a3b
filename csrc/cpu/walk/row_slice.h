// Slices of contiguous memory, with lanes along the reduced dim.
#pragma once

#include "cpu/walk/slice.h"

namespace normops::cpu::NORMOPS_ISA {

// An ordinary row: each lane holds one more element of it.
template <class V>
struct PlainLanes {
  static constexpr int inner() { return 1; }
  static constexpr int rows_per_step() { return kWidth<V>; }
  static constexpr int step_elements() { return kWidth<V>; }

  // Merges all lanes, into all of them. Those nearer than kDistance have been merged already.
  template <class State, int kDistance = 1>
  static NORMOPS_INLINE State merge_rows(State state) {
    if constexpr (kDistance == kWidth<V>) {
      return state;
    } else {
      const State partner = fieldwise<V>(
          state, state, [](V x, V) NORMOPS_BODY { return shuffle<Butterfly<kDistance>>(x, x); });
      return merge_rows<State, 2 * kDistance>(merge(state, partner));
    }
  }
};

// A [reduced, inner] block with `inner` below the vector width: each step takes a power of two of
// its rows.
template <class V>
class PackedLanes {
 public:
  explicit PackedLanes(int64_t inner) : inner_(static_cast<int>(inner)) {
    while (2 * step_elements() <= kWidth<V>) {
      rows_per_step_ *= 2;
    }
    for (int lane = 0; lane < kWidth<V>; ++lane) {
      row_[lane] = lane / inner_ % rows_per_step_;
      column_[lane] = lane % inner_;
    }
  }

  int inner() const { return inner_; }
  int rows_per_step() const { return rows_per_step_; }
  int step_elements() const { return rows_per_step_ * inner_; }
  IndexOf<V> row() const { return row_; }
  IndexOf<V> column() const { return column_; }

  // Of the vector that follows in memory.
  IndexOf<V> next_column() const {
    const IndexOf<V> moved = column_ + leftover_;
    return moved < inner_ ? moved : moved - inner_;
  }

  // Merges the lanes of each column, into all of them.
  template <class State>
  NORMOPS_INLINE State merge_rows(State state) const {
    for (int distance = 1; distance < rows_per_step_; distance *= 2) {
      const IndexOf<V> partner = (row_ ^ distance) * inner_ + column_;
      state = merge(state, fieldwise<V>(state, state,
                                        [&](V x, V) NORMOPS_BODY { return permute(x, partner); }));
    }
    return state;
  }

 private:
  IndexOf<V> row_{}, column_{};
  int inner_;
  int leftover_ = kWidth<V> % inner_;
  int rows_per_step_ = 1;
};

template <class V>
struct PackedPosition : Position {
  IndexOf<V> rows;  // that the lanes hold, counted from the slice's first
};

template <class V, class Lanes = PlainLanes<V>>
struct RowSlice {
  static constexpr bool kIsPlain = std::is_same_v<Lanes, PlainLanes<V>>;

  std::conditional_t<kIsPlain, Lanes, const Lanes&> lanes;
  int64_t offset;
  int64_t first_row, rows;  // along the reduced dim
  bool prefetches = false;

  static NORMOPS_INLINE bool all(IndexOf<V> condition) { return all_lanes(condition); }

  NORMOPS_INLINE int64_t end() const { return offset + rows * lanes.inner(); }

  static NORMOPS_INLINE IndexOf<V> row_at(const PackedPosition<V>& at) { return at.rows; }

  NORMOPS_INLINE RowSlice part(int64_t begin, int64_t most_rows) const {
    return {lanes, offset + begin * lanes.inner(), first_row + begin,
            smaller(most_rows, rows - begin)};
  }

  // For a first pass over data in main memory: 10 to 30% faster than the hardware's prefetching.
  NORMOPS_INLINE RowSlice prefetching() const { return {lanes, offset, first_row, rows, true}; }

  // `absorb(state, position)` returns the state with one more vector in it.
  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State empty, const Absorb& absorb) const {
    if constexpr (kIsPlain) {
      return lanes.merge_rows(reduce_by_lane(empty, absorb));
    } else {
      // Counting on takes one instruction, where spreading each step's number takes three.
      const IndexOf<V> step = splat_index<V>(lanes.rows_per_step());
      IndexOf<V> rows = lanes.row() - step;
      const auto with_rows = [&](Position at)
                                 NORMOPS_BODY { return PackedPosition<V>{at, rows += step}; };
      return lanes.merge_rows(reduce_by_lane(empty, absorb, with_rows));
    }
  }

  // `recast` gives each position the type that `absorb` is to see.
  template <class State, class Absorb, class Recast = AsItIs>
  NORMOPS_INLINE State reduce_by_lane(State empty, const Absorb& absorb,
                                      const Recast& recast = {}) const {
    const int64_t stride = lanes.step_elements();
    const int64_t last_full = end() - kWidth<V>;
    Position at{offset, kWidth<V>, 0};
    const auto advance = [&]() NORMOPS_BODY {
      // NOLINTNEXTLINE(misc-const-correctness): GCC may copy a const struct through memory
      Position here{at.offset, at.lanes, at.step, {prefetches, at.offset + kNearElements}};
      at = {at.offset + stride, kWidth<V>, at.step + 1};
      return recast(here);
    };
    const auto next = [&](State state) NORMOPS_BODY { return absorb(state, advance()); };

    State a = empty;
    if (at.offset + 3 * stride <= last_full) {
      // The chains hide the latency of each, and divide the rounding error of long sums.
      constexpr int kChains = kRunningStates<State>;
      auto chains = array_of<kChains>([&](int /*chain*/) NORMOPS_BODY { return empty; });
      while (at.offset + 3 * stride <= last_full) {
        extend_chains(chains, empty, std::array{advance(), advance(), advance(), advance()},
                      absorb);
      }
      a = merge_tree<kChains>(chains.data());
    }
#pragma GCC unroll 1
    while (at.offset <= last_full) {
      a = next(a);
    }
    for (int64_t left = last_full + kWidth<V> - at.offset; left > 0; left -= stride) {
      at.lanes = partial_lanes<V>(left);
      const auto present = lane_numbers<V>() < at.lanes;
      a = fieldwise<V>(a, next(a), [&](V old, V now) NORMOPS_BODY { return present ? now : old; });
      if constexpr (kIsPlain) {
        break;
      }
    }
    return a;
  }

  // With `may_overlap`, a step of packed rows reaches into the next to be a whole vector.
  template <class Visit>
  NORMOPS_INLINE void for_each_run(const Visit& visit, bool may_overlap = false) const {
    constexpr int kSteps = kRunSteps<V> > 2 ? 4 : 2;
    const int64_t stride = lanes.step_elements();
    const int64_t stop = end();
    const int64_t whole_stop = may_overlap || stride == kWidth<V> ? stop : offset;
    const int64_t run_elements = (kSteps - 1) * stride + kWidth<V>;
    int64_t next = offset;
    int64_t step = 0;
    for (; next + run_elements <= whole_stop; next += kSteps * stride, step += kSteps) {
      visit(array_of<kSteps>(
          [&](int i) NORMOPS_BODY { return Position{next + i * stride, kWidth<V>, step + i}; }));
    }
#pragma GCC unroll 1
    for (; next < stop; next += stride) {
      const int64_t most = next + kWidth<V> <= whole_stop ? kWidth<V> : stride;
      visit(std::array{Position{next, static_cast<int>(smaller(most, stop - next)), step++}});
    }
  }
};

}  // namespace normops::cpu::NORMOPS_ISA
