// A slice is a short run of vectors that an op passes over, perhaps several times.
//
// Both kinds have the same members. `reduce` leaves in each lane the state of the whole reduction
// that the lane belongs to, so an op need not know whether lanes run along or across its rows.
#pragma once

#include "cpu/simd/memory.h"
#include "cpu/simd/shuffle.h"

namespace normops::cpu::NORMOPS_ISA {

// An element that each access prefetches.
struct Lookahead {
  bool wanted;
  int64_t offset;
};

// One vector of a slice.
struct Position {
  int64_t offset;  // in elements, from the start of the buffer
  int lanes;       // that may be read and written
  int64_t step;    // from 0 within the slice
  Lookahead next = {};
};

// Vectors in a map's slice: few enough for the L1 cache, and for float32 running sums.
inline constexpr int64_t kMapSteps = 256;

// How a [reduced, inner] block with `inner` below the vector width is spread over lanes: each
// step takes a power of two of its rows. An inner size of 1 is the ordinary contiguous row.
template <class V>
class RowLanes {
 public:
  explicit RowLanes(int64_t inner) : inner_(static_cast<int>(inner)) {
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

  // Merges the lanes of each column, into all of them.
  template <class State>
  NORMOPS_INLINE State merge_rows(State state) const {
    if (__builtin_expect(inner_ == 1, 1)) {
      return merge_all<kWidth<V> / 2>(state);
    }
    for (int distance = 1; distance < rows_per_step_; distance *= 2) {
      const IndexOf<V> partner = (row_ ^ distance) * inner_ + column_;
      state = merge(state, fieldwise<V>(state, state,
                                        [&](V x, V) NORMOPS_BODY { return permute(x, partner); }));
    }
    return state;
  }

 private:
  template <int kDistance, class State>
  static NORMOPS_INLINE State merge_all(State state) {
    if constexpr (kDistance == 0) {
      return state;
    } else {
      const State partner = fieldwise<V>(
          state, state, [](V x, V) NORMOPS_BODY { return shuffle<Butterfly<kDistance>>(x, x); });
      return merge_all<kDistance / 2>(merge(state, partner));
    }
  }

  IndexOf<V> row_{}, column_{};
  int inner_;
  int rows_per_step_ = 1;
};

// Contiguous memory, with lanes along the reduced dim.
template <class V>
struct RowSlice {
  static constexpr int64_t kMostSteps = kMapSteps;

  const RowLanes<V>& lanes;
  int64_t offset;
  int64_t first_row, rows;  // along the reduced dim

  static NORMOPS_INLINE bool all(IndexOf<V> condition) { return all_lanes(condition); }

  // Which rows the lanes at a position hold, counted from `first_row`.
  NORMOPS_INLINE IndexOf<V> row_at(Position at) const {
    return lanes.row() + splat_index<V>(at.step * lanes.rows_per_step());
  }

  // The distance to the elements that come next, as a rule.
  NORMOPS_INLINE int64_t ahead() const { return rows * lanes.inner(); }

  NORMOPS_INLINE RowSlice part(int64_t begin, int64_t most_rows) const {
    return {lanes, offset + begin * lanes.inner(), first_row + begin,
            smaller(most_rows, rows - begin)};
  }

  // `absorb(state, position)` returns the state with one more vector in it.
  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State empty, const Absorb& absorb) const {
    const int64_t stride = lanes.step_elements();
    const int64_t last_full = offset + rows * lanes.inner() - kWidth<V>;
    Position at{offset, kWidth<V>, 0};
    const auto next = [&](State state) NORMOPS_BODY {
      state = absorb(state, at);
      at = {at.offset + stride, kWidth<V>, at.step + 1};
      return state;
    };

    State a = empty;
    if (at.offset + 3 * stride <= last_full) {
      // Four chains hide the latency of each, and divide the rounding error of long sums.
      State b = empty;
      State c = empty;
      State d = empty;
      while (at.offset + 3 * stride <= last_full) {
        a = next(a);
        b = next(b);
        c = next(c);
        d = next(d);
      }
      a = merge(merge(a, b), merge(c, d));
    }
    while (at.offset <= last_full) {
      a = next(a);
    }
    for (int64_t left = last_full + kWidth<V> - at.offset; left > 0; left -= stride) {
      at.lanes = static_cast<int>(left);
      const auto present = lane_numbers<V>() < at.lanes;
      a = fieldwise<V>(a, next(a), [&](V old, V now) NORMOPS_BODY { return present ? now : old; });
    }
    return lanes.merge_rows(a);
  }

  template <class Visit>
  NORMOPS_INLINE void for_each(const Visit& visit) const {
    const int64_t stride = lanes.step_elements();
    const int64_t end = offset + rows * lanes.inner();
    int64_t next = offset;
    int64_t step = 0;
    if (stride == kWidth<V>) {
      for (; next + kWidth<V> <= end; next += kWidth<V>) {
        visit(Position{next, kWidth<V>, step++});
      }
    }
    for (; next < end; next += stride) {
      visit(Position{next, static_cast<int>(smaller(stride, end - next)), step++});
    }
  }
};

// Strided memory, with each lane a reduction of its own.
template <class V>
struct ColumnSlice {
  static constexpr int64_t kMostSteps = kMapSteps;

  int64_t offset, stride;
  int64_t first_row, rows;
  int lanes;
  Lookahead next = {};  // for the first row
  int64_t next_stride = 0;

  static NORMOPS_INLINE bool all(IndexOf<V> condition) { return all_lanes(condition); }

  NORMOPS_INLINE IndexOf<V> row_at(Position at) const { return splat_index<V>(at.step); }
  NORMOPS_INLINE int64_t ahead() const { return kWidth<V>; }

  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State state, const Absorb& absorb) const {
    for_each([&](Position at) NORMOPS_BODY { state = absorb(state, at); });
    return state;
  }

  template <class Visit>
  NORMOPS_INLINE void for_each(const Visit& visit) const {
    // Unrolled, GCC keeps a pointer for every row and buffer, and spills most of them.
#pragma GCC unroll 1
    for (int64_t step = 0; step < rows; ++step) {
      visit(Position{
          offset + step * stride, lanes, step, {next.wanted, next.offset + step * next_stride}});
    }
  }
};

// Rows in one column slice. Each is a stream of its own to the hardware prefetcher, and at a
// power-of-two stride they all compete for one cache set.
inline constexpr int64_t kColumnRows = 8;

// A rectangle of a row-major matrix.
struct Tile {
  int64_t offset, stride;
  int64_t first_row, rows, columns;
};

// Covers a tile with column slices of kRows rows, band by band so that memory is read in long
// runs, calling visit(slice, strip). A strip is one vector's worth of columns.
//
// Hardware prefetchers lose track between bands, so each fetches the next: twice as fast when the
// data comes from main memory. A contiguous band is fetched in address order. Otherwise the aim is
// a little to the side, so as not to fight the current band for a cache set: 15% faster.
template <class V, int64_t kRows = kColumnRows, class Visit>
NORMOPS_INLINE void for_each_column_slice(const Tile& tile, const Visit& visit) {
  constexpr int64_t kLanes = kWidth<V>;
  const bool contiguous = tile.columns == tile.stride;
  const int64_t ahead = kRows * tile.stride + (contiguous ? 0 : 7 * kLanes);
  const int64_t ahead_by_strip = contiguous ? kRows * kLanes : kLanes;
  const int64_t ahead_by_row = contiguous ? kLanes : tile.stride;
  for (int64_t row = 0; row < tile.rows; row += kRows) {
    const int64_t band = tile.offset + row * tile.stride;
    const int64_t rows = smaller(kRows, tile.rows - row);
    const auto visit_strip = [&](int64_t strip, int64_t strip_rows, int lanes) NORMOPS_BODY {
      visit(ColumnSlice<V>{band + strip * kLanes,
                           tile.stride,
                           tile.first_row + row,
                           strip_rows,
                           lanes,
                           {true, band + ahead + strip * ahead_by_strip},
                           ahead_by_row},
            strip);
    };
    // Full slices get a copy of the code with constant extents, which is 15% faster.
    const int64_t full_strips = rows == kRows ? tile.columns / kLanes : 0;
    for (int64_t strip = 0; strip < full_strips; ++strip) {
      visit_strip(strip, kRows, kLanes);
    }
    for (int64_t strip = full_strips; strip * kLanes < tile.columns; ++strip) {
      visit_strip(strip, rows, lanes_for<V>(tile.columns - strip * kLanes));
    }
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
