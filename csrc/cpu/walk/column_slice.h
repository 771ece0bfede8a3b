// Slices of strided memory, with each lane a reduction of its own.
#pragma once

#include <algorithm>

#include "core/geometry.h"
#include "cpu/runtime.h"
#include "cpu/walk/slice.h"

namespace normops::cpu::NORMOPS_ISA {

// Rows in one column slice. Each is a stream of its own to the hardware prefetcher, and at a
// power-of-two stride they all compete for one cache set.
inline constexpr int64_t kColumnRows = 8;

// The same for a pass over several buffers, whose full slices would evict each other's lines: that
// cost 10 to 45% of the speed.
inline constexpr int64_t kCrowdedRows = kColumnRows / 2;

// A pass that does little but copy wide elements is up to 20% quicker still with two rows.
inline constexpr int64_t kCopiedRows = 2;

// With kFullRows, the slice has just that many rows and all of its lanes, and is unrolled.
template <class V, int kFullRows = 0>
struct ColumnSlice {
  static constexpr int64_t kMostSteps = kMapSteps;

  int64_t offset, stride;
  int64_t first_row, rows;
  int lanes;
  Lookahead next = {};  // for the first row
  int64_t next_stride = 0;

  // Absent lanes read zeros, which must not send the others down an op's rare path.
  NORMOPS_INLINE bool all(IndexOf<V> condition) const {
    return all_lanes(kFullRows > 0 ? condition : condition | (lane_numbers<V>() >= lanes));
  }

  NORMOPS_INLINE IndexOf<V> row_at(Position at) const { return splat_index<V>(at.step); }

  NORMOPS_INLINE ColumnSlice prefetching() const { return *this; }  // as `next` says

  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State empty, const Absorb& absorb) const {
    std::array<State, 1> state{empty};
    for_each_run([&](const auto& run) NORMOPS_BODY { absorb_run(state, run, absorb); });
    return state[0];
  }

  template <class Visit>
  NORMOPS_INLINE void for_each_run(const Visit& visit) const {
    constexpr bool kFull = kFullRows > 0;
    constexpr int kSteps = kFull ? std::min(kRunSteps<V>, kFullRows) : 1;
    const int64_t count = kFull ? kFullRows : rows;
#pragma GCC unroll 1
    for (int64_t first = 0; first < count; first += kSteps) {
      visit(array_of<kSteps>([&](int i) NORMOPS_BODY { return position(first + i); }));
    }
  }

  NORMOPS_INLINE Position position(int64_t step) const {
    return {offset + step * stride,
            kFullRows > 0 ? kWidth<V> : lanes,
            step,
            {next.wanted, next.offset + step * next_stride}};
  }
};

// A strip with enough rows to take two at a time. In one running sum, each step would wait for the
// one before, and take up to twice as long. Four sums are no faster, and crowd the registers.
template <class V>
struct TallColumnSlice : ColumnSlice<V> {
  static constexpr int64_t kMostRows = 128;  // 64 in each sum

  NORMOPS_INLINE TallColumnSlice prefetching() const { return *this; }

  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State empty, const Absorb& absorb) const {
    std::array states{empty, empty};
    for_each_run([&](const auto& run) NORMOPS_BODY { extend_chains(states, empty, run, absorb); });
    return merge(states[0], states[1]);
  }

  template <class Visit>
  NORMOPS_INLINE void for_each_run(const Visit& visit) const {
    int64_t step = 0;
#pragma GCC unroll 1
    for (; step + 1 < this->rows; step += 2) {
      visit(std::array{this->position(step), this->position(step + 1)});
    }
    if (step < this->rows) {
      visit(std::array{this->position(step)});
    }
  }
};

// Strips that share cache lines prefetch different rows of them.
inline constexpr int64_t kMostStripsPerLine = 4;

// A last strip that reaches back into the one before is full, and as fast as the others. That suits
// work which may be done twice.
enum class LastStrip : uint8_t { Partial, Overlapping };

// A rectangle of a row-major matrix.
struct Tile {
  int64_t offset, stride;
  int64_t first_row, rows, columns;
  LastStrip last = LastStrip::Overlapping;
};

// One vector's worth of a tile's columns, or what is left of them.
struct Strip {
  int64_t column;
  int lanes;
};

template <class V>
NORMOPS_INLINE Strip strip_of(const Tile& tile, int64_t index) {
  const auto latest = larger<int64_t>(0, tile.columns - kWidth<V>);
  const int64_t column =
      tile.last == LastStrip::Partial ? index * kWidth<V> : smaller(index * kWidth<V>, latest);
  return {column, lanes_for<V>(tile.columns - column)};
}

// How far ahead a band of a tile's rows prefetches. Hardware prefetchers lose track between bands,
// so this is twice as fast when the data comes from main memory. Unless the tile is contiguous, the
// aim is a little to the side, so as not to fight the current band for a cache set: 15% faster.
template <int kLanes>
NORMOPS_INLINE int64_t band_ahead(const Tile& tile, int64_t rows) {
  // On a Zen 3, narrow tiles in cache took up to 40% longer with the greater distance.
  constexpr int64_t kLeastAhead = NORMOPS_VECTOR_BYTES == 64 ? 4096 : kNearElements;
  const int64_t next_band = rows * tile.stride;
  return tile.columns == tile.stride ? larger(next_band, kLeastAhead)
                                     : next_band + int64_t{7} * kLanes;
}

// Covers a tile with column slices, band by band so that memory is read in long runs, calling
// visit(slice, the strip's index). A contiguous band is prefetched in address order.
template <class V, int64_t kRows = kColumnRows, class Visit>
NORMOPS_INLINE void for_each_column_slice(const Tile tile, const Visit& visit) {
  constexpr int64_t kLanes = kWidth<V>;
  const bool contiguous = tile.columns == tile.stride;
  const int64_t ahead = band_ahead<kLanes>(tile, kRows);
  const int64_t ahead_by_strip = contiguous ? kRows * kLanes : kLanes;
  const int64_t ahead_by_row = contiguous ? kLanes : tile.stride;
  const int64_t stagger = contiguous ? 0 : tile.stride;
  const int64_t strips = divide_up(tile.columns, kLanes);
  const Strip last = strip_of<V>(tile, strips - 1);
  for (int64_t row = 0; row < tile.rows; row += kRows) {
    const int64_t band = tile.offset + row * tile.stride;
    const int64_t rows = smaller(kRows, tile.rows - row);
    const auto visit_strip = [&](auto kind, int64_t index, Strip strip) NORMOPS_BODY {
      visit(decltype(kind){band + strip.column,
                           tile.stride,
                           tile.first_row + row,
                           rows,
                           strip.lanes,
                           {true, band + ahead + index * ahead_by_strip +
                                      (index & (kMostStripsPerLine - 1)) * stagger},
                           ahead_by_row},
            index);
    };
    int64_t index = 0;
    // The first round takes the strips that fit, and a second one a last strip that reaches `back`.
    // They share one copy of the code, whose constant step is 8% faster than a clamped one.
    for (int64_t stop = rows == kRows ? tile.columns / kLanes : 0, back = 0; index < stop;) {
      for (; index < stop; ++index) {
        visit_strip(ColumnSlice<V, kRows>{}, index, {index * kLanes - back, kLanes});
      }
      stop = last.lanes == kLanes ? strips : stop;
      back = index * kLanes - last.column;
    }
    for (; index < strips; ++index) {
      visit_strip(ColumnSlice<V>{}, index, strip_of<V>(tile, index));
    }
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
