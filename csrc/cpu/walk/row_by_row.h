// Writing a tile of columns one row at a time, where bands of several rows would be slow.
#pragma once

#include "cpu/walk/write_slice.h"

namespace normops::cpu::NORMOPS_ISA {

template <class V>
NORMOPS_INLINE bool fits_a_streamed_run(const Tile& tile) {
  return tile.columns >= kStreamedSteps * kWidth<V>;
}

template <class Io>
NORMOPS_INLINE bool streams_row_by_row(const Tile& tile, const Io& io) {
  using V = typename Io::V;
  return sizeof(V) >= kCacheLine / 2 && !Io::kStreamsPoorly && io.streams &&
         fits_a_streamed_run<V>(tile) && tile.stride % kWidth<V> == 0 &&
         lanes_past_alignment(io.result) == 0;
}

// Whether one row's loads would wait for another's stores, as kStreamedSteps explains. A band then
// takes up to twice as long as single rows do, and otherwise 5 to 10% less.
template <class Io>
bool rows_collide(const Tile& tile, const Io& io) {
  const auto is_near_multiple = [](uintptr_t bytes, uintptr_t margin) {
    return (bytes + margin) % 4096 <= 2 * margin;
  };
  const auto is_near_result = [&](const void* input) {
    const auto apart = reinterpret_cast<uintptr_t>(io.result) - reinterpret_cast<uintptr_t>(input);
    return input != nullptr && input != io.result && is_near_multiple(apart, 4 * kCacheLine);
  };
  return fits_a_streamed_run<typename Io::V>(tile) &&
         is_near_multiple(tile.stride * sizeof(*io.result), kCacheLine) &&
         (is_near_result(io.source) || is_near_result(io.grad));
}

// For a pass that does little but read the inputs and write the result. It is measured with AVX2,
// whose vectors can stream columns only in rows: that makes it up to 1.5 times as fast.
template <class Io>
NORMOPS_INLINE bool should_write_row_by_row(const Tile& tile, const Io& io) {
  return kIsHalfLine<typename Io::V> && (streams_row_by_row(tile, io) || rows_collide(tile, io));
}

// Writes value(row, strip, position) all over a tile.
template <class Io, class Value>
NORMOPS_INLINE void write_row_by_row(const Tile tile, const Io& io, const Value& value) {
  using V = typename Io::V;
  constexpr int kLanes = kWidth<V>;
  const bool streamed = streams_row_by_row(tile, io);
  const int64_t ahead = band_ahead<kLanes>(tile, 1);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const int64_t first = tile.offset + row * tile.stride;
    const auto position = [&](Strip strip, int step) NORMOPS_BODY {
      return Position{
          first + strip.column, strip.lanes, step, {true, first + strip.column + ahead}};
    };
    int64_t strip = 0;
    const auto value_at = [&](Position at) NORMOPS_BODY { return value(row, strip + at.step, at); };
#pragma GCC unroll 1
    for (; (strip + kStreamedSteps) * kLanes <= tile.columns; strip += kStreamedSteps) {
      io.write_run(array_of<kStreamedSteps>([&](int i) NORMOPS_BODY {
                     return position({(strip + i) * kLanes, kLanes}, i);
                   }),
                   value_at, streamed);
    }
#pragma GCC unroll 1
    for (; strip * kLanes < tile.columns; ++strip) {
      io.write_run(std::array{position(strip_of<V>(tile, strip), 0)}, value_at, streamed);
    }
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
